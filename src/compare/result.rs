//! What a comparison of two runs found.

use crate::failure::Failure;
use crate::log::tokens::TokenCount;
use crate::trace::Trace;
use crate::verdict::{Gap, Location, Outcome, Paired, Question, SettingDifference, Warnings};

/// The result of comparing two runs.
#[derive(Clone, Debug)]
pub struct Comparison {
    pub outcome: Outcome,
    /// How many processes the run had, if its log tells.
    pub ranks: Option<u32>,
    /// Step 0 is not counted.
    pub steps_compared: u64,
    /// Step 0 is counted.
    pub steps_differing: u64,
    /// The first and last of the leading steps in which every bit agrees.
    pub identical_steps: Option<[u64; 2]>,
    /// The metrics that were compared, in logs of other tools.
    pub metrics: Vec<String>,
    /// The tensors that were paired otherwise than by their names.
    pub pairing: Vec<Paired>,
    /// Across layouts: whether every step is known to have had the same samples.
    pub has_same_samples: Option<bool>,
    /// How many tokens were paired, where they stood in for whole tensors.
    pub tokens: Option<TokenCount>,
    /// How far the runs moved apart by rounding, before any divergence.
    pub drift: Option<Drift>,
    /// How closely two runs in float64 agreed, before any divergence.
    pub agreement: Option<Agreement>,
    /// Whether other masks of dropout could be all that differs between them.
    pub may_be_other_masks: bool,
    /// What differs in configuration and environment.
    pub differences: Vec<SettingDifference>,
    pub warnings: Warnings,
    /// What the HTML page draws.
    pub trace: Option<Box<Trace>>,
}

/// What is known of the steps in which every tensor of two widened runs was within the limit.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Agreement {
    pub steps_verified: u64,
    /// The largest relative L2 distance of any tensor.
    pub largest: f64,
    pub limit: f64,
}

/// The course of a rounding difference.
#[derive(Clone, Debug, PartialEq)]
pub struct Drift {
    /// Where it began.
    pub onset: Location,
    /// The largest relative L2 distance of any role that was accepted as rounding.
    pub largest: f64,
    /// The first step that is not verified.
    pub too_large_from: Option<u64>,
    pub sensitivity: Option<Sensitivity>,
    /// Whether the noise of twins was known.
    pub is_calibrated: bool,
}

/// The limits under which a pass was given, which are how large a fault could have hidden. All are relative.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Sensitivity {
    /// For the norm of a gradient: in the step that had the least limit, and in that which had the largest.
    pub best: f64,
    pub worst: f64,
    pub worst_step: u64,
    /// For the distance of any gradient, and of any other tensor.
    pub gradient: f64,
    pub other: f64,
    /// Whether some steps held only norms, and the distance of each role.
    pub has_only_norms: bool,
}

impl Sensitivity {
    /// Takes one tensor's limits.
    pub(super) fn of(step: u64, is_gradient: bool, norm: f64, distance: f64, has_only_norms: bool) -> Self {
        let [norm, gradient, other] = if is_gradient { [norm, distance, 0.0] } else { [0.0, 0.0, distance] };
        Self { best: norm, worst: norm, worst_step: step, gradient, other, has_only_norms }
    }

    /// The limits of two tensors of one step.
    pub(super) fn widest(self, other: Self) -> Self {
        Self { best: self.best.max(other.best), ..self.merge(other) }
    }

    /// The limits of two steps or ranks.
    pub(super) fn merge(self, other: Self) -> Self {
        Self {
            best: [self.best, other.best]
                .into_iter()
                .filter(|&limit| limit > 0.0)
                .reduce(f64::min)
                .unwrap_or(0.0),
            gradient: self.gradient.max(other.gradient),
            other: self.other.max(other.other),
            has_only_norms: self.has_only_norms || other.has_only_norms,
            ..if other.worst > self.worst { other } else { self }
        }
    }
}

impl Drift {
    /// A pass over several ranks is worth what the worst of them is.
    fn merge(&mut self, other: &Self) {
        self.largest = self.largest.max(other.largest);
        self.too_large_from = self.too_large_from.into_iter().chain(other.too_large_from).min();
        self.sensitivity = self.sensitivity.into_iter().chain(other.sensitivity).reduce(Sensitivity::merge);
    }
}

impl Comparison {
    /// A comparison of which only the outcome is known.
    pub fn new(outcome: Outcome) -> Self {
        Self {
            outcome,
            ranks: None,
            steps_compared: 0,
            steps_differing: 0,
            identical_steps: None,
            metrics: Vec::new(),
            pairing: Vec::new(),
            has_same_samples: None,
            tokens: None,
            drift: None,
            agreement: None,
            may_be_other_masks: false,
            differences: Vec::new(),
            warnings: Warnings::default(),
            trace: None,
        }
    }

    /// A comparison of nothing.
    pub fn empty() -> Self {
        Self::new(Outcome::of(crate::verdict::Evidence::none(Question::IsSame)))
    }

    pub fn failed(failure: impl Into<Failure>) -> Self {
        Self::new(Outcome::of_failure(Question::IsSame, failure))
    }

    /// The part that fared worst speaks for all, such as the ranks of a run. The others add their gaps.
    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts: Vec<_> = parts.into_iter().collect();
        parts.sort_by_key(|part| part.outcome.gravity());
        let merged = parts.into_iter().reduce(|mut merged, other| {
            merged.outcome.merge(other.outcome);
            if let Some((own, other)) = merged.drift.as_mut().zip(other.drift) {
                own.merge(&other);
            }
            merged.agreement = merged.agreement.zip(other.agreement).map(|(own, other)| Agreement {
                steps_verified: own.steps_verified.min(other.steps_verified),
                largest: own.largest.max(other.largest),
                ..own
            });
            merged.trace = merged.trace.or(other.trace);
            merged.warnings.merge(other.warnings);
            let spans = merged.identical_steps.zip(other.identical_steps);
            merged.identical_steps = spans.map(|([first, own], [_, others])| [first, own.min(others)]);
            merged
        });
        merged.unwrap_or_else(Self::empty)
    }

    /// The first place at which any bit differed.
    pub fn first_difference(&self) -> Option<&Location> {
        self.drift.as_ref().map(|drift| &drift.onset).or(self.outcome.location())
    }

    /// Whether the two sides cut any step into other microbatches.
    pub fn is_across_splits(&self) -> bool {
        self.outcome.evidence().gaps.iter().any(|gap| matches!(gap, Gap::Microbatches(_)))
    }
}

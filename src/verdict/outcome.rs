//! The one place that decides whether a run passes.

use serde::{Deserialize, Serialize};

use super::{Cause, Gap, Location};
use crate::failure::Failure;

/// The answer in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Every bit agrees.
    Identical,
    /// Two runs in float64 do the same mathematics.
    Equivalent,
    /// The runs differ as reordered floating-point arithmetic does.
    Rounding,
    /// The runs differ by no more than the user's tolerance.
    WithinTolerance,
    /// The runs differ by more, or in something discrete.
    Diverged,
    /// Nothing is wrong with a run that was checked alone.
    Healthy,
    /// Something is wrong with a run that was checked alone.
    Faulty,
    /// Something could not be compared.
    Incomplete,
}

/// What the user asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    IsSame,
    IsHealthy,
    /// A run with no reference passes by reaching its end, and gets no verdict in words.
    DidFinish,
}

/// A place at which something is off, and the likely reason.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub location: Location,
    pub cause: Cause,
}

/// The worst that showed in what was examined.
#[derive(Clone, Debug)]
pub enum Observed {
    Nothing,
    /// Widened runs agree. Equal bits in float64 say nothing of the real runs' bits, so those count as this too.
    Equivalent,
    WithinTolerance,
    Rounding {
        onset: Finding,
        is_allowed: bool,
    },
    /// A divergence from the reference, or a fault of a run checked alone.
    Fault(Finding),
}

/// All that a verdict rests on.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub question: Question,
    /// How many steps, or entries of a checkpoint, held a result that was examined.
    pub examined: u64,
    pub observed: Observed,
    pub gaps: Vec<Gap>,
    /// What cut the run or the reading short.
    pub failure: Option<Failure>,
}

impl Evidence {
    /// The evidence before anything has been examined.
    pub fn none(question: Question) -> Self {
        Self { question, examined: 0, observed: Observed::Nothing, gaps: Vec::new(), failure: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    Pass,
    Fail,
    NoVerdict,
}

/// An answer, with the evidence that it follows from. Neither can be changed without the other.
#[derive(Clone, Debug)]
pub struct Outcome {
    answer: Answer,
    evidence: Evidence,
}

impl Outcome {
    /// A pass needs something examined, nothing found, no failure, and no gap that could hide a fault.
    pub fn of(mut evidence: Evidence) -> Self {
        let is_whole = evidence.failure.is_none() && !evidence.gaps.iter().any(Gap::withholds_pass);
        let answer = match evidence.observed {
            Observed::Fault(_) | Observed::Rounding { is_allowed: false, .. } => Answer::Fail,
            _ if !is_whole => Answer::NoVerdict,
            _ if evidence.examined == 0 => {
                evidence.gaps.push(Gap::NothingExamined);
                Answer::NoVerdict
            }
            _ => Answer::Pass,
        };
        Self { answer, evidence }
    }

    /// No verdict, since nothing could be examined.
    pub fn of_failure(question: Question, failure: impl Into<Failure>) -> Self {
        Self::of(Evidence { failure: Some(failure.into()), ..Evidence::none(question) })
    }

    /// Decides again, after `change` has added to the evidence or reinterpreted it.
    pub fn revise(&mut self, change: impl FnOnce(&mut Evidence)) {
        let empty = Evidence::none(self.evidence.question);
        let mut evidence = std::mem::replace(&mut self.evidence, empty);
        change(&mut evidence);
        *self = Self::of(evidence);
    }

    pub fn add_gaps(&mut self, gaps: impl IntoIterator<Item = Gap>) {
        self.revise(|evidence| {
            for gap in gaps {
                if !evidence.gaps.contains(&gap) {
                    evidence.gaps.push(gap);
                }
            }
        });
    }

    /// Says of which node of a file this outcome is.
    pub fn name_node(&mut self, node: &str) {
        if let Some(finding) = self.finding_mut() {
            finding.location.node = Some(node.into());
        }
        let evidence = &mut self.evidence;
        evidence.failure = evidence.failure.take().map(|failure| failure.context(format_args!("on {node}")));
        for gap in evidence.gaps.iter_mut().filter(|gap| gap.withholds_pass()) {
            *gap = Gap::OnNode { node: node.into(), gap: gap.clone().into() };
        }
    }

    /// Makes one outcome of two parts, such as ranks. It passes only if both do.
    pub fn merge(&mut self, mut other: Self) {
        if other.gravity() < self.gravity() {
            std::mem::swap(self, &mut other);
        }
        let Evidence { examined, observed, gaps, failure, .. } = other.evidence;
        self.revise(|evidence| {
            evidence.examined += examined;
            evidence.failure = evidence.failure.take().or(failure);
            if matches!(evidence.observed, Observed::Nothing | Observed::Equivalent)
                && !matches!(observed, Observed::Nothing)
            {
                evidence.observed = observed;
            }
        });
        self.add_gaps(gaps);
    }

    /// Sorts the outcome that fared worst first, and among equals the earliest.
    pub fn gravity(&self) -> (u8, Option<(u64, u32, Option<crate::log::Phase>)>) {
        let rank = match (&self.evidence.observed, self.answer) {
            (Observed::Fault(_), _) => 0,
            (_, Answer::Fail) => 1,
            (_, Answer::NoVerdict) => 2,
            (Observed::Nothing | Observed::Equivalent, Answer::Pass) => 4,
            (_, Answer::Pass) => 3,
        };
        (rank, self.location().map(Location::moment))
    }

    pub fn passed(&self) -> bool {
        self.answer == Answer::Pass
    }

    /// Whether a difference or a fault was found that the user has not allowed.
    pub fn failed(&self) -> bool {
        self.answer == Answer::Fail
    }

    /// 0 for a pass, 1 for a difference or a fault, and 2 for no verdict.
    pub fn exit_code(&self) -> u8 {
        match self.answer {
            Answer::Pass => 0,
            Answer::Fail => 1,
            Answer::NoVerdict => 2,
        }
    }

    /// `None` for a run that only had to finish, and did.
    pub fn verdict(&self) -> Option<Verdict> {
        Some(match (self.evidence.question, &self.evidence.observed) {
            _ if self.answer == Answer::NoVerdict => Verdict::Incomplete,
            (Question::DidFinish, _) => return None,
            (Question::IsHealthy, _) if self.passed() => Verdict::Healthy,
            (Question::IsHealthy, _) => Verdict::Faulty,
            (Question::IsSame, Observed::Nothing) => Verdict::Identical,
            (Question::IsSame, Observed::Equivalent) => Verdict::Equivalent,
            (Question::IsSame, Observed::WithinTolerance) => Verdict::WithinTolerance,
            (Question::IsSame, Observed::Rounding { .. }) => Verdict::Rounding,
            (Question::IsSame, Observed::Fault(_)) => Verdict::Diverged,
        })
    }

    pub fn is(&self, verdict: Verdict) -> bool {
        self.verdict() == Some(verdict)
    }

    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    /// The fault, or else where rounding began.
    pub fn finding(&self) -> Option<&Finding> {
        match &self.evidence.observed {
            Observed::Fault(finding) | Observed::Rounding { onset: finding, .. } => Some(finding),
            Observed::Nothing | Observed::Equivalent | Observed::WithinTolerance => None,
        }
    }

    /// Adds the class of the module that the finding names, and where the run's `code` has it.
    pub fn name_class(&mut self, code: &crate::log::Code) {
        if let Some(Finding { location, .. }) = self.finding_mut()
            && let Some(name) = location.in_run.as_ref().or(location.tensor.as_ref())
        {
            location.class = code.class_of(name);
            let is_output = location.phase == Some(crate::log::Phase::Forward);
            location.sources = if is_output { code.sources_of(name) } else { Vec::new() };
        }
    }

    /// A finding can be made more precise, but never taken back.
    pub fn finding_mut(&mut self) -> Option<&mut Finding> {
        match &mut self.evidence.observed {
            Observed::Fault(finding) | Observed::Rounding { onset: finding, .. } => Some(finding),
            Observed::Nothing | Observed::Equivalent | Observed::WithinTolerance => None,
        }
    }

    pub fn location(&self) -> Option<&Location> {
        self.finding().map(|finding| &finding.location)
    }

    /// The first gap that withholds a pass. After a fault there is none, since what follows a fault is moot.
    pub fn blocking_gap(&self) -> Option<&Gap> {
        let mut blocking = self.evidence.gaps.iter().filter(|gap| gap.withholds_pass());
        match self.evidence.observed {
            Observed::Fault(_) => None,
            _ => blocking.find(|gap| !self.failed() || **gap != Gap::StoppedForAnother),
        }
    }
}

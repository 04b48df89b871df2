//! Compares logs that are light, or that leave out steps on purpose.

use super::LiveComparison;
use crate::compare::CompareError;
use crate::log::{Sampling, Step, SumKind, Sums};
use crate::verdict::{Cause, Detail, Evidence, Finding, Gap, Location, Observed, Side};

pub struct Sampled {
    pub sides: [Sampling; 2],
    /// The latest step that both sides have.
    last_common: Option<u64>,
    /// Whether the first difference could not be sized.
    is_unsized: bool,
}

impl Sampled {
    pub fn new(sides: [Sampling; 2]) -> Self {
        Self { sides, last_common: None, is_unsized: false }
    }

    pub fn is_light(&self) -> bool {
        self.sides.iter().any(|side| side.light)
    }

    /// How far apart the common steps are.
    pub fn interval(&self) -> u64 {
        let [own, other] = self.sides.map(|side| side.interval());
        let (mut divisor, mut rest) = (own, other);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        (own / divisor).saturating_mul(other)
    }

    pub fn leaves_out(&self, side: Side, step: u64) -> bool {
        !self.sides[side as usize].has(step)
    }

    /// Takes the next common step, and returns the first of those that were left out just before it.
    pub fn advance(&mut self, step: u64) -> Option<u64> {
        let next = self.last_common.replace(step).map_or(1, |last| last.saturating_add(1));
        (next < step && Side::BOTH.iter().any(|&side| self.leaves_out(side, step - 1))).then_some(next)
    }

    /// Adds what such logs cannot tell. `allows_differences` says that a small one would have passed.
    pub fn finish(self, evidence: &mut Evidence, allows_differences: bool) {
        if let Observed::Fault(finding) = &evidence.observed
            && self.is_unsized
            && allows_differences
        {
            evidence.gaps.insert(0, Gap::TooThinToSize { step: finding.location.step });
            evidence.observed = Observed::Nothing;
        }
        let [old, new] = self.sides;
        let sides = [Some(old), (new != old).then_some(new)];
        evidence.gaps.extend(sides.into_iter().flatten().filter(|side| !side.is_full()).map(Gap::Sampled));
    }
}

impl LiveComparison {
    /// Nothing is known of how a difference grew in steps that were left out, so it cannot be called rounding.
    pub(super) fn note_unsized(&mut self, location: Location, first_left_out: Option<u64>) {
        if self.judge.divergence.is_none() {
            let cause = match location.detail {
                Detail::Sum(SumKind::Parameters | SumKind::Buffers, _) if location.step == 0 => {
                    Cause::OtherStart
                }
                Detail::Sum(SumKind::Inputs, _) => Cause::OtherData,
                Detail::Sum(SumKind::Settings, _) => Cause::OtherHyperparameter,
                _ => Cause::NotRecorded { first_left_out },
            };
            self.sampled.is_unsized = matches!(cause, Cause::NotRecorded { .. });
            self.judge.divergence = Some(Finding { location, cause });
        }
    }

    pub(super) fn compare_sums(&mut self, reference: &Step, run: &Step) -> anyhow::Result<()> {
        anyhow::ensure!(!self.judge.setup.is_across_layouts, CompareError::LightAcrossLayouts);
        let first_left_out = self.sampled.advance(run.number);
        if !self.options.steps.contains(run.number) {
            return Ok(());
        }
        let [old, new] = [reference, run].map(Sums::of);
        let mut kinds: Vec<_> = old.sums.keys().chain(new.sums.keys()).copied().collect();
        kinds.sort();
        kinds.retain(|kind| {
            let is_wanted = !self.options.only_parameters || *kind == SumKind::Parameters;
            is_wanted && !self.coverage.ignores(&kind.slot(&new).name)
        });
        let digests = |kind: &SumKind| [&old, &new].map(|side| side.sums.get(kind).map(|sum| sum.digest));
        let first = kinds.iter().find(|kind| digests(kind)[0] != digests(kind)[1]);
        if let Some(kind) = first {
            let norms = [&old, &new].map(|side| side.sums.get(kind).map_or(0.0, |sum| sum.norm.into()));
            let location = Location::new(
                run.number,
                self.judge.setup.rank,
                kind.slot(&new).phase,
                Detail::Sum(*kind, norms),
            );
            self.note_unsized(location, first_left_out);
        }
        let has_result = kinds.iter().any(|kind| !matches!(kind, SumKind::Inputs | SumKind::Settings));
        if !run.is_final() && self.count_step([reference, run], has_result, first.is_some()) {
            self.count_agreement(run.number, first.is_some());
        }
        Ok(())
    }
}

//! Adds up what `--check-sampler` has found in each step.

use serde::Serialize;

use crate::log::tokens::{SampledRows, SamplerCheck, TokenCount};
use crate::log::{Header, Number, Phase};
use crate::verdict::{Cause, Detail, Finding, Gap, Location, Names};

/// How well a sampler has agreed with its trainer.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SamplerTally {
    /// The steps in which rows were compared, and those in which the weights were too old for that.
    pub steps: u64,
    pub lagging_steps: u64,
    pub largest_lag: u64,
    pub weights_proved: u64,
    pub tokens: TokenCount,
    /// The absolute difference of the log-probabilities of sampled tokens.
    pub mean_mismatch: Option<Number>,
    pub largest_mismatch: Option<Number>,
    /// The module at which the rows' distance has risen most, in the step with the largest mismatch.
    pub arises_at: Option<String>,
    #[serde(skip)]
    mismatches: (u64, f64),
    #[serde(skip)]
    max_lag: u64,
    #[serde(skip)]
    unproved: Names,
    #[serde(skip)]
    doubt: Option<Gap>,
}

impl SamplerTally {
    /// `None` unless the run was recorded with `--check-sampler`.
    pub(super) fn of(header: &Header) -> Option<Self> {
        Some(Self { max_lag: header.config.get("check_sampler")?["max_lag"].as_u64()?, ..Self::default() })
    }

    pub(super) fn push(
        &mut self,
        step: u64,
        SamplerCheck { weights, rows }: &SamplerCheck,
    ) -> Option<Finding> {
        (self.largest_lag, self.weights_proved) = (self.largest_lag.max(weights.lag), weights.proved);
        weights.unproved.iter().for_each(|name| self.unproved.add(name));
        let at = |detail| Location::new(step, 0, Phase::State, detail);
        if let Some(stale) = &weights.stale {
            let location =
                Location { tensor: Some(stale.name.clone()), ..at(Detail::StaleWeight(stale.clone())) };
            return Some(Finding { location, cause: Cause::NotSynchronised });
        } else if weights.lag > self.max_lag {
            return Some(Finding { location: at(Detail::Lag(weights.lag)), cause: Cause::Lag(weights.lag) });
        }
        self.lagging_steps += u64::from(rows.is_none());
        self.push_rows(step, rows.as_ref()?)
    }

    fn push_rows(&mut self, step: u64, rows: &SampledRows) -> Option<Finding> {
        self.steps += 1;
        self.tokens.add(rows.count);
        let (number, sum, largest) = rows.mismatch;
        if number > 0 {
            self.mismatches = (self.mismatches.0.saturating_add(number), self.mismatches.1 + sum.0);
            self.mean_mismatch = Some(Number(self.mismatches.1 / self.mismatches.0 as f64));
            if self.largest_mismatch.is_none_or(|known| largest.0 > known.0) {
                (self.largest_mismatch, self.arises_at) = (Some(largest), rows.steepest.clone());
            }
        }
        if rows.lacking.is_some() {
            let detail = Detail::OtherTokens { counts: [rows.count.total; 2], token: rows.lacking };
            self.doubt.get_or_insert(Gap::TokensUnpaired(Location::new(step, 0, Phase::Data, detail).into()));
        }
        let difference = rows.difference.clone()?;
        let (is_certain, mut finding) = (difference.is_certain, Finding::from(difference));
        finding.location.step = step;
        if !is_certain {
            self.doubt.get_or_insert(Gap::SamplerUnverified(finding.location.clone().into()));
        }
        is_certain.then_some(finding)
    }

    pub(super) fn gaps(&self) -> impl Iterator<Item = Gap> {
        let idle = (self.tokens.paired == 0).then_some(Gap::NoSampler);
        let lagging = (self.lagging_steps > 0).then_some(Gap::LaggingSteps(self.lagging_steps));
        [self.doubt.clone(), idle, self.unproved.clone().into_gap(Gap::Unproved), lagging]
            .into_iter()
            .flatten()
    }
}

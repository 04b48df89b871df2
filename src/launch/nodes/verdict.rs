//! A node's verdict as the others get it: in words, since they lack the evidence.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::store::{Request, Store};
use crate::compare::{Agreement, Comparison};
use crate::log::Phase;
use crate::session::Judgement;
use crate::verdict::{
    self, Cause, CauseKind, Detail, Evidence, Finding, Gap, Location, Observed, Outcome, Question,
};

const KEY: &str = "verdict";

/// A step, a microbatch and a phase.
type Moment = (u64, u32, Option<Phase>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    /// Of the nodes' verdicts, the least stands: the gravest, the earliest, the surest, and that of the first node.
    order: (u8, Option<Moment>, bool, u32),
    report: Report,
    /// It is there if the ranks of all nodes were compared together.
    whole: Option<(u64, Option<[u64; 2]>, Option<Agreement>)>,
    host: Option<String>,
}

/// These fields of the JSON report.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Report {
    verdict: Option<verdict::Verdict>,
    passed: bool,
    first: Option<First>,
    cause: Option<Reason>,
    error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct First {
    step: u64,
    rank: Option<u32>,
    microbatch: Option<u32>,
    phase: Option<Phase>,
    group: Option<String>,
    tensor: Option<String>,
    element: Option<Vec<u64>>,
    bit: Option<u32>,
    relative_l2: Option<f64>,
    text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Reason {
    kind: CauseKind,
    text: String,
}

impl Verdict {
    /// `json` is the report on the `outcome`, and `node` the first rank of the node that has it.
    pub fn new(outcome: &Outcome, json: &str, is_sure: bool, node: u32) -> Result<Self> {
        let (gravity, moment) = outcome.gravity();
        Ok(Self {
            order: (gravity, moment, !is_sure, node),
            report: serde_json::from_str(json)?,
            whole: None,
            host: None,
        })
    }

    pub fn on_host(self, host: Option<String>) -> Self {
        Self { host, ..self }
    }

    pub fn of_all_ranks(self, comparison: &Comparison) -> Self {
        Self {
            whole: Some((comparison.steps_compared, comparison.identical_steps, comparison.agreement)),
            ..self
        }
    }

    /// Puts it into the store, unless one that stands before it is there.
    pub fn propose(&self, store: &mut dyn Store) -> Result<()> {
        let (own, mut known) = (serde_json::to_string(self)?, String::new());
        while known != own && (known.is_empty() || self.order < serde_json::from_str::<Self>(&known)?.order) {
            known = store.ask(Request::Swap(KEY, &known, &own))?.unwrap_or_default();
        }
        Ok(())
    }

    pub fn read(store: &mut dyn Store) -> Result<Option<Self>> {
        Ok(store.get(KEY)?.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// Makes it this node's verdict too.
    pub fn impose(self, judgement: &mut Judgement) {
        let Report { verdict, passed, first, cause, error } = self.report;
        let own = judgement.outcome().evidence().clone();
        let finding = first.zip(cause).map(|(first, Reason { kind, text })| Finding {
            location: first.into(),
            cause: Cause::Elsewhere(kind, text),
        });
        let place = |own: &Finding| (own.location.moment(), own.location.rank, own.location.tensor.clone());
        let observed = match (verdict, finding) {
            (_, Some(finding)) if matches!(&own.observed, Observed::Fault(own) if place(own) == place(&finding)) =>
            {
                return;
            }
            (Some(verdict::Verdict::Rounding), Some(onset)) => {
                Observed::Rounding { onset, is_allowed: passed }
            }
            (Some(verdict::Verdict::Diverged | verdict::Verdict::Faulty), Some(fault)) => {
                Observed::Fault(fault)
            }
            (Some(verdict::Verdict::Equivalent), _) => Observed::Equivalent,
            (Some(verdict::Verdict::WithinTolerance), _) => Observed::WithinTolerance,
            _ => Observed::Nothing,
        };
        let lacks_ranks = own.gaps.iter().any(|gap| matches!(gap, Gap::NeedsAllRanks { .. }));
        let failure = own.failure.or(error.map(|text| anyhow::anyhow!(text).into()));
        match (judgement, self.whole) {
            (Judgement::Compared(comparison), whole) if lacks_ranks => {
                let (steps_compared, identical_steps, agreement) = whole.unwrap_or_default();
                let gaps = vec![Gap::JudgedOnFirstNode];
                let outcome = Outcome::of(Evidence {
                    question: Question::IsSame,
                    examined: steps_compared,
                    observed,
                    gaps,
                    failure,
                });
                **comparison =
                    Comparison { steps_compared, identical_steps, agreement, ..Comparison::new(outcome) };
            }
            (judgement, _) => {
                let Observed::Fault(fault) = &observed else {
                    return judgement.outcome_mut().revise(|evidence| {
                        evidence.failure = failure;
                        if matches!(observed, Observed::Rounding { .. })
                            && !matches!(own.observed, Observed::Fault(_))
                        {
                            evidence.observed = observed;
                        }
                    });
                };
                if let Judgement::Checked(check) = judgement {
                    check.host = self.host;
                    check.last_healthy_step = check.last_healthy_step.min(fault.location.step.checked_sub(1));
                }
                judgement.outcome_mut().revise(|evidence| evidence.observed = observed);
            }
        }
    }
}

impl From<First> for Location {
    fn from(
        First { step, rank, microbatch, phase, group, tensor, element, bit, relative_l2, text }: First,
    ) -> Self {
        Self {
            microbatch,
            group,
            tensor,
            element,
            bit,
            relative_l2,
            is_rank_known: rank.is_some(),
            ..Self::new(step, rank.unwrap_or(0), phase, Detail::Elsewhere(text))
        }
    }
}

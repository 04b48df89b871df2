//! Brings tokens into the loop over steps: each training step's by itself, and all those of an inference together.

use crate::compare::evidence::{Item, PairedStep};
use crate::compare::judge::Court;
use crate::compare::tokens::{self, Sameness};
use crate::compare::{Comparison, Options};
use crate::log::tokens::{TokenCount, Tokens};
use crate::log::{Header, Phase, Role, Step};
use crate::verdict::{self, Coverage, Finding, Gap, Location, Side};

/// An inference keeps as many rows as so many steps do, however long it is.
const POOLED_STEPS: usize = 64;

pub struct ByToken {
    /// Each side's calls so far. It is there for an inference.
    pool: Option<[Tokens; 2]>,
    /// The first step in which the two sides' calls do not line up.
    pooled_from: Option<u64>,
    /// Whether `--num-steps` has ended the reference, which says nothing of the number of the run's calls.
    pub is_cut_short: bool,
    count: Option<TokenCount>,
    gaps: Vec<Gap>,
}

impl ByToken {
    /// `None` unless both sides have tokens.
    pub fn new(headers @ [reference, _]: [&Header; 2]) -> Option<Self> {
        let is_inference = headers.iter().all(|header| header.is_inference_by_token());
        headers.iter().all(|header| header.is_by_token()).then(|| Self {
            pool: is_inference.then(Default::default),
            pooled_from: None,
            is_cut_short: is_inference && reference.config.get("num_steps").is_some_and(|own| !own.is_null()),
            count: None,
            gaps: Vec::new(),
        })
    }

    pub fn is_pooled(&self) -> bool {
        self.pooled_from.is_some()
    }

    /// Takes a step of the run, and the reference's next. Returns whether only the pool can judge it.
    pub fn pool_run(&mut self, run: &[Step], reference: Option<&[Step]>) -> bool {
        self.pool(Side::Run, run);
        if let Some(reference) = reference.filter(|_| self.pool.is_some() && run[0].tokens.is_some())
            && (reference.len().max(run.len()) > 1 || tokens::needs_rows([&reference[0], &run[0]]))
        {
            self.pooled_from.get_or_insert(reference[0].number);
        }
        self.is_pooled()
    }

    pub fn pool(&mut self, side: Side, ranks: &[Step]) {
        if let Some((pool, tokens)) = self.pool.as_mut().zip(tokens::of_ranks(ranks)) {
            pool[side as usize].add(&tokens, POOLED_STEPS);
        }
    }

    /// What a script adds belongs to a call, and so has no partner in a pool.
    pub fn list_added(step: &Step, coverage: &mut Coverage) {
        for slot in step.layout.slots.iter().filter(|slot| slot.role == Role::Custom) {
            if !coverage.ignores_slot(slot) {
                coverage.add_lone_name(Side::Reference, verdict::Item::Tensor, &slot.name);
            }
        }
    }

    /// Adds to a step what its tokens show, before the `court` rules on it.
    pub fn examine(&mut self, step: &mut PairedStep, court: &Court, options: &Options) {
        let [Some(old), Some(new)] = step.logged.map(tokens::of_ranks) else { return };
        if !step.is_forward_unseen && !step.differs() {
            return;
        }
        let compared = tokens::compare([&old, &new], court.limits_of_rows(), options);
        step.first_by_token = compared.difference.clone().filter(|own| own.is_certain).map(Finding::from);
        if !step.is_forward_unseen {
            return;
        }
        self.count.get_or_insert_default().add(compared.count);
        let fault = match compared.sameness {
            Sameness::Same => step.first_by_token.clone().filter(|_| court.has_same_weights()),
            _ => Some(compared.other_data(step.number)),
        };
        let fault = fault.map(|own| Finding {
            location: Location { is_rank_known: step.logged[1].len() == 1, ..own.location },
            ..own
        });
        let is_given = |item: &&Item| item.slot().is_none_or(|slot| slot.phase < Phase::Data);
        let place = step.items.iter().take_while(is_given).count();
        step.items.splice(place..place, fault.map(|fault| Item::Fault(fault.into())));
    }

    /// Has the `court` rule on the pool, once both sides have ended. The reference has had so many `steps` in it.
    pub fn judge_pool(&mut self, steps: u64, court: &mut Court, options: &Options) {
        let Some(([old, new], from)) = self.pool.as_ref().zip(self.pooled_from) else { return };
        let compared = tokens::compare([old, new], court.limits_of_rows(), options);
        self.count = Some(compared.count);
        match compared.sameness {
            _ if compared.difference.is_some() => {}
            Sameness::Same if compared.count.paired > 0 => {}
            Sameness::More if compared.count.paired > 0 => self.gaps.push(Gap::MoreTokens),
            Sameness::Other(_) => return court.rule_on_pool(from, steps, Err(compared.other_data(from))),
            _ => self.gaps.push(Gap::TokensUnpaired(compared.other_data(from).location.into())),
        }
        self.gaps.extend(compared.without_rows.clone().into_gap(Gap::WithoutRows));
        let flips = compared.count.flipped_routes;
        self.gaps.extend((flips > 0).then_some(Gap::FlippedRoutes(flips)));
        court.rule_on_pool(from, steps, Ok(&compared));
    }

    pub fn report(self, comparison: &mut Comparison) -> Vec<Gap> {
        comparison.tokens = self.count;
        self.gaps.into_iter().chain(self.count.map(|_| Gap::ByToken)).collect()
    }
}

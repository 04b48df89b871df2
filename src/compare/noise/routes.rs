//! Follows the experts of a mixture. Rounding can send a token to another one, which changes even shapes.

use std::collections::{HashMap, HashSet};

use super::COARSE;
use crate::compare::differences::Difference;
use crate::compare::setup::Setup;
use crate::log::{Phase, Role, Slot, Step};

/// So few tokens may all have flipped to another expert.
const FEW_TOKENS: u64 = 4;

#[derive(Default)]
pub struct Routes {
    /// The names of experts' outputs, less their digits. Experts are siblings with different numbers of rows.
    families: HashSet<String>,
    /// Each side's rows in this step, by the name of the output.
    tokens: HashMap<String, [u64; 2]>,
    /// Experts that got no token on one side. That side has skipped an update, and never catches up.
    starved: HashSet<String>,
    has_routers: bool,
    is_coarse: bool,
    /// Whether a shape or an index has shown a flip.
    has_flipped: bool,
    has_flipped_before: bool,
    /// The tokens of one microbatch.
    batch_tokens: f64,
}

impl Routes {
    /// `epsilon` is that of the coarsest tensor that has differed.
    pub fn see(&mut self, setup: &Setup, steps: [&Step; 2], differences: &[Difference], epsilon: f64) {
        let has_other_shapes =
            differences.iter().any(|difference| matches!(difference, Difference::Form { .. }));
        let has_other_indices = differences.iter().any(|difference| {
            difference
                .slot()
                .is_some_and(|slot| slot.role == Role::Activation && slot.dtype.epsilon().is_none())
        });
        if setup.has_discrete_choices || has_other_shapes || !self.families.is_empty() {
            self.count_tokens(steps);
        }
        self.has_routers |= setup.has_routers || has_other_indices || !self.families.is_empty();
        self.has_flipped_before = self.has_flipped;
        self.has_flipped |= has_other_indices || self.tokens.values().any(|[old, new]| old != new);
        self.is_coarse = epsilon > COARSE;
        let rows = outputs(steps[0])
            .map(|(_, shape)| shape[..shape.len() - 1].iter().map(|&size| size as f64).product());
        self.batch_tokens = rows.take(3).fold(1.0, f64::max);
    }

    fn count_tokens(&mut self, steps: [&Step; 2]) {
        let family = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
        let mut rows_of = HashMap::new();
        for (slot, shape) in outputs(steps[0]).filter(|(_, shape)| shape.len() == 2) {
            if *rows_of.entry((family(&slot.name), slot.microbatch, shape[1])).or_insert(shape[0]) != shape[0]
            {
                self.families.insert(family(&slot.name));
            }
        }
        self.tokens.clear();
        for (side, step) in steps.into_iter().enumerate().filter(|_| !self.families.is_empty()) {
            for (slot, shape) in outputs(step).filter(|(slot, _)| self.families.contains(&family(&slot.name)))
            {
                let rows = &mut self.tokens.entry(slot.name.clone()).or_default()[side];
                *rows = rows.saturating_add(shape[0]);
            }
        }
        // Once routes have flipped in 16 bits, tokens that are alike go together.
        let few =
            FEW_TOKENS.max(if self.has_flipped && self.is_coarse { self.batch_tokens as u64 / 8 } else { 0 });
        let is_starved = |[old, new]: [u64; 2]| old.min(new) == 0 && (1..=few).contains(&old.max(new));
        let starved = self.tokens.iter().filter(|(_, rows)| is_starved(**rows));
        self.starved.extend(starved.map(|(name, _)| name.clone()));
    }

    /// Whether a flip has shown, or is likely in every step.
    pub fn may_have_flipped(&self) -> bool {
        self.has_routers && (self.has_flipped || self.is_coarse)
    }

    /// Whether experts may hold their tokens in other rows, which leaves the sketch of a whole role no meaning.
    pub fn has_shifted_rows(&self) -> bool {
        self.may_have_flipped() && !self.families.is_empty()
    }

    /// How far flipped routes can move a role, where the routers' inputs are this `distance` apart.
    ///
    /// One flip replaces a token's part. Where there are many, their share is about the distance.
    pub fn allowance(&self, distance: f64) -> f64 {
        let of_flips = (4.0 / self.batch_tokens.sqrt()).max(5.0 * distance.sqrt());
        match self.has_routers {
            false => 0.0,
            true if self.has_flipped => of_flips,
            true => of_flips.min(super::distances::rare_flip(distance)),
        }
    }

    /// How many tokens decide an expert's or a router's tensor. Tokens that are alike flip together, and count less.
    pub fn tokens_of(&self, slot: &Slot) -> Option<f64> {
        let of_expert = paths(slot).find_map(|path| self.tokens.get(path)).map(|&[old, new]| {
            let [fewer, more] = [old.min(new), old.max(new)].map(|rows| rows as f64);
            fewer.min((2.0 * fewer / (more - fewer).max(1e-9)).powi(2))
        });
        let is_router = slot.group == "router" && slot.phase >= Phase::Backward;
        of_expert.or(is_router.then_some(self.batch_tokens)).filter(|_| self.may_have_flipped())
    }

    pub fn is_starved(&self, slot: &Slot) -> bool {
        !self.starved.is_empty() && paths(slot).any(|path| self.starved.contains(path))
    }

    pub fn excuses(&self, difference: &Difference) -> bool {
        match difference {
            _ if difference.slot().is_some_and(|slot| self.is_starved(slot)) => true,
            Difference::Form { slot, forms: [(old_dtype, old), (new_dtype, new)] } => {
                let is_near = |(&old, &new): (&u64, &u64)| {
                    let most = old.max(new) as f64;
                    old.abs_diff(new) as f64
                        <= 3.0 * most.sqrt() + if self.is_coarse { most / 4.0 } else { most / 20.0 }
                };
                slot.phase > Phase::Rng
                    && self.tokens_of(slot).is_some()
                    && (old_dtype, old.get(1..)) == (new_dtype, new.get(1..))
                    && (self.has_flipped_before || old.first().zip(new.first()).is_some_and(is_near))
            }
            _ => false,
        }
    }
}

/// The activations that have rows and columns.
fn outputs(step: &Step) -> impl Iterator<Item = (&Slot, &Vec<u64>)> {
    step.layout
        .slots
        .iter()
        .zip(step.shapes.iter())
        .filter(|(slot, shape)| slot.role == Role::Activation && shape.len() > 1)
}

/// `a.b.c`, `a.b` and `a`.
fn paths(slot: &Slot) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(slot.name.as_str()), |path| Some(path.rsplit_once('.')?.0))
}

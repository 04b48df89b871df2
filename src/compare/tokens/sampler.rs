//! Holds the rows of a sampler to those of the trainer that has learnt from its tokens.

use super::{Limits, Profile, count, first_of, pair};
use crate::compare::Options;
use crate::log::Number;
use crate::log::tokens::{Group, SampledRows, Table, Tokens};

/// The share of the trainer's kept tokens that the sampler has had too, by their ids.
pub fn share_sampled(trainer: &Tokens, sampler: &Tokens) -> f64 {
    let is_real =
        |id: u32| sampler.ends.covers(id) && trainer.padding.is_none_or(|(padding, _)| id != padding);
    let (mut all, mut found) = (0, 0);
    for (rank, Group { rows, .. }) in trainer.ends.groups.iter().filter(|(rank, _)| is_real(**rank as u32)) {
        let own = rows.iter().filter(|row| !row.is_last()).count();
        all += own;
        found += own.min(sampler.ends.groups.get(rank).map_or(0, |group| group.rows.len()));
    }
    found as f64 / all.max(1) as f64
}

/// `of_products` is the ε of a matrix product, where that is coarser than its dtype's.
pub fn hold_sampler(sides @ [trainer, _]: [&Tokens; 2], of_products: f64, options: &Options) -> SampledRows {
    let epsilon = sides.into_iter().map(|side| epsilon_of(&side.modules)).fold(of_products, f64::max);
    let limits = if epsilon > f64::EPSILON { Limits::of_dtype(epsilon) } else { Limits::WIDENED };
    let pairings @ [modules, ends, _] = &pair(sides, limits, options, |_| true);
    let profiles = Profile::of_each(pairings, limits);
    let mismatches = modules.pairs.iter().filter(|pair| !pair.rows[0].is_last()).filter_map(|pair| {
        let [trained, sampled] = pair.rows.map(|row| &row.next);
        let (id, own) = trained.first()?;
        Some(f64::from((sampled.iter().find(|(other, _)| other == id)?.1 - own).abs()))
    });
    let (number, sum, largest) = mismatches
        .fold((0, 0.0, 0.0f64), |(number, sum, largest), own| (number + 1, sum + own, largest.max(own)));
    let lacking = modules.lone[0].iter().chain(&ends.lone[0]).next().map(|row| row.token);
    SampledRows {
        count: count(trainer, pairings, &profiles),
        difference: first_of(&profiles[..2]).filter(|_| lacking.is_none()),
        lacking,
        mismatch: (number, Number(sum), Number(largest)),
        steepest: profiles[0].steepest.clone(),
    }
}

/// That of the dtype in which the model computes. One coarse output among many is a fault, and no yardstick.
fn epsilon_of(table: &Table) -> f64 {
    let mut all: Vec<_> = table.outputs.iter().filter_map(|output| output.dtype.epsilon()).collect();
    super::pairing::quantile(&mut all, 0.75)
}

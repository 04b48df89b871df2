//! Pairs hyperparameters by the parameters that they govern, and not by the position of their group.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use super::flat::settings_of;
use super::ranks::{rank_in, without_rank};
use super::weights::Weights;
use crate::log::{Header, Step};

/// These belong to a whole optimizer.
const OF_NO_GROUP: [&str; 3] = ["loss_scale", "skipped_for_overflow", WRAPPER];
const WRAPPER: &str = "wrapper.";
const ONLY_GROUP: &str = "*";

/// For each pair of groups that share a parameter: each side's rank, and the form of its settings' names.
#[derive(Default)]
pub struct Governors(BTreeSet<[(String, usize); 2]>);

impl Governors {
    pub fn new(headers: &[Vec<Header>; 2], pairing: &Weights) -> Self {
        let groups = headers.each_ref().map(|ranks| {
            let mut groups = HashMap::<_, Vec<_>>::new();
            for (rank, header) in ranks.iter().enumerate() {
                for group in &header.parameter_groups {
                    for name in &group.parameters {
                        let holders = groups.entry(name.as_str()).or_default();
                        if holders.iter().all(|(_, known)| *known != rank) {
                            holders.push((group.settings.clone(), rank));
                        }
                    }
                }
            }
            groups
        });
        let governors = |side: usize, names: &[String]| -> Vec<(String, usize)> {
            if groups[side].is_empty() {
                return vec![(ONLY_GROUP.into(), 0)];
            }
            names
                .iter()
                .filter_map(|name| {
                    Some((rank_in(name), groups[side].get(uncut(&without_rank(name)).as_str())?))
                })
                .flat_map(|(own, holders)| {
                    holders.iter().filter(move |(_, rank)| own.is_none_or(|own| own == *rank))
                })
                .cloned()
                .collect()
        };
        let mut pairs = BTreeSet::new();
        for pair in &pairing.pairs {
            // Each rank of the run updates its own shard, and the reference's first holder speaks for its others.
            let old = governors(0, &pair.reference);
            for old in old.iter().filter(|(_, rank)| *rank == old[0].1) {
                pairs.extend(governors(1, &pair.run).into_iter().map(|new| [old.clone(), new]));
            }
        }
        Self(pairs)
    }

    /// Each side's hyperparameters, under the reference's names.
    pub fn settings<'a>(&self, steps: [&'a [Step]; 2]) -> [Vec<(Cow<'a, str>, &'a str)>; 2] {
        let all = |side: usize, rank: usize| steps[side].get(rank).into_iter().flat_map(settings_of);
        let is_of_group = |name: &str| !OF_NO_GROUP.iter().any(|own| name.contains(own));
        let governed = |side: usize, (form, rank): &(String, usize)| -> Vec<_> {
            let (before, after) = form.split_once('*').unwrap_or_default();
            let bare = |name: &str| {
                Some(name.strip_prefix(before)?.strip_suffix(after)?.to_owned())
                    .filter(|bare| !bare.contains(['.', '[']))
            };
            all(side, *rank)
                .filter(|(name, _)| is_of_group(name))
                .filter_map(|(name, value)| Some((bare(&name)?, value)))
                .collect()
        };
        // Another optimizer may have its turn, whose groups the header does not list.
        let is_listed = |side: usize| {
            let listed: usize = self
                .0
                .iter()
                .map(|pair| &pair[side])
                .filter(|(_, rank)| *rank == 0)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .map(|own| governed(side, own).len())
                .sum();
            listed >= all(side, 0).filter(|(name, _)| is_of_group(name)).count()
        };
        if !is_listed(0) || !is_listed(1) {
            return [0, 1].map(|side| all(side, 0).collect());
        }
        // What a wrapper hands on to its optimizer is compared there.
        let are_both_wrapped = (0..2).all(|side| all(side, 0).any(|(name, _)| name.contains(WRAPPER)));
        let is_kept = |name: &str| !is_of_group(name) && (are_both_wrapped || !name.contains(WRAPPER));
        let mut settings =
            [0, 1].map(|side| all(side, 0).filter(|(name, _)| is_kept(name)).collect::<Vec<_>>());
        let mut repeats = HashMap::<(&str, usize), usize>::new();
        for pair in &self.0 {
            let repeat = repeats.entry((&pair[0].0, pair[1].1)).or_default();
            let rank = if pair[1].1 > 0 { format!("@{}", pair[1].1) } else { String::new() };
            let name = |bare: &str| pair[0].0.replacen('*', bare, 1) + &"'".repeat(*repeat) + &rank;
            for (side, settings) in settings.iter_mut().enumerate() {
                settings.extend(
                    governed(side, &pair[side]).into_iter().map(|(bare, value)| (name(&bare).into(), value)),
                );
            }
            *repeat += 1;
        }
        settings
    }
}

/// `qkv.weight` for `qkv[0:16].weight`, which is how a recorder names what it has cut for a reference.
fn uncut(name: &str) -> String {
    name.split_once('[')
        .zip(name.rsplit_once("]."))
        .map_or(name.into(), |((module, _), (_, leaf))| format!("{module}.{leaf}"))
}

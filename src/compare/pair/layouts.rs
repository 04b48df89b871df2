//! Makes one step of each side's ranks, for runs that are sharded otherwise. `docs/layouts.md` says how.

use super::flat::Flat;
use super::ranks::Ranks;
use super::replicas::{self, Holder};
use super::samples::{self, Sameness};
use crate::compare::CompareError;
use crate::log::{Header, Step};
use crate::verdict::{Coverage, Finding, Gap, Item, Names, Side};

pub struct Layouts {
    ranks: [Ranks; 2],
    uncovered: Names,
    /// What differs between the run's ranks, and was compared on the first.
    unlike: Names,
    /// The run's ranks in the step before.
    latest: Vec<Step>,
    /// Whether some steps were known to have the same samples, and whether some were not.
    samples: [bool; 2],
}

impl Layouts {
    pub fn new(headers: &[Vec<Header>; 2], steps: [&[Step]; 2]) -> Self {
        Self {
            ranks: [0, 1].map(|side| Ranks::new(&headers[side], steps[side], steps[1 - side])),
            uncovered: Names::default(),
            unlike: Names::default(),
            latest: Vec::new(),
            samples: [false; 2],
        }
    }

    /// One side's whole tensors, with no check of them.
    pub fn whole<'a>(&self, side: usize, ranks: &'a [Step]) -> Flat<'a> {
        self.ranks[side].merge(ranks, |_| true).flat
    }

    /// Both sides' whole tensors, and what is at fault whatever those hold.
    pub fn merge<'a>(
        &mut self,
        steps: [&'a [Step]; 2],
        coverage: &mut Coverage,
    ) -> Result<([Flat<'a>; 2], Option<Finding>), CompareError> {
        let number = steps[0][0].number;
        let mut merged =
            [0, 1].map(|side| self.ranks[side].merge(steps[side], |name| coverage.ignores(name)));
        let name_of =
            |side: usize, holders: &[Holder]| &steps[side][holders[0].0].layout.slots[holders[0].1].name;
        if let Some(holders) = &merged[0].unlike_replicas {
            return Err(CompareError::FaultyReference { tensor: name_of(0, holders).clone(), step: number });
        }
        let mut fault = merged[1].unlike_replicas.as_ref().map(|holders| {
            let in_reference =
                merged[0].flat.tensors.iter().find(|tensor| tensor.slot.name == *name_of(1, holders));
            replicas::of_replicas(steps[1], holders, in_reference.and_then(|tensor| tensor.tag))
        });
        for holders in &merged[1].unlike_others {
            self.unlike.add(name_of(1, holders));
            fault = fault.or_else(|| replicas::after_last_step(steps[1], &self.latest, holders));
        }
        self.latest = steps[1].into();

        let terms: Vec<_> = merged.iter().flat_map(|side| side.terms.clone()).collect();
        let uncovered: Vec<_> = merged.iter().flat_map(|side| side.uncovered.clone()).collect();
        terms.iter().for_each(|name| coverage.add_lone_name(Side::Reference, Item::Term, name));
        uncovered.iter().filter(|name| !coverage.ignores(name)).for_each(|name| self.uncovered.add(name));
        for side in &mut merged {
            side.flat.tensors.retain(|tensor| {
                !terms.contains(&tensor.slot.name) && !uncovered.contains(&tensor.slot.name)
            });
        }
        if number > 0 && !steps[0][0].is_final() && steps.iter().any(|ranks| ranks[0].tokens.is_none()) {
            let sameness = samples::compare(steps);
            self.samples[usize::from(sameness != Sameness::Same)] = true;
            if matches!(&sameness, Sameness::Other(input) if !sameness.may_be_rounding(&steps[0][0]) && !coverage.ignores(input))
            {
                fault = sameness.finding(number);
            }
        }
        Ok((merged.map(|side| side.flat), fault))
    }

    /// Whether every step is known to have had the same samples.
    pub fn has_same_samples(&self) -> bool {
        self.samples == [true, false]
    }

    pub fn gaps(self) -> impl Iterator<Item = Gap> {
        let (uncovered, unlike) =
            (self.uncovered.into_gap(Gap::ShardsMissing), self.unlike.into_gap(Gap::UnlikeOnRanks));
        [uncovered, Some(Gap::PassesOfRanks), unlike, self.samples[1].then_some(Gap::Samples)]
            .into_iter()
            .flatten()
    }
}

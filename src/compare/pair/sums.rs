//! Pairs the sums of a light log, which has no single tensors.

use crate::compare::evidence::Item;
use crate::log::{Step, SumKind, Sums};
use crate::verdict::Coverage;

/// The sums that differ, and whether any sum is of something that training computed.
pub fn pair<'a>(steps: [&Step; 2], only_parameters: bool, coverage: &mut Coverage) -> (Vec<Item<'a>>, bool) {
    let sides = steps.map(Sums::of);
    let mut kinds: std::collections::BTreeSet<_> =
        sides.iter().flat_map(|side| side.sums.keys()).copied().collect();
    kinds.retain(|kind| {
        (!only_parameters || *kind == SumKind::Parameters) && !coverage.ignores(&kind.slot(&sides[1]).name)
    });
    let difference = |kind: &SumKind| {
        let sums = sides.each_ref().map(|side| side.sums.get(kind));
        let [old, new] = sums.map(|sum| sum.map(|sum| sum.digest));
        (old != new).then(|| {
            Item::Sum(
                *kind,
                kind.slot(&sides[1]).phase,
                sums.map(|sum| sum.map_or(0.0, |sum| sum.norm.into())),
            )
        })
    };
    let has_result = kinds.iter().any(|kind| !matches!(kind, SumKind::Inputs | SumKind::Settings));
    (kinds.iter().filter_map(difference).collect(), has_result)
}

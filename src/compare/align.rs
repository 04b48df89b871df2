//! Pairs the tensors of two steps, and puts them in one order of execution.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use similar::{Algorithm, DiffTag, capture_diff_slices};

use crate::log::{Layout, Phase, Role, Shape, Slot, Step};
use crate::verdict::Side;

/// One thing to compare. The numbers are indices of slots or settings, and the reference's comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    Both(usize, usize),
    Missing(usize),
    Extra(usize),
    Setting(Option<usize>, Option<usize>),
}

pub struct Alignment {
    layouts: [Arc<Layout>; 2],
    /// What is to be compared.
    pub items: Vec<Item>,
    /// Pairs that the user left out. They still count in their role's fingerprint.
    pub ignored: Vec<(usize, usize)>,
    /// Slots that the other side could not have recorded.
    pub unseen: Vec<(Side, usize)>,
    /// For each role of the reference, the run's role that has the very same tensors.
    pub role_pairs: Vec<Option<usize>>,
    /// Whether any pair is something that training computed, and was not given.
    pub has_result: bool,
    /// The two numbers of microbatches, if the splits differ.
    pub splits: Option<[u32; 2]>,
    /// The ε of the coarsest floating-point type that the step computed in.
    pub epsilon: Option<f64>,
    /// Whether both sides have the same tensors and hyperparameters, in the same order.
    pub is_one_to_one: bool,
    /// The last two lists that were found equal. Steps share theirs until a shape changes.
    equal_shapes: Cell<Option<[Arc<Vec<Shape>>; 2]>>,
}

type Key<'a> = (Phase, Option<u32>, &'a Role, &'a str);

impl Alignment {
    /// The slots that both sides have and that are to be compared.
    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        self.items.iter().filter_map(|item| match *item {
            Item::Both(reference, run) => Some((reference, run)),
            _ => None,
        })
    }

    pub fn have_equal_shapes(&self, reference: &Step, run: &Step) -> bool {
        let shapes = [&reference.shapes, &run.shapes];
        let known =
            self.equal_shapes.take().filter(|known| known.iter().zip(shapes).all(|(a, b)| Arc::ptr_eq(a, b)));
        let equal = known.or_else(|| (shapes[0] == shapes[1]).then(|| shapes.map(Arc::clone)));
        let are_equal = equal.is_some();
        self.equal_shapes.set(equal);
        are_equal
    }

    pub fn is_for(&self, reference: &Arc<Layout>, run: &Arc<Layout>, is_split: bool) -> bool {
        self.splits.is_some() == is_split
            && Arc::ptr_eq(&self.layouts[0], reference)
            && Arc::ptr_eq(&self.layouts[1], run)
    }

    pub fn new(reference: &Arc<Layout>, run: &Arc<Layout>, is_split: bool) -> Self {
        let counts = [reference.microbatch_count(), run.microbatch_count()];
        let splits = is_split.then_some(counts);
        let mut items = merge(&keys(reference, splits.is_some()), &keys(run, splits.is_some()));
        let role_pairs = pair_roles(reference, run, &items);

        let phase = |item: &Item| match *item {
            Item::Both(slot, _) | Item::Missing(slot) => reference.slots[slot].phase,
            Item::Extra(slot) => run.slots[slot].phase,
            Item::Setting(..) => Phase::Optimizer,
        };
        let optimizer_start =
            items.iter().position(|item| phase(item) >= Phase::Optimizer).unwrap_or(items.len());
        items.splice(optimizer_start..optimizer_start, pair_settings(reference, run));

        // A teacher's running statistics follow from this step's data, and feed its forward pass.
        let follows_data = |item: &Item| {
            let Item::Both(slot, _) = *item else { return false };
            matches!(reference.slots[slot].role, Role::Companion { buffers: true, .. })
        };
        let forward_start = items.iter().position(|item| phase(item) >= Phase::Forward).unwrap_or(0);
        items[..forward_start].sort_by_key(follows_data);

        let computed = reference
            .slots
            .iter()
            .filter(|slot| matches!(slot.role, Role::Activation | Role::Gradient | Role::Parameter));
        let epsilon = computed.filter_map(|slot| slot.dtype.epsilon()).reduce(f64::max);
        let mut alignment = Self {
            equal_shapes: Cell::default(),
            layouts: [reference.clone(), run.clone()],
            items,
            ignored: Vec::new(),
            unseen: Vec::new(),
            role_pairs,
            has_result: false,
            splits,
            epsilon,
            is_one_to_one: (&reference.slots, &reference.settings) == (&run.slots, &run.settings),
        };
        alignment.find_result();
        alignment
    }

    /// Replicas share their parameters, and nothing else.
    pub fn keep_only_parameters(&mut self) {
        let slots = &self.layouts[0].slots;
        self.items.retain(|item| matches!(*item, Item::Both(slot, _) if slots[slot].role == Role::Parameter));
        self.find_result();
    }

    /// Drops what the run has only because it was recorded by a later version than a reference of format 1.
    /// Returns whether there was any.
    ///
    /// That version saw nothing inside an optimizer's wrapper, and no gradient that a hook took away.
    pub fn leave_out_newer(&mut self) -> bool {
        let ([reference, run], count) = (&self.layouts, self.items.len());
        let lacks = |role: &Role| reference.slots.iter().all(|slot| slot.role != *role);
        let lacks_gradients = lacks(&Role::Gradient);
        let lacks_state = reference.slots.iter().all(|slot| !matches!(slot.role, Role::State { .. }));
        self.items.retain(|&item| match item {
            Item::Extra(slot) => match &run.slots[slot].role {
                Role::Gradient => !lacks_gradients,
                Role::State { .. } => !lacks_state,
                role => !role.is_untrained(),
            },
            Item::Setting(None, Some(setting)) => {
                !reference.settings.is_empty() && run.settings[setting] != "loss_scale"
            }
            _ => true,
        });
        self.items.len() < count
    }

    /// Drops the items whose names the user has left out.
    pub fn leave_out(&mut self, mut is_ignored: impl FnMut(&str) -> bool) {
        let [reference, run] = &self.layouts;
        self.items.retain(|&item| {
            let is_kept = !is_ignored(match item {
                Item::Both(slot, _) | Item::Missing(slot) => &reference.slots[slot].name,
                Item::Extra(slot) => &run.slots[slot].name,
                Item::Setting(Some(setting), _) => &reference.settings[setting],
                Item::Setting(None, setting) => &run.settings[setting.unwrap_or_default()],
            });
            if let (false, Item::Both(reference, run)) = (is_kept, item) {
                self.ignored.push((reference, run));
            }
            is_kept
        });
        self.find_result();
    }

    /// Across splits the forward passes are not compared, so only what follows from their gradients counts.
    fn find_result(&mut self) {
        let is_result = |role: &Role| match role {
            Role::Input | Role::Generator | Role::Frozen | Role::Companion { .. } => false,
            Role::Gradient | Role::ReceivedGradient | Role::Parameter | Role::State { .. } => true,
            _ => self.splits.is_none(),
        };
        let has_result = self.pairs().any(|(slot, _)| is_result(&self.layouts[0].slots[slot].role));
        self.has_result = has_result;
    }
}

/// The slots that can be compared. Across splits, that is what does not depend on the split.
fn keys(layout: &Layout, across_splits: bool) -> Vec<(Key<'_>, usize)> {
    let last = layout.microbatch_count().checked_sub(1);
    let survives_split = |slot: &Slot| match slot.role {
        Role::Generator => slot.microbatch.unwrap_or(0) == 0,
        Role::Gradient => slot.microbatch == last,
        _ => slot.microbatch.is_none(),
    };
    let slots = layout.slots.iter().zip(0..);
    if across_splits {
        let survivors = slots.filter(|(slot, _)| survives_split(slot));
        survivors.map(|(slot, index)| ((slot.phase, None, &slot.role, slot.name.as_str()), index)).collect()
    } else {
        slots.map(|(slot, index)| (slot.identity(), index)).collect()
    }
}

/// The reference's order, with the run's extra tensors where a diff puts them. A tensor that only
/// moved, as under recomputation, is no difference.
fn merge<'a>(reference: &[(Key<'a>, usize)], run: &[(Key<'a>, usize)]) -> Vec<Item> {
    let mut ids = HashMap::new();
    let [reference_ids, run_ids] = [reference, run].map(|side| {
        let id_of = |(key, _): &(Key<'a>, usize)| {
            let next = ids.len();
            *ids.entry(*key).or_insert(next)
        };
        side.iter().map(id_of).collect::<Vec<_>>()
    });
    let in_run: HashMap<usize, usize> = run_ids.iter().zip(run).map(|(&id, &(_, slot))| (id, slot)).collect();
    let known_to_reference = reference_ids.iter().max().map_or(0, |last| last + 1);
    let from_reference = |index: usize| match in_run.get(&reference_ids[index]) {
        Some(&run_slot) => Item::Both(reference[index].1, run_slot),
        None => Item::Missing(reference[index].1),
    };
    if run_ids.iter().all(|&id| id < known_to_reference) {
        return (0..reference.len()).map(from_reference).collect();
    }

    let mut items = Vec::new();
    for operation in capture_diff_slices(Algorithm::Patience, &reference_ids, &run_ids) {
        let (tag, reference_range, run_range) = operation.as_tag_tuple();
        items.extend(reference_range.map(from_reference));
        if tag != DiffTag::Equal {
            let extra = run_range.filter(|&index| run_ids[index] >= known_to_reference);
            items.extend(extra.map(|index| Item::Extra(run[index].1)));
        }
    }
    items
}

fn pair_roles(reference: &Layout, run: &Layout, items: &[Item]) -> Vec<Option<usize>> {
    let mut partners = vec![(0, 0); reference.roles.len()];
    for item in items {
        if let Item::Both(reference_slot, run_slot) = *item {
            let (run_role, matched) = &mut partners[reference.role_of[reference_slot]];
            (*run_role, *matched) = (run.role_of[run_slot], *matched + 1);
        }
    }
    let is_whole = |members: &[usize], run_role: usize, matched| {
        members.len() == matched && run.roles[run_role].len() == matched
    };
    let pairs = reference.roles.iter().zip(partners);
    pairs
        .map(|(members, (run_role, matched))| is_whole(members, run_role, matched).then_some(run_role))
        .collect()
}

fn pair_settings(reference: &Layout, run: &Layout) -> Vec<Item> {
    let mut in_run: HashMap<&String, usize> = run.settings.iter().zip(0..).collect();
    let mut items: Vec<_> = reference
        .settings
        .iter()
        .zip(0..)
        .map(|(name, index)| Item::Setting(Some(index), in_run.remove(name)))
        .collect();
    items.extend(
        run.settings
            .iter()
            .filter_map(|name| in_run.get(name))
            .map(|&index| Item::Setting(None, Some(index))),
    );
    items
}

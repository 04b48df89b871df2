//! Lists what differs within one step, in the order of execution, without judging it.

use super::align::{Alignment, Item};
use crate::fingerprint::{ChangedWord, Distance, Fingerprint, Values, locate};
use crate::log::{Role, Slot, Step, element_count};
use crate::verdict::Form;

pub enum Difference<'a> {
    Missing(&'a Slot),
    Extra(&'a Slot),
    Setting {
        name: &'a str,
        old: Option<&'a str>,
        new: Option<&'a str>,
    },
    /// The tensor has another dtype or shape.
    Form {
        slot: &'a Slot,
        forms: [Form; 2],
    },
    Bits(Box<Changed<'a>>),
}

/// A tensor whose bits differ.
pub struct Changed<'a> {
    pub slot: &'a Slot,
    pub shape: &'a [u64],
    /// That of the whole tensor, if this is a shard which is keyed by it.
    pub keyed_shape: &'a [u64],
    /// Its slot in the reference, and in the run.
    pub indices: [usize; 2],
    /// Both sides' norms, if the logs have them and they are finite.
    pub norms: Option<[f64; 2]>,
    /// False if only the role's digest differs, so that `slot` merely stands for the role.
    pub is_named: bool,
    /// The tensor's own measure is known on check steps, and for added values.
    pub own: Option<Measure>,
    /// The measure of its whole role. Between check steps, it needs both roles to hold the same tensors.
    pub role: Option<Measure>,
    /// The most that counts as a typical value of its role. See [`ceiling_of_typical`].
    pub ceiling: f64,
    /// Whether `role` also holds the change of a tensor that the user left out.
    pub includes_ignored: bool,
    /// Whether no other tensor of the role changed.
    pub is_alone: bool,
    /// The tensor of the run's role that stands out most, unless the user left it out.
    pub peak: Option<&'a Slot>,
    pub word: Option<ChangedWord>,
}

/// The two sides of a tensor or a role.
#[derive(Clone, Copy)]
pub struct Measure {
    pub distance: Distance,
    pub reference: Values,
    pub run: Values,
    pub value_count: u64,
}

impl Measure {
    pub fn new(reference: &Fingerprint, run: &Fingerprint, value_count: u64) -> Self {
        let (reference, run) = (reference.values, run.values);
        Self { distance: Distance::between(&reference, &run), reference, run, value_count }
    }

    /// The root mean square of the reference's values.
    pub fn typical_magnitude(&self) -> f64 {
        self.distance.reference_norm / (self.value_count.max(1) as f64).sqrt()
    }

    /// The relative distance that is left once both sides are scaled to one norm. A wrong factor leaves none.
    pub fn turn(&self) -> f64 {
        let [old, new] = [&self.reference, &self.run].map(|side| {
            let norm = side.norm().max(f64::MIN_POSITIVE);
            side.ordinary
                .sketch
                .into_iter()
                .zip(side.large.sketch)
                .map(move |(small, large)| (small + large) / norm)
        });
        old.zip(new).map(|(old, new)| new - old).fold(0.0, libm::hypot)
    }

    /// Whether one side has a kind of non-finite value that the other lacks.
    pub fn finiteness_differs(&self) -> bool {
        let kinds = |values: &Values| (values.nan > 0, values.infinite > 0);
        kinds(&self.reference) != kinds(&self.run)
    }
}

impl Difference<'_> {
    pub fn slot(&self) -> Option<&Slot> {
        match self {
            Self::Missing(slot) | Self::Extra(slot) | Self::Form { slot, .. } => Some(slot),
            Self::Bits(changed) => Some(changed.slot),
            Self::Setting { .. } => None,
        }
    }
}

impl Changed<'_> {
    /// The finest measure there is.
    pub fn measure(&self) -> Option<&Measure> {
        self.own.as_ref().or(self.role.as_ref())
    }

    /// The size of a typical value of its role, if the role was measured.
    pub fn typical_in_role(&self) -> f64 {
        self.role.map_or(0.0, |role| role.typical_magnitude().min(self.ceiling))
    }

    /// Whether that measure holds this tensor and no other.
    pub fn is_measured_alone(&self) -> bool {
        self.own.is_some()
            || self.role.is_some_and(|role| role.value_count == self.slot.value_count(self.shape))
    }
}

/// A language model's logits outnumber and outweigh all its other outputs, and would hide a fault in any of them.
/// So among outputs, nothing larger than the median tensor is typical.
fn ceiling_of_typical(step: &Step, role: usize) -> f64 {
    let slots = &step.layout.roles[role];
    if step.layout.slots[slots[0]].role != Role::Activation {
        return f64::INFINITY;
    }
    let size = |&slot: &usize| Some(f64::from(step.norm(slot)?) / (step.value_count(slot) as f64).sqrt());
    let mut sizes: Vec<_> = slots.iter().filter_map(size).filter(|size| size.is_normal()).collect();
    sizes.sort_by(f64::total_cmp);
    sizes.get(sizes.len() / 2).copied().unwrap_or(f64::INFINITY)
}

/// Whether the step is another step without this tensor, rather than the same one seen less well.
pub fn is_essential(slot: &Slot) -> bool {
    matches!(
        slot.role,
        Role::Parameter | Role::Buffer | Role::Gradient | Role::ReceivedGradient | Role::State { .. }
    )
}

pub fn list<'a>(alignment: &Alignment, reference: &'a Step, run: &'a Step) -> Vec<Difference<'a>> {
    if alignment.is_one_to_one
        && alignment.have_equal_shapes(reference, run)
        && holds_the_same(reference, run)
    {
        return Vec::new();
    }
    let pair = Pair::new(alignment, reference, run);
    let mut differences = Vec::new();
    for &item in &alignment.items {
        differences.extend(match item {
            Item::Missing(slot) => {
                Some(&reference.layout.slots[slot]).filter(|slot| is_essential(slot)).map(Difference::Missing)
            }
            Item::Extra(slot) => {
                Some(&run.layout.slots[slot]).filter(|slot| is_essential(slot)).map(Difference::Extra)
            }
            Item::Setting(old, new) => {
                let entry = |step: &'a Step, index: Option<usize>| {
                    index.map(|index| (&step.layout.settings[index], step.settings[index].as_str())).unzip()
                };
                let ((old_name, old), (new_name, new)) = (entry(reference, old), entry(run, new));
                old_name.or(new_name).filter(|_| old != new).map(|name| Difference::Setting {
                    name,
                    old,
                    new,
                })
            }
            Item::Both(reference_slot, run_slot) => pair.difference(reference_slot, run_slot),
        });
    }
    differences
}

/// The usual case, told without a look at single tensors. Layouts and shapes must be the same.
fn holds_the_same(reference: &Step, run: &Step) -> bool {
    let mut roles = reference.roles.iter().zip(&run.roles);
    let mut details = reference.detail.iter().flatten().zip(run.detail.iter().flatten());
    (&reference.tags, &reference.settings) == (&run.tags, &run.settings)
        && roles.all(|(old, new)| old.fingerprint.same_bits(&new.fingerprint))
        && details.all(|(old, new)| old.same_bits(new))
}

struct Pair<'a> {
    reference: &'a Step,
    run: &'a Step,
    /// There is one for each role of the reference.
    roles: Vec<RoleState>,
}

#[derive(Clone, Default)]
struct RoleState {
    /// The fingerprints of the two roles, if they cover the same tensors and differ.
    totals: Option<Box<[Fingerprint; 2]>>,
    value_count: u64,
    includes_ignored: bool,
    peak: Option<usize>,
    changed_tensors: usize,
    ceiling: f64,
}

impl<'a> Pair<'a> {
    fn new(alignment: &Alignment, reference: &'a Step, run: &'a Step) -> Self {
        let mut pair = Self { reference, run, roles: vec![RoleState::default(); reference.roles.len()] };
        for (role, (state, partner)) in pair.roles.iter_mut().zip(&alignment.role_pairs).enumerate() {
            let Some(partner) = partner.map(|partner| &run.roles[partner]) else { continue };
            if !reference.roles[role].fingerprint.same_bits(&partner.fingerprint) {
                state.totals = Some(Box::new([reference.roles[role].fingerprint, partner.fingerprint]));
                (state.value_count, state.peak) = (reference.role_value_count(role), Some(partner.peak));
            }
        }
        if alignment.role_pairs.contains(&None) && reference.detail.is_none() {
            pair.add_up_the_run(alignment);
        }
        for &(reference_slot, run_slot) in &alignment.ignored {
            let differs = pair.bits_differ(reference_slot, run_slot);
            let state = &mut pair.roles[reference.layout.role_of[reference_slot]];
            state.includes_ignored |= differs;
            state.peak.take_if(|peak| *peak == run_slot);
        }
        for (reference_slot, run_slot) in alignment.pairs() {
            let changed = usize::from(pair.bits_differ(reference_slot, run_slot));
            pair.roles[reference.layout.role_of[reference_slot]].changed_tensors += changed;
        }
        if let Some((reference_detail, run_detail)) = reference.detail.as_ref().zip(run.detail.as_ref()) {
            pair.add_up_anew(alignment, [reference_detail, run_detail]);
        }
        for (role, state) in pair.roles.iter_mut().enumerate() {
            state.ceiling = ceiling_of_typical(reference, role);
        }
        pair
    }

    /// Where the run's role has further tensors, those that the reference has too are added up by themselves.
    fn add_up_the_run(&mut self, alignment: &Alignment) {
        let layout = &self.reference.layout;
        let mut sums = vec![(Fingerprint::default(), 0); self.roles.len()];
        for (reference_slot, run_slot) in alignment.pairs().chain(alignment.ignored.iter().copied()) {
            let role = layout.role_of[reference_slot];
            if let (None, Some(own)) = (alignment.role_pairs[role], self.run.own_fingerprint(run_slot)) {
                sums[role].0.absorb(&layout.slots[reference_slot].name, own);
                sums[role].1 += 1;
            }
        }
        for (role, (sum, count)) in sums.into_iter().enumerate() {
            let total = self.reference.roles[role].fingerprint;
            if count == layout.roles[role].len() && !total.same_bits(&sum) {
                self.roles[role].totals = Some(Box::new([total, sum]));
                self.roles[role].value_count = self.reference.role_value_count(role);
            }
        }
    }

    /// On a check step, a role whose own totals cover the wrong tensors gets totals of the right ones.
    fn add_up_anew(&mut self, alignment: &Alignment, [reference, run]: [&[Fingerprint]; 2]) {
        let mut fresh = vec![false; self.roles.len()];
        for ((state, partner), is_fresh) in self.roles.iter_mut().zip(&alignment.role_pairs).zip(&mut fresh) {
            if state.includes_ignored || partner.is_none() {
                let totals = (state.changed_tensors > 0).then(Box::default);
                *state = RoleState { totals, changed_tensors: state.changed_tensors, ..RoleState::default() };
                *is_fresh = true;
            }
        }
        for (reference_slot, run_slot) in alignment.pairs() {
            let role = self.reference.layout.role_of[reference_slot];
            let state = &mut self.roles[role];
            if let Some(totals) = state.totals.as_mut().filter(|_| fresh[role]) {
                let name = &self.reference.layout.slots[reference_slot].name;
                totals[0].absorb(name, &reference[reference_slot]);
                totals[1].absorb(name, &run[run_slot]);
                state.value_count =
                    state.value_count.saturating_add(self.reference.value_count(reference_slot));
            }
        }
    }

    fn details(&self, reference_slot: usize, run_slot: usize) -> Option<(&Fingerprint, &Fingerprint)> {
        self.reference.own_fingerprint(reference_slot).zip(self.run.own_fingerprint(run_slot))
    }

    fn bits_differ(&self, reference_slot: usize, run_slot: usize) -> bool {
        self.reference.tags[reference_slot] != self.run.tags[run_slot]
            || self
                .details(reference_slot, run_slot)
                .is_some_and(|(reference, run)| !reference.same_bits(run))
    }

    fn difference(&self, reference_slot: usize, run_slot: usize) -> Option<Difference<'a>> {
        let Self { reference, run, .. } = *self;
        let (slot, shape) = (&reference.layout.slots[reference_slot], &reference.shapes[reference_slot]);
        let (run_dtype, run_shape) = (run.layout.slots[run_slot].dtype, &run.shapes[run_slot]);
        if (slot.dtype, shape) != (run_dtype, run_shape) {
            let forms = [(slot.dtype, shape.clone()), (run_dtype, run_shape.clone())];
            return Some(Difference::Form { slot, forms });
        }

        let role = reference.layout.role_of[reference_slot];
        let state = &self.roles[role];
        let is_named = self.bits_differ(reference_slot, run_slot);
        // A short tag can collide, where the role's full digest cannot.
        let stands_for_role = state.totals.is_some() && state.changed_tensors == 0 && !state.includes_ignored;
        if !is_named && !stands_for_role {
            return None;
        }

        let totals = state.totals.as_deref().map(|[old, new]| (old, new));
        let details = self.details(reference_slot, run_slot).filter(|_| is_named);
        let keyed_shape = reference.keyed_shape(reference_slot);
        let words = element_count(keyed_shape).saturating_mul(slot.dtype.size() as u64).div_ceil(4);
        let word = match details {
            Some((old, new)) => locate(&old.bits, &new.bits, words, None),
            None => totals.and_then(|(old, new)| locate(&old.bits, &new.bits, words, Some(&slot.name))),
        };
        let stands_alone = slot.role == Role::Custom && details.is_some();
        let norms = reference
            .norm(reference_slot)
            .zip(run.norm(run_slot))
            .map(|(old, new)| [old, new].map(f64::from));
        Some(Difference::Bits(Box::new(Changed {
            ceiling: state.ceiling,
            slot,
            shape,
            keyed_shape,
            indices: [reference_slot, run_slot],
            norms: norms.filter(|norms| norms.iter().all(|norm| norm.is_finite() && *norm >= 0.0)),
            is_named: is_named || word.is_some(),
            own: details.map(|(old, new)| Measure::new(old, new, reference.value_count(reference_slot))),
            role: totals
                .filter(|_| !stands_alone)
                .map(|(old, new)| Measure::new(old, new, state.value_count)),
            is_alone: state.changed_tensors == 1,
            peak: state.peak.map(|peak| &run.layout.slots[peak]),
            includes_ignored: state.includes_ignored && !stands_alone,
            word,
        })))
    }
}

//! What is known of one step of two runs. The stages of `pair` make it, and a judge rules on it.

mod element;
mod locate;
mod tensor;

use std::rc::Rc;

pub use element::Element;
pub use tensor::Tensor;

use crate::fingerprint::{ChangedWord, Distance, Fingerprint, Values};
use crate::log::{Phase, Role, Slot, Step, SumKind};
use crate::verdict::{Finding, Side};

/// A log's norms are no more exact than this.
pub const RESOLUTION: f64 = 3e-7;

pub struct PairedStep<'a> {
    pub number: u64,
    /// The rank that a finding names, unless its tensor tells of another.
    pub rank: u32,
    /// In the order of execution. It is empty if the steps are plainly the same.
    pub items: Vec<Item<'a>>,
    /// Each side's steps as they were logged, one for each rank.
    pub logged: [&'a [Step]; 2],
    /// The two numbers of microbatches, if the sides cut the batch otherwise.
    pub splits: Option<[u32; 2]>,
    /// Whether the forward passes were left out, as they are across splits and layouts.
    pub is_forward_unseen: bool,
    /// Whether any pair is something that training computed, and was not given.
    pub has_result: bool,
    /// Where tokens' rows clearly differ first.
    pub first_by_token: Option<Finding>,
}

/// One thing that the step holds. All but a pair are differences as such.
#[allow(clippy::large_enum_variant, reason = "nearly every item is a pair")]
pub enum Item<'a> {
    Pair(Pair<'a>),
    /// The tensor has another dtype or shape in the run.
    Form([Tensor<'a>; 2]),
    /// Only this side has a tensor without which the step is another step.
    Lone(Side, Tensor<'a>),
    Setting {
        name: String,
        values: [Option<String>; 2],
    },
    /// One of a light log's sums differs. These are its norms.
    Sum(SumKind, Phase, [f64; 2]),
    /// Putting the ranks together, or pairing the tokens, has shown a fault.
    Fault(Box<Finding>),
}

/// One tensor of both sides.
pub struct Pair<'a> {
    pub sides: [Tensor<'a>; 2],
    pub known: Known,
    pub role: Rc<Together>,
    /// False if only its role is known to differ, so that this tensor merely stands for that.
    pub is_named: bool,
    pub word: Option<ChangedWord>,
}

/// What the two logs tell of one tensor by itself.
pub enum Known {
    SameBits,
    /// The norms agree, and the bits cannot be compared.
    SameNorm,
    Distance(Box<Measure>),
    /// The bits differ, and only the two norms say by how much.
    Norms([f64; 2]),
    /// The bits differ.
    Nothing,
}

/// The tensors of one role in one phase and microbatch. Between check steps, a log has one sketch for them all.
#[derive(Default)]
pub struct Together {
    /// It is there if the role differs, and both sides' sums hold the same tensors.
    pub measure: Option<Measure>,
    /// Whether `measure` also holds the change of a tensor that the user left out.
    pub includes_ignored: bool,
    /// Whether one side has a kind of non-finite value that the other lacks.
    pub finiteness_differs: bool,
    pub changed_tensors: usize,
    /// The run's tensor that stands out most, unless the user left it out.
    pub peak: Option<Slot>,
}

/// The two sides of a tensor or a role.
#[derive(Clone, Copy)]
pub struct Measure {
    pub distance: Distance,
    pub reference: Values,
    pub run: Values,
    pub value_count: u64,
}

impl<'a> PairedStep<'a> {
    pub fn differences(&self) -> impl Iterator<Item = &Item<'a>> {
        self.items.iter().filter(|item| item.differs())
    }

    pub fn differs(&self) -> bool {
        self.differences().next().is_some()
    }

    pub fn pairs(&self) -> impl Iterator<Item = &Pair<'a>> {
        self.items.iter().filter_map(Item::as_pair)
    }

    /// Whether it is an output inside the model that has another shape in the run, so that what follows must decide.
    pub fn is_reshaped_output(&self, item: &Item) -> bool {
        matches!(item, Item::Form([old, new]) if old.slot.dtype == new.slot.dtype && is_inner_output(self.steps()[0], &old.slot))
    }

    /// Each side's first rank.
    pub fn steps(&self) -> [&'a Step; 2] {
        self.logged.map(|ranks| &ranks[0])
    }
}

impl<'a> Item<'a> {
    pub fn differs(&self) -> bool {
        !matches!(self, Self::Pair(Pair { known: Known::SameBits | Known::SameNorm, .. }))
    }

    pub fn as_pair(&self) -> Option<&Pair<'a>> {
        if let Self::Pair(pair) = self { Some(pair) } else { None }
    }

    pub fn slot(&self) -> Option<&Slot> {
        match self {
            Self::Pair(Pair { sides: [tensor, _], .. }) | Self::Form([tensor, _]) | Self::Lone(_, tensor) => {
                Some(&tensor.slot)
            }
            Self::Setting { .. } | Self::Sum(..) | Self::Fault(_) => None,
        }
    }
}

impl Pair<'_> {
    pub fn slot(&self) -> &Slot {
        &self.sides[0].slot
    }

    pub fn is_float(&self) -> bool {
        self.slot().dtype.epsilon().is_some()
    }

    pub fn is_vector(&self) -> bool {
        self.sides[0].shape.iter().filter(|&&length| length > 1).count() <= 1
    }

    pub fn value_count(&self) -> u64 {
        self.slot().value_count(&self.sides[0].shape)
    }

    /// Both sides' norms, if the logs have them and they are finite.
    pub fn norms(&self) -> Option<[f64; 2]> {
        let norms: [f64; 2] = self.sides[0].norm.zip(self.sides[1].norm)?.into();
        norms.iter().all(|norm| norm.is_finite() && *norm >= 0.0).then_some(norms)
    }

    /// The measure that holds this tensor and no other.
    pub fn own_measure(&self) -> Option<&Measure> {
        match &self.known {
            Known::Distance(own) => Some(own),
            _ => self.role.measure.as_ref().filter(|role| role.value_count == self.value_count()),
        }
    }

    /// The finest measure there is.
    pub fn measure(&self) -> Option<&Measure> {
        self.own_measure().or(self.role.measure.as_ref())
    }

    /// Whether it, or between check steps its role, has a kind of non-finite value on one side only.
    pub fn finiteness_differs(&self) -> bool {
        match self.sides.each_ref().map(|side| side.own.as_deref()) {
            [Some(old), Some(new)] => finiteness_differs(&old.values, &new.values),
            _ => self.role.finiteness_differs,
        }
    }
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

    /// Both sides' norms, without large values that agree, such as a mask's.
    pub fn norms(&self) -> [f64; 2] {
        let has_same_mask = self.reference.large == self.run.large;
        [&self.reference, &self.run].map(|side| if has_same_mask { side.ordinary.norm } else { side.norm() })
    }

    /// The relative distance that is left once both sides are scaled to one norm. A wrong factor leaves none.
    pub fn turn(&self) -> f64 {
        let [old, new] = [self.reference, self.run].map(|mut side| {
            side.divide(side.norm().max(f64::MIN_POSITIVE));
            side.ordinary.sketch
        });
        old.into_iter().zip(new).map(|(old, new)| new - old).fold(0.0, libm::hypot)
    }

    pub fn finiteness_differs(&self) -> bool {
        finiteness_differs(&self.reference, &self.run)
    }

    /// Whether the run holds a value far beyond any in the reference, or a new non-finite one.
    pub fn has_outlier(&self) -> bool {
        self.run.max_abs() > 4.0 * self.reference.max_abs()
            || self.run.non_finite() > self.reference.non_finite()
    }
}

fn finiteness_differs(reference: &Values, run: &Values) -> bool {
    (reference.nan > 0, reference.infinite > 0) != (run.nan > 0, run.infinite > 0)
}

/// Whether it is an output, or the gradient of one, that leads to something else which the step holds.
pub fn is_inner_output(step: &Step, slot: &Slot) -> bool {
    let outermost = |slot: &'_ Slot| slot.name.split(['.', '[', '#']).next().map(String::from);
    match slot.role {
        // Without backward, the last module to return is the model itself.
        Role::Activation if step.find_role(&Role::Gradient).or(step.find_role(&Role::Loss)).is_none() => {
            step.layout.slots.iter().rfind(|slot| slot.role == Role::Activation).and_then(outermost)
                != outermost(slot)
        }
        Role::Activation | Role::ActivationGradient => true,
        _ => false,
    }
}

/// The module that holds a parameter.
pub fn module_of(parameter: &str) -> &str {
    parameter.rsplit_once('.').map_or("", |(module, _)| module)
}

//! Faults injected on purpose, so that users can prove that their check can fail.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use tch::{Kind, Tensor};

use crate::log::{Role, Step};
use crate::record::Place;

const USAGE: &str = "write bit-flip@STEP[,tensor=NAME][,element=FLAT_INDEX][,bit=B], lr-spike@STEP[,factor=F], \
                     lr-drift@STEP[,factor=F], overflow@STEP[,factor=F] or data-poison@STEP[,fraction=F], each with an optional ,rank=N";
/// The largest number of fp8 E4M3.
const FP8_LIMIT: f64 = 448.0;

/// One fault, and the step at which it begins.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    text: String,
    step: u64,
    /// The only task of a launch that it strikes.
    pub rank: Option<u32>,
    effect: Effect,
}

#[derive(Clone, Debug, PartialEq)]
enum Effect {
    BitFlip(Flip),
    LrSpike(f64),
    LrDrift(f64),
    Overflow(f64),
    DataPoison(f64),
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Flip {
    tensor: Option<String>,
    element: Option<u64>,
    bit: Option<u32>,
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(',').map(str::trim);
        let (kind, step) = parts.next().and_then(|head| head.split_once('@')).context(USAGE)?;
        let mut effect = match kind {
            "bit-flip" => Effect::BitFlip(Flip::default()),
            "lr-spike" => Effect::LrSpike(60.0),
            "lr-drift" => Effect::LrDrift(4.0),
            "overflow" => Effect::Overflow(f64::from(1 << 20)),
            "data-poison" => Effect::DataPoison(0.12),
            _ => bail!("there is no fault called {kind}; {USAGE}"),
        };
        let size = |text: &str, most: f64| {
            text.parse()
                .ok()
                .filter(|&size| size > 0.0 && size <= most)
                .with_context(|| format!("{text} is out of range; {USAGE}"))
        };
        let mut rank = None;
        for part in parts {
            match (&mut effect, part.split_once('=')) {
                (_, Some(("rank", text))) => rank = Some(text.parse().context(USAGE)?),
                (Effect::BitFlip(flip), Some(("tensor", name))) => flip.tensor = Some(name.into()),
                (Effect::BitFlip(flip), Some(("element", index))) => {
                    flip.element = Some(index.parse().context(USAGE)?)
                }
                (Effect::BitFlip(flip), Some(("bit", bit))) => flip.bit = Some(bit.parse().context(USAGE)?),
                (
                    Effect::LrSpike(factor) | Effect::LrDrift(factor) | Effect::Overflow(factor),
                    Some(("factor", text)),
                ) => *factor = size(text, 1e30)?,
                (Effect::DataPoison(fraction), Some(("fraction", text))) => *fraction = size(text, 1.0)?,
                _ => bail!("{part} is not an option of {kind}; {USAGE}"),
            }
        }
        Ok(Self { text: text.into(), step: step.parse().context(USAGE)?, rank, effect })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

fn can_be_flipped(role: &Role) -> bool {
    matches!(role, Role::Gradient | Role::Parameter | Role::Activation | Role::ActivationGradient)
}

/// A run's faults, and whether each has struck.
pub struct Faults {
    faults: Vec<(Fault, bool)>,
}

impl Faults {
    /// A flip that names no tensor strikes the first of `defaults` at step 0, and later the second.
    pub fn new(mut faults: Vec<Fault>, defaults: [&str; 2], last_step: u64) -> Result<Self> {
        for fault in &mut faults {
            ensure!(
                fault.step <= last_step,
                "--inject {fault} would never strike: the run ends at step {last_step}"
            );
            if let Effect::BitFlip(flip) = &mut fault.effect {
                flip.tensor.get_or_insert_with(|| defaults[usize::from(fault.step > 0)].into());
            }
        }
        Ok(Self { faults: faults.into_iter().map(|fault| (fault, false)).collect() })
    }

    /// What the step's learning rate is multiplied by.
    pub fn lr_factor(&mut self, step: u64) -> f64 {
        let factors = self.sizes(|fault| match fault.effect {
            Effect::LrSpike(factor) if fault.step == step => Some(factor),
            Effect::LrDrift(factor) if fault.step <= step => Some(factor),
            _ => None,
        });
        factors.product()
    }

    /// The share of the step's tokens that are replaced by random ones.
    pub fn poison(&mut self, step: u64) -> f64 {
        self.sizes(|fault| {
            if let Effect::DataPoison(fraction) = fault.effect {
                (fault.step <= step).then_some(fraction)
            } else {
                None
            }
        })
        .sum()
    }

    fn sizes(&mut self, size: impl Fn(&Fault) -> Option<f64>) -> impl Iterator<Item = f64> {
        self.faults
            .iter_mut()
            .filter_map(move |(fault, has_struck)| size(fault).inspect(|_| *has_struck = true))
    }

    pub fn is_due(&self, step: u64, place: &Place) -> bool {
        self.faults.iter().any(|(fault, has_struck)| !has_struck && fault.flip_at(step, place).is_some())
    }

    /// Corrupts the tensor in place, unseen by autograd, if a fault is due.
    pub fn strike(&mut self, step: u64, place: &Place, tensor: &Tensor) -> Result<()> {
        for (fault, has_struck) in self.faults.iter_mut().filter(|(fault, _)| fault.step == step) {
            if let Some(flip) = fault.flip_at(step, place).filter(|_| !*has_struck) {
                flip.apply(tensor).with_context(|| format!("--inject {fault}"))?;
                *has_struck = true;
            } else if let (Effect::Overflow(factor), Role::Gradient) = (&fault.effect, &place.role) {
                let outside = tensor.f_abs()?.f_gt(FP8_LIMIT / factor)?;
                *has_struck |= outside.f_any()?.f_int64_value(&[])? != 0;
                tensor
                    .f_data()?
                    .f_copy_(&tensor.f_mul_scalar(f64::INFINITY)?.f_where_self(&outside, tensor)?)?;
            }
        }
        Ok(())
    }

    /// Refuses, after the first step, a flip that will find no target, rather than after a long run.
    pub fn check_targets(&self, step: &Step) -> Result<()> {
        let targets = || {
            step.layout.slots.iter().zip(step.shapes.iter()).filter(|(slot, _)| can_be_flipped(&slot.role))
        };
        for (fault, _) in self.faults.iter().filter(|(_, has_struck)| !has_struck) {
            let Effect::BitFlip(flip) = &fault.effect else { continue };
            let name = flip.tensor.as_deref().unwrap_or_default();
            let Some((slot, shape)) = targets().find(|(slot, _)| slot.name == name) else {
                let suggestion =
                    crate::spelling::Suggestion::new(name, targets().map(|(slot, _)| slot.name.as_str()));
                bail!(
                    "--inject: {name} is no gradient, parameter or activation (samerun show LOG --step 1 lists them){suggestion}"
                );
            };
            flip.target(crate::log::element_count(shape), slot.dtype.size())
                .with_context(|| format!("--inject {fault}"))?;
        }
        Ok(())
    }

    /// Refuses a fault whose step has passed: a check that was never challenged proves nothing.
    pub fn check_struck(&self, step: u64) -> Result<()> {
        match self.faults.iter().find(|(fault, has_struck)| fault.step <= step && !has_struck) {
            Some((fault, _)) => bail!(
                "--inject {fault} did not strike: the run has no step {} with anything for it to change",
                fault.step
            ),
            None => Ok(()),
        }
    }
}

impl Fault {
    fn flip_at(&self, step: u64, place: &Place) -> Option<&Flip> {
        let Effect::BitFlip(flip) = &self.effect else { return None };
        (self.step == step && flip.tensor.as_deref() == Some(place.name) && can_be_flipped(place.role))
            .then_some(flip)
    }
}

impl Flip {
    fn apply(&self, tensor: &Tensor) -> Result<()> {
        let width = tensor.f_kind()?.elt_size_in_bytes();
        let (mut index, bit) = self.target(tensor.numel() as u64, width)?;
        if self.element.is_none() {
            // A zero would only become 2.
            let nonzero = tensor.f_data()?.f_flatten(0, -1)?.f_nonzero()?;
            if nonzero.numel() > 0 {
                index = nonzero.f_int64_value(&[nonzero.numel() as i64 / 2, 0])? as u64;
            }
        }
        let mut element = tensor.f_data()?.f_view_dtype(match width {
            2 => Kind::Int16,
            4 => Kind::Int,
            _ => Kind::Int64,
        })?;
        for size in tensor.size().into_iter().rev() {
            element = element.f_select(-1, index as i64 % size)?;
            index /= size as u64;
        }
        // Sign-extended, since the top bit does not fit a positive integer of this width.
        let unused = 64 - 8 * width as u32;
        _ = element.f_bitwise_xor_((1i64 << (bit + unused)) >> unused)?;
        Ok(())
    }

    /// By default the middle element and the top bit of its exponent.
    fn target(&self, elements: u64, width: usize) -> Result<(u64, u32)> {
        let bits = 8 * width as u32;
        let (element, bit) = (self.element.unwrap_or(elements / 2), self.bit.unwrap_or(bits - 2));
        ensure!(element < elements, "the tensor has only {elements} elements");
        ensure!(bit < bits, "an element has only bits 0 to {}", bits - 1);
        Ok((element, bit))
    }
}

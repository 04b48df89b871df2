//! Faults injected on purpose, so that users can prove that their check can fail.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use tch::{Kind, Tensor};

use crate::log::{Role, Step};
use crate::record::Place;

const USAGE: &str = "write bit-flip@STEP[,tensor=NAME][,element=FLAT_INDEX][,bit=B]";

/// One flipped bit.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    step: u64,
    tensor: Option<String>,
    element: Option<u64>,
    bit: Option<u32>,
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(',').map(str::trim);
        let (kind, step) = parts.next().and_then(|head| head.split_once('@')).context(USAGE)?;
        ensure!(kind == "bit-flip", "there is no fault called {kind}; {USAGE}");
        let mut fault = Self { step: step.parse().context(USAGE)?, tensor: None, element: None, bit: None };
        for part in parts {
            match part.split_once('=') {
                Some(("tensor", name)) => fault.tensor = Some(name.into()),
                Some(("element", index)) => fault.element = Some(index.parse().context(USAGE)?),
                Some(("bit", bit)) => fault.bit = Some(bit.parse().context(USAGE)?),
                _ => bail!("{part} is not an option; {USAGE}"),
            }
        }
        Ok(fault)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "bit-flip@{}", self.step)?;
        self.tensor.iter().try_for_each(|name| write!(formatter, ",tensor={name}"))?;
        self.element.iter().try_for_each(|index| write!(formatter, ",element={index}"))?;
        self.bit.iter().try_for_each(|bit| write!(formatter, ",bit={bit}"))
    }
}

fn can_be_struck(role: &Role) -> bool {
    matches!(role, Role::Gradient | Role::Parameter | Role::Activation | Role::ActivationGradient)
}

/// The faults that have yet to strike.
pub struct Faults {
    pending: Vec<Fault>,
}

impl Faults {
    /// A fault that names no tensor strikes the first of `defaults` at step 0, and later the second.
    pub fn new(mut pending: Vec<Fault>, defaults: [&str; 2], last_step: u64) -> Result<Self> {
        for fault in &mut pending {
            ensure!(
                fault.step <= last_step,
                "--inject {fault} would never strike: the run ends at step {last_step}"
            );
            fault.tensor.get_or_insert_with(|| defaults[usize::from(fault.step > 0)].into());
        }
        Ok(Self { pending })
    }

    pub fn is_due(&self, step: u64, place: &Place) -> bool {
        self.pending.iter().any(|fault| fault.aims_at(step, place))
    }

    /// Corrupts the tensor in place, unseen by autograd, if a fault is due.
    pub fn strike(&mut self, step: u64, place: &Place, tensor: &Tensor) -> Result<()> {
        for fault in self.pending.extract_if(.., |fault| fault.aims_at(step, place)) {
            let width = tensor.f_kind()?.elt_size_in_bytes();
            let (mut index, bit) = fault.target(tensor.numel() as u64, width)?;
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
        }
        Ok(())
    }

    /// Refuses, after the first step, a fault that will find no target, rather than after a long run.
    pub fn check_targets(&self, step: &Step) -> Result<()> {
        let targets =
            || step.layout.slots.iter().zip(step.shapes.iter()).filter(|(slot, _)| can_be_struck(&slot.role));
        for fault in &self.pending {
            let name = fault.tensor.as_deref().unwrap_or_default();
            let Some((slot, shape)) = targets().find(|(slot, _)| slot.name == name) else {
                let suggestion = crate::text::suggestion(name, targets().map(|(slot, _)| slot.name.as_str()));
                bail!(
                    "--inject: {name} is no gradient, parameter or activation (samerun show LOG --step 1 lists them){suggestion}"
                );
            };
            fault.target(crate::log::element_count(shape), slot.dtype.size())?;
        }
        Ok(())
    }

    /// Refuses a fault whose step has passed: a check that was never challenged proves nothing.
    pub fn check_struck(&self, step: u64) -> Result<()> {
        match self.pending.iter().find(|fault| fault.step <= step) {
            Some(fault) => {
                bail!("--inject {fault} did not strike: the run has no step {} with that tensor", fault.step)
            }
            None => Ok(()),
        }
    }
}

impl Fault {
    fn aims_at(&self, step: u64, place: &Place) -> bool {
        self.step == step && self.tensor.as_deref() == Some(place.name) && can_be_struck(&place.role)
    }

    /// By default the middle element and the top bit of its exponent.
    fn target(&self, elements: u64, width: usize) -> Result<(u64, u32)> {
        let bits = 8 * width as u32;
        let (element, bit) = (self.element.unwrap_or(elements / 2), self.bit.unwrap_or(bits - 2));
        ensure!(element < elements, "--inject {self}: the tensor has only {elements} elements");
        ensure!(bit < bits, "--inject {self}: an element has only bits 0 to {}", bits - 1);
        Ok((element, bit))
    }
}

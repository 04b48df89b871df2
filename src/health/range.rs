//! Which tensors would overflow or vanish in another number format?

use std::collections::HashMap;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use serde::Serialize;

use super::{Origins, result};
use crate::log::{Phase, Reader, Step};
use crate::verdict::{Cause, Detail, Finding, Gap, Location, Outcome};

/// A format, by its largest and its smallest positive number.
#[derive(Clone, Debug)]
pub struct NumberFormat {
    name: String,
    largest: f64,
    smallest: f64,
    /// The total and the fraction bits of a fixed-point format.
    fixed: Option<[u8; 2]>,
}

impl FromStr for NumberFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        const USAGE: &str = "write fp16, fp8-e4m3, fp8-e5m2 or fixed:TOTAL:FRACTION";
        let (largest, smallest, fixed) = match name.split(':').collect::<Vec<_>>()[..] {
            ["fp16"] => (65504.0, 2f64.powi(-24), None),
            ["fp8-e4m3"] => (448.0, 2f64.powi(-9), None),
            ["fp8-e5m2"] => (57344.0, 2f64.powi(-16), None),
            ["fixed", total, fraction] => {
                let bits: [u8; 2] = [total.parse().context(USAGE)?, fraction.parse().context(USAGE)?];
                ensure!(bits[0] >= 2, "a signed format needs two bits or more");
                ensure!(bits[1] <= bits[0], "the fraction cannot have more bits than the whole");
                let step = 2f64.powi(-i32::from(bits[1]));
                ((2f64.powi(i32::from(bits[0]) - 1) - 1.0) * step, step, Some(bits))
            }
            _ => bail!(USAGE),
        };
        Ok(Self { name: name.into(), largest, smallest, fixed })
    }
}

/// How a run's tensors fit a format.
#[derive(Serialize)]
pub struct RangeCheck {
    #[serde(skip)]
    pub outcome: Outcome,
    #[serde(skip)]
    pub steps_checked: u64,
    pub format: String,
    pub largest: f64,
    pub smallest: f64,
    /// The bits before the point that the run needs, with the sign.
    pub integer_bits_needed: u32,
    /// The magnitude of each is its largest.
    pub overflow: Vec<Misfit>,
    /// The magnitude of each is its smallest root mean square, which rounds to zero.
    pub vanish: Vec<Misfit>,
}

#[derive(Serialize)]
pub struct Misfit {
    pub tensor: String,
    /// The first step at which it does not fit.
    pub step: u64,
    pub magnitude: f64,
}

#[derive(Default)]
struct Misfits {
    list: Vec<Misfit>,
    index: HashMap<String, usize>,
}

impl Misfits {
    fn add(&mut self, tensor: &str, step: u64, magnitude: f64, worse: fn(f64, f64) -> f64) {
        let index = *self.index.entry(tensor.into()).or_insert(self.list.len());
        match self.list.get_mut(index) {
            Some(known) => known.magnitude = worse(known.magnitude, magnitude),
            None => self.list.push(Misfit { tensor: tensor.into(), step, magnitude }),
        }
    }
}

/// An overflow is a fault. Vanishing is not, since some tensors are mathematically zero.
pub fn check_range(mut log: Reader, format: &NumberFormat) -> RangeCheck {
    let (mut overflow, mut vanish, mut peak) = (Misfits::default(), Misfits::default(), 0f64);
    let (mut origins, mut non_finite) = (Origins::default(), None);
    let (mut steps_checked, mut first_overflow, mut failure) = (0, None, None);
    while let Some(step) = log.next_step().unwrap_or_else(|error| {
        failure = Some(error.into());
        None
    }) {
        steps_checked += u64::from(step.number > 0);
        if let Some(fault) = origins.fault(&step) {
            non_finite = Some(fault);
            break;
        }
        for (index, max_abs, rms) in magnitudes(&step) {
            let slot = &step.layout.slots[index];
            peak = peak.max(max_abs);
            if max_abs > format.largest {
                first_overflow.get_or_insert_with(|| {
                    let detail = Detail::Overflow {
                        magnitude: max_abs,
                        format: format.name.clone(),
                        largest: format.largest,
                    };
                    Location::of_slot(step.number, 0, slot, detail)
                });
                overflow.add(&slot.name, step.number, max_abs, f64::max);
            }
            if let Some(rms) = rms.filter(|&rms| rms > 0.0 && rms < format.smallest / 2.0) {
                vanish.add(&slot.name, step.number, rms, f64::min);
            }
        }
    }

    let integer_bits_needed = 1 + (peak.log2().floor() + 1.0).max(0.0) as u32;
    let cause = Cause::Overflow { fixed: format.fixed, integer_bits_needed };
    // No format holds the infinities of the run itself.
    let fault = first_overflow.map(|location| Finding { location, cause }).or(non_finite);
    let mut evidence = result::evidence(steps_checked, fault, failure);
    evidence.gaps.extend((log.header().world_size > 1).then_some(Gap::OtherRanksOfRange(log.header().rank)));
    evidence.gaps.push(Gap::SmallTensorsBetweenCheckSteps);
    evidence.gaps.extend(log.unseen().iter().cloned().map(Gap::Unseen));
    RangeCheck {
        outcome: Outcome::of(evidence),
        steps_checked,
        format: format.name.clone(),
        largest: format.largest,
        smallest: format.smallest,
        integer_bits_needed,
        overflow: overflow.list,
        vanish: vanish.list,
    }
}

/// The slot, the largest magnitude and, if known, the root mean square of each floating-point tensor that has them.
fn magnitudes(step: &Step) -> Vec<(usize, f64, Option<f64>)> {
    let mut known: Vec<_> = match &step.detail {
        Some(detail) => (0..)
            .zip(detail)
            .map(|(slot, own)| {
                (slot, own.values.max_abs(), Some(own.norm() / (step.value_count(slot) as f64).sqrt()))
            })
            .collect(),
        None => step.roles.iter().map(|role| (role.peak, role.fingerprint.values.max_abs(), None)).collect(),
    };
    known.retain(|&(slot, ..)| {
        let slot = &step.layout.slots[slot];
        slot.dtype.epsilon().is_some() && slot.phase != Phase::Rng && !slot.name.ends_with(".step")
    });
    known
}

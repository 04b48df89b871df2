//! Measures how far a run's twins are from it, step by step. That is the noise which a calibrated log keeps.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::evidence::Item;
use super::pair;
use super::setup::declared_epsilon;
use crate::log::{Calibration, Noise, Phase, Reader, Role, Slot, Step, ranks};
use crate::verdict::{Coverage, StepRange};

/// The logs of the runs that come before a calibrated one. Each names a set of ranks.
#[derive(Clone, Debug)]
pub struct Twins {
    /// A run of one step with the true weights, from which the real run must start too.
    pub probe: Option<PathBuf>,
    pub logs: Vec<PathBuf>,
}

/// Each message names the cause, and then the remedy.
#[derive(Debug, thiserror::Error)]
pub enum TwinError {
    #[error(
        "the runs of a calibration take other steps: only some have step {0}; make the command start afresh each time, \
         with no checkpoint to resume from, and fix its length with --num-steps"
    )]
    OtherSteps(u64),
    #[error(
        "the runs of a calibration start from other weights; seed the command or pass --enable-determinism, and have \
         it build its model anew, not from what an earlier run has left"
    )]
    OtherStart,
    #[error(
        "the runs of a calibration differ in {name} at step {step}, which rounding does not change; seed the command or \
         pass --enable-determinism, or calibrate only the steps before with --num-steps"
    )]
    OtherInput { step: u64, name: String },
}

/// Reads one rank's twins beside its run.
pub struct Calibrator {
    probe: Option<Reader>,
    twins: Vec<Reader>,
}

impl Twins {
    /// Holds the newest twin to the run before it, so that a calibration that cannot succeed ends early.
    pub fn check_newest(&self) -> Result<()> {
        let runs: Vec<_> = self.probe.iter().chain(&self.logs).collect();
        let [.., earlier, newest] = runs[..] else { return Ok(()) };
        let is_probe = Some(earlier) == self.probe.as_ref();
        for rank in [0]
            .into_iter()
            .chain(ranks::existing(earlier))
            .filter(|&rank| ranks::path(earlier, rank).exists())
        {
            let mut calibrator = Calibrator::open(&Self { probe: None, logs: vec![newest.clone()] }, rank)?;
            let mut log = open(earlier, rank)?;
            while let Some(step) = log.next_step()? {
                calibrator.measure(&step, false)?;
            }
            if !is_probe {
                calibrator.expect_end()?;
            }
        }
        Ok(())
    }
}

impl Calibrator {
    pub fn open(twins: &Twins, rank: u32) -> Result<Self> {
        Ok(Self {
            probe: twins.probe.as_ref().map(|set| open(set, rank)).transpose()?,
            twins: twins.logs.iter().map(|set| open(set, rank)).collect::<Result<_>>()?,
        })
    }

    /// Passes over the twins' steps up to `last`, for a run that has restarted from there.
    pub fn skip_to(&mut self, last: u64) -> Result<()> {
        self.probe = None;
        for twin in &mut self.twins {
            while twin.next_step()?.is_some_and(|step| step.number < last) {}
        }
        Ok(())
    }

    /// Must see each step of the run, in order.
    pub fn measure(&mut self, step: &Step, is_check_step: bool) -> Result<Calibration> {
        if let Some(start) = self.probe.take().map(|mut probe| probe.next_step()).transpose()?.flatten() {
            ensure!(start.number == step.number, TwinError::OtherSteps(start.number.min(step.number)));
            ensure!(step.number > 0 || start.digest() == step.digest(), TwinError::OtherStart);
        }
        let [mut norms, mut distances] = [(); 2].map(|()| vec![0.0; step.tags.len()]);
        let (mut roles, weight) = (vec![0.0; step.roles.len()], 1.0 / self.twins.len() as f64);
        let slots: HashMap<_, _> = step.layout.slots.iter().map(Slot::identity).zip(0..).collect();
        for twin in &mut self.twins {
            let own = twin.next_step()?;
            let first_lone = own.as_ref().map_or(step.number, |own| own.number.min(step.number));
            let Some(own) = own.filter(|own| own.number == step.number && !own.is_split_unlike(step)) else {
                bail!(TwinError::OtherSteps(first_lone));
            };
            let perturbation = declared_epsilon(twin.header()).unwrap_or(0.0).max(1e-5);
            let mut of_roles = vec![0.0; roles.len()];
            let paired = pair::by_names([step, &own], &mut Coverage::new(StepRange::default(), &[]));
            for item in paired.differences() {
                require_same_input(item, step.number, perturbation)?;
                let Some((pair, &slot)) =
                    item.as_pair().zip(item.slot().and_then(|slot| slots.get(&slot.identity())))
                else {
                    continue;
                };
                // NaN on one side is no noise, and must not loosen the limits.
                let square =
                    |size: Option<f64>| weight * size.filter(|size| size.is_finite()).unwrap_or(0.0).powi(2);
                norms[slot] += square(pair.norms().map(|[old, new]| (new / old).ln()));
                distances[slot] += square(pair.own_measure().map(|own| own.distance.relative()));
                of_roles[step.layout.role_of[slot]] =
                    square(pair.role.measure.map(|role| role.distance.relative()));
            }
            roles.iter_mut().zip(of_roles).for_each(|(sum, own)| *sum += own);
        }
        distances.retain(|_| is_check_step);
        let [norms, roles, distances] = [norms, roles, distances]
            .map(|squares| squares.into_iter().map(|square| Noise::new(square.sqrt())).collect());
        Ok(Calibration { norms, roles, distances })
    }

    /// The run has ended, and so must its twins.
    pub fn expect_end(&mut self) -> Result<()> {
        for twin in &mut self.twins {
            if let Some(step) = twin.next_step()? {
                bail!(TwinError::OtherSteps(step.number));
            }
        }
        Ok(())
    }
}

fn open(set: &Path, rank: u32) -> Result<Reader> {
    let mut log = Reader::open(&ranks::path(set, rank))?;
    log.skip_metrics();
    Ok(log)
}

/// Any other difference than the perturbation would pass for noise, and loosen every later comparison.
fn require_same_input(item: &Item, step: u64, perturbation: f64) -> Result<()> {
    let name = match item {
        Item::Setting { name, .. } => name,
        Item::Pair(pair) if pair.slot().phase == Phase::Init => {
            let size = pair.measure().map_or(0.0, |own| own.distance.relative());
            let is_perturbed = size <= 4.0 * perturbation.max(pair.slot().dtype.epsilon().unwrap_or(0.0));
            ensure!(pair.slot().role != Role::Buffer && is_perturbed, TwinError::OtherStart);
            return Ok(());
        }
        _ => match item.slot().filter(|slot| slot.phase <= Phase::Rng && slot.phase != Phase::State) {
            Some(slot) => &slot.name,
            None => return Ok(()),
        },
    };
    bail!(TwinError::OtherInput { step, name: name.clone() })
}

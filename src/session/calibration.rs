//! Runs the twins of a run that is to be calibrated.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::compare::{Twins, declared_epsilon};
use crate::log::{Reader, ranks};

const TWINS: u32 = 2;

/// Tells a run to perturb its initial weights.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Twin {
    /// It seeds the perturbation.
    pub number: NonZeroU32,
    /// The ε of the lowest dtype that the run computes in.
    pub epsilon: f64,
}

impl Twin {
    /// The relative size of the perturbation of a weight of this ε. It changes some last places in the arithmetic.
    pub fn size(&self, own_epsilon: f64) -> f64 {
        (self.epsilon / 16.0).max(own_epsilon / if own_epsilon > 1e-5 { 4.0 } else { 2.0 })
    }
}

/// It must outlive the real run, since the logs are removed with it.
pub struct TwinLogs {
    pub twins: Twins,
    _folder: TempDir,
}

/// Has `run` write each twin's log to a new folder.
///
/// Without an `epsilon`, `run` is first called with no twin. It is then to take one step, which shows the precision.
pub fn run_twins(
    epsilon: Option<f64>,
    progress: &dyn Fn(&str),
    run: &mut dyn FnMut(&Path, Option<Twin>) -> Result<()>,
) -> Result<TwinLogs> {
    let folder = tempfile::Builder::new().prefix("samerun-twins-").tempdir();
    let folder =
        folder.context("cannot make a folder for the twins' logs; set TMPDIR to one that can be written")?;
    let total = TWINS + 1 + u32::from(epsilon.is_none());
    progress(&format!(
        "To calibrate, the training runs {total} times: {}{TWINS} twins with slightly perturbed weights, and last the real run.",
        if epsilon.is_none() { "for one step to see its precision, then " } else { "" }
    ));
    let mut count = 0;
    let mut run = |label: &str, twin| {
        count += 1;
        progress(&format!("Run {count} of {total}: {label}"));
        let log = folder.path().join(format!("run-{count}.jsonl"));
        run(&log, twin).with_context(|| {
            format!("run {count} of the calibration ({label}) failed, so no log was written")
        })?;
        anyhow::Ok(log)
    };

    let mut twins =
        Twins { probe: epsilon.is_none().then(|| run("one step", None)).transpose()?, logs: Vec::new() };
    let epsilon = twins.probe.as_deref().map_or(Ok(epsilon), epsilon_of)?.unwrap_or(f32::EPSILON.into());
    for number in (1..=TWINS).filter_map(NonZeroU32::new) {
        twins.logs.push(run(&format!("twin {number}"), Some(Twin { number, epsilon }))?);
        twins.check_newest()?;
    }
    progress(&format!("Run {total} of {total}: the real run"));
    Ok(TwinLogs { twins, _folder: folder })
}

/// On another node than the first, the set has no rank 0.
fn epsilon_of(set: &Path) -> Result<Option<f64>> {
    let rank = ranks::existing(set).into_iter().next().filter(|_| !set.exists()).unwrap_or(0);
    Ok(declared_epsilon(Reader::open(&ranks::path(set, rank))?.header()))
}

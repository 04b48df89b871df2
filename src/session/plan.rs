//! What to do with a run's steps.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::compare::{Options, Twins};
use crate::health::Guards;
use crate::log::{Header, Reader, check_access, check_path, replace};

#[derive(Clone, Default)]
pub struct Plan {
    /// The new log, or the set of them.
    pub generate: Option<PathBuf>,
    /// Whether it may replace an existing one.
    pub force: bool,
    /// The reference, or the set of them.
    pub compare: Option<PathBuf>,
    /// How to compare with it.
    pub options: Options,
    /// Whether to watch the run's health, and by which limits.
    pub guards: Option<Guards>,
    /// The runs whose noise the new log is to keep.
    pub twins: Option<Twins>,
    /// Where the ranks meet, if the reference is sharded otherwise.
    pub gathering: std::sync::Arc<super::Gathering>,
    /// Where they meet if their health is watched.
    pub replicas: std::sync::Arc<super::LiveReplicas>,
    /// If it is there, a fault of health does not stop the run, and is told to this at once.
    pub announce: Option<fn(&crate::verdict::Finding)>,
    /// If it is there, the nodes of a job tell each other their verdicts in these words.
    pub report_as_json: Option<fn(&crate::verdict::Outcome) -> String>,
}

/// Why a plan cannot be carried out. Each message names the cause, and then the remedy.
#[derive(Debug, thiserror::Error)]
enum PlanError {
    #[error("{0} can be read only once, and a live run reads it twice; save it to a file")]
    ReferenceIsAPipe(PathBuf),
    #[error("{0} is both the reference and the new log; give --generate-log another name")]
    ReferenceIsTheNewLog(PathBuf),
}

impl Plan {
    /// Checks both paths before any work is done, changes neither, and returns the reference's header.
    pub fn check(&self) -> Result<Option<Header>> {
        let reference = self.check_reference()?;
        if let Some(generate) = &self.generate {
            check_path(generate, self.force)?;
            check_access(generate)?;
        }
        Ok(reference)
    }

    /// The same for the reference alone.
    pub fn check_reference(&self) -> Result<Option<Header>> {
        let Some(compare) = &self.compare else { return Ok(None) };
        let can_be_read_twice = !compare.exists() || compare.is_file() || compare.is_dir();
        ensure!(can_be_read_twice, PlanError::ReferenceIsAPipe(compare.clone()));
        let header = Reader::open(compare)?.header().clone();
        if let Some(generate) = &self.generate {
            let written = [generate.clone(), replace::partial(generate)];
            ensure!(
                written.iter().all(|written| compare.canonicalize().ok() != written.canonicalize().ok()),
                PlanError::ReferenceIsTheNewLog(generate.clone())
            );
        }
        Ok(Some(header))
    }

    pub fn shares_verdict(&self) -> bool {
        self.report_as_json.is_some() && (self.compare.is_some() || self.guards.is_some())
    }

    /// Whether any step of a run under this plan can make it stop.
    pub fn may_stop(&self) -> bool {
        self.compare.is_some() || (self.guards.is_some() && self.announce.is_none())
    }
}

//! Checkpoints of a run: all that is needed to go on as if it had never stopped.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::Config;
use super::libtorch::with_view;
use super::optimizer::Counters;
use crate::checkpoint::Checkpoint;
use crate::fingerprint::{Dtype, Fingerprint};

const VERSION: u64 = 1;
const METADATA_KEY: &str = "samerun";
/// Of the tensors and of that entry, so that a damaged file is refused.
const DIGEST_KEY: &str = "samerun_digest";

/// The data's position and every random stream follow from `config.seed` and `step`.
#[derive(Serialize, Deserialize)]
struct Metadata {
    version: u64,
    step: u64,
    config: Config,
    counters: Counters,
}

/// A checkpoint to go on from.
pub struct Resume {
    /// The last step that it has taken.
    pub step: u64,
    /// The settings of the run that wrote it.
    pub config: Config,
    pub(super) counters: Counters,
    pub(super) tensors: Checkpoint,
}

impl Resume {
    /// Reads and verifies a checkpoint.
    pub fn open(path: &Path) -> Result<Self> {
        let (tensors, shown) = (Checkpoint::open(path)?, path.display());
        let json = tensors
            .metadata(METADATA_KEY)
            .with_context(|| format!("{shown} was not written by samerun train --save-checkpoint"))?;
        let version =
            json.parse::<serde_json::Value>().ok().and_then(|metadata| metadata["version"].as_u64());
        ensure!(version <= Some(VERSION), "{shown} is a checkpoint of a newer samerun; upgrade samerun");
        let Metadata { step, config, counters, .. } =
            serde_json::from_str(json).with_context(|| format!("{shown} has damaged settings"))?;
        let mut all = Fingerprint::default();
        for name in tensors.names() {
            all.absorb(name, &tensors.with_tensor(name, |view| Ok(Fingerprint::of(view.dtype, view.bytes)))?);
        }
        ensure!(
            tensors.metadata(DIGEST_KEY) == Some(&digest(all, json)),
            "{shown} is damaged: it does not match its digest; resume from an earlier one"
        );
        Ok(Self { step, config, counters, tensors })
    }
}

/// Where and when to write checkpoints.
pub struct Saving {
    /// Each checkpoint replaces the one before.
    pub path: PathBuf,
    /// Beside the last step.
    pub every: Option<std::num::NonZeroU64>,
}

/// Writes to a file beside `path` and renames it, so that `path` is always a whole checkpoint.
pub fn save(
    path: &Path,
    step: u64,
    config: &Config,
    counters: Counters,
    tensors: &[(String, &Tensor)],
) -> Result<()> {
    let mut all = Fingerprint::default();
    for (name, tensor) in tensors {
        all.absorb(name, &with_view(tensor, |view| Ok(Fingerprint::of(view.dtype, view.bytes)))?);
    }
    let json = serde_json::to_string(&Metadata { version: VERSION, step, config: config.clone(), counters })?;
    let metadata = [(DIGEST_KEY.into(), digest(all, &json)), (METADATA_KEY.into(), json)].into();
    let views = tensors.iter().map(|(name, tensor)| {
        (name, Stored(tensor, tensor.size().iter().map(|&size| size as usize).collect()))
    });

    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let write = || {
        safetensors::serialize_to_file(views, Some(metadata), &partial)?;
        std::fs::File::open(&partial)?.sync_all()?;
        Ok::<_, anyhow::Error>(std::fs::rename(&partial, path)?)
    };
    write()
        .inspect_err(|_| _ = std::fs::remove_file(&partial))
        .with_context(|| format!("cannot write the checkpoint {}", path.display()))
}

fn digest(mut all: Fingerprint, json: &str) -> String {
    all.absorb(METADATA_KEY, &Fingerprint::of(Dtype::Uint8, json.as_bytes()));
    format!("{:016x}", all.digest())
}

/// Copies its bytes only when the writer gets to it.
struct Stored<'a>(&'a Tensor, Vec<usize>);

impl safetensors::View for Stored<'_> {
    fn dtype(&self) -> safetensors::Dtype {
        if self.0.kind() == tch::Kind::Int64 { safetensors::Dtype::I64 } else { safetensors::Dtype::F32 }
    }

    fn shape(&self) -> &[usize] {
        &self.1
    }

    fn data(&self) -> Cow<'_, [u8]> {
        // The same call has just worked for the digest.
        with_view(self.0, |view| Ok(view.bytes.to_vec())).unwrap_or_default().into()
    }

    fn data_len(&self) -> usize {
        self.0.numel() * self.0.kind().elt_size_in_bytes()
    }
}

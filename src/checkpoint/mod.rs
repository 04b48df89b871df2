//! Reads safetensors and `torch.save` files: their tensors one at a time, and all other values at once.

mod literal;
mod numpy;
mod pickle;
mod safetensors_file;
mod torch_file;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

pub use literal::Literal;

use crate::fingerprint::Dtype;
use crate::log::import::tensorboard;
use crate::log::{Phase, Role, Shape, Step, element_count};
use crate::record::{Place, Recorder, TensorView};

/// The names under which a folder holds its weights, whole or as an index of shards.
const WEIGHT_FILES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const EXTENSIONS: [&str; 5] = ["safetensors", "pt", "pth", "ckpt", "bin"];

/// The tensors of one file, or of all shards of an index.
#[derive(Default)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Stored>,
    metadata: BTreeMap<String, String>,
    literals: BTreeMap<String, Literal>,
    is_safetensors: bool,
    unread: BTreeSet<Unread>,
}

/// What a checkpoint holds that was not read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unread {
    /// This folder's files beside the model's weights.
    OtherFiles(String),
    TorchScriptCode,
    /// Arrays of records or of `longdouble` are compared as bytes, so their values are not known.
    OtherArrays,
}

enum Stored {
    InFile {
        file: Arc<File>,
        dtype: Dtype,
        shape: Shape,
        offset: u64,
        length: usize,
        strides: Option<Vec<u64>>,
    },
    /// A NumPy array, or a plain number such as a step count or a learning rate.
    InMemory { dtype: Dtype, shape: Shape, bytes: Vec<u8>, is_plain_number: bool },
}

impl Stored {
    fn number(number: f64) -> Self {
        let bytes = number.to_le_bytes().into();
        Self::InMemory { dtype: Dtype::Float64, shape: Shape::new(), bytes, is_plain_number: true }
    }
}

#[derive(serde::Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Whether the path is meant as a checkpoint, by its name or its first bytes.
    pub fn is_one(path: &Path) -> bool {
        if path.is_dir() {
            return WEIGHT_FILES.iter().any(|name| path.join(name).exists());
        }
        let start = if path.is_file() { first_bytes(path).unwrap_or_default() } else { Vec::new() };
        let by_name =
            path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known))
                || is_index(path);
        let by_content =
            start.starts_with(b"PK") || start.starts_with(b"\x80") || start.get(4..9) == Some(b"\0\0\0\0{");
        (by_name || by_content) && !start.starts_with(b"{\"samerun") && !tensorboard::recognises(&start)
    }

    /// Opens a file, an index of shards, or the weights of a Hugging Face folder.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let found = WEIGHT_FILES.iter().map(|name| path.join(name)).find(|file| file.is_file());
            let checkpoint = Self::open(&found.with_context(|| {
                format!(
                    "{} has no model.safetensors; save the model there with save_pretrained",
                    path.display()
                )
            })?);
            let unread = Unread::OtherFiles(path.display().to_string());
            return checkpoint.map(|mut checkpoint| {
                checkpoint.unread.insert(unread);
                checkpoint
            });
        }
        let mut checkpoint = Self::default();
        if !is_index(path) {
            checkpoint.add_file(path)?;
            return Ok(checkpoint);
        }
        let index = serde_json::from_str::<ShardIndex>(&crate::text::read(path)?);
        let shards = index.with_context(|| format!("{} is malformed", path.display()))?.weight_map;
        for shard in shards.values().collect::<BTreeSet<_>>() {
            checkpoint.add_file(&path.with_file_name(shard))?;
        }
        if let Some((name, shard)) = shards.iter().find(|(name, _)| !checkpoint.contains(name)) {
            bail!("{shard} lacks {name}, which {} promises; download or save it again", path.display());
        }
        Ok(checkpoint)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let file = Arc::new(File::open(path).with_context(|| format!("cannot open {}", path.display()))?);
        let added = match first_bytes(path)?[..] {
            [] => Err(anyhow::anyhow!("it is empty")),
            [b'P', b'K', 3, 4, ..] => torch_file::add(&file, self),
            [b'{', b'"', b's', b'a', b'm', ..] => {
                bail!("{} is a log; compare two logs or two checkpoints", path.display())
            }
            [0x80, 2..=5, 0x8a, ..] => bail!(
                "{} has torch.save's format from before PyTorch 1.6; load it and save it again",
                path.display()
            ),
            _ => safetensors_file::add(&file, self),
        };
        added.with_context(|| {
            format!("{} is not a whole checkpoint; download or save it again", path.display())
        })
    }

    /// An entry of the files' free-form metadata.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// The values that are neither tensors nor numbers, sorted by name.
    pub fn literals(&self) -> impl Iterator<Item = (&str, &Literal)> {
        self.literals.iter().map(|(name, literal)| (name.as_str(), literal))
    }

    pub fn is_safetensors(&self) -> bool {
        self.is_safetensors
    }

    pub fn unread(&self) -> &BTreeSet<Unread> {
        &self.unread
    }

    /// Fingerprints all its tensors, as the initial state of a run.
    pub fn as_step(&self) -> Result<Step> {
        ensure!(
            !self.tensors.is_empty(),
            "the checkpoint holds no tensor; name the file with the model's weights"
        );
        let mut recorder = Recorder::new(Vec::new(), false);
        for name in self.names() {
            let place = Place { name, phase: Phase::Init, role: &Role::Parameter, microbatch: None };
            self.with_tensor(name, |view| recorder.observe(place, view))?;
        }
        recorder.finish_step(0)
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether this was a Python number rather than a tensor.
    pub fn is_plain_number(&self, name: &str) -> bool {
        matches!(self.tensors.get(name), Some(Stored::InMemory { is_plain_number: true, .. }))
    }

    /// Reads one tensor and lends it out.
    pub fn with_tensor<T>(&self, name: &str, read: impl FnOnce(TensorView) -> Result<T>) -> Result<T> {
        match self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor {name}"))? {
            Stored::InMemory { dtype, shape, bytes, .. } => read(TensorView { dtype: *dtype, shape, bytes }),
            Stored::InFile { file, dtype, shape, offset, length, strides } => {
                let mut bytes = vec![0; *length];
                file.read_exact_at(&mut bytes, *offset).with_context(|| format!("cannot read {name}"))?;
                if let Some(strides) = strides {
                    bytes = gather(&bytes, dtype.size(), shape, strides)
                        .with_context(|| format!("cannot read {name}"))?;
                }
                read(TensorView { dtype: *dtype, shape, bytes: &bytes })
            }
        }
    }
}

fn is_index(path: &Path) -> bool {
    path.to_string_lossy().ends_with(".index.json")
}

fn first_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path)?.take(16).read_to_end(&mut start)?;
    Ok(start)
}

/// The elements of a strided view, in row-major order.
fn gather(span: &[u8], size: usize, shape: &[u64], strides: &[u64]) -> Result<Vec<u8>> {
    let count = element_count(shape);
    // A stride of zero lets a few bytes claim any size.
    ensure!(
        count <= (span.len() as u64).max(1 << 26),
        "it expands {} bytes into {count} elements",
        span.len()
    );
    let element = |mut index: u64| {
        let mut position = 0;
        for (&length, &stride) in shape.iter().zip(strides).rev() {
            position += (index % length * stride) as usize * size;
            index /= length;
        }
        &span[position..position + size]
    };
    Ok((0..count).flat_map(element).copied().collect())
}

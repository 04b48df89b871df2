//! Reads the tensors in safetensors files, one at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::Metadata;

use crate::fingerprint::Dtype;
use crate::log::Shape;
use crate::record::TensorView;

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

/// The tensors of one file, or of all shards in a folder.
#[derive(Default)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Stored>,
    metadata: BTreeMap<String, String>,
}

struct Stored {
    file: Arc<File>,
    dtype: safetensors::Dtype,
    shape: Shape,
    offset: u64,
    length: usize,
}

#[derive(serde::Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Opens one safetensors file.
    pub fn open_file(path: &Path) -> Result<Self> {
        let mut checkpoint = Self::default();
        checkpoint.add_file(path)?;
        Ok(checkpoint)
    }

    /// Opens the weights of a Hugging Face folder.
    pub fn open_folder(folder: &Path) -> Result<Self> {
        let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
        let mut checkpoint = Self::default();
        if single.exists() {
            checkpoint.add_file(&single)?;
        } else if index.exists() {
            let shards = serde_json::from_str::<ShardIndex>(&crate::text::read(&index)?);
            let shards = shards.with_context(|| format!("{} is malformed", index.display()))?.weight_map;
            for shard in shards.values().collect::<std::collections::BTreeSet<_>>() {
                checkpoint.add_file(&folder.join(shard))?;
            }
        } else {
            bail!("{} has no model.safetensors; save the model there with save_pretrained", folder.display());
        }
        Ok(checkpoint)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let file = Arc::new(File::open(path).with_context(|| format!("cannot open {}", path.display()))?);
        let (start, metadata) = read_header(&file).with_context(|| {
            format!("{} is not a whole safetensors file; download or save it again", path.display())
        })?;
        self.metadata.extend(metadata.metadata().clone().unwrap_or_default());
        for (name, info) in metadata.tensors() {
            let (begin, end) = info.data_offsets;
            let shape = info.shape.iter().map(|&size| size as u64).collect();
            let stored = Stored {
                file: file.clone(),
                dtype: info.dtype,
                shape,
                offset: start + begin as u64,
                length: end - begin,
            };
            self.tensors.insert(name, stored);
        }
        Ok(())
    }

    /// An entry of the files' free-form metadata.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Reads one tensor and lends it out.
    pub fn with_tensor<T>(&self, name: &str, read: impl FnOnce(TensorView) -> Result<T>) -> Result<T> {
        let stored =
            self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor {name}"))?;
        let dtype = dtype_of(stored.dtype)
            .with_context(|| format!("{name} has the unsupported dtype {}", stored.dtype))?;
        let mut bytes = vec![0; stored.length];
        stored
            .file
            .read_exact_at(&mut bytes, stored.offset)
            .with_context(|| format!("cannot read {name}"))?;
        read(TensorView { dtype, shape: &stored.shape, bytes: &bytes })
    }
}

/// Where the data starts, and what is in it.
fn read_header(mut file: &File) -> Result<(u64, Metadata)> {
    let size = file.metadata()?.len();
    let mut length = [0; 8];
    ensure!(size > 0, "it is empty");
    file.read_exact(&mut length).ok().context("it ends inside its header")?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= LONGEST_HEADER, "it does not start with a header (is it a Git LFS pointer?)");
    ensure!(8 + length <= size, "it ends inside its header");
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).context("its header is corrupt")?;
    let expected = (8 + length).saturating_add(metadata.data_len() as u64);
    ensure!(size == expected, "it has {size} bytes, and its header promises {expected}");
    Ok((8 + length, metadata))
}

fn dtype_of(stored: safetensors::Dtype) -> Option<Dtype> {
    use safetensors::Dtype as Stored;
    Some(match stored {
        Stored::BOOL => Dtype::Bool,
        Stored::U8 => Dtype::Uint8,
        Stored::I8 => Dtype::Int8,
        Stored::U16 => Dtype::Uint16,
        Stored::I16 => Dtype::Int16,
        Stored::U32 => Dtype::Uint32,
        Stored::I32 => Dtype::Int32,
        Stored::U64 => Dtype::Uint64,
        Stored::I64 => Dtype::Int64,
        Stored::F8_E4M3 => Dtype::Float8E4m3fn,
        Stored::F8_E5M2 => Dtype::Float8E5m2,
        Stored::F8_E8M0 => Dtype::Float8E8m0fnu,
        Stored::F16 => Dtype::Float16,
        Stored::BF16 => Dtype::Bfloat16,
        Stored::F32 => Dtype::Float32,
        Stored::F64 => Dtype::Float64,
        Stored::C64 => Dtype::Complex64,
        _ => return None,
    })
}

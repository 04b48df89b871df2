//! The safetensors format.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;

use super::{Checkpoint, Literal, Stored};
use crate::fingerprint::Dtype;

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

/// These entries of the metadata say which program wrote the file, and with which settings.
const ABOUT_THE_FILE: [&str; 3] = ["format", "samerun", "samerun_digest"];

pub fn add(file: &Arc<File>, checkpoint: &mut Checkpoint) -> Result<()> {
    let (start, metadata) = read_header(file)?;
    checkpoint.is_safetensors = true;
    for (key, text) in metadata.metadata().clone().unwrap_or_default() {
        if !ABOUT_THE_FILE.contains(&key.as_str()) {
            checkpoint.literals.insert(format!("__metadata__.{key}"), Literal::Text(text.clone()));
        }
        checkpoint.metadata.insert(key, text);
    }
    for (name, info) in metadata.tensors() {
        let (begin, end) = info.data_offsets;
        // Types of under a byte are taken as their bytes.
        let (dtype, shape) = match dtype_of(info.dtype) {
            Some(dtype) => (dtype, info.shape.iter().map(|&size| size as u64).collect()),
            None => (Dtype::Uint8, vec![(end - begin) as u64]),
        };
        let stored = Stored::InFile {
            file: file.clone(),
            dtype,
            shape,
            offset: start + begin as u64,
            length: end - begin,
            strides: None,
        };
        checkpoint.tensors.insert(name, stored);
    }
    Ok(())
}

/// Where the data starts, and what is in it.
fn read_header(mut file: &File) -> Result<(u64, Metadata)> {
    let size = file.metadata()?.len();
    let mut length = [0; 8];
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
        Stored::F8_E4M3FNUZ => Dtype::Float8E4m3fnuz,
        Stored::F8_E5M2FNUZ => Dtype::Float8E5m2fnuz,
        Stored::F16 => Dtype::Float16,
        Stored::BF16 => Dtype::Bfloat16,
        Stored::F32 => Dtype::Float32,
        Stored::F64 => Dtype::Float64,
        Stored::C64 => Dtype::Complex64,
        _ => return None,
    })
}

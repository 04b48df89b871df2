//! What a recorder can learn of its reference before its first step.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::log::{Phase, Reader, Role, Shape, ranks};

/// The version of a reference, and the tensors that it starts with.
#[derive(Serialize)]
pub struct Outline {
    pub format: u64,
    pub world_size: u32,
    /// The name, phase, role and shape of each tensor of the initial state and the first training step.
    pub tensors: Vec<(String, Phase, Role, Shape)>,
}

impl Outline {
    pub fn read(set: &Path, rank: u32) -> Result<Self> {
        let mut reader = Reader::open(&ranks::path(set, rank))?;
        let mut tensors = Vec::new();
        while let Some(step) = reader.next_step()? {
            let slots = step.layout.slots.iter().zip(step.shapes.iter());
            tensors.extend(
                slots.map(|(slot, shape)| (slot.name.clone(), slot.phase, slot.role.clone(), shape.clone())),
            );
            if step.number > 0 {
                break;
            }
        }
        Ok(Self { format: reader.format(), world_size: reader.header().world_size, tensors })
    }
}

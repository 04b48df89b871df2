//! What a recorder can learn of its reference before its first step.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::log::{Reader, Role, Shape};

/// The parameters that a reference of one process starts with.
#[derive(Serialize)]
pub struct Outline(Vec<(String, Shape, u64, f64)>);

impl Outline {
    /// Each has its name, shape, digest and norm. A reference of several ranks, or without a step 0, has none.
    pub fn read(reference: &Path) -> Result<Self> {
        let mut reader = Reader::open(reference)?;
        let is_whole = reader.header().world_size == 1;
        let Some(step) = reader.next_step()?.filter(|step| step.number == 0 && is_whole) else {
            return Ok(Self(Vec::new()));
        };
        let tensors = step.layout.slots.iter().zip(step.shapes.iter()).zip(step.detail.iter().flatten());
        let parameters = tensors.filter(|((slot, _), _)| slot.role == Role::Parameter);
        Ok(Self(
            parameters
                .map(|((slot, shape), own)| (slot.name.clone(), shape.clone(), own.digest(), own.norm()))
                .collect(),
        ))
    }
}

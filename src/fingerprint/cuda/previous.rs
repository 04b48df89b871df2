//! The device's copies of the previous step, for the tensors that are followed.

use std::collections::HashMap;

use anyhow::Result;

use super::device::{Address, Device};
use super::table::Following;
use crate::fingerprint::Followed;

/// The copies are made before the job's optimizer allocates its state, so most of the free memory is left to it.
const LARGEST_SHARE: usize = 5;

#[derive(Default)]
pub struct PreviousStep {
    /// By name: the count of values, and where they are, unless the device had no room for them.
    copies: HashMap<String, (u64, Option<Address>)>,
    bytes: usize,
}

impl PreviousStep {
    /// Whether [`PreviousStep::copy_of`] would first have to free a copy of another size.
    pub fn is_resized(&self, name: &str, values: u64) -> bool {
        self.copies.get(name).is_some_and(|&(kept, address)| kept != values && address.is_some())
    }

    /// `None` if the device has no room for it.
    pub fn copy_of(
        &mut self,
        device: &mut dyn Device,
        followed: Followed,
        values: u64,
    ) -> Result<Option<(Address, Following)>> {
        match self.copies.get(followed.name) {
            Some(&(kept, address)) if kept == values => {
                return Ok(address.map(|address| (address, followed.subject.into())));
            }
            Some(&(kept, Some(outgrown))) => {
                device.free(outgrown)?;
                self.bytes -= kept as usize * size_of::<f32>();
            }
            _ => {}
        }
        let bytes = values as usize * size_of::<f32>();
        let has_room = self.bytes + bytes <= device.free_bytes()?.saturating_add(self.bytes) / LARGEST_SHARE;
        let address = if has_room { device.allocate(bytes)? } else { None };
        self.bytes += address.map_or(0, |_| bytes);
        self.copies.insert(followed.name.into(), (values, address));
        Ok(address.map(|address| (address, Following::FirstStep)))
    }
}

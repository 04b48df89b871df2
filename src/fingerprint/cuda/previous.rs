//! The device's copies of the previous step, for the tensors that are followed.

use std::collections::HashMap;

use anyhow::Result;

use super::device::{Address, Device};
use super::table::Following;
use crate::fingerprint::Followed;

/// By name: the count of values, and where they are, unless the device had no room for them.
#[derive(Default)]
pub struct PreviousStep(HashMap<String, (u64, Option<Address>)>);

impl PreviousStep {
    /// Whether [`PreviousStep::copy_of`] would first have to free a copy of another size.
    pub fn is_resized(&self, name: &str, values: u64) -> bool {
        self.0.get(name).is_some_and(|&(kept, address)| kept != values && address.is_some())
    }

    /// `None` if the device has no room for it.
    pub fn copy_of(
        &mut self,
        device: &mut dyn Device,
        followed: Followed,
        values: u64,
    ) -> Result<Option<(Address, Following)>> {
        match self.0.get(followed.name) {
            Some(&(kept, address)) if kept == values => {
                return Ok(address.map(|address| (address, followed.subject.into())));
            }
            Some(&(_, Some(outgrown))) => device.free(outgrown)?,
            _ => {}
        }
        let address = device.allocate(values as usize * size_of::<f32>())?;
        self.0.insert(followed.name.into(), (values, address));
        Ok(address.map(|address| (address, Following::FirstStep)))
    }
}

//! Follows the global generators, to tell when one came into another state.

use std::collections::BTreeMap;

use crate::log::{Role, Step};
use crate::verdict::{Cause, Finding, Parting};

#[derive(Default)]
pub struct Generators {
    /// The last step at whose end each agreed. One that is not seeded never has.
    agreed: BTreeMap<String, u64>,
    /// The same, before the latest step.
    agreed_before: BTreeMap<String, u64>,
}

impl Generators {
    pub fn push(&mut self, [reference, run]: [&Step; 2]) {
        self.agreed_before.clone_from(&self.agreed);
        for (name, state) in &run.context.generators {
            if reference.context.generators.get(name) == Some(state) {
                self.agreed.insert(name.clone(), run.number);
            }
        }
    }

    /// For a finding in the latest step.
    pub fn cause(&self, Finding { location, cause }: &Finding, steps: [&Step; 2]) -> Option<Cause> {
        let parting =
            |(generator, last): (&String, &u64)| Parting { generator: generator.clone(), step: last + 1 };
        match cause {
            Cause::OtherGeneratorState if location.microbatch.is_none_or(|index| index == 0) => {
                let last = self.agreed_before.get_key_value(location.tensor.as_ref()?)?;
                Some(Cause::StrayDraw(parting(last)))
            }
            Cause::OtherData => {
                let parted = self.agreed.iter().filter(|&(name, &last)| {
                    // Other data may make the forward pass draw more, which is then an effect and no cause.
                    last < location.step && !agrees_before_forward(name, steps)
                });
                parted.min_by_key(|(_, last)| **last).map(parting).map(Cause::DataAfterDraw)
            }
            _ => None,
        }
    }
}

fn agrees_before_forward(generator: &str, steps: [&Step; 2]) -> bool {
    let [old, new] = steps.map(|step| {
        let mut tagged = step.layout.slots.iter().zip(&step.tags);
        tagged.find(|(slot, _)| slot.role == Role::Generator && slot.name == generator).map(|(_, tag)| tag)
    });
    old.is_some() && old == new
}

//! Finds the operator at which a difference arose, in the traces of one step.
//!
//! It follows the data back from the tensor that differs, so operators that feed only logging,
//! and any change of order, do not matter.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::reruns::read_trace;
use super::{Blame, Operator};
use crate::log::{Phase, Step};
use crate::verdict::{Location, Side};

/// These only put samples together. If a batch differs through them, other samples were chosen.
const COLLATING: [&str; 7] = [
    "aten.copy_",
    "aten.stack",
    "aten.cat",
    "aten.full",
    "aten.new_full",
    "aten.fill_",
    "aten.constant_pad_nd",
];

/// One line of a trace, as `_operators.py` writes it.
#[derive(Deserialize)]
struct Call {
    name: String,
    /// The arguments that are no tensors.
    arguments: String,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
    /// It only views, copies or reads its input.
    is_transparent: bool,
    is_random: bool,
    /// It runs in a pass without gradients, of which one side may well have more.
    #[serde(default)]
    is_evaluation: bool,
    backward_of: Option<String>,
    module: Option<String>,
    source: Option<String>,
    code: Option<String>,
}

#[derive(Deserialize)]
struct Value {
    digest: String,
    /// No two storages of a step share it, even if one takes the other's memory.
    storage: u64,
    nan: u64,
    infinite: u64,
}

pub struct Trace {
    calls: Vec<Call>,
    /// The digest of the tensor that differs.
    target: Option<String>,
    is_target_data: bool,
}

impl Trace {
    pub fn read(log: &Path, rank: u32) -> Result<Self> {
        Ok(Self { calls: read_trace(log, rank)?, target: None, is_target_data: false })
    }

    pub fn aimed_at(self, step: &Step, location: &Location) -> Self {
        let mut tensors = step.layout.slots.iter().zip(step.detail.iter().flatten());
        let place = (location.phase, location.microbatch, location.tensor.as_ref());
        let found = tensors.find(|(slot, _)| (Some(slot.phase), slot.microbatch, Some(&slot.name)) == place);
        let target = found.map(|(_, fingerprint)| format!("{:016x}", fingerprint.digest()));
        Self { target, is_target_data: location.phase == Some(Phase::Data), ..self }
    }

    /// The calls that made the target from values which `other` has too, earliest first.
    fn origins(&self, other: &Self) -> Vec<&Call> {
        let mut known: HashSet<&str> =
            other.calls.iter().flat_map(|call| call.inputs.iter().chain(&call.outputs)).map(digest).collect();
        for call in self.calls.iter().filter(|call| call.is_transparent) {
            if call.inputs.iter().all(|input| known.contains(digest(input))) {
                known.extend(call.outputs.iter().map(digest));
            }
        }
        // What each call's unknown inputs came from: the call that gave that value, or last wrote that memory.
        let (mut by_digest, mut by_storage) = (HashMap::new(), HashMap::new());
        let mut parents: Vec<Vec<usize>> = Vec::new();
        for (index, call) in self.calls.iter().enumerate() {
            let unknown = call.inputs.iter().filter(|input| !known.contains(digest(input)));
            parents.push(
                unknown
                    .filter_map(|input| {
                        by_digest.get(digest(input)).or(by_storage.get(&input.storage)).copied()
                    })
                    .collect(),
            );
            for output in &call.outputs {
                by_digest.entry(digest(output)).or_insert(index);
                if !call.is_transparent {
                    by_storage.insert(output.storage, index);
                }
            }
        }

        let target = self.target.as_deref().filter(|target| !known.contains(target));
        let reads_target = |call: &Call| {
            call.outputs.is_empty() && call.inputs.iter().any(|input| Some(digest(input)) == target)
        };
        let mut open: BTreeSet<usize> = self.calls.iter().position(reads_target).into_iter().collect();
        let mut origins = Vec::new();
        while let Some(index) = open.pop_last() {
            open.extend(&parents[index]);
            let call = &self.calls[index];
            // A call that writes a part of a tensor may be the same on both sides, though the rest is not.
            let is_innocent = || {
                call.is_transparent
                    || (self.is_target_data && COLLATING.contains(&call.name.as_str()))
                    || other
                        .calls_like(call)
                        .any(|like| like.outputs.iter().map(digest).eq(call.outputs.iter().map(digest)))
            };
            if call.inputs.iter().all(|input| known.contains(digest(input))) && !is_innocent() {
                origins.insert(0, call);
            }
        }
        origins
    }

    fn calls_like<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = &'a Call> {
        self.calls.iter().filter(move |other| {
            (&other.name, &other.arguments, other.is_evaluation)
                == (&call.name, &call.arguments, call.is_evaluation)
                && other.inputs.iter().map(digest).eq(call.inputs.iter().map(digest))
        })
    }

    fn has_call_like(&self, call: &Call) -> bool {
        self.calls_like(call).next().is_some()
    }

    fn count(&self, like: &Call) -> usize {
        self.calls
            .iter()
            .filter(|call| (&call.name, call.is_evaluation) == (&like.name, like.is_evaluation))
            .count()
    }

    fn first_nan(&self) -> Option<&Call> {
        let has_nan = |values: &[Value]| values.iter().any(|value| value.nan > 0);
        self.calls
            .iter()
            .find(|call| !call.is_transparent && has_nan(&call.outputs) && !has_nan(&call.inputs))
    }
}

fn digest(value: &Value) -> &str {
    &value.digest
}

pub fn culprit(reference: &Trace, run: &Trace) -> Option<Operator> {
    let sides = [(run, reference, Side::Run), (reference, run, Side::Reference)];
    let origins: Vec<_> = sides
        .iter()
        .flat_map(|&(own, other, side)| {
            own.origins(other).into_iter().map(move |call| (call, own, other, side))
        })
        .collect();
    let is_non_finite = |call: &Call| call.outputs.iter().any(|output| output.nan + output.infinite > 0);
    // A call that both sides make is the plainest answer, and a constant that only one makes the least telling.
    let &(call, own, other, side) = origins.iter().min_by_key(|(call, own, other, _)| {
        // Where one side has an operator more, the next one on the other side gets new inputs too.
        let is_surplus = own.count(call) > other.count(call);
        (!other.has_call_like(call), !is_non_finite(call), call.inputs.is_empty(), !is_surplus)
    })?;

    let blame = match (other.has_call_like(call), call.is_random) {
        (true, true) => Blame::OtherRandomNumbers,
        (true, false) => Blame::OtherOutput,
        (false, _) => Blame::OnlyCalledBy(side),
    };
    let first_nan = own.first_nan().filter(|nan| !std::ptr::eq(*nan, call) && other.first_nan().is_none());
    let Call { name, backward_of, module, source, code, .. } = call;
    Some(Operator {
        name: name.clone(),
        backward_of: backward_of.clone(),
        module: module.clone(),
        source: source.clone(),
        code: code.clone(),
        blame,
        has_non_finite_output: is_non_finite(call),
        first_nan: first_nan.map(|nan| (nan.name.clone(), nan.backward_of.clone())),
    })
}

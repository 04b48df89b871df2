//! Compares runs that are sharded otherwise, or are other code. `docs/layouts.md` says how.
//!
//! Each side's ranks are merged, the tensors are paired, and two steps under the reference's names come out.

mod findings;
mod flat;
mod pairing;
mod passes;
mod ranks;
mod samples;
mod settings;
mod steps;

use std::collections::HashMap;
use std::mem::discriminant;

use anyhow::Result;

use super::noise::module_of;
use super::setup::declared_epsilon;
use super::{CompareError, Options, limits, widened};
use crate::log::{Header, Phase, Role, Slot, Step};
use crate::verdict::{Coverage, Finding, Gap, Item, Names, Paired, Side};
pub use findings::of_replicas;
use flat::{Flat, Tensor};
use pairing::Pairing;
use passes::{Nearness, Passes};
use ranks::{Ranks, rank_in, without_rank};
use samples::Sameness;
use settings::Governors;
use steps::{Builder, Pair};

pub struct Adapter {
    headers: [Vec<Header>; 2],
    options: Options,
    /// They are there if the sides' ranks are merged.
    ranks: Option<[Ranks; 2]>,
    /// It is kept until step 1 has shown the order of execution.
    initial: Option<[Flat; 2]>,
    pairing: Pairing,
    passes: Option<Passes>,
    governors: Governors,
    builder: Builder,
    /// The first tag of each buffer that only one side has.
    lone_buffers: HashMap<String, Option<u32>>,
    by_norms: Names,
    uncovered: Names,
    /// What differs between the run's ranks, and was compared on the first.
    unlike: Names,
    /// The run's ranks in the step before.
    latest: Vec<Step>,
    /// Whether an earlier step had another count of samples, and passed all the same.
    had_other_count: bool,
    /// Whether some steps were known to have the same samples, and whether some were not.
    samples: [bool; 2],
}

/// One step of both sides.
pub struct Adapted {
    pub steps: [Step; 2],
    /// What is at fault whatever the steps hold.
    pub fault: Option<Finding>,
    /// What explains a difference better than its first tensor does.
    explanation: Option<Finding>,
}

impl Adapter {
    /// Takes the first steps in common. `None` if they can be compared as they are.
    pub fn new(
        headers: &[Vec<Header>; 2],
        steps: [&[Step]; 2],
        options: &Options,
        is_across_layouts: bool,
        is_live: bool,
    ) -> Result<Option<Self>> {
        let [old, new] = [&steps[0][0], &steps[1][0]];
        let is_simple = !is_across_layouts && options.renames.is_empty() && have_same_groups(headers);
        if options.only_parameters
            || (is_simple
                && (old.number > 0 || old.layout.slots == new.layout.slots && old.shapes == new.shapes))
        {
            return Ok(None);
        }
        let mut builder = Builder::default();
        builder.is_detailed = [0, 1].map(|side| {
            (side == 1 && is_live)
                || headers[side][0].config.get("check_frequency").is_some_and(|every| every == 1)
        });
        let mut adapter = Self {
            headers: headers.clone(),
            options: options.clone(),
            ranks: is_across_layouts
                .then(|| [0, 1].map(|side| Ranks::new(&headers[side], steps[side], steps[1 - side]))),
            initial: None,
            pairing: Pairing::default(),
            passes: None,
            governors: Governors::default(),
            builder,
            lone_buffers: HashMap::new(),
            by_norms: Names::default(),
            uncovered: Names::default(),
            unlike: Names::default(),
            latest: Vec::new(),
            had_other_count: false,
            samples: [false; 2],
        };
        let mut initial = [0, 1].map(|side| match &adapter.ranks {
            Some(ranks) => ranks[side].merge(steps[side], |_| true).flat,
            None => Flat::of(&steps[side][0]),
        });
        // A resume has no step 0, so its weights pair by their names.
        for flat in initial.iter_mut().filter(|_| old.number > 0) {
            flat.tensors
                .retain(|tensor| matches!(tensor.slot.role, Role::Parameter | Role::Frozen | Role::Buffer));
            flat.tensors.iter_mut().for_each(|tensor| (tensor.own, tensor.tag) = (None, None));
        }
        adapter.pair(&initial, steps)?;
        adapter.initial = Some(initial);
        Ok((!is_simple || !adapter.pairing.pairs.iter().all(Paired::is_plain)).then_some(adapter))
    }

    fn pair(&mut self, initial: &[Flat; 2], steps: [&[Step]; 2]) -> Result<(), CompareError> {
        let positions = steps.map(|ranks| {
            let outputs = (0..)
                .zip(ranks)
                .flat_map(|(rank, step)| step.layout.slots.iter().map(move |slot| (rank, slot)));
            let outputs = outputs
                .filter(|(_, slot)| slot.role == Role::Activation)
                .map(|(rank, slot)| (rank, slot.name.as_str()));
            outputs.zip(0..).collect::<Vec<_>>().into_iter().rev().collect::<HashMap<(u32, &str), usize>>()
        });
        let position = |side: usize, tensor: &Tensor| {
            let name = without_rank(&tensor.slot.name);
            let module = module_of(&name).split('[').next().unwrap_or_default();
            positions[side].get(&(tensor.rank, module)).copied().unwrap_or(usize::MAX)
        };
        self.pairing = Pairing::new(initial.each_ref(), &self.options.renames, position)?;
        self.governors = Governors::new(&self.headers, &self.pairing);
        Ok(())
    }

    pub fn adapt(&mut self, steps: [&[Step]; 2], coverage: &mut Coverage) -> Result<Adapted> {
        let number = steps[0][0].number;
        if let Some(initial) = self.initial.take_if(|_| number > 0) {
            self.pair(&initial, steps)?;
        }
        let (mut fault, mut explanation) = (None, None);
        let flats = match &self.ranks {
            None => steps.map(|side| Flat::of(&side[0])),
            Some(ranks) => {
                let mut merged =
                    [0, 1].map(|side| ranks[side].merge(steps[side], |name| coverage.ignores(name)));
                let name_of = |side: usize, holders: &[ranks::Holder]| {
                    steps[side][holders[0].0].layout.slots[holders[0].1].name.clone()
                };
                if let Some(holders) = &merged[0].unlike_replicas {
                    return Err(
                        CompareError::FaultyReference { tensor: name_of(0, holders), step: number }.into()
                    );
                }
                if let Some(holders) = &merged[1].unlike_replicas {
                    let name = name_of(1, holders);
                    let expected = merged[0]
                        .flat
                        .tensors
                        .iter()
                        .find(|tensor| tensor.slot.name == name)
                        .and_then(|tensor| tensor.tag);
                    fault = Some(findings::of_replicas(steps[1], holders, expected));
                }
                for holders in &merged[1].unlike_others {
                    self.unlike.add(&name_of(1, holders));
                    fault = fault.or_else(|| findings::after_last_step(steps[1], &self.latest, holders));
                }
                self.latest = steps[1].into();
                let [terms, uncovered] = [
                    |side: &ranks::Merged| side.terms.clone(),
                    |side: &ranks::Merged| side.uncovered.clone(),
                ]
                .map(|names| merged.iter().flat_map(names).collect::<Vec<_>>());
                terms.iter().for_each(|name| coverage.add_lone_name(Side::Reference, Item::Term, name));
                uncovered
                    .iter()
                    .filter(|name| !coverage.ignores(name))
                    .for_each(|name| self.uncovered.add(name));
                for side in &mut merged {
                    side.flat.tensors.retain(|tensor| {
                        !terms.contains(&tensor.slot.name) && !uncovered.contains(&tensor.slot.name)
                    });
                }
                if number > 0 && !steps[0][0].is_final() {
                    let mut sameness = samples::compare(steps);
                    if self.is_widened() && sameness.is_of_floats(&steps[0][0]) {
                        sameness = Sameness::Unknown;
                    }
                    self.samples[usize::from(sameness != Sameness::Same)] = true;
                    explanation = findings::of_samples(number, &sameness)
                        .filter(|found| !found.location.tensor.iter().any(|name| coverage.ignores(name)));
                    let has_other_count = matches!(sameness, Sameness::OtherCount(..));
                    explanation.take_if(|_| has_other_count && self.had_other_count);
                    self.had_other_count |= has_other_count;
                    // Another count may be that of a batch which is not in the first dimension.
                    fault = explanation.clone().filter(|_| matches!(sameness, Sameness::Other(_))).or(fault);
                }
                merged.map(|side| side.flat)
            }
        };
        if self.pairing.is_port && self.passes.is_none() && number > 0 {
            self.pair_passes(&flats, coverage);
        }
        let pairs = self.pairs(&flats, coverage);
        let steps =
            self.builder.build(pairs, &flats, steps.map(|side| &side[0]), self.governors.settings(steps))?;
        self.builder.by_norms.sort();
        self.builder.by_norms.iter().for_each(|name| self.by_norms.add(name));
        Ok(Adapted { steps, fault, explanation })
    }

    fn pair_passes(&mut self, flats: &[Flat; 2], coverage: &mut Coverage) {
        let (mut change, mut norm) = (0.0, 0.0);
        for pair in self.pairs(flats, coverage) {
            if let [Some((old, _)), Some((new, _))] = &pair
                && old.slot.role == Role::ReceivedGradient
                && let Some((distance, own)) =
                    passes::distance(old, new).zip(old.norm).filter(|(distance, _)| distance.is_finite())
            {
                (change, norm) = (libm::hypot(change, distance * own), libm::hypot(norm, own));
            }
        }
        let epsilon = self
            .headers
            .iter()
            .filter_map(|side| declared_epsilon(&side[0]))
            .fold(f32::EPSILON.into(), f64::max);
        // Without gradients nothing speaks against a fault.
        let gradients = if norm > 0.0 { change / norm } else { f64::INFINITY };
        let agreeing = if self.is_widened() { widened::LIMIT } else { limits::at_onset(epsilon) / 4.0 };
        // Where widened runs have the same gradients, outputs that differ are two things.
        let far = if self.is_widened() && gradients <= agreeing { agreeing } else { passes::FAR };
        let nearness = Nearness { agreeing, far, gradients };
        self.passes = Some(Passes::new(flats.each_ref(), &self.pairing, &self.options.renames, nearness));
    }

    fn is_widened(&self) -> bool {
        self.headers[0][0].widening().is_float64()
    }

    /// The name under which a tensor is compared, and whether by its indices. `None` if it is not.
    fn name(&self, side: usize, slot: &Slot) -> Option<(String, bool)> {
        match slot.role {
            Role::Input | Role::Activation | Role::ActivationGradient if self.pairing.is_port => {
                Some((self.passes.as_ref()?.name(side, &slot.role, &slot.name)?.into(), true))
            }
            Role::Input
            | Role::Generator
            | Role::Activation
            | Role::ActivationGradient
            | Role::Loss
            | Role::Custom => Some((slot.name.clone(), true)),
            _ => match self.pairing.of(side, slot.owner()) {
                Some(pair) => Some((pair.name() + &slot.name[slot.owner().len()..], pair.has_indices)),
                // It must not meet a tensor of the reference that has found another partner.
                None if side == 1 && self.pairing.of(0, slot.owner()).is_some() => {
                    Some((format!("{}'", slot.name), true))
                }
                None => Some((slot.name.clone(), true)),
            },
        }
    }

    fn pairs(&mut self, flats: &[Flat; 2], coverage: &mut Coverage) -> Vec<Pair> {
        let (mut places, mut pairs) = (HashMap::new(), Vec::<Pair>::new());
        // A recorder that has cut a weight for the reference has not cut the gradient that autograd left.
        let is_cut = self.pairing.pairs.iter().flat_map(|pair| &pair.run).any(|name| name.contains("]."));
        let has_gradients = flats[0].tensors.iter().any(|tensor| tensor.slot.role == Role::ReceivedGradient);
        for (side, flat) in Side::BOTH.into_iter().zip(flats) {
            for tensor in flat.tensors.iter().filter(|tensor| !(is_cut && tensor.slot.role == Role::Gradient))
            {
                let slot = &tensor.slot;
                let Some((name, is_keyed)) = self.name(side as usize, slot) else {
                    if self.passes.is_some() {
                        let is_spare = self.options.allow_rounding || (self.is_widened() && has_gradients);
                        coverage.add_lone_name(
                            side,
                            if is_spare { Item::OfOtherCode } else { Item::Tensor },
                            &slot.name,
                        );
                    }
                    continue;
                };
                let is_counter = tensor.shape.is_empty() && matches!(slot.role, Role::State { .. });
                let own = Tensor {
                    slot: Slot { name: name.clone(), ..slot.clone() },
                    is_keyed: tensor.is_keyed && (is_keyed || is_counter),
                    shape: if is_keyed || slot.role != Role::Gradient {
                        tensor.shape.clone()
                    } else {
                        vec![tensor.count()]
                    },
                    ..tensor.clone()
                };
                let place = *places
                    .entry((slot.phase, slot.microbatch, discriminant(&slot.role), name))
                    .or_insert(pairs.len());
                if place == pairs.len() {
                    pairs.push([None, None]);
                }
                match &mut pairs[place][side as usize] {
                    Some((_, is_logged)) if is_counter => *is_logged = false,
                    Some((sum, is_logged)) => {
                        sum.add(&own);
                        *is_logged = false;
                    }
                    free => *free = Some((own.clone(), own.slot.name == slot.name)),
                }
            }
        }
        pairs.retain(|pair| match pair {
            [Some((lone, _)), None] => self.needs_partner(Side::Reference, lone, coverage),
            [None, Some((lone, _))] => self.needs_partner(Side::Run, lone, coverage),
            _ => true,
        });
        pairs
    }

    /// Other code keeps other constants, and only some layouts have master weights.
    fn needs_partner(
        &mut self,
        side: Side,
        Tensor { slot, tag, .. }: &Tensor,
        coverage: &mut Coverage,
    ) -> bool {
        let is_spare = match &slot.role {
            _ if !self.pairing.is_port && self.ranks.is_none() => false,
            Role::Buffer => {
                slot.phase == Phase::Init || self.lone_buffers.entry(slot.name.clone()).or_insert(*tag) == tag
            }
            Role::State { state } => state == "master",
            _ => false,
        };
        if is_spare {
            coverage.add_lone_name(side, Item::OfOtherCode, &slot.name);
        }
        !is_spare
    }

    /// The biases that one side has in parts, whose elements' places are not known.
    pub fn fused_biases(&self) -> impl Iterator<Item = String> {
        let fused = self
            .pairing
            .pairs
            .iter()
            .filter(|pair| !pair.has_indices && pair.reference.len() != pair.run.len());
        fused.map(Paired::name).filter(|name| name.ends_with("bias"))
    }

    /// Adds what the judge of these `adapted` steps could not know.
    pub fn explain(&self, finding: &mut Finding, adapted: &Adapted, run: &[Step]) {
        if let Some(explanation) = &adapted.explanation {
            return *finding = explanation.clone();
        }
        let location = &mut finding.location;
        let slot =
            adapted.steps[0].layout.slots.iter().find(|slot| Some(&slot.name) == location.tensor.as_ref());
        if let Some(slot) = slot {
            let pair = self.pairing.pairs.iter().find(|pair| pair.name() == slot.owner());
            let of_pair = pair.map(|pair| pair.run.join("+") + &slot.name[slot.owner().len()..]);
            let name = of_pair
                .or_else(|| self.passes.as_ref()?.in_run(&slot.name).map(String::from))
                .unwrap_or(slot.name.clone());
            if self.ranks.is_some() {
                let variant = rank_in(&name).map(|rank| rank as u32);
                location.rank = variant.or_else(|| findings::rank_of(location, &name, run)).unwrap_or(0);
            }
            location.in_run = Some(name).filter(|name| *name != slot.name);
        } else if let Some(rank) = location.tensor.as_deref().and_then(rank_in) {
            location.rank = rank as u32;
        }
        let world_sizes = self.headers.each_ref().map(Vec::len);
        if let Some(cause) = findings::factor_of_ranks(finding, &adapted.steps, world_sizes) {
            finding.cause = cause;
        }
    }

    /// The pairs that names alone would not have made, the gaps, and whether every step had the same samples.
    pub fn finish(self) -> (Vec<Paired>, Vec<Gap>, Option<bool>) {
        let mut gaps = Vec::new();
        gaps.extend((!self.uncovered.first.is_empty()).then_some(Gap::ShardsMissing(self.uncovered)));
        gaps.extend(self.builder.without_size.map(|(step, tensor)| Gap::Unsized { step, tensor }));
        gaps.extend(self.ranks.is_some().then_some(Gap::PassesOfRanks));
        gaps.extend((!self.unlike.first.is_empty()).then_some(Gap::UnlikeOnRanks(self.unlike)));
        gaps.extend(self.samples[1].then_some(Gap::Samples));
        gaps.extend((!self.by_norms.first.is_empty()).then_some(Gap::OnlyNorms(self.by_norms)));
        let pairs = self.pairing.pairs.into_iter().filter(|pair| !pair.is_plain()).collect();
        (pairs, gaps, (self.samples == [true, false]).then_some(true))
    }
}

/// A log that lists no groups may be of a version that did not.
fn have_same_groups(headers: &[Vec<Header>; 2]) -> bool {
    let [old, new] = headers.each_ref().map(|side| &side[0].parameter_groups);
    old == new || old.is_empty() || new.is_empty()
}

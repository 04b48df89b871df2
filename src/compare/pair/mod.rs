//! Turns one step of each side into pairs. [`Pairer::pair`] runs the stages, each of which has a file.

mod flat;
mod layouts;
mod lone;
mod measure;
mod names;
mod outputs;
mod passes;
mod port;
mod ranks;
pub mod replicas;
pub mod samples;
mod settings;
mod sums;
mod weights;

use std::sync::Arc;

use super::evidence::{Item, Known, PairedStep, is_inner_output};
use super::judge::{WIDENED_LIMIT, first_limit};
use super::setup::declared_epsilon;
use super::{CompareError, Options};
use crate::log::{Header, Layout, Phase, Role, Step};
use crate::verdict::{self, Coverage, Gap, Names, Paired, Side};
use flat::Flat;
use layouts::Layouts;
use lone::Lone;
use names::Match;
use outputs::Nearness;
use port::Port;
pub use ranks::rank_in;

/// It keeps what the stages have learned of the two runs.
pub struct Pairer {
    headers: [Vec<Header>; 2],
    options: Options,
    is_across_layouts: bool,
    /// It is there once the first steps have come, if the ranks are merged.
    layouts: Option<Layouts>,
    /// It is there if names alone do not pair the tensors.
    port: Option<Port>,
    /// The first steps in common, until a later one has shown the order of execution.
    initial: Option<[Vec<Step>; 2]>,
    has_begun: bool,
    lone: Lone,
    /// The latest two layouts that had the same tensors, and whether those hold a result.
    alike: Option<([Arc<Layout>; 2], bool)>,
    by_norms: Names,
    has_unscaled: bool,
}

/// What the stages have to say at the end.
#[derive(Default)]
pub struct Remarks {
    pub pairs: Vec<Paired>,
    pub gaps: Vec<Gap>,
    pub has_same_samples: Option<bool>,
}

/// Pairs two steps by their names alone.
pub fn by_names<'a>(steps: [&'a Step; 2], coverage: &mut Coverage) -> PairedStep<'a> {
    let mut pairer = Pairer::new(Default::default(), &Options::default(), false);
    pairer.match_up(steps.map(std::slice::from_ref), steps.map(Flat::of), None, coverage)
}

impl Pairer {
    /// With `is_across_layouts`, each side has the headers of all its ranks.
    pub fn new(headers: [Vec<Header>; 2], options: &Options, is_across_layouts: bool) -> Self {
        let is_widened = headers[0].iter().any(|header| header.widening().is_float64());
        let lone = Lone {
            allows_other_kernels: options.allow_rounding || is_widened,
            may_keep_other_state: is_across_layouts || is_widened,
            is_compiled: headers.each_ref().map(|side| side.iter().any(|header| header.compiled)),
            ..Lone::default()
        };
        Self {
            headers,
            options: options.clone(),
            is_across_layouts,
            layouts: None,
            port: None,
            initial: None,
            has_begun: false,
            lone,
            alike: None,
            by_norms: Names::default(),
            has_unscaled: false,
        }
    }

    /// Takes each side's ranks. What cannot be paired goes to the `coverage`.
    pub fn pair<'a>(
        &mut self,
        steps: [&'a [Step]; 2],
        coverage: &mut Coverage,
    ) -> Result<PairedStep<'a>, CompareError> {
        let firsts @ [old, new] = steps.map(|ranks| &ranks[0]);
        if old.sums.is_some() || new.sums.is_some() {
            let (items, has_result) = sums::pair(firsts, self.options.only_parameters, coverage);
            let paired = PairedStep { items, has_result, ..self.blank(steps) };
            return if self.is_across_layouts { Err(CompareError::LightAcrossLayouts) } else { Ok(paired) };
        }
        self.learn_names(steps)?;
        let is_rearranged = !self.options.is_against_truth && super::tokens::needs_rows(firsts);
        let is_split = !self.is_across_layouts
            && !self.options.only_parameters
            && (is_rearranged || old.is_split_unlike(new));
        let is_plain = self.port.is_none() && !is_split;
        if let Some(has_result) = self.plainly_same(firsts).filter(|_| is_plain) {
            return Ok(PairedStep { has_result, ..self.blank(steps) });
        }

        let (mut flats, fault) = match &mut self.layouts {
            Some(layouts) => layouts.merge(steps, coverage)?,
            None => (firsts.map(Flat::of), None),
        };
        self.rename(&mut flats, steps, coverage);
        self.undo_loss_scale(&mut flats, firsts);
        let splits = is_split.then(|| firsts.map(|step| step.layout.microbatch_count()));
        splits.into_iter().for_each(|counts| passes::across_splits(&mut flats, counts));
        let mut paired = self.match_up(steps, flats, splits, coverage);
        paired.items.splice(0..0, fault.map(|fault| Item::Fault(fault.into())));
        if is_plain
            && !paired.differs()
            && (&old.layout.slots, &old.layout.settings) == (&new.layout.slots, &new.layout.settings)
        {
            self.alike = Some((firsts.map(|step| step.layout.clone()), paired.has_result));
        }
        Ok(paired)
    }

    pub fn goes_by_names(&self) -> bool {
        self.port.is_none() && !self.is_across_layouts
    }

    /// Forgets which layouts have been seen, so that a new coverage gets to see their names.
    pub fn look_anew(&mut self) {
        (self.alike, self.by_norms) = Default::default();
    }

    pub fn finish(self) -> Remarks {
        let has_same_samples = self.layouts.as_ref().is_some_and(Layouts::has_same_samples).then_some(true);
        let mut gaps: Vec<_> = self.layouts.into_iter().flat_map(Layouts::gaps).collect();
        gaps.extend(self.by_norms.into_gap(Gap::OnlyNorms));
        gaps.extend(self.has_unscaled.then_some(Gap::LossScale));
        Remarks { pairs: self.port.iter().flat_map(Port::pairs).cloned().collect(), gaps, has_same_samples }
    }

    fn blank<'a>(&self, logged: [&'a [Step]; 2]) -> PairedStep<'a> {
        PairedStep {
            number: logged[1][0].number,
            rank: self.headers[1].first().map_or(0, |header| header.rank),
            items: Vec::new(),
            logged,
            splits: None,
            is_forward_unseen: self.is_across_layouts,
            has_result: false,
            first_by_token: None,
        }
    }

    /// The usual case, told without a look at single tensors. Returns whether the steps hold a result.
    fn plainly_same(&self, steps @ [old, new]: [&Step; 2]) -> Option<bool> {
        let (layouts, has_result) = self.alike.as_ref()?;
        let mut roles = old.roles.iter().zip(&new.roles);
        let mut details = old.detail.iter().flatten().zip(new.detail.iter().flatten());
        let is_same = layouts.iter().zip(steps).all(|(known, step)| Arc::ptr_eq(known, &step.layout))
            && (&old.tags, &old.settings, &old.shapes) == (&new.tags, &new.settings, &new.shapes)
            && roles.all(|(old, new)| old.fingerprint.same_bits(&new.fingerprint))
            && details.all(|(old, new)| old.same_bits(new));
        is_same.then_some(*has_result)
    }

    /// The first steps in common show whether the names pair the tensors, and the next show how else.
    fn learn_names(&mut self, steps: [&[Step]; 2]) -> Result<(), CompareError> {
        let [old, new] = steps.map(|ranks| &ranks[0]);
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let [old_groups, new_groups] = self.headers.each_ref().map(|side| &side[0].parameter_groups);
        let has_same_groups = old_groups == new_groups || old_groups.is_empty() || new_groups.is_empty();
        let is_simple = !self.is_across_layouts && self.options.renames.is_empty() && has_same_groups;
        if is_first {
            let has_same_start =
                old.number > 0 || (old.layout.slots == new.layout.slots && old.shapes == new.shapes);
            self.layouts = self.is_across_layouts.then(|| Layouts::new(&self.headers, steps));
            let needs_port = !(self.options.only_parameters
                || self.options.is_against_truth
                || (is_simple && has_same_start));
            self.initial = needs_port.then(|| steps.map(<[Step]>::to_vec));
        }
        let Some(initial) = &self.initial else { return Ok(()) };
        let mut flats = [0, 1].map(|side| match &self.layouts {
            Some(layouts) => layouts.whole(side, &initial[side]),
            None => Flat::of(&initial[side][0]),
        });
        // A resume has no step 0, so its weights pair by their names.
        for flat in flats.iter_mut().filter(|_| initial[0][0].number > 0) {
            flat.tensors
                .retain(|tensor| matches!(tensor.slot.role, Role::Parameter | Role::Frozen | Role::Buffer));
            flat.tensors.iter_mut().for_each(|tensor| (tensor.own, tensor.tag) = (None, None));
        }
        let port = Port::new(&flats, steps, &self.headers, &self.options.renames)?;
        self.lone.may_keep_other_state |= port.is_other_code();
        self.port = Some(port).filter(|port| !is_simple || port.pairs().next().is_some());
        if old.number > 0 || self.port.is_none() {
            self.initial = None;
        }
        Ok(())
    }

    fn rename<'a>(&mut self, flats: &mut [Flat<'a>; 2], steps: [&'a [Step]; 2], coverage: &mut Coverage) {
        let Some(port) = &mut self.port else { return };
        let headers = self.headers.each_ref().map(|side| &side[0]);
        if steps[0][0].number > 0 {
            port.pair_outputs(flats, &self.options.renames, |gradients| {
                match headers[0].widening().is_float64() {
                    // Where widened runs have the same gradients, outputs that differ are two things.
                    true if gradients <= WIDENED_LIMIT => {
                        Nearness { agreeing: WIDENED_LIMIT, far: WIDENED_LIMIT, gradients }
                    }
                    true => Nearness { agreeing: WIDENED_LIMIT, far: outputs::FAR, gradients },
                    false => {
                        let epsilon = headers
                            .into_iter()
                            .filter_map(declared_epsilon)
                            .fold(f32::EPSILON.into(), f64::max);
                        Nearness { agreeing: first_limit(epsilon) / 4.0, far: outputs::FAR, gradients }
                    }
                }
            });
        }
        let has_gradients = steps[0][0].find_role(&Role::ReceivedGradient).is_some();
        port.rename(flats, steps, &mut |side, slot| {
            let is_spare = self.lone.allows_other_kernels
                && (has_gradients
                    || slot.role == Role::Input
                    || is_inner_output(&steps[side as usize][0], slot));
            if !coverage.ignores_slot(slot) {
                coverage.add_lone_name(
                    side,
                    if is_spare { verdict::Item::OfOtherCode } else { verdict::Item::Tensor },
                    &slot.name,
                );
            }
        });
    }

    /// Two real runs that both scale their losses must do so alike, since a scale changes what underflows.
    fn undo_loss_scale(&mut self, flats: &mut [Flat; 2], steps: [&Step; 2]) {
        let [old, new] = flats.each_ref().map(passes::has_loss_scale);
        let reference = &self.headers[0][0];
        if !old && reference.lacks.todays_recorder {
            passes::forget_loss_scale(&mut flats[1]);
        } else if old != new || (old && reference.widening().is_float64()) {
            self.has_unscaled = true;
            flats.iter_mut().zip(steps).for_each(|(flat, step)| passes::unscale(flat, step.loss_scale()));
        }
    }

    fn match_up<'a>(
        &mut self,
        steps: [&'a [Step]; 2],
        mut flats: [Flat<'a>; 2],
        splits: Option<[u32; 2]>,
        coverage: &mut Coverage,
    ) -> PairedStep<'a> {
        let mut paired = PairedStep { splits, ..self.blank(steps) };
        paired.is_forward_unseen |= splits.is_some();
        if self.options.only_parameters {
            flats
                .iter_mut()
                .for_each(|flat| flat.tensors.retain(|tensor| tensor.slot.role == Role::Parameter));
        }
        let (mut both, mut ignored, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for own in
            names::tensors(flats.each_mut().map(|flat| std::mem::take(&mut flat.tensors)), splits.is_some())
        {
            if coverage.ignores_slot(&names::first(&own).slot) {
                let [old, new] = own;
                ignored.extend(old.zip(new).map(<[_; 2]>::from));
                continue;
            }
            match self.sort(own, &paired, coverage) {
                Some(Ok(sides)) => both.push(sides),
                Some(Err(item)) => others.push((both.len(), item)),
                None => {}
            }
        }
        paired.items = measure::pairs(both, &ignored, &flats).into_iter().map(Item::Pair).collect();
        others.into_iter().rev().for_each(|(place, item)| paired.items.insert(place, item));
        if !self.options.only_parameters {
            let mut settings = names::settings(&flats);
            settings.retain(|item| !matches!(item, Item::Setting { name, .. } if coverage.ignores(name)));
            flats.iter().flat_map(|flat| &flat.settings).for_each(|(name, _)| _ = coverage.ignores(name));
            let is_later = |item: &Item| item.slot().is_some_and(|slot| slot.phase >= Phase::Optimizer);
            let optimizer = paired.items.iter().position(is_later).unwrap_or(paired.items.len());
            paired.items.splice(optimizer..optimizer, settings);
        }

        let is_unmeasured = |pair: &&super::evidence::Pair| {
            !matches!(pair.known, Known::SameBits) && pair.measure().is_none()
        };
        paired.pairs().filter(is_unmeasured).for_each(|pair| self.by_norms.add(pair.slot().owner()));
        // Across splits the forward passes are not compared, so only what follows from their gradients counts.
        let is_result = |role: &Role| match role {
            Role::Input | Role::Generator | Role::Frozen | Role::Companion { .. } => false,
            Role::Gradient | Role::ReceivedGradient | Role::Parameter | Role::State { .. } => true,
            _ => splits.is_none(),
        };
        let has_result = paired.items.iter().any(|item| {
            !matches!(item, Item::Lone(..)) && item.slot().is_some_and(|slot| is_result(&slot.role))
        });
        PairedStep { has_result, ..paired }
    }

    /// Gives two tensors that can be measured, or else a difference. What is neither is listed.
    fn sort<'a>(
        &mut self,
        own: Match<'a>,
        paired: &PairedStep,
        coverage: &mut Coverage,
    ) -> Option<Result<measure::Sides<'a>, Item<'a>>> {
        let (side, tensor) = match own {
            [Some(old), Some(mut new)] => {
                // Other code may hold the same values in another shape.
                if self.port.is_some() && old.count() == new.count() {
                    new.shape.clone_from(&old.shape);
                }
                let are_floats = [&old, &new].iter().all(|side| side.slot.dtype.epsilon().is_some());
                let has_same_dtype =
                    old.slot.dtype == new.slot.dtype || (self.options.is_against_truth && are_floats);
                if has_same_dtype && old.shape == new.shape {
                    return Some(Ok([old, new]));
                }
                return Some(Err(Item::Form([old, new])));
            }
            _ if self.options.only_parameters => return None,
            [old, new] => old.map(|old| (Side::Reference, old)).or(new.map(|new| (Side::Run, new)))?,
        };
        match self.lone.sort(side, &tensor, paired.steps()[side as usize]) {
            Some(item) => coverage.add_lone_name(side, item, &tensor.slot.name),
            None => return Some(Err(Item::Lone(side, tensor))),
        }
        None
    }
}

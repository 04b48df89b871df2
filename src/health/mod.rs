//! One run and no reference: when did it go wrong, and where? `docs/check.md` gives the rules.

mod activations;
mod checkpoint;
mod guard;
mod loss;
mod non_finite;
mod range;
mod ranks;
mod replicas;
mod result;
mod sampler;
mod scalars;
mod spikes;
mod tracer;
mod updates;

use std::collections::HashMap;

pub use checkpoint::{CheckpointCheck, check_checkpoint};
pub use guard::Tally;
pub use non_finite::Origins;
pub use range::{Misfit, NumberFormat, RangeCheck, check_range};
pub use ranks::{check_replicas, check_set};
pub use replicas::Replicas;
pub use result::Check;
pub use sampler::SamplerTally;
pub use scalars::check_nodes;

use crate::failure::Failure;
use crate::log::{Code, Header, Phase, Reader, Role, Sampling, Step, Unseen};
use crate::verdict::{Concern, Finding, Gap, Outcome, Warnings};
use activations::ActivationWatch;
use loss::LossWatch;
use spikes::SpikeWatch;
use tracer::Tracer;
use updates::UpdateWatch;

/// The rules that compare a step with those before it wait for this many.
const WARM_UP: u64 = 20;

/// The limits of the standard guards, and what is known of the data.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Health")]
pub struct Guards {
    /// Warn of a gradient norm above this
    #[arg(long, value_name = "NORM", default_value_t = Guards::DEFAULT.max_grad_norm, value_parser = limit)]
    pub max_grad_norm: f64,
    /// Warn of a loss above this, if it is also above --loss-jump
    #[arg(long, value_name = "LOSS", default_value_t = Guards::DEFAULT.max_loss, value_parser = limit)]
    pub max_loss: f64,
    /// How many times the mean of the last five losses such a loss must be
    #[arg(long, value_name = "FACTOR", default_value_t = Guards::DEFAULT.loss_jump, value_parser = limit)]
    pub loss_jump: f64,
    /// The data is shuffled, so a lasting shift of the loss is a fault and not just a warning
    #[arg(long)]
    pub shuffled: bool,
    /// The ranks update their own copies of the weights, as in local SGD, so do not compare those
    #[arg(long)]
    pub local_updates: bool,
}

impl Guards {
    pub const DEFAULT: Self =
        Self { max_grad_norm: 100.0, max_loss: 10.0, loss_jump: 4.0, shuffled: false, local_updates: false };
}

/// A limit of NaN would switch its guard off without a word.
fn limit(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&limit| limit >= 0.0).ok_or("it must be a number, at least 0")
}

/// Watches a run step by step, in memory that does not grow with it.
pub struct Monitor {
    guards: Guards,
    rank: u32,
    world_size: u32,
    host: Option<String>,
    code: Code,
    /// What a log that is read lacks.
    sampling: Sampling,
    /// It is there in a live run under `--guard`.
    pub tally: Option<Tally>,
    sampler: Option<SamplerTally>,
    /// Whether the user has asked only about the sampler. The loss of RL may well leap.
    is_only_of_sampler: bool,
    origins: Origins,
    /// Optimizers that take turns each have their own course, which is kept under their first parameter.
    courses: HashMap<String, Course>,
    first_step: Option<u64>,
    furthest_step: Option<u64>,
    lacks_updates: bool,
    steps: u64,
    last_healthy_step: Option<u64>,
    fault: Option<Finding>,
    warnings: Warnings,
    tracer: Option<Tracer>,
}

#[derive(Default)]
struct Course {
    steps: u64,
    activations: ActivationWatch,
    spikes: SpikeWatch,
    updates: UpdateWatch,
    loss: LossWatch,
}

/// Checks a log as far as its first fault. With `trace`, it keeps what the HTML page draws.
pub fn check_log(mut log: Reader, guards: Guards, trace: bool) -> Check {
    let mut monitor = Monitor::new(log.header(), guards, trace);
    (monitor.sampling, monitor.tally) = (log.header().sampling(), None);
    monitor.is_only_of_sampler = false;
    let failure = loop {
        match log.next_step() {
            Ok(Some(step)) if monitor.push(&step) => {}
            other => break other.err().map(Failure::from),
        }
    };
    while let Some(tracer) = &mut monitor.tracer
        && let Ok(Some(step)) = log.next_step()
    {
        tracer.step(&step, false);
    }
    monitor.finish(failure, log.unseen())
}

impl Monitor {
    pub fn new(header: &Header, mut guards: Guards, trace: bool) -> Self {
        guards.shuffled |= header.source == "train"
            || header.config.get("shuffled_data").is_some_and(|shuffled| shuffled == true);
        Self {
            guards,
            rank: header.rank,
            world_size: header.world_size,
            host: header.host.clone(),
            code: header.code.clone(),
            sampling: Sampling::default(),
            tally: header.config.contains_key("guard").then(Tally::default),
            sampler: SamplerTally::of(header),
            is_only_of_sampler: header.config.contains_key("check_sampler")
                && !header.config.contains_key("guard")
                && header.config.get("health").is_some_and(|health| health == false),
            origins: Origins::default(),
            courses: HashMap::new(),
            first_step: None,
            furthest_step: None,
            lacks_updates: false,
            tracer: trace.then(Tracer::new),
            steps: 0,
            last_healthy_step: None,
            fault: None,
            warnings: Warnings::default(),
        }
    }

    /// Takes the next step, and returns whether the run is still healthy.
    pub fn push(&mut self, step: &Step) -> bool {
        if self.fault.is_some() {
            return false;
        } else if step.is_left_out() && step.guarded.is_none() {
            return true;
        }
        self.first_step.get_or_insert(step.number);
        let is_repeat = Some(step.number) <= self.furthest_step;
        // A restart sets the loss and the updates back, which is no leap.
        if Some(step.number) <= self.last_healthy_step {
            self.courses.clear();
        }
        self.furthest_step = self.furthest_step.max(Some(step.number));
        self.steps += u64::from(step.number > 0 && !is_repeat);
        let twice = step.guarded.as_ref().and_then(|guarded| {
            self.tally.as_mut().unwrap_or(&mut Tally::default()).push(step.number, guarded)
        });
        let sampled = self
            .sampler
            .as_mut()
            .zip(step.sampler.as_ref())
            .and_then(|(tally, own)| tally.push(step.number, own));
        let fault =
            twice.or(sampled).or_else(|| if self.is_only_of_sampler { None } else { self.find_fault(step) });
        if let Some(tracer) = self.tracer.as_mut().filter(|_| !is_repeat || fault.is_some()) {
            tracer.step(step, fault.as_ref().is_some_and(|fault| fault.location.step == step.number));
        }
        let Some(mut fault) = fault else {
            self.last_healthy_step = Some(step.number);
            return true;
        };
        fault.location.rank = self.rank;
        self.fail(fault);
        false
    }

    /// Takes a fault, which may be another rank's, unless it has an earlier one.
    pub fn fail(&mut self, fault: Finding) {
        if self.fault.is_none() {
            let before = fault.location.step.checked_sub(1).filter(|&before| Some(before) >= self.first_step);
            self.last_healthy_step = before.min(self.last_healthy_step.or(before));
            self.fault = Some(fault);
        }
    }

    pub fn compares_replicas(&self) -> bool {
        !self.guards.local_updates
    }

    pub fn fault(&self) -> Option<&Finding> {
        self.fault.as_ref()
    }

    fn find_fault(&mut self, step: &Step) -> Option<Finding> {
        let non_finite = self.origins.fault(step);
        // A huge gradient overflows the optimizer's state, and is then the earlier evidence.
        let is_first = |fault: &Finding| fault.location.phase < Some(Phase::Optimizer) || step.was_skipped();
        if non_finite.as_ref().is_some_and(is_first) {
            return non_finite;
        }
        if step.was_skipped() {
            self.warnings.add(step.number, Concern::SkippedStep);
        }
        if step.number == 0 || step.was_skipped() {
            return non_finite;
        }
        let limit = self.guards.max_grad_norm;
        if let Some(norm) = step.metric("group:all:grad_l2").filter(|&norm| norm > limit) {
            self.warnings.add(step.number, Concern::GradientNorm { metric: None, norm, limit });
        }
        let parameters = step.find_role(&Role::Parameter);
        self.lacks_updates |= parameters.is_some()
            && step.metric("group:all:grad_l2").is_some()
            && step.metric("update_norm").is_none();
        let key = parameters.map_or("", |role| &step.layout.slots[step.layout.roles[role][0]].name);
        let course = self.courses.entry(key.into()).or_default();
        course.steps += 1;
        let (is_armed, warnings) = (course.steps > WARM_UP, &mut self.warnings);
        if let Some(fault) = course.activations.push(step, is_armed) {
            return Some(fault);
        }
        let spike = course.spikes.push(step, is_armed, warnings);
        let update = course.updates.push(step, is_armed);
        let shift = step.loss.and_then(|loss| course.loss.push(step.number, loss.0, &self.guards, warnings));
        // A learning rate that leaps also lifts the parameters' peak.
        let is_gradient = |fault: &Finding| {
            fault.location.tensor.as_ref().is_none_or(|name| name.ends_with(".grad") || name == "gradients")
        };
        match spike {
            Some(spike) if is_gradient(&spike) => Some(spike),
            spike => non_finite.or(update).or(spike).or(shift),
        }
    }

    /// Gives the verdict. `failure` is what kept the run from its proper end.
    pub fn finish(self, failure: Option<Failure>, unseen: &[Unseen]) -> Check {
        let trace = self.tracer.map(|tracer| Box::new(tracer.finish(self.fault.as_ref())));
        let mut evidence = result::evidence(self.steps, self.fault, failure);
        evidence.gaps.extend(self.lacks_updates.then_some(Gap::SizeOfUpdates));
        evidence.gaps.extend(
            (self.steps > 0 && evidence.failure.is_none() && !self.is_only_of_sampler)
                .then_some(Gap::WarmUp(WARM_UP)),
        );
        evidence.gaps.extend(self.guards.local_updates.then_some(Gap::LocalUpdates));
        evidence.gaps.extend(self.tally.iter().flat_map(Tally::gaps));
        evidence.gaps.extend(self.sampler.iter().flat_map(SamplerTally::gaps));
        evidence.gaps.extend((!self.sampling.is_full()).then_some(Gap::Sampled(self.sampling)));
        evidence.gaps.extend(unseen.iter().cloned().map(Gap::Unseen));
        let mut outcome = Outcome::of(evidence);
        outcome.name_class(&self.code);
        Check {
            ranks: Some(self.world_size),
            steps_checked: self.steps,
            last_healthy_step: self.last_healthy_step,
            warnings: self.warnings,
            guard: self.tally,
            sampler: self.sampler,
            host: self.host,
            trace,
            ..Check::new(outcome)
        }
    }
}

//! One run and no reference: when did it go wrong, and where? `docs/check.md` gives the rules.

mod checkpoints;
mod loss;
mod non_finite;
mod range;
mod scalars;
mod spikes;
mod tracer;
mod updates;

use std::collections::HashMap;

use anyhow::Result;

pub use checkpoints::{check_checkpoint, compare_checkpoints};
pub use non_finite::Origins;
pub use range::{NumberFormat, RangeFindings, check_range};
pub use scalars::check_scalars;

use crate::compare::{Cause, CauseKind, Findings, Location, Verdict, Warning};
use crate::log::{Header, Number, Phase, Reader, Role, Slot, Step};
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
    #[arg(long, value_name = "NORM", default_value_t = 100.0, value_parser = limit)]
    pub max_grad_norm: f64,
    /// Warn of a loss above this that is also a jump
    #[arg(long, value_name = "LOSS", default_value_t = 10.0, value_parser = limit)]
    pub max_loss: f64,
    /// A jump is this many times the mean of the last five losses
    #[arg(long, value_name = "FACTOR", default_value_t = 4.0, value_parser = limit)]
    pub loss_jump: f64,
    /// The data is shuffled, so a lasting shift of the loss is a fault and not just a warning
    #[arg(long)]
    pub shuffled: bool,
}

/// A limit of NaN would switch its guard off without a word.
fn limit(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&limit| limit >= 0.0).ok_or("it must be a number, at least 0")
}

struct Fault {
    location: Location,
    cause: Cause,
}

impl Fault {
    fn new(location: Location, kind: CauseKind, text: impl Into<String>) -> Self {
        Self { location, cause: Cause { kind, text: text.into() } }
    }
}

fn at_slot(step: &Step, slot: &Slot, text: String) -> Location {
    Location {
        microbatch: slot.microbatch,
        group: Some(slot.group.clone()),
        tensor: Some(slot.name.clone()),
        ..Location::new(step.number, 0, slot.phase, text)
    }
}

/// Watches a run step by step, in memory that does not grow with it.
pub struct Monitor {
    guards: Guards,
    rank: u32,
    origins: Origins,
    /// By first parameter, since optimizers that take turns each have their own course.
    courses: HashMap<String, Course>,
    first_step: Option<u64>,
    lacks_updates: bool,
    findings: Findings,
    tracer: Option<Tracer>,
}

#[derive(Default)]
struct Course {
    steps: u64,
    spikes: SpikeWatch,
    updates: UpdateWatch,
    loss: LossWatch,
}

/// Checks a log as far as its first fault. With `trace`, it keeps what the HTML page draws.
pub fn check_log(mut log: Reader, guards: Guards, trace: bool) -> Findings {
    let mut monitor = Monitor::new(log.header(), guards, trace);
    let ending = loop {
        match log.next_step() {
            Ok(Some(step)) if monitor.push(&step) => {}
            other => break other.map(drop),
        }
    };
    while let Some(tracer) = &mut monitor.tracer
        && let Ok(Some(step)) = log.next_step()
    {
        tracer.step(&step, false);
    }
    let mut findings = monitor.finish(ending);
    findings.not_compared.extend_from_slice(log.notes());
    findings
}

impl Monitor {
    /// Of the header it reads only the rank, and whether the data is shuffled.
    pub fn new(header: &Header, mut guards: Guards, trace: bool) -> Self {
        guards.shuffled |= header.source == "train"
            || header.config.get("shuffled_data").is_some_and(|shuffled| shuffled == true);
        Self {
            guards,
            rank: header.rank,
            origins: Origins::default(),
            courses: HashMap::new(),
            first_step: None,
            lacks_updates: false,
            tracer: trace.then(Tracer::new),
            findings: Findings { ranks: Some(header.world_size), ..Findings::default() },
        }
    }

    /// Takes the next step, and returns whether the run is still healthy.
    pub fn push(&mut self, step: &Step) -> bool {
        let first_step = *self.first_step.get_or_insert(step.number);
        self.findings.steps_compared += u64::from(step.number > 0);
        let fault = self.find_fault(step);
        let is_onset = fault.as_ref().is_some_and(|fault| fault.location.step == step.number);
        self.tracer.iter_mut().for_each(|tracer| tracer.step(step, is_onset));
        let Some(Fault { location, cause }) = fault else {
            self.findings.last_healthy_step = Some(step.number);
            return true;
        };
        self.findings.last_healthy_step = location.step.checked_sub(1).filter(|&before| before >= first_step);
        (self.findings.first, self.findings.cause) =
            (Some(Location { rank: self.rank, ..location }), Some(cause));
        false
    }

    fn find_fault(&mut self, step: &Step) -> Option<Fault> {
        let non_finite = self.origins.fault(step);
        // A huge gradient overflows the optimizer's state, and is then the earlier evidence.
        let is_first = |fault: &Fault| fault.location.phase < Some(Phase::Optimizer) || step.was_skipped();
        if non_finite.as_ref().is_some_and(is_first) {
            return non_finite;
        }
        if step.was_skipped() {
            Warning::add(
                &mut self.findings.warnings,
                "skipped-step",
                step.number,
                "the loss scaler skipped the step for an overflow".into(),
            );
        }
        if step.number == 0 || step.was_skipped() {
            return non_finite;
        }
        if let Some(norm) = step.metric("group:all:grad_l2").filter(|&norm| norm > self.guards.max_grad_norm)
        {
            let text =
                format!("the gradient norm is {:.3}, above {}", Number(norm), self.guards.max_grad_norm);
            Warning::add(&mut self.findings.warnings, "gradient-norm", step.number, text);
        }
        let parameters = step.find_role(&Role::Parameter);
        self.lacks_updates |= parameters.is_some()
            && step.metric("group:all:grad_l2").is_some()
            && step.metric("update_norm").is_none();
        let key = parameters.map_or("", |role| &step.layout.slots[step.layout.roles[role][0]].name);
        let course = self.courses.entry(key.into()).or_default();
        course.steps += 1;
        let (is_armed, warnings) = (course.steps > WARM_UP, &mut self.findings.warnings);
        let spike = course.spikes.push(step, is_armed, warnings);
        let update = course.updates.push(step, is_armed);
        let shift = step.loss.and_then(|loss| course.loss.push(step.number, loss.0, &self.guards, warnings));
        // A learning rate that leaps also lifts the parameters' peak.
        let is_gradient =
            |fault: &Fault| fault.location.tensor.as_ref().is_none_or(|name| name.ends_with(".grad"));
        match spike {
            Some(spike) if is_gradient(&spike) => Some(spike),
            spike => non_finite.or(update).or(spike).or(shift),
        }
    }

    /// Gives the verdict. `ending` says whether the run came to its proper end.
    pub fn finish(self, ending: Result<()>) -> Findings {
        let mut findings = self.findings;
        findings.error = ending.err().map(|error| format!("{error:#}"));
        conclude(&mut findings);
        findings.trace = self.tracer.map(|tracer| Box::new(tracer.finish(&findings)));
        if self.lacks_updates {
            findings.not_compared.push("the size of updates, which needs samerun record --health".into());
        }
        if findings.error.is_none() {
            findings.not_compared.push(format!("all but gross faults in the first {WARM_UP} steps"));
        }
        findings
    }
}

/// Gives the verdict on one run, from its fault and its error.
fn conclude(findings: &mut Findings) {
    if findings.steps_compared == 0 && findings.metrics.is_empty() && findings.first.is_none() {
        findings.error.get_or_insert_with(|| "there is no training step to check".into());
    }
    findings.verdict = match (&findings.first, &findings.error) {
        (Some(_), _) => Verdict::Faulty,
        (None, Some(_)) => Verdict::Incomplete,
        (None, None) => Verdict::Healthy,
    };
    findings.passed = findings.verdict == Verdict::Healthy;
}

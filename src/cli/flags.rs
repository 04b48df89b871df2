//! Flags that several commands share.

use std::num::NonZeroU64;
use std::path::PathBuf;

use anyhow::Result;

use crate::compare::{Options, Tolerance};
use crate::health::Guards;
use crate::log::import::{Hints, StepFrom};
use crate::pattern::{Pattern, Rename};
use crate::record::{GroupRule, Recording};
use crate::session::Plan;
use crate::verdict::StepRange;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Allowance {
    /// The small differences that another kernel, GPU or order of additions causes
    Rounding,
    /// The same, even in late steps where the runs have drifted too far apart to show a fault
    Drift,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Comparison")]
pub struct ComparisonFlags {
    /// Let this kind of difference pass
    #[arg(long, value_name = "WHAT")]
    allow: Vec<Allowance>,
    /// Compare only these steps, as in 10..20, 10.. or ..20; without --compare-log, record keeps only these
    #[arg(long, value_name = "A..B")]
    pub steps: Option<StepRange>,
    /// Leave out what has this name or lies under it, as in head or 'layers.*.norm', or a whole phase, as in phase:forward
    #[arg(long, value_name = "PATTERN")]
    pub ignore: Vec<Pattern>,
    /// Pair the reference's tensors under OLD with the run's under NEW, as in 'h.*.ln_1=layers.*.norm1'
    #[arg(long, value_name = "OLD=NEW")]
    rename: Vec<Rename>,
    /// Go on to the end after a divergence, or a fault under --guard
    #[arg(long)]
    pub keep_going: bool,
    /// Pass values that are within this share of the reference's
    #[arg(long, value_name = "R", value_parser = not_negative, conflicts_with = "allow")]
    rtol: Option<f64>,
    /// Pass values that are within this distance; with --rtol, the two add up
    #[arg(long, value_name = "A", value_parser = not_negative, conflicts_with = "allow")]
    atol: Option<f64>,
    #[arg(from_global)]
    html: Option<PathBuf>,
}

impl ComparisonFlags {
    pub fn options(&self) -> Options {
        Options {
            steps: self.steps.unwrap_or_default(),
            ignore: self.ignore.clone(),
            renames: self.rename.clone(),
            allow_rounding: !self.allow.is_empty(),
            allow_drift: self.allow.contains(&Allowance::Drift),
            keep_going: self.keep_going,
            tolerance: Tolerance::new(self.rtol, self.atol),
            trace: self.html.is_some(),
            ..Options::default()
        }
    }

    fn any_given(&self) -> bool {
        !self.allow.is_empty()
            || self.steps.is_some()
            || !self.ignore.is_empty()
            || !self.rename.is_empty()
            || self.keep_going
            || self.rtol.or(self.atol).is_some()
    }
}

/// How to read another tool's log.
#[derive(clap::Args)]
pub struct ReadingFlags {
    /// In console output, take the step from the field with this name. Pass `fraction` for a count such as 12/100, or
    /// `order` to count the lines [default: found from the log]
    #[arg(long, value_name = "NAME")]
    step_from: Option<StepFrom>,
}

impl ReadingFlags {
    pub fn hints(&self, wants_costs: bool) -> Hints {
        Hints { step_from: self.step_from.clone(), wants_costs }
    }
}

/// What becomes of a live run's steps.
#[derive(clap::Args)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// Write the run to a log [default FILE: samerun.jsonl]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "samerun.jsonl")]
    pub generate_log: Option<PathBuf>,
    /// Replace an existing log or checkpoint, and say how the new log differs; a run that fails replaces no log
    #[arg(long)]
    pub force: bool,
    /// Measure the run's own rounding noise and keep it in the new log; the training runs several times
    #[arg(long)]
    pub calibrate: bool,
    /// Check the run against this log, and take from it the settings that no flag gives
    #[arg(long, value_name = "FILE")]
    pub compare_log: Option<PathBuf>,
    /// Keep every tensor's full fingerprint in every N-th step, so that a difference there is sized tensor by tensor [default: 100]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU64>)]
    pub check_frequency: Option<NonZeroU64>,
    /// Keep every tensor's full fingerprint in these steps too, as --check-frequency does
    #[arg(long, value_name = "STEP", value_delimiter = ',')]
    pub check_step: Vec<u64>,
    /// Report the tensors that match PATTERN as one group, as in 'adapter=*.lora_*'
    #[arg(long, value_name = "GROUP=PATTERN")]
    pub group: Vec<GroupRule>,
    /// Apply the rules of samerun check while the run goes, and stop it on a fault
    #[arg(long)]
    pub check_health: bool,
    #[command(flatten)]
    pub comparison: ComparisonFlags,
    #[command(flatten)]
    pub guards: Guards,
}

impl LogFlags {
    pub fn override_recording(&self, recording: &mut Recording) {
        recording.check_frequency = self.check_frequency.unwrap_or(recording.check_frequency);
        recording.check_steps.extend(&self.check_step);
        if !self.group.is_empty() {
            recording.groups.clone_from(&self.group);
        }
    }

    pub fn plan(&self) -> Result<Plan> {
        anyhow::ensure!(
            self.compare_log.is_some() || !self.comparison.any_given(),
            "--allow, --steps, --ignore, --rename, --keep-going, --rtol and --atol shape a comparison, so they need \
             --compare-log (--num-steps sets the length of a run)"
        );
        anyhow::ensure!(
            !self.calibrate || self.generate_log.is_some(),
            "--calibrate keeps the noise in a new reference, so it needs --generate-log; --compare-log uses it unasked"
        );
        Ok(Plan {
            generate: self.generate_log.clone(),
            force: self.force,
            compare: self.compare_log.clone(),
            options: self.comparison.options(),
            guards: self.check_health.then_some(self.guards),
            ..Plan::default()
        })
    }
}

pub fn at_least_one<Count: std::str::FromStr>(text: &str) -> Result<Count, &'static str> {
    text.parse().map_err(|_| match text.parse::<u128>() {
        Ok(1..) => "it is too large",
        _ => "it must be a whole number, at least 1",
    })
}

pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("it must be a number, at least 0")
}

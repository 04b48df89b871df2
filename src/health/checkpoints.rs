//! `check` of one checkpoint, and `compare` of two.

use anyhow::{Result, ensure};

use crate::checkpoint::Checkpoint;
use crate::compare::{Cause, CauseKind, Findings, Location, Options, StepRange, Verdict, compare_logs};
use crate::log::{Ending, Header, Phase, Reader, Role, Settings, Step, Writer};
use crate::record::{Place, Recorder};

/// All its tensors as the initial state of a run.
fn as_step(checkpoint: &Checkpoint) -> Result<Step> {
    let mut recorder = Recorder::new(Vec::new(), false);
    for name in checkpoint.names() {
        let place = Place { name, phase: Phase::Init, role: &Role::Parameter, microbatch: None };
        checkpoint.with_tensor(name, |view| recorder.observe(place, view))?;
    }
    let step = recorder.finish_step(0)?;
    ensure!(!step.tags.is_empty(), "the checkpoint holds no tensor");
    Ok(step)
}

/// Names every tensor that holds a NaN or an infinity.
pub fn check_checkpoint(checkpoint: &Checkpoint) -> Result<Findings> {
    let step = as_step(checkpoint)?;
    let mut findings = Findings { tensors_compared: Some(step.tags.len()), ..Findings::default() };
    for (slot, fingerprint) in step.layout.slots.iter().zip(step.detail.iter().flatten()) {
        let (nan, infinite) = (fingerprint.values.nan, fingerprint.values.infinite);
        // Masks, and bookkeeping such as a best loss so far, may not be finite by design.
        let is_mask = nan == 0 && slot.name.ends_with("mask");
        if nan + infinite > 0 && (is_mask || checkpoint.is_plain_number(&slot.name)) {
            findings
                .not_compared
                .push(format!("{}, which is not finite but is a mask or a plain number", slot.name));
        } else if nan + infinite > 0 {
            findings.first.get_or_insert_with(|| {
                super::at_slot(
                    &step,
                    slot,
                    format!("{}: {nan} NaN and {infinite} infinite values", slot.name),
                )
            });
            findings.tensors.push(slot.name.clone());
        }
    }
    findings.not_compared.extend(checkpoint.unread.iter().cloned());
    findings.passed = findings.first.is_none();
    findings.verdict = if findings.passed { Verdict::Healthy } else { Verdict::Faulty };
    findings.cause = (!findings.passed)
        .then(|| Cause { kind: CauseKind::NonFinite, text: "Roll back to an earlier checkpoint.".into() });
    Ok(findings)
}

/// Names every tensor that differs, and sizes the first. With no history, no difference counts as rounding.
pub fn compare_checkpoints(reference: &Checkpoint, run: &Checkpoint, options: &Options) -> Result<Findings> {
    ensure!(
        !options.allow_rounding && options.steps == StepRange::default(),
        "--allow and --steps need logs: a checkpoint has no history"
    );
    ensure!(
        options.tolerance.is_none() && options.metrics.is_empty(),
        "--rtol, --atol and --metric need logs: checkpoints are compared bit for bit"
    );
    let steps = [as_step(reference)?, as_step(run)?];
    let folder = tempfile::tempdir()?;
    let as_log = |name: &str, step: &Step| {
        let mut writer = Writer::create(
            &folder.path().join(name),
            false,
            &Header::new("checkpoint", Settings::new(), Settings::new()),
        )?;
        writer.step(step, true)?;
        Reader::open(&writer.finish(&Ending::FINISHED)?)
    };
    let only_step =
        Options { steps: StepRange { first: None, last: Some(0) }, trace: false, ..options.clone() };
    let mut findings = compare_logs(as_log("reference", &steps[0])?, as_log("run", &steps[1])?, only_step);
    findings.not_compared.remove(0);
    findings.not_compared.extend(reference.unread.union(&run.unread).cloned());

    let [reference, run] = steps.each_ref().map(|step| {
        let tensors = step.layout.slots.iter().zip(step.shapes.iter()).zip(step.detail.iter().flatten());
        let kept = tensors
            .filter(|((slot, _), _)| !options.ignore.iter().any(|pattern| pattern.matches(&slot.name)));
        kept.map(|((slot, shape), fingerprint)| (&slot.name, (slot.dtype, shape, fingerprint.bits)))
            .collect::<std::collections::BTreeMap<_, _>>()
    });
    let names: std::collections::BTreeSet<_> = reference.keys().chain(run.keys()).collect();
    findings.tensors = names
        .iter()
        .filter(|name| reference.get(**name) != run.get(**name))
        .map(|name| name.to_string())
        .collect();
    findings.tensors_compared = Some(names.len());
    let is_corruption = findings.tensors.len() == 1
        && findings.first.as_ref().is_some_and(|first: &Location| first.bit.is_some());
    findings.cause = findings.first.as_ref().map(|_| match is_corruption {
        true => Cause {
            kind: CauseKind::Corruption,
            text: "A single bit differs in all the file, which looks like corruption.".into(),
        },
        false => Cause {
            kind: CauseKind::Unknown,
            text: "Two checkpoints cannot say when or why: record the runs to find that.".into(),
        },
    });
    Ok(Findings { identical_steps: None, ..findings })
}

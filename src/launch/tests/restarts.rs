//! One rank's log over several processes.

use std::num::NonZeroU64;

use super::{QUIET, header, initial, step, step_of};
use crate::launch::{Arrival, Config, RankLog, Wish};
use crate::log::{Phase, Reader, Role, UnseenKind};
use crate::session::{End, Kept, Length, Plan, Run, finish};

/// A log whose first process has left these weights after its steps.
fn log_of(plan: &Plan, num_steps: u64, weights: &[f32]) -> RankLog {
    let config = Config { num_steps: NonZeroU64::new(num_steps), ..Config::default() };
    let arrival = Arrival { header: &header(0, 1, ""), initial: &initial(0.0), optimizer_steps: Some(0) };
    let (mut log, _) = RankLog::open(plan, &config, &arrival, false).unwrap();
    for (number, &weight) in (1..).zip(weights) {
        log.take(&step(number, weight)).unwrap();
    }
    log
}

fn resume(log: &mut RankLog, weight: f32, optimizer_steps: Option<u64>) -> u64 {
    log.resume(&Arrival { header: &header(0, 1, ""), initial: &initial(weight), optimizer_steps })
        .unwrap()
        .resumed_from
}

fn gaps(log: &RankLog) -> Vec<UnseenKind> {
    log.session.facts().unseen.iter().map(|unseen| unseen.code.clone()).collect()
}

#[test]
fn steps_that_are_skipped_on_purpose_count_towards_the_length() {
    let mut log = log_of(&Plan::default(), 6, &[]);
    let wishes = [3, 5, 8].map(|number| log.take(&step(number, 1.0)).unwrap());
    assert_eq!(wishes, [QUIET, Wish::GoOn { next_may_stop: true }, Wish::Enough]);
}

#[test]
fn the_weights_say_where_a_process_resumes_and_then_its_count_does() {
    // The first step has a learning rate of 0, and the fourth is skipped.
    let weights = [0.0, 2.0, 3.0, 3.0, 5.0];
    for (weight, count, expected, gap) in [
        (2.0, Some(0), 2, None),
        (2.0, None, 2, None),
        (2.0, Some(4), 2, None),
        (0.0, Some(0), 0, None),
        (0.0, Some(1), 1, None),
        (3.0, Some(3), 3, None),
        (3.0, None, 4, None),
        (9.0, Some(0), 0, Some(UnseenKind::UnknownResumeStep)),
        (9.0, Some(2), 2, None),
        (9.0, Some(9), 9, Some(UnseenKind::StepsBeforeResume)),
        (9.0, None, 5, Some(UnseenKind::UnknownResumeStep)),
    ] {
        let mut log = log_of(&Plan::default(), 0, &weights);
        assert_eq!(
            (resume(&mut log, weight, count), gaps(&log)),
            (expected, Vec::from_iter(gap)),
            "{weight} {count:?}"
        );
    }
    let mut log = log_of(&Plan::default(), 0, &weights);
    log.mark_finished();
    assert_eq!(resume(&mut log, 9.0, Some(0)), 5, "a further stage");
}

#[test]
fn a_repeat_with_other_bits_is_noted() {
    let mut log = log_of(&Plan::default(), 0, &[1.0, 2.0, 3.0]);
    resume(&mut log, 1.0, None);
    log.take(&step(2, 2.0)).unwrap();
    assert_eq!(gaps(&log), []);
    log.take(&step(3, 3.5)).unwrap();
    assert_eq!(gaps(&log), [UnseenKind::FirstTakeDiffered]);
}

#[test]
fn what_is_added_after_a_process_goes_into_the_step_that_follows() {
    let folder = tempfile::tempdir().unwrap();
    let plan = Plan { generate: Some(folder.path().join("log")), ..Plan::default() };
    let closing = |number| step_of(number, &[("accuracy", Phase::Optimizer, Role::Custom, 0.5)]);
    let mut log = log_of(&plan, 0, &[1.0]);
    log.take(&closing(2)).unwrap();
    assert_eq!(resume(&mut log, 1.0, None), 1);
    for next in [step(2, 2.0), closing(3)] {
        log.take(&next).unwrap();
    }
    log.close().unwrap();
    let mut reader = Reader::open(&log.session.finish(None).facts.log.unwrap()).unwrap();
    let steps = std::iter::from_fn(|| reader.next_step().unwrap()).skip(2);
    let names: Vec<Vec<_>> =
        steps.map(|step| step.layout.slots.iter().map(|slot| slot.name.clone()).collect()).collect();
    assert_eq!(names, [vec!["accuracy", "output", "weight"], vec!["accuracy"]]);
}

fn end(log: RankLog, length: Length) -> Run {
    finish(log.session, Vec::new(), End { failure: None, length, was_warned: false })
}

/// A job that is queued again begins with the first of these weights, after step `from`.
fn requeued(plan: &Plan, from: u64, weights: &[f32]) -> Run {
    let arrival =
        Arrival { header: &header(0, 1, ""), initial: &initial(weights[0]), optimizer_steps: Some(0) };
    let (mut log, welcome) = RankLog::open(plan, &Config::default(), &arrival, true).unwrap();
    assert_eq!(welcome.resumed_from, from);
    for (number, &weight) in (from + 1..).zip(&weights[1..]) {
        log.take(&step(number, weight)).unwrap();
    }
    end(log, Length::Unknown)
}

#[test]
fn a_log_that_has_finished_is_continued_in_a_copy() {
    for (force, weights, kept) in [
        (false, [1.0, 2.0, 3.0], None),
        (false, [1.0, 2.5, 3.0], Some(Kept::OtherBits)),
        (true, [1.0, 2.5, 3.0], None),
        (true, [1.0, 2.0, f32::NAN], Some(Kept::NonFinite)),
        (true, [1.0, 2.0, f32::INFINITY], Some(Kept::NonFinite)),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let plan = Plan { generate: Some(path.clone()), force, ..Plan::default() };
        end(log_of(&plan, 0, &[1.0, 2.0]), Length::Short);
        let old = std::fs::read(&path).unwrap();
        let run = requeued(&plan, 1, &weights);
        assert_eq!(
            (std::fs::read(&path).unwrap() == old, run.judgement.outcome().passed()),
            (kept.is_some(), kept.is_none())
        );
        assert_eq!(run.facts.kept, kept);
    }
}

#[test]
fn the_tail_of_a_resume_from_unknown_weights_replaces_no_golden_log() {
    let folder = tempfile::tempdir().unwrap();
    let plan = Plan { generate: Some(folder.path().join("log")), force: true, ..Plan::default() };
    end(log_of(&plan, 0, &[1.0]), Length::AsAsked);
    drop(log_of(&plan, 0, &[1.0, 2.0]));
    assert_eq!(requeued(&plan, 0, &[7.0, 8.0, 9.0]).facts.kept, Some(Kept::MayBeATail));
}

#[test]
fn a_rank_that_a_restart_adds_resumes_where_the_first_does() {
    let folder = tempfile::tempdir().unwrap();
    let plan = Plan { generate: Some(folder.path().join("log")), ..Plan::default() };
    let open = |rank, world_size, weight| {
        let arrival = Arrival {
            header: &header(rank, world_size, "run"),
            initial: &initial(weight),
            optimizer_steps: Some(0),
        };
        RankLog::open(&plan, &Config::default(), &arrival, false).unwrap()
    };
    let (mut first, _) = open(0, 2, 0.0);
    (1..=3).for_each(|number| _ = first.take(&step(number, number as f32)).unwrap());
    assert_eq!(open(2, 3, 2.0).1.resumed_from, 2);
}

#[test]
fn a_job_is_the_same_at_another_rendezvous() {
    let job =
        |line: &str| crate::launch::requeue::job_of(&line.split(' ').map(Into::into).collect::<Vec<_>>());
    let first = job("torchrun --rdzv-id 1 --master_port=2 a.py");
    assert_eq!(first, job("torchrun --rdzv-id 3 --master_port=4 a.py"));
    assert_ne!(first, job("torchrun --rdzv-id 1 --master_port=2 b.py"));
}

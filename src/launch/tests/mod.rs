mod hub;
mod restarts;
mod simulation;

use super::Wish;
use crate::log::{Header, Phase, Role, Settings, Step};
use crate::record::Recorder;
use crate::record::tests::observe;

const QUIET: Wish = Wish::GoOn { next_may_stop: false };

fn header(rank: u32, world_size: u32, run: &str) -> Header {
    let (run, job) = ((world_size > 1).then(|| run.into()), Some("job".into()));
    Header { rank, world_size, run, job, ..Header::new("record", Settings::new(), Settings::new()) }
}

fn step_of(number: u64, tensors: &[(&str, Phase, Role, f32)]) -> Step {
    let mut recorder = Recorder::new(Vec::new(), false);
    for (name, phase, role, value) in tensors {
        let microbatch = (*phase == Phase::Forward).then_some(0);
        observe(&mut recorder, name, *phase, role.clone(), microbatch, &[*value, 1.0]);
    }
    recorder.finish_step(number).unwrap()
}

/// The state of a process that begins with this weight, which is `N` after a healthy step `N`.
fn initial(weight: f32) -> Step {
    step_of(
        0,
        &[("frozen", Phase::Init, Role::Parameter, 7.0), ("weight", Phase::Init, Role::Parameter, weight)],
    )
}

fn step(number: u64, weight: f32) -> Step {
    step_of(
        number,
        &[
            ("output", Phase::Forward, Role::Activation, 1.0),
            ("weight", Phase::Optimizer, Role::Parameter, weight),
        ],
    )
}

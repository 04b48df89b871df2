//! The hub, with no process and no clock.

use std::time::Duration;

use super::QUIET;
use crate::launch::LaunchError;
use crate::launch::hub::{Hub, PATIENCE};
use crate::launch::messages::{Conclusion, Departure, Message, Order, ProcessId, Reply, Wish};

/// A hub whose ranks have all joined, each as the process of its own number.
#[derive(Default)]
struct Run {
    hub: Hub,
    now: Duration,
}

impl Run {
    fn of(ranks: u32) -> Self {
        let mut run = Self::default();
        for rank in 0..ranks {
            assert!(matches!(run.join(rank.into(), rank, ranks)[..], [Order::Admit { .. }]));
        }
        run
    }

    fn join(&mut self, process: ProcessId, rank: u32, ranks: u32) -> Vec<Order> {
        self.hub.handle(self.now, Message::Joined { process, rank, world_size: ranks, local_ranks: ranks })
    }

    fn step(&mut self, process: ProcessId, step: u64, wish: Wish) -> Vec<(ProcessId, Reply)> {
        replies(self.hub.handle(self.now, Message::Took { process, step, wish }))
    }

    fn leave(&mut self, process: ProcessId, departure: Departure) -> Vec<Order> {
        self.hub.handle(self.now, Message::Left { process, departure })
    }

    fn wait(&mut self) -> Vec<Order> {
        assert_eq!(self.hub.deadline(), Some(self.now + PATIENCE));
        self.now += PATIENCE;
        self.hub.handle(self.now, Message::TimePassed)
    }

    fn end(&mut self, error: Option<LaunchError>) -> Conclusion {
        let mut orders = self.hub.handle(self.now, Message::CommandEnded(error));
        if orders.is_empty() {
            orders = self.wait();
        }
        let [Order::Close(conclusion)] = &orders[..] else { panic!("{orders:?}") };
        conclusion.clone()
    }

    fn error(&mut self, error: Option<LaunchError>) -> Option<LaunchError> {
        self.end(error).failure.map(|failure| failure.downcast_ref::<LaunchError>().unwrap().clone())
    }
}

fn replies(orders: Vec<Order>) -> Vec<(ProcessId, Reply)> {
    orders
        .into_iter()
        .filter_map(
            |order| if let Order::Reply(process, reply) = order { Some((process, reply)) } else { None },
        )
        .collect()
}

#[test]
fn only_a_process_that_says_so_has_finished() {
    for (departure, expected) in [
        (Some(Departure::Finished), None),
        (Some(Departure::Died), Some(LaunchError::ProcessDied { rank: 0, last_step: 3 })),
        (Some(Departure::Failed("it raised".into())), Some(LaunchError::ProcessFailed("it raised".into()))),
        (None, Some(LaunchError::Outlived)),
    ] {
        let mut run = Run::of(1);
        assert_eq!(run.step(0, 3, QUIET), [(0, Reply::RunAhead)]);
        if let Some(departure) = departure {
            run.leave(0, departure);
        }
        assert_eq!(run.error(None), expected);
    }
}

#[test]
fn a_resume_makes_up_for_a_death_but_not_for_the_commands_failure() {
    for error in [None, Some(LaunchError::ExitCode(1))] {
        let mut run = Run::of(1);
        assert!(run.join(1, 0, 1).is_empty());
        assert!(matches!(run.leave(0, Departure::Died)[..], [Order::Admit { process: 1, rank: 0 }]));
        run.leave(1, Departure::Finished);
        assert_eq!(run.error(error.clone()), error);
    }
}

#[test]
fn a_second_process_of_one_rank_is_refused_and_both_train_on() {
    let mut run = Run::of(1);
    run.join(1, 0, 1);
    assert!(matches!(run.wait()[..], [Order::Refuse(1)]));
    let enough = Message::Took { process: 0, step: 1, wish: Wish::Enough };
    assert!(matches!(run.hub.handle(run.now, enough)[..], [Order::Refuse(0)]));
    run.leave(0, Departure::Finished);
    assert_eq!(run.error(None), Some(LaunchError::RankIsTaken(0)));
}

#[test]
fn a_rank_that_must_stop_waits_for_the_others_but_not_for_ever() {
    let mut run = Run::of(3);
    assert_eq!(run.step(0, 4, Wish::Diverged), []);
    assert_eq!(run.step(1, 3, QUIET), [(1, Reply::GoOn)]);
    assert_eq!(run.step(1, 4, QUIET), []);
    assert_eq!(run.step(2, 4, QUIET), [0, 1, 2].map(|process| (process, Reply::Stop)));

    let mut run = Run::of(2);
    assert_eq!(run.step(0, 4, Wish::Diverged), []);
    assert_eq!(replies(run.wait()), [(0, Reply::Stop)]);
    for process in [0, 1] {
        run.leave(process, Departure::Died);
    }
    let conclusion = run.end(Some(LaunchError::ExitCode(1)));
    assert!(conclusion.has_diverged && conclusion.failure.is_none());
}

#[test]
fn enough_steps_on_one_rank_excuse_no_earlier_death_of_another() {
    let mut run = Run::of(2);
    run.step(1, 2, QUIET);
    run.leave(1, Departure::Died);
    assert_eq!(run.step(0, 5, Wish::Enough), [(0, Reply::Stop)]);
    run.leave(0, Departure::Finished);
    assert_eq!(
        run.error(Some(LaunchError::ExitCode(1))),
        Some(LaunchError::ProcessDied { rank: 1, last_step: 2 })
    );
}

#[test]
fn a_rank_that_never_came_is_missing_unless_it_runs_elsewhere() {
    for (local_ranks, error, elsewhere) in
        [(2, Some(LaunchError::MissingRanks { found: 1, expected: 2 }), None), (1, None, Some([1, 2]))]
    {
        let mut run = Run::default();
        run.hub.handle(run.now, Message::Joined { process: 0, rank: 0, world_size: 2, local_ranks });
        run.leave(0, Departure::Finished);
        assert_eq!(run.end(None).ranks_elsewhere, elsewhere);
        assert_eq!(run.error(None), error);
    }
}

//! Drives the hub and the ranks' logs through seeded kills, restarts, signals and faults, on real files.
//!
//! Each trial replaces a golden set, or is compared with one, and is held to the three guarantees.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{header, initial, step};
use crate::compare::{Options, compare_files};
use crate::fingerprint::keys::mix;
use crate::launch::hub::{Hub, PATIENCE};
use crate::launch::messages::{Conclusion, Departure, Message, Order, ProcessId, Reply};
use crate::launch::{Arrival, Config, LaunchError, RankLog, finish, requeue};
use crate::log::ranks;
use crate::session::{Plan, Run};
use crate::verdict::Verdict;

const STEPS: u64 = 9;
const CHECKPOINT_EVERY: u64 = 3;

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = mix(self.0.wrapping_add(0x9e37_79b9));
        self.0 % limit
    }
}

/// What ends an attempt early.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    /// The ranks die, and their launcher starts them again.
    Crash,
    /// The workers leave with exit code 0, and so does the command.
    QuietPreemption,
    Signal,
    LauncherKilled,
    DiskFull,
}

/// One job, which outlives its launchers.
struct Job {
    dice: Dice,
    plan: Plan,
    config: Config,
    world_size: u32,
    checkpoint: u64,
    mishaps_left: u64,
    /// From this step on, the weights are off.
    fault: Option<u64>,
    has_struck: bool,
}

/// One `samerun record`.
struct Launcher {
    hub: Hub,
    now: Duration,
    logs: BTreeMap<u32, RankLog>,
    continues: bool,
    name: String,
    /// Since when each process has waited for a reply.
    waiting: BTreeMap<ProcessId, Duration>,
    stopped: Vec<ProcessId>,
    refused: Vec<ProcessId>,
    conclusion: Option<Conclusion>,
}

impl Launcher {
    fn tell(&mut self, message: Message) {
        for order in self.hub.handle(self.now, message) {
            match order {
                Order::Admit { process, .. } | Order::Reply(process, _) | Order::Refuse(process) => {
                    let since = self.waiting.remove(&process).expect("an answer needs a question");
                    assert!(self.now - since <= PATIENCE);
                    self.stopped.extend(matches!(order, Order::Reply(_, Reply::Stop)).then_some(process));
                    self.refused.extend(matches!(order, Order::Refuse(_)).then_some(process));
                }
                Order::Close(conclusion) => self.conclusion = Some(conclusion),
            }
        }
    }

    fn ask(&mut self, process: ProcessId, message: Message) {
        self.waiting.insert(process, self.now);
        self.tell(message);
    }

    fn wait_for_replies(&mut self) {
        while !self.waiting.is_empty() {
            self.now = self.hub.deadline().expect("no process waits for ever");
            self.tell(Message::TimePassed);
        }
    }
}

impl Job {
    /// Returns no run if the launcher was killed. Also says whether the job is to be queued again.
    fn launch(&mut self) -> (Option<Run>, bool) {
        let mut launcher = Launcher {
            hub: Hub::default(),
            now: Duration::ZERO,
            logs: BTreeMap::new(),
            continues: requeue::check(&self.plan, "job").unwrap(),
            name: self.dice.below(u64::MAX).to_string(),
            waiting: BTreeMap::new(),
            stopped: Vec::new(),
            refused: Vec::new(),
            conclusion: None,
        };
        let mut attempts = (0..).map(|attempt| self.attempt(&mut launcher, 10 * attempt));
        let mishap = attempts.find(|mishap| *mishap != Some(Mishap::Crash)).unwrap();
        if mishap == Some(Mishap::LauncherKilled) {
            return (None, true);
        }
        launcher.tell(Message::CommandEnded(
            (mishap == Some(Mishap::Signal)).then_some(LaunchError::Interrupted("SIGTERM")),
        ));
        let (logs, conclusion) = (launcher.logs.into_values().collect(), launcher.conclusion.unwrap());
        let run = finish::finish(logs, &self.plan, &self.config, &conclusion, false).unwrap();
        assert!(mishap.is_none() || !run.judgement.outcome().passed(), "{mishap:?}");
        (Some(run), mishap.is_some())
    }

    fn attempt(&mut self, launcher: &mut Launcher, first_process: ProcessId) -> Option<Mishap> {
        let (world_size, start) = (self.world_size, self.checkpoint);
        let mishaps = [
            Mishap::Crash,
            Mishap::Crash,
            Mishap::QuietPreemption,
            Mishap::Signal,
            Mishap::LauncherKilled,
            Mishap::DiskFull,
        ];
        let mishap = (self.mishaps_left > 0).then(|| mishaps[self.dice.below(6) as usize]);
        self.mishaps_left = self.mishaps_left.saturating_sub(1);
        let end = if mishap.is_some() { start + 1 + self.dice.below(STEPS - 1 - start) } else { STEPS };
        let optimizer_steps = [Some(start), Some(0), (start == 0).then_some(0)][self.dice.below(3) as usize];
        let fault = self.fault;
        let weight =
            |number: u64| number as f32 + if fault.is_some_and(|first| number >= first) { 0.5 } else { 0.0 };
        let processes = (0..world_size).map(|rank| (rank, first_process + u64::from(rank)));

        for (rank, process) in processes.clone() {
            launcher.ask(process, Message::Joined { process, rank, world_size, local_ranks: world_size });
            let header = header(rank, world_size, &launcher.name);
            let arrival = Arrival { header: &header, initial: &initial(weight(start)), optimizer_steps };
            let welcome = match launcher.logs.get_mut(&rank) {
                Some(log) => log.resume(&arrival).unwrap(),
                None => {
                    let (log, welcome) =
                        RankLog::open(&self.plan, &self.config, &arrival, launcher.continues).unwrap();
                    launcher.logs.insert(rank, log);
                    welcome
                }
            };
            assert_eq!(welcome.resumed_from, start);
            launcher.ask(process, Message::Took { process, step: start, wish: welcome.wish });
        }
        for number in start + 1..=end {
            launcher.wait_for_replies();
            let mut order: Vec<_> =
                processes.clone().filter(|(_, process)| !launcher.stopped.contains(process)).collect();
            order.sort_by_cached_key(|_| self.dice.below(100));
            // A rank may be killed before it has sent a step that the others have.
            if mishap.is_some() && number == end && number > start + 1 && self.dice.below(2) == 0 {
                order.pop();
            }
            for (rank, process) in order {
                launcher.now += Duration::from_millis(self.dice.below(1000));
                let wish = launcher.logs.get_mut(&rank).unwrap().take(&step(number, weight(number))).unwrap();
                launcher.ask(process, Message::Took { process, step: number, wish });
                self.has_struck |= Some(number) == fault;
            }
            if number % CHECKPOINT_EVERY == 0 && number < end && launcher.stopped.is_empty() {
                self.checkpoint = number;
            }
        }
        launcher.wait_for_replies();
        let was_asked = (self.has_struck && self.plan.compare.is_some())
            || (end == STEPS && self.plan.may_stop())
            || (end == STEPS && self.config.num_steps.is_some());
        assert!(launcher.stopped.is_empty() || was_asked, "only a verdict stops a job");
        let mishap = mishap.filter(|_| launcher.stopped.is_empty());

        if mishap == Some(Mishap::DiskFull) {
            launcher.tell(Message::Broke(anyhow::anyhow!("the disk is full").into()));
            for (_, process) in processes.clone() {
                launcher
                    .ask(process, Message::Took { process, step: STEPS, wish: crate::launch::Wish::Enough });
            }
            assert_eq!((launcher.stopped.len(), launcher.refused.len()), (0, world_size as usize));
        }
        for (_, process) in processes {
            let is_tidy = matches!(mishap, None | Some(Mishap::QuietPreemption));
            launcher.tell(Message::Left {
                process,
                departure: if is_tidy { Departure::Finished } else { Departure::Died },
            });
        }
        mishap
    }
}

fn job(seed: u64, plan: Plan, world_size: u32) -> Job {
    let config = Config::default();
    Job {
        dice: Dice(seed),
        plan,
        config,
        world_size,
        checkpoint: 0,
        mishaps_left: 0,
        fault: None,
        has_struck: false,
    }
}

fn contents(set: &Path) -> Vec<Option<Vec<u8>>> {
    (0..4).map(|rank| std::fs::read(ranks::path(set, rank)).ok()).collect()
}

fn is_identical(reference: &Path, run: &Path) -> bool {
    compare_files(reference, run, &Options::default())
        .is_ok_and(|(comparison, _)| comparison.outcome.is(Verdict::Identical))
}

fn unbroken(path: PathBuf, world_size: u32) -> PathBuf {
    job(0, Plan { generate: Some(path.clone()), ..Plan::default() }, world_size).launch();
    path
}

#[test]
fn a_golden_set_is_the_old_one_or_the_whole_new_one_whatever_happens() {
    for seed in 0..300 {
        let (folder, mut dice) = (tempfile::tempdir().unwrap(), Dice(seed));
        let world_size = 1 + dice.below(3) as u32;
        let golden = unbroken(folder.path().join("golden"), 1 + dice.below(4) as u32);
        let (old, expected) = (contents(&golden), unbroken(folder.path().join("expected"), world_size));
        let mut job =
            job(seed, Plan { generate: Some(golden.clone()), force: true, ..Plan::default() }, world_size);
        (job.mishaps_left, job.config.num_steps) = (dice.below(5), NonZeroU64::new(STEPS * dice.below(2)));
        loop {
            let (run, is_queued_again) = job.launch();
            if !is_queued_again {
                assert!(run.unwrap().judgement.outcome().passed(), "seed {seed}");
                break;
            }
            assert!(contents(&golden) == old, "seed {seed}");
        }
        assert!(is_identical(&expected, &golden), "seed {seed}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 2 * world_size as usize, "seed {seed}");
    }
}

#[test]
fn a_comparison_finds_a_fault_and_nothing_else_whatever_happens() {
    for seed in 0..300 {
        let (folder, mut dice) = (tempfile::tempdir().unwrap(), Dice(seed));
        let world_size = 1 + dice.below(3) as u32;
        let compare = Some(unbroken(folder.path().join("golden"), world_size));
        let mut job = job(
            seed,
            Plan { generate: Some(folder.path().join("run")), force: true, compare, ..Plan::default() },
            world_size,
        );
        (job.mishaps_left, job.fault) = (dice.below(5), (dice.below(2) == 0).then(|| 1 + dice.below(STEPS)));
        job.config.num_steps = NonZeroU64::new(STEPS);
        let run = std::iter::repeat_with(|| job.launch()).find(|(_, is_queued_again)| !is_queued_again);
        let outcome = run.unwrap().0.unwrap().judgement.outcome().clone();
        assert_eq!(
            (outcome.passed(), outcome.location().map(|first| first.step)),
            (job.fault.is_none(), job.fault),
            "seed {seed}"
        );
    }
}

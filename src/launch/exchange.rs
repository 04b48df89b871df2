//! Carries messages between the processes' sockets and the hub.
//!
//! One thread runs the hub, and one serves each process. A rank's log has a lock of its own, so ranks never
//! wait for each other's files or comparisons.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};

use super::hub::Hub;
use super::messages::{Conclusion, Departure, Hello, Message, Order, ProcessId, Reply, Welcome, Wish};
use super::nodes::{self, Nodes, Stop};
use super::rank_log::{Arrival, RankLog};
use super::{Config, requeue, scratch, topology};
use crate::log::{Header, LogError, Reader, to_settings};
use crate::session::Plan;
use crate::verdict::Cause;

/// It is empty until the rank's first process has opened the log, and again once the run is closed.
pub type SharedLog = Arc<Mutex<Option<RankLog>>>;

/// What reaches the hub's thread.
pub enum Event {
    /// The orders for this process go to this sender.
    Connected(ProcessId, Sender<Answer>),
    Message(Message),
}

/// What reaches the thread that serves a process.
pub enum Answer {
    Admitted(SharedLog),
    Reply(Reply),
}

/// Runs the hub until it closes the run. Returns its conclusion, and the log of each rank in their order.
pub fn run_hub(events: Receiver<Event>, folder: &Path) -> Result<(Conclusion, Vec<RankLog>)> {
    let (mut hub, start) = (Hub::default(), Instant::now());
    let (mut processes, mut logs) = (BTreeMap::new(), BTreeMap::<u32, SharedLog>::new());
    loop {
        let patience =
            hub.deadline().map_or(Duration::MAX, |deadline| deadline.saturating_sub(start.elapsed()));
        let message = match events.recv_timeout(patience) {
            Ok(Event::Connected(process, answers)) => {
                processes.insert(process, answers);
                continue;
            }
            Ok(Event::Message(message)) => message,
            Err(RecvTimeoutError::Timeout) => Message::TimePassed,
            Err(error) => return Err(error.into()),
        };
        if let Message::Left { process, .. } = &message {
            processes.remove(process);
        }
        let (was_whole, orders) = (hub.error().is_none(), hub.handle(start.elapsed(), message));
        if let Some(error) = hub.error().filter(|_| was_whole) {
            scratch::give_up(folder, &error.to_string());
        }
        for order in orders {
            let (process, answer) = match order {
                Order::Admit { process, rank } => {
                    (process, Answer::Admitted(logs.entry(rank).or_default().clone()))
                }
                Order::Reply(process, reply) => (process, Answer::Reply(reply)),
                Order::Refuse(process) => {
                    processes.remove(&process);
                    continue;
                }
                Order::Close(conclusion) => {
                    return Ok((conclusion, logs.values().filter_map(|log| locked(log).take()).collect()));
                }
            };
            if let Some(answers) = processes.get(&process) {
                _ = answers.send(answer);
            }
        }
    }
}

/// What each process is served with.
pub struct Server {
    pub plan: Plan,
    pub config: Config,
    pub folder: PathBuf,
    pub job: String,
    /// The words of the command, unless they may hold a secret.
    pub command: Option<Vec<String>>,
    /// Whether the logs in the plan's place are those of this job, unfinished.
    pub continues: bool,
    /// The name of a distributed run. The first process brings it, and it outlasts restarts.
    pub run: OnceLock<String>,
    /// The process that was the last to train.
    pub trainer: Mutex<Option<u32>>,
    pub nodes: Nodes,
    pub events: Sender<Event>,
}

impl Server {
    /// Talks to one process until it hangs up. If this side hangs up, the process trains on unrecorded.
    pub fn serve(&self, process: ProcessId, stream: UnixStream) {
        let (sender, answers) = channel();
        _ = self.events.send(Event::Connected(process, sender));
        let outcome = catch_unwind(AssertUnwindSafe(|| self.converse(process, &stream, &answers)));
        let outcome =
            outcome.unwrap_or_else(|_| Err(anyhow!("internal error, please report it: a panic in record")));
        let departure = outcome.unwrap_or_else(|error| {
            // The process must find this reason once it notices, or it would give one of its own.
            scratch::give_up(&self.folder, &format!("{error:#}"));
            self.tell(Message::Broke(error.into()));
            self.nodes.abandon();
            Departure::Died
        });
        if let Some(problem) = scratch::problem(&self.folder) {
            self.tell(Message::Broke(problem.into()));
        }
        self.tell(Message::Left { process, departure });
    }

    /// A hub that has closed the run no longer listens, and the next answer then fails to come.
    pub fn tell(&self, message: Message) {
        _ = self.events.send(Event::Message(message));
    }

    fn converse(
        &self,
        process: ProcessId,
        mut stream: &UnixStream,
        answers: &Receiver<Answer>,
    ) -> Result<Departure> {
        // A process that dies before it has said this much has not joined the run.
        let Ok((hello, mut reader, initial)) = introduction(stream) else { return Ok(Departure::Died) };
        let Header { rank, world_size, .. } = *reader.header();
        let local_ranks =
            topology::local_ranks(world_size, hello.local_world_size, |name| std::env::var(name).ok());
        let relay = hello.relay.as_ref().and_then(|name| UnixStream::connect(self.folder.join(name)).ok());
        let relay = relay.filter(|_| local_ranks < world_size);
        let first_rank = topology::first_local_rank(rank, local_ranks, hello.local_rank);
        // The first node compares the ranks of all.
        self.plan.gathering.expect(if relay.is_some() && first_rank == 0 { world_size } else { local_ranks });
        self.plan.replicas.expect(local_ranks.min(world_size));
        self.tell(Message::Joined { process, rank, world_size, local_ranks });
        let Ok(Answer::Admitted(log)) = answers.recv() else { return Ok(Departure::Died) };
        *locked(&self.trainer) = Some(hello.pid);
        let header = self.complete(reader.header().clone())?;
        let arrival = Arrival { header: &header, initial: &initial, optimizer_steps: hello.optimizer_steps };
        let hub = self.events.clone();
        let stop = move |stop| _ = hub.send(Event::Message(Message::Stop(stop)));
        let nodes = relay
            .map(|relay| {
                self.nodes.join(&self.plan, (&header, first_rank..first_rank + local_ranks), relay, stop)
            })
            .transpose()?;
        let tell_nodes =
            |event: &dyn Fn() -> nodes::Event| nodes.iter().for_each(|own| _ = own.send(event()));
        let welcome = self.admit(&mut locked(&log), &arrival)?;
        let is_resumed = welcome.resumed_from > 0;
        tell_nodes(&|| nodes::Event::Began {
            header: header.clone().into(),
            initial: initial.clone().into(),
            is_resumed,
        });
        // A process that has died shows in the next read.
        _ = stream.write_all((serde_json::to_string(&welcome)? + "\n").as_bytes());

        let (mut last_step, mut wish, mut noted) = (welcome.resumed_from, welcome.wish, 0);
        let departure = loop {
            if nodes.is_some()
                && let Some(finding) = locked(&log).as_ref().and_then(|log| log.session.fault())
            {
                tell_nodes(&|| nodes::Event::Fault {
                    finding: finding.clone().into(),
                    has_majority: !matches!(finding.cause, Cause::Replicas { .. }),
                });
            }
            if matches!(wish, Wish::Enough | Wish::Diverged) {
                tell_nodes(&|| {
                    nodes::Event::Stop(Stop { step: last_step, has_diverged: wish == Wish::Diverged })
                });
            }
            self.tell(Message::Took { process, step: last_step, wish });
            let Ok(Answer::Reply(reply)) = answers.recv() else { break Departure::Died };
            _ = stream.write_all(&[reply as u8]);

            let next = reader.next_step();
            let mut guard = locked(&log);
            let Some(log) = guard.as_mut() else { break Departure::Died };
            for unseen in &reader.unseen()[std::mem::replace(&mut noted, reader.unseen().len())..] {
                log.session.gap(unseen)?;
                tell_nodes(&|| nodes::Event::Unseen(rank, unseen.clone()));
            }
            let departure = match next {
                Ok(Some(step)) => {
                    tell_nodes(&|| nodes::Event::Took(rank, step.clone().into()));
                    (last_step, wish) = (step.number, log.take(&step)?);
                    continue;
                }
                Ok(None) => Departure::Finished,
                Err(error) => {
                    let resting = std::fs::read_to_string(scratch::resting_mark(&self.folder, rank));
                    departure(error, resting.is_ok_and(|step| step.parse() == Ok(last_step)))?
                }
            };
            if departure == Departure::Finished {
                reader.final_state().map(|state| log.take(state)).transpose()?;
                log.mark_finished();
                if let Some(nodes) = &nodes
                    && let Some(outcome) = log.settle()?
                {
                    _ = nodes.send(nodes::Event::Settled(outcome.into()));
                }
            }
            break departure;
        };
        let state = || {
            (departure == Departure::Finished).then(|| reader.final_state().cloned().map(Box::new)).ok_or(())
        };
        tell_nodes(&|| nodes::Event::Left(rank, state()));
        Ok(departure)
    }

    /// Adds to a process's header what only this side knows.
    fn complete(&self, mut header: Header) -> Result<Header> {
        header.config.extend(to_settings(&self.config)?);
        header.code.command.clone_from(&self.command);
        header.job = Some(self.job.clone());
        header.run = header.run.map(|shared| self.run.get_or_init(|| shared).clone());
        Ok(header)
    }

    /// Starts the rank's log, unless an earlier process has.
    fn admit(&self, log: &mut Option<RankLog>, arrival: &Arrival) -> Result<Welcome> {
        if let Some(log) = log {
            return log.resume(arrival);
        }
        // After an elastic restart, a rank may have come over from another launcher.
        let unfinished =
            requeue::unfinished(&self.plan, arrival.header.rank).and_then(|log| Reader::open(&log.path).ok());
        let is_of_run = unfinished
            .is_some_and(|log| log.header().run.is_some() && log.header().run == arrival.header.run);
        let (opened, welcome) =
            RankLog::open(&self.plan, &self.config, arrival, self.continues || is_of_run)?;
        *log = Some(opened);
        Ok(welcome)
    }
}

fn introduction(stream: &UnixStream) -> Result<(Hello, Reader, crate::log::Step)> {
    let (mut input, mut hello) = (BufReader::new(stream.try_clone()?), String::new());
    input.read_line(&mut hello)?;
    let mut reader = Reader::new(input, "the script's stream".into())?;
    let initial = reader.next_step()?.context("it has no initial state")?;
    Ok((serde_json::from_str(&hello)?, reader, initial))
}

/// How a process has left, if that is what this error from its stream means.
fn departure(error: Error, was_resting: bool) -> Result<Departure> {
    // A process that dies with a reply unread resets its connection rather than closing it.
    let is_reset = |error: &std::io::Error| error.kind() == std::io::ErrorKind::ConnectionReset;
    match error.downcast_ref() {
        Some(LogError::Unfinished { reason, .. }) => {
            Ok(Departure::Failed(reason.clone().unwrap_or_default()))
        }
        Some(LogError::CutOff { .. }) if was_resting => Ok(Departure::Finished),
        Some(LogError::CutOff { .. }) => Ok(Departure::Died),
        _ if error.downcast_ref().is_some_and(is_reset) => Ok(Departure::Died),
        _ => Err(error),
    }
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

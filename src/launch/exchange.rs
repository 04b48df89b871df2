//! Carries messages between the processes' sockets and the hub.
//!
//! One thread runs the hub, and one serves each process. A rank's log has a lock of its own, so ranks never
//! wait for each other's files or comparisons.

use std::collections::BTreeMap;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};

use super::hub::Hub;
use super::messages::{Conclusion, Departure, Message, Order, ProcessId, Reply};
use super::rank_log::RankLog;
use super::{Config, link, topology};
use crate::log::{Header, LogError, Reader, to_settings};
use crate::session::Plan;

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
pub fn run_hub(events: Receiver<Event>) -> Result<(Conclusion, Vec<RankLog>)> {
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
        for order in hub.handle(start.elapsed(), message) {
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
#[derive(Clone)]
pub struct Server {
    pub plan: Plan,
    pub config: Config,
    pub folder: PathBuf,
    pub events: Sender<Event>,
}

impl Server {
    /// Talks to one process until it hangs up. Hanging up on it stops it.
    pub fn serve(&self, process: ProcessId, stream: UnixStream) {
        let (sender, answers) = channel();
        _ = self.events.send(Event::Connected(process, sender));
        let departure = self.converse(process, &stream, &answers).unwrap_or_else(|error| {
            self.tell(Message::Broke(error.into()));
            Departure::Died
        });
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
        let mut reader = Reader::new(BufReader::new(stream.try_clone()?), "the script's stream".into())?;
        let mut header = reader.header().clone();
        let Header { rank, world_size, .. } = header;
        let local_world_size =
            header.config.shift_remove("local_world_size").and_then(|count| count.as_u64());
        let local_world_size = local_world_size.and_then(|count| count.try_into().ok());
        let local_ranks =
            topology::local_ranks(world_size, local_world_size, |name| std::env::var(name).ok());
        self.tell(Message::Joined { process, rank, world_size, local_ranks });
        let Ok(Answer::Admitted(log)) = answers.recv() else { return Ok(Departure::Died) };
        let welcome = self.open(&mut locked(&log), header)?.welcome();
        // A process that has died shows in the next read.
        _ = stream.write_all((serde_json::to_string(&welcome)? + "\n").as_bytes());

        let mut last_step = 0;
        loop {
            let next = reader.next_step();
            let mut guard = locked(&log);
            let log = guard.as_mut().ok_or_else(|| anyhow!("the run was closed"))?;
            reader.unseen().iter().try_for_each(|unseen| log.session.gap(unseen))?;
            let step = match next {
                Ok(Some(step)) => step,
                Ok(None) => return Ok(Departure::Finished),
                Err(error) => {
                    let resting = std::fs::read_to_string(link::resting_mark(&self.folder, rank));
                    return departure(error, resting.is_ok_and(|step| step.parse() == Ok(last_step)));
                }
            };
            last_step = step.number;
            let wish = log.take(&step)?;
            drop(guard);
            self.tell(Message::Took { process, step: step.number, wish });
            let Ok(Answer::Reply(reply)) = answers.recv() else { return Ok(Departure::Died) };
            _ = stream.write_all(&[reply as u8]);
        }
    }

    /// Starts the rank's log, unless an earlier process has.
    fn open<'a>(&self, log: &'a mut Option<RankLog>, mut header: Header) -> Result<&'a RankLog> {
        let opened = match log.take() {
            Some(earlier) => earlier,
            None => {
                header.config.extend(to_settings(&self.config)?);
                RankLog::new(
                    self.plan.start(&header, &self.config.recording)?,
                    &self.plan,
                    self.config.num_steps,
                )
            }
        };
        Ok(log.insert(opened))
    }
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

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

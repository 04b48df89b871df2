//! Gives the launchers of a job's nodes one verdict, through the job's own store. `docs/clusters.md` explains it.

mod exchange;
mod readers;
mod store;
mod streams;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use anyhow::Result;

pub use exchange::{Ended, Event, Stop};

use super::exchange::locked;
use crate::log::Header;
use crate::session::Plan;
use exchange::Exchange;
use store::Relay;

/// One launcher's part in that.
#[derive(Default)]
pub struct Nodes(Mutex<Option<Attempt>>);

/// A restart has other processes, so it gets an exchange of its own.
struct Attempt {
    ranks: BTreeSet<u32>,
    events: Sender<Event>,
    thread: JoinHandle<Ended>,
}

impl Nodes {
    /// Takes a process, and the `relay` through which it lends its store. Returns where to tell what it does.
    pub fn join(
        &self,
        plan: &Plan,
        (header, local_ranks): (&Header, Range<u32>),
        relay: UnixStream,
        stop: impl Fn(Stop) + Send + 'static,
    ) -> Result<Sender<Event>> {
        let mut current = locked(&self.0);
        let is_over = |own: &mut Attempt| own.ranks.contains(&header.rank) || own.thread.is_finished();
        let earlier = current.take_if(is_over).map(Attempt::end);
        let attempt = match &mut *current {
            Some(attempt) => attempt,
            none => {
                let (store, (events, received)) = (Relay::new(relay.try_clone()?)?, channel());
                let exchange = Exchange::new(
                    plan,
                    header,
                    local_ranks,
                    Box::new(store),
                    events.clone(),
                    Box::new(stop),
                )?;
                let exchange = exchange.after(earlier.unwrap_or_default());
                let thread = std::thread::spawn(move || exchange.run(&received));
                none.insert(Attempt { ranks: BTreeSet::new(), events, thread })
            }
        };
        attempt.ranks.insert(header.rank);
        _ = attempt.events.send(Event::Connected(relay));
        Ok(attempt.events.clone())
    }

    /// Lets the processes go, once this launcher has ceased to record them.
    pub fn abandon(&self) {
        locked(&self.0).iter().for_each(|attempt| _ = attempt.events.send(Event::Abandoned));
    }

    /// What the last exchange has come to, once the command has ended.
    pub fn finish(&self) -> Option<Ended> {
        locked(&self.0).take().map(Attempt::end)
    }
}

impl Attempt {
    fn end(self) -> Ended {
        _ = self.events.send(Event::Abandoned);
        self.thread.join().unwrap_or_else(|_| Ended::lost("internal error, please report it: a panic".into()))
    }
}

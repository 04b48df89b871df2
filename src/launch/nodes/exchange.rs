//! One node's side of the exchange, which one thread drives. It asks the store little, and never waits in it.

use std::collections::{BTreeMap, HashSet};
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, Sender, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::readers;
use super::store::{Request, Store};
use super::streams::{Incoming, Outgoing};
use super::verdict::Verdict;
use crate::fingerprint::keys::hash_name;
use crate::launch::LaunchError;
use crate::log::{Ending, Header, Reader, Step, Unseen};
use crate::session::{Judgement, Plan};
use crate::verdict::{Evidence, Finding, Gap, Observed, Outcome, Question};

/// A comparison of all ranks holds each step up, and a guard holds up none.
const PAUSE_WHILE_AWAITED: Duration = Duration::from_millis(20);
const PAUSE: Duration = Duration::from_millis(250);
/// After a fault, a rank that has not stopped by then waits in a collective for one that has.
const TIME_TO_STOP: Duration = Duration::from_secs(3);
/// Without a fault, the verdict needs every rank's last step, which may take this much longer on one node.
const TIME_TO_FINISH: Duration = Duration::from_secs(600);
/// A node that still trains says so, and one that has been silent for this long is lost.
const SILENCE: Duration = Duration::from_secs(20);
/// All nodes take their first step together, so a replica on another would have spoken up by then.
const TIME_TO_ASK: Duration = Duration::from_secs(120);
/// With two other replicas, a majority names the odd one.
const NEIGHBOURS: u64 = 2;
const MOST_STEPS_AHEAD: usize = 4096;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stop {
    pub step: u64,
    pub has_diverged: bool,
}

pub enum Event {
    /// The process cannot exit until this is closed.
    Connected(UnixStream),
    Began {
        header: Box<Header>,
        initial: Box<Step>,
        is_resumed: bool,
    },
    Took(u32, Box<Step>),
    Unseen(u32, Unseen),
    Fault {
        finding: Box<Finding>,
        has_majority: bool,
    },
    Stop(Stop),
    /// What a rank's comparison with its own reference has come to.
    Settled(Box<Outcome>),
    /// The rank has finished, perhaps with a final state, or has failed.
    Left(u32, Result<Option<Box<Step>>, ()>),
    ReplicaSteps(u64),
    /// Two replicas have taken other steps.
    Uneven,
    /// The command has ended, or has started its processes anew.
    Abandoned,
}

/// What the exchange has come to.
#[derive(Default)]
pub struct Ended {
    verdict: Option<Verdict>,
    /// A fault that this node has found, which stands even if no other could be told.
    own_fault: Option<Finding>,
    lost: Option<String>,
    replica_steps: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Training,
    /// This node's ranks are done, and the last steps of others are on their way.
    Reading,
    Proposed,
    /// The first node may hold the store, so it stays until all have the verdict.
    Informed,
}

/// Who reads a rank's steps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Audience {
    Replicas,
    /// It compares all ranks together with a reference of another layout.
    FirstNode,
}

pub struct Exchange {
    plan: Plan,
    store: Box<dyn Store>,
    events: Sender<Event>,
    stop_ranks: Box<dyn Fn(Stop) + Send>,
    world_size: u32,
    local_ranks: Range<u32>,
    /// What must be the same on all nodes.
    terms: String,
    is_gathered: bool,
    stage: Stage,
    relays: Vec<UnixStream>,
    outgoing: BTreeMap<(u32, Audience), Outgoing>,
    incoming: Vec<Incoming>,
    readers: Vec<JoinHandle<Result<()>>>,
    to_readers: BTreeMap<u32, SyncSender<Step>>,
    shards: HashSet<u64>,
    unseen: Vec<Unseen>,
    settled: Vec<Outcome>,
    left: u64,
    has_failed: bool,
    has_majority: bool,
    is_uneven: bool,
    stop: Option<(Stop, Duration)>,
    /// The count of all nodes' signs of life, and when it last rose.
    heard: (u64, Duration),
    ended: Ended,
}

impl Exchange {
    pub fn new(
        plan: &Plan,
        header: &Header,
        local_ranks: Range<u32>,
        store: Box<dyn Store>,
        events: Sender<Event>,
        stop_ranks: Box<dyn Fn(Stop) + Send>,
    ) -> Result<Self> {
        let reference = plan.compare.as_deref().map(Reader::open).transpose()?;
        let mut exchange = Self {
            plan: plan.clone(),
            store,
            events,
            stop_ranks,
            world_size: header.world_size,
            local_ranks,
            terms: format!(
                "{:?}",
                (plan.guards, plan.announce.is_some(), reference.as_ref().map(|own| &own.header().run))
            ),
            is_gathered: reference.is_some_and(|own| !header.goes_rank_by_rank(own.header())),
            stage: Stage::Training,
            relays: Vec::new(),
            outgoing: BTreeMap::new(),
            incoming: Vec::new(),
            readers: Vec::new(),
            to_readers: BTreeMap::new(),
            shards: HashSet::new(),
            unseen: Vec::new(),
            settled: Vec::new(),
            left: 0,
            has_failed: false,
            has_majority: false,
            is_uneven: false,
            stop: None,
            heard: (0, Duration::ZERO),
            ended: Ended::default(),
        };
        for rank in
            (exchange.local_ranks.end..header.world_size).filter(|_| exchange.gathers()).collect::<Vec<_>>()
        {
            let (incoming, stream) = Incoming::new(format!("rank {rank}"), &mut *exchange.store)?;
            let (plan, events) = (plan.clone(), exchange.events.clone());
            exchange.incoming.push(incoming);
            exchange.readers.push(std::thread::spawn(move || readers::gather(stream, &plan, &events)));
        }
        Ok(exchange)
    }

    /// What was found before a restart stays found.
    pub fn after(mut self, earlier: Ended) -> Self {
        self.ended.own_fault = earlier.own_fault;
        self
    }

    fn has_diverged(&self) -> bool {
        self.stop.is_some_and(|(stop, _)| stop.has_diverged)
    }

    fn gathers(&self) -> bool {
        self.is_gathered && self.local_ranks.start == 0
    }

    pub fn run(mut self, events: &Receiver<Event>) -> Ended {
        let start = Instant::now();
        loop {
            match self.turn(start.elapsed(), events) {
                Ok(true) => break,
                Ok(false) if self.is_gathered || self.stage != Stage::Training => {
                    std::thread::sleep(PAUSE_WHILE_AWAITED)
                }
                Ok(false) => std::thread::sleep(PAUSE),
                Err(error) => {
                    self.ended.lost = Some(format!("{error:#}")).filter(|_| self.stage != Stage::Informed);
                    break;
                }
            }
        }
        // A process that has not heard of the stop is told to leave, since it would wait for ever.
        let word: &[u8] = if self.stop.is_some() { b"{\"leave\":[]}\n" } else { b"" };
        for mut relay in &self.relays {
            _ = std::io::Write::write_all(&mut relay, word);
            _ = relay.shutdown(Shutdown::Both);
        }
        self.into_ended()
    }

    pub fn into_ended(self) -> Ended {
        self.ended
    }

    /// Returns whether the exchange is over.
    pub fn turn(&mut self, now: Duration, events: &Receiver<Event>) -> Result<bool> {
        // What a reader has found is in the queue before it ends.
        let has_read_all = self.incoming.is_empty() && self.readers.iter().all(JoinHandle::is_finished);
        events.try_iter().try_for_each(|event| self.take(now, event))?;
        if self.stop.is_none()
            && let Some(stop) = self.store.get("stop")?
        {
            self.stop_at(now, serde_json::from_str(&stop)?)?;
        }
        self.outgoing.retain(|_, stream| stream.is_wanted || now < TIME_TO_ASK);
        self.outgoing.values_mut().try_for_each(|stream| stream.publish(&mut *self.store))?;
        for mut stream in std::mem::take(&mut self.incoming) {
            if stream.fetch(&mut *self.store)? {
                self.incoming.push(stream);
            }
        }
        let signs = self.store.add("signs of life", u64::from(self.stage == Stage::Training))?;
        if signs != self.heard.0 {
            self.heard = (signs, now);
        }
        ensure!(
            now < self.heard.1 + SILENCE,
            "another node has not answered; run every node's command under samerun record with the same flags"
        );
        self.advance(now, has_read_all)
    }

    fn advance(&mut self, now: Duration, has_read_all: bool) -> Result<bool> {
        let (all, own) = (u64::from(self.world_size), self.local_ranks.len() as u64);
        let since_stop = self.stop.map_or(Duration::ZERO, |(_, since)| now.saturating_sub(since));
        match self.stage {
            // A launcher may be about to start its processes anew, which nothing must hold up.
            Stage::Training if self.has_failed && self.stop.is_none() => {
                bail!("a process of this node has failed")
            }
            Stage::Training if since_stop > TIME_TO_FINISH => {
                bail!("a process of this node has not come to the step at which the others have stopped")
            }
            Stage::Training if self.left >= own || (self.has_diverged() && since_stop > TIME_TO_STOP) => {
                self.to_readers.clear();
                let mut writers = self.outgoing.values_mut().filter_map(|stream| stream.writer.take());
                writers.try_for_each(|mut writer| writer.finish(&Ending::FINISHED))?;
                self.stage = Stage::Reading;
            }
            Stage::Reading if has_read_all => {
                for reader in self.readers.drain(..) {
                    reader
                        .join()
                        .ok()
                        .context("internal error, please report it: a reader has panicked")??;
                }
                self.propose()?;
                self.store.add("proposed", own)?;
                self.stage = Stage::Proposed;
            }
            Stage::Proposed if self.store.add("proposed", 0)? >= all => {
                self.ended.verdict = Verdict::read(&mut *self.store)?;
                let compared = self.store.get("replica steps")?.and_then(|steps| steps.parse().ok());
                self.ended.replica_steps = self.ended.replica_steps.max(compared.unwrap_or(0));
                self.stage = Stage::Informed;
                self.store.add("informed", own)?;
            }
            Stage::Informed => return Ok(self.local_ranks.start > 0 || self.store.add("informed", 0)? >= all),
            _ => {}
        }
        Ok(false)
    }

    fn take(&mut self, now: Duration, event: Event) -> Result<()> {
        match event {
            Event::Connected(relay) => self.relays.push(relay),
            Event::Began { header, initial, is_resumed } => self.begin(&header, &initial, is_resumed)?,
            Event::Took(rank, step) => self.send(rank, &step, &[Audience::Replicas, Audience::FirstNode])?,
            Event::Unseen(rank, unseen) => {
                self.writer_to_first_node(rank).map(|writer| writer.gap(&unseen)).transpose()?;
                self.unseen.push(unseen);
            }
            Event::Fault { finding, has_majority } => self.keep_fault(*finding, has_majority),
            Event::Stop(stop) => self.stop_at(now, stop)?,
            Event::Settled(outcome) => self.settled.push(*outcome),
            Event::Left(rank, state) => {
                (self.left, self.has_failed) = (self.left + 1, self.has_failed || state.is_err());
                if let Ok(Some(state)) = state {
                    self.writer_to_first_node(rank).map(|writer| writer.final_state(&state)).transpose()?;
                    self.plan.gathering.push_final(rank, *state);
                }
            }
            Event::ReplicaSteps(count) => self.ended.replica_steps = self.ended.replica_steps.max(count),
            Event::Uneven => self.is_uneven = true,
            Event::Abandoned => bail!("the command has ended before the other nodes had answered"),
        }
        Ok(())
    }

    fn writer_to_first_node(&mut self, rank: u32) -> Option<&mut crate::log::Writer> {
        self.outgoing.get_mut(&(rank, Audience::FirstNode))?.writer.as_mut()
    }

    /// A node's first rank with each shard joins a chain, and is held to the two that have joined before it.
    fn begin(&mut self, header: &Header, initial: &Step, is_resumed: bool) -> Result<()> {
        let rank = header.rank;
        if rank == self.local_ranks.start {
            let terms = self.store.ask(Request::Swap("terms", "", &self.terms))?;
            ensure!(
                terms.as_ref() == Some(&self.terms),
                "another node has other flags or another reference; give all of them the same"
            );
        }
        if self.is_gathered && !self.gathers() {
            self.outgoing.insert((rank, Audience::FirstNode), Outgoing::new(format!("rank {rank}"), header)?);
        }
        let shard = hash_name(&format!("{:?}", (&header.stage, &header.shard)));
        if self.plan.guards.is_some_and(|guards| !guards.local_updates) && self.shards.insert(shard) {
            let place = self.store.add(&format!("shard {shard}"), 1)?;
            let name = |place: u64| format!("shard {shard}/{place}");
            self.outgoing.insert((rank, Audience::Replicas), Outgoing::new(name(place), header)?);
            let neighbours = (place.saturating_sub(NEIGHBOURS).max(1)..place)
                .map(|own| Incoming::new(name(own), &mut *self.store));
            let (incoming, streams): (Vec<_>, Vec<_>) = neighbours.collect::<Result<_>>()?;
            if !streams.is_empty() {
                let ((sender, steps), header, events) =
                    (sync_channel(MOST_STEPS_AHEAD), header.clone(), self.events.clone());
                self.readers.push(std::thread::spawn(move || {
                    readers::hold_to_replicas((header, steps), streams, &events)
                }));
                self.to_readers.insert(rank, sender);
                self.incoming.extend(incoming);
            }
        }
        // A resume's first state is no step of the reference.
        let audiences: &[_] =
            if is_resumed { &[Audience::Replicas] } else { &[Audience::Replicas, Audience::FirstNode] };
        self.send(rank, initial, audiences)
    }

    fn send(&mut self, rank: u32, step: &Step, audiences: &[Audience]) -> Result<()> {
        for &audience in audiences.iter().filter(|_| !step.is_closing()) {
            if let Some(writer) = self.outgoing.get_mut(&(rank, audience)).and_then(|own| own.writer.as_mut())
            {
                writer.step(step, audience == Audience::FirstNode || step.number == 0)?;
            }
        }
        let reader = self.to_readers.get(&rank).filter(|_| !step.is_closing());
        let is_full = reader.is_some_and(|reader| {
            matches!(reader.try_send(step.clone()), Err(std::sync::mpsc::TrySendError::Full(_)))
        });
        ensure!(!is_full, "another node has ceased to send its steps");
        Ok(())
    }

    fn keep_fault(&mut self, finding: Finding, has_majority: bool) {
        let is_of_other_node = matches!(finding.cause, crate::verdict::Cause::Replicas { rank, base, .. }
            if [rank, base].iter().any(|own| !self.local_ranks.contains(own)));
        match self.plan.announce {
            _ if !is_of_other_node => {}
            Some(announce) => announce(&finding),
            None => {
                _ = self.events.send(Event::Stop(Stop { step: finding.location.step, has_diverged: true }))
            }
        }
        let order = |own: &Finding, is_sure: bool| (own.location.moment(), !is_sure);
        if self
            .ended
            .own_fault
            .as_ref()
            .is_none_or(|known| order(&finding, has_majority) < order(known, self.has_majority))
        {
            (self.ended.own_fault, self.has_majority) = (Some(finding), has_majority);
        }
    }

    fn stop_at(&mut self, now: Duration, stop: Stop) -> Result<()> {
        if self.stop.is_none() {
            self.stop = Some((stop, now));
            (self.stop_ranks)(stop);
            self.store.ask(Request::Swap("stop", "", &serde_json::to_string(&stop)?))?;
        }
        Ok(())
    }

    fn propose(&mut self) -> Result<()> {
        if self.ended.replica_steps > 0 {
            self.store.ask(Request::Set("replica steps", &self.ended.replica_steps.to_string()))?;
        }
        let word = self.plan.report_as_json.context("internal error, please report it: no report")?;
        let of_outcome = |outcome: &Outcome, is_sure| {
            Verdict::new(outcome, &word(outcome), is_sure, self.local_ranks.start)
        };
        let mut own = Evidence { examined: 1, ..Evidence::none(Question::IsHealthy) };
        own.observed = self.ended.own_fault.clone().map_or(Observed::Nothing, Observed::Fault);
        own.gaps.extend((self.is_uneven && !self.has_diverged()).then_some(Gap::ReplicasOfUnequalLength));
        let (own, mut verdicts) = (Outcome::of(own), Vec::new());
        if !own.passed() {
            let is_here = own.location().is_some_and(|first| self.local_ranks.contains(&first.rank));
            verdicts.push(of_outcome(&own, self.has_majority)?.on_host(is_here.then(crate::log::host_name)));
        }
        for outcome in self.settled.iter().filter(|own| !own.passed() || own.location().is_some()) {
            verdicts.push(of_outcome(outcome, true)?);
        }
        if self.gathers() {
            if self.has_diverged() {
                self.plan.gathering.stop();
            }
            let comparison = self.plan.gathering.finish(&self.plan, None, &self.unseen);
            verdicts.push(of_outcome(&comparison.outcome, true)?.of_all_ranks(&comparison));
        }
        verdicts.iter().try_for_each(|verdict| verdict.propose(&mut *self.store))
    }
}

impl Ended {
    pub fn lost(reason: String) -> Self {
        Self { lost: Some(reason), ..Self::default() }
    }

    /// Makes this node's `judgement` that of the whole job.
    pub fn apply(self, judgement: &mut Judgement) {
        if let Judgement::Checked(check) = judgement
            && let Some(tally) = &mut check.guard
        {
            tally.replica_steps = tally.replica_steps.max(self.replica_steps);
        }
        judgement.outcome_mut().revise(|evidence| {
            let is_made_up_for = |gap: &Gap| match gap {
                Gap::RanksElsewhere { .. } => self.lost.is_none(),
                Gap::NothingComputedTwice => self.replica_steps > 0,
                _ => false,
            };
            evidence.gaps.retain(|gap| !is_made_up_for(gap));
            evidence.failure =
                evidence.failure.take().or(self.lost.clone().map(|own| LaunchError::NodesLost(own).into()));
            if let Some(fault) = self
                .own_fault
                .filter(|_| self.lost.is_some() && !matches!(evidence.observed, Observed::Fault(_)))
            {
                evidence.observed = Observed::Fault(fault);
            }
        });
        self.verdict.into_iter().for_each(|verdict| verdict.impose(judgement));
    }
}

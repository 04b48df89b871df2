//! What a node does with the steps of other nodes' ranks. Each of these runs in a thread of its own.

use std::sync::mpsc::{Receiver, Sender};

use anyhow::Result;

use super::Event;
use super::streams::Arriving;
use crate::health::Replicas;
use crate::log::{Header, Step};
use crate::session::Plan;

/// Hands a rank's steps to the comparison of all ranks.
pub fn gather(stream: Arriving, plan: &Plan, events: &Sender<Event>) -> Result<()> {
    let mut reader = stream.open()?;
    let (rank, mut noted) = (reader.header().rank, 0);
    plan.compare.iter().try_for_each(|reference| plan.gathering.join(plan, reference, reader.header()))?;
    loop {
        let step = reader.next_step()?;
        for unseen in &reader.unseen()[noted..] {
            plan.gathering.see_unseen(unseen);
            _ = events.send(Event::Unseen(rank, unseen.clone()));
        }
        noted = reader.unseen().len();
        match step {
            Some(step) => _ = plan.gathering.push(rank, &step),
            None => break,
        }
    }
    reader.final_state().into_iter().for_each(|state| plan.gathering.push_final(rank, state.clone()));
    Ok(())
}

/// Holds a rank of this node to its replicas on other nodes, which must take the same steps.
pub fn hold_to_replicas(
    own: (Header, Receiver<Step>),
    others: Vec<Arriving>,
    events: &Sender<Event>,
) -> Result<()> {
    let mut readers = others.into_iter().map(Arriving::open).collect::<Result<Vec<_>>>()?;
    let headers: Vec<_> = readers.iter().map(|reader| reader.header().clone()).chain([own.0]).collect();
    // With the ranks in their order, every node blames the same one of two.
    let mut order: Vec<_> = (0..headers.len()).collect();
    order.sort_by_key(|&index| headers[index].rank);
    let (sorted, mut replicas): (Vec<_>, _) =
        (order.iter().map(|&index| &headers[index]).collect(), Replicas::default());
    for step in own.1 {
        let (number, mut steps) = (step.number, Vec::new());
        for reader in &mut readers {
            steps.push(reader.next_step()?.filter(|other| other.number == number && !other.is_closing()));
        }
        steps.push(Some(step));
        let Some(steps) = order.iter().map(|&index| steps[index].take()).collect::<Option<Vec<_>>>() else {
            _ = events.send(Event::Uneven);
            return Ok(());
        };
        let fault = replicas.push(&sorted, &steps);
        _ = events.send(Event::ReplicaSteps(replicas.steps_compared));
        if let Some(finding) = fault {
            _ = events.send(Event::Fault { finding: finding.into(), has_majority: steps.len() > 2 });
            return Ok(());
        }
    }
    for reader in &mut readers {
        if reader.next_step()?.is_some() {
            _ = events.send(Event::Uneven);
        }
    }
    Ok(())
}

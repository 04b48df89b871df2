//! Whole clusters, on a store in memory and a clock that the test turns.

use std::collections::HashMap;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::exchange::Exchange;
use super::store::{Request, Store};
use super::{Ended, Event};
use crate::fingerprint::{Dtype, TensorView};
use crate::health::{Check, Guards};
use crate::log::{Header, Phase, Role, Step};
use crate::record::{Place, Recorder};
use crate::session::{Judgement, Plan};
use crate::verdict::{Evidence, Outcome, Question};

const LOCAL_RANKS: u32 = 8;
const STEPS: u64 = 6;

#[derive(Clone, Default)]
struct Memory {
    values: Arc<Mutex<HashMap<String, String>>>,
    /// The requests and the bytes of one node while it trains.
    load: Arc<Mutex<[usize; 2]>>,
}

impl Store for Memory {
    fn ask(&mut self, request: Request) -> anyhow::Result<Option<String>> {
        let (mut values, sent) = (self.values.lock().unwrap(), serde_json::to_string(&request)?.len());
        let answer = match request {
            Request::Get((key,)) => values.get(key).cloned(),
            Request::Set(key, value) => values.insert(key.into(), value.into()).and(None),
            Request::Delete((key,)) => values.remove(key).and(None),
            Request::Add(key, amount) => {
                let sum = values.entry(key.into()).or_insert("0".into());
                *sum = (sum.parse::<u64>()? + amount).to_string();
                Some(sum.clone())
            }
            Request::Swap(key, expected, new) => {
                let own = values.entry(key.into()).or_default();
                *own = if own == expected { new.into() } else { own.clone() };
                Some(own.clone())
            }
        };
        let mut load = self.load.lock().unwrap();
        *load = [load[0] + 1, load[1] + sent + answer.as_ref().map_or(0, String::len)];
        Ok(answer)
    }
}

fn step(number: u64, weight: f32) -> Box<Step> {
    let (mut recorder, values) = (Recorder::new(Vec::new(), false), [weight, number as f32]);
    let phase = if number == 0 { Phase::Init } else { Phase::Optimizer };
    let tensor = TensorView { dtype: Dtype::Float32, shape: &[2], bytes: bytemuck::cast_slice(&values) };
    recorder
        .observe(Place { name: "weight", phase, role: &Role::Parameter, microbatch: None }, tensor)
        .unwrap();
    recorder.finish_step(number).unwrap().into()
}

/// Returns each node's outcome, and the largest load of any. A `lost` node falls silent before it ends.
fn run(ranks: u32, faulty: Option<u32>, lost: Option<u32>) -> (Vec<Outcome>, [usize; 2]) {
    let word = |outcome: &Outcome| {
        let first =
            outcome.location().map(|own| serde_json::json!({"step": own.step, "rank": own.rank, "text": ""}));
        let cause = serde_json::json!({"kind": "unknown", "text": ""});
        serde_json::json!({"verdict": outcome.verdict(), "passed": outcome.passed(), "first": first, "cause": cause}).to_string()
    };
    let plan = Plan { guards: Some(Guards::DEFAULT), report_as_json: Some(word), ..Plan::default() };
    let header = |rank| Header {
        rank,
        world_size: ranks,
        ..Header::new("record", Default::default(), Default::default())
    };
    let shared = Memory::default();
    let node = |first: u32| {
        let (store, (events, received)) = (Memory { load: Arc::default(), ..shared.clone() }, channel());
        let exchange = Exchange::new(
            &plan,
            &header(first),
            first..first + LOCAL_RANKS,
            Box::new(store.clone()),
            events.clone(),
            Box::new(drop),
        );
        (first, exchange.unwrap(), events, received, store)
    };
    let mut nodes: Vec<_> = (0..ranks).step_by(LOCAL_RANKS as usize).map(node).collect();
    for number in 0..=STEPS {
        for (first, exchange, events, received, _) in &mut nodes {
            for rank in *first..*first + LOCAL_RANKS {
                let own = step(number, if Some(*first) == faulty && number >= 3 { 1.5 } else { 1.0 });
                let event = match number {
                    0 => Event::Began { header: header(rank).into(), initial: own, is_resumed: false },
                    _ => Event::Took(rank, own),
                };
                events.send(event).unwrap();
            }
            exchange.turn(Duration::ZERO, received).unwrap();
        }
    }
    let load = nodes.iter().map(|node| *node.4.load.lock().unwrap()).max().unwrap();
    nodes.retain(|node| Some(node.0) != lost);
    for (first, _, events, ..) in &nodes {
        (*first..first + LOCAL_RANKS).for_each(|rank| events.send(Event::Left(rank, Ok(None))).unwrap());
    }
    let (mut outcomes, mut now) = (Vec::new(), Duration::ZERO);
    while !nodes.is_empty() {
        now += Duration::from_secs(lost.is_some().into());
        for mut node in std::mem::take(&mut nodes) {
            let ended = match node.1.turn(now, &node.3) {
                Ok(true) => node.1.into_ended(),
                Err(error) => Ended::lost(error.to_string()),
                Ok(false) => {
                    nodes.push(node);
                    continue;
                }
            };
            let healthy = Outcome::of(Evidence { examined: STEPS, ..Evidence::none(Question::IsHealthy) });
            let mut judgement = Judgement::Checked(Check::new(healthy).into());
            ended.apply(&mut judgement);
            outcomes.push(judgement.outcome().clone());
        }
    }
    (outcomes, load)
}

#[test]
fn the_load_of_a_node_on_the_store_is_the_same_for_32_ranks_and_for_1024() {
    let [(few, small), (many, large)] = [32, 1024].map(|ranks| run(ranks, None, None));
    assert!(few.iter().chain(&many).all(Outcome::passed) && many.len() == 128);
    assert!(large[0] == small[0] && large[1] < small[1] + small[1] / 50, "{small:?} became {large:?}");
}

#[test]
fn every_node_names_the_one_whose_replica_has_parted() {
    for faulty in [0, 8, 24, 56] {
        let (outcomes, _) = run(64, Some(faulty), None);
        let places: Vec<_> =
            outcomes.iter().map(|own| own.location().map(|first| (first.step, first.rank))).collect();
        assert_eq!(places, [Some((3, faulty)); 8]);
    }
}

#[test]
fn a_lost_node_leaves_the_others_without_a_verdict() {
    let (outcomes, _) = run(32, None, Some(24));
    assert_eq!(outcomes.iter().map(Outcome::exit_code).collect::<Vec<_>>(), [2; 3]);
}

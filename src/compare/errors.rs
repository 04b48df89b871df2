//! Measures each tensor of a real run against the same run in float64, which is its truth.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};

use super::evidence::{Item, Pair, PairedStep};
use super::pair::Pairer;
use super::{CompareError, Logs, Options, declared_epsilon};
use crate::fingerprint::{BUCKETS, Distance, Values};
use crate::log::{Header, Reader, Role, Slot};
use crate::pattern::Pattern;
use crate::verdict::{Coverage, Side, StepRange};

/// An input that is further from its truth than this is other data, and not that data rounded.
const OTHER_DATA: f64 = 0.25;

/// The errors of one run, in the order of execution.
pub struct Errors {
    pub tensors: Vec<TensorError>,
    /// The ε of the lowest dtype that the run has computed in.
    pub epsilon: f64,
    /// The real run's header, and that of its truth.
    pub real: Header,
    pub truth: Header,
}

/// One tensor in one step, over all microbatches and ranks. A weight stands for its change since the start.
#[derive(Clone)]
pub struct TensorError {
    pub step: u64,
    /// It has the real run's dtype.
    pub slot: Slot,
    pub count: u64,
    pub is_vector: bool,
    /// The norms of the error and of the truth.
    pub absolute: f64,
    pub norm: f64,
    /// For a weight, how much of the square of `norm` is missing from the real change.
    lost: f64,
}

impl TensorError {
    /// The share of a weight's true change that the real run has not made.
    pub fn lost_share(&self) -> f64 {
        if self.norm > 0.0 { self.lost / self.norm.powi(2) } else { 0.0 }
    }

    fn add(&mut self, part: &Self) {
        (self.count, self.lost) = (self.count.saturating_add(part.count), self.lost + part.lost);
        (self.absolute, self.norm) = (self.absolute.hypot(part.absolute), self.norm.hypot(part.norm));
    }
}

impl Errors {
    /// It ends before a step in which the two runs have other data, as sampling from the model can give them.
    pub fn measure(truth: &Path, real: &Path, ignore: &[Pattern]) -> Result<Self> {
        let [mut truths, mut reals] =
            [Logs::of_set(truth, Reader::open(truth)?)?, Logs::of_set(real, Reader::open(real)?)?];
        let headers = [truths.headers(), reals.headers()];
        ensure!(reals.header().has_layout_of(truths.header()), CompareError::TruthOfOtherLayout);
        let options = Options { allow_rounding: true, is_against_truth: true, ..Options::default() };
        let mut ranks: Vec<_> = (headers[0].iter().zip(&headers[1]))
            .map(|(truth, real)| Pairer::new([vec![truth.clone()], vec![real.clone()]], &options, false))
            .map(|pairer| (pairer, Starts::default()))
            .collect();
        let (mut coverage, mut tensors) =
            (Coverage::new(StepRange::default(), ignore), Vec::<TensorError>::new());
        // Another run of an inference has other calls, so all of them count as its first step.
        let (is_pooled, mut places) = (reals.header().is_inference_by_token(), HashMap::new());
        'steps: while let Some((truth, real)) = truths.next_steps()?.zip(reals.next_steps()?) {
            for (rank, (pairer, starts)) in ranks.iter_mut().enumerate() {
                let step = pairer.pair([&truth[rank..=rank], &real[rank..=rank]], &mut coverage)?;
                if let Some(slot) = step.differences().filter_map(other_data).next() {
                    ensure!(!tensors.is_empty(), CompareError::TruthOfOtherData(slot.name.clone()));
                    break 'steps;
                }
                for mut error in starts.errors(&step).into_iter().filter(|error| error.step > 0) {
                    error.step = if is_pooled { 1 } else { error.step };
                    let key = (error.step, error.slot.role.clone(), error.slot.name.clone());
                    let place = *places.entry(key).or_insert(tensors.len());
                    match tensors.get_mut(place) {
                        Some(known) => known.add(&error),
                        None => tensors.push(error),
                    }
                }
            }
        }
        ensure!(!tensors.is_empty(), CompareError::TruthWithoutSteps);
        let real = reals.header().clone();
        let epsilon = declared_epsilon(&real).unwrap_or(f32::EPSILON.into());
        Ok(Self { tensors, epsilon, real, truth: truths.header().clone() })
    }
}

fn other_data<'a>(item: &'a Item) -> Option<&'a Slot> {
    let is_rounded = |pair: &Pair| {
        pair.is_float() && pair.own_measure().is_some_and(|own| own.distance.relative() < OTHER_DATA)
    };
    let is_data = |slot: &&Slot| matches!(slot.role, Role::Input | Role::Generator);
    item.slot()
        .filter(is_data)
        .filter(|_| !matches!(item, Item::Lone(..)) && !item.as_pair().is_some_and(is_rounded))
}

/// The sketch of each of one rank's weights as each side first had it.
#[derive(Default)]
struct Starts(HashMap<String, [Sketch; 2]>);

type Sketch = [f64; BUCKETS];

impl Starts {
    fn errors(&mut self, step: &PairedStep) -> Vec<TensorError> {
        // A master weight keeps the updates that are too small for its parameter.
        let is_master =
            |pair: &&Pair| matches!(&pair.slot().role, Role::State { state } if state == "master");
        let masters: HashMap<_, _> =
            step.pairs().filter(is_master).map(|pair| (pair.slot().owner(), pair)).collect();
        let error = |item: &Item| {
            let (truth, real) = match item {
                Item::Pair(pair) if pair.is_float() => (&pair.sides[0], Some(&pair.sides[1])),
                Item::Lone(Side::Reference, truth) if truth.slot.role == Role::ReceivedGradient => {
                    (truth, None)
                }
                _ => return None,
            };
            let values = truth.own.as_ref()?.values;
            let distance = Distance::between(
                &values,
                &real.map_or(Some(Values::default()), |real| Some(real.own.as_ref()?.values))?,
            );
            let error = TensorError {
                step: step.number,
                slot: Slot { dtype: real.unwrap_or(truth).slot.dtype, ..truth.slot.clone().into_owned() },
                count: truth.count(),
                is_vector: item.as_pair().is_some_and(Pair::is_vector),
                absolute: if item.as_pair().is_some_and(Pair::finiteness_differs) {
                    f64::INFINITY
                } else {
                    distance.absolute
                },
                norm: distance.reference_norm,
                lost: 0.0,
            };
            match item.as_pair().filter(|pair| pair.slot().role == Role::Parameter) {
                Some(weight) => {
                    self.change(masters.get(weight.slot().name.as_str()).unwrap_or(&weight), error)
                }
                None => Some(error),
            }
        };
        step.items.iter().filter_map(error).collect()
    }

    fn change(&mut self, weight: &Pair, error: TensorError) -> Option<TensorError> {
        let [truth, real] = weight.sides.each_ref().map(|side| Some(sketch(&side.own.as_ref()?.values)));
        let now = [truth?, real?];
        let start = *self.0.entry(error.slot.name.clone()).or_insert(now);
        let (mut absolute, mut norm, mut lost) = (0.0f64, 0.0f64, 0.0);
        for bucket in 0..BUCKETS {
            let [truth, real] = [0, 1].map(|side| now[side][bucket] - start[side][bucket]);
            (absolute, norm) = (absolute.hypot(real - truth), norm.hypot(truth));
            lost += (truth - real) * truth;
        }
        let absolute = if error.absolute.is_finite() { absolute } else { error.absolute };
        Some(TensorError { absolute, norm, lost, ..error })
    }
}

fn sketch(values: &Values) -> Sketch {
    std::array::from_fn(|bucket| values.ordinary.sketch[bucket] + values.large.sketch[bucket])
}

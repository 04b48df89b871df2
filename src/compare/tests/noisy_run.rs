//! A made-up training of eight layers, with rounding noise of a chosen size.

use std::path::{Path, PathBuf};

use super::fixture::{Reported, allowing_rounding, reported};
use crate::compare::{Options, Twins};
use crate::fingerprint::Dtype;
use crate::fingerprint::keys::{hash_name, mix};
use crate::log::{Header, Phase, Reader, Role, Settings};
use crate::record::{Place, Recorder, Recording, TensorView};
use crate::session::{Plan, Session};

pub const STEPS: u64 = 20;
const SHAPE: [u64; 2] = [32, 32];
const LAYERS: usize = 8;
const RATE: f32 = 0.01;

/// One tensor, just before it is recorded and used.
pub struct Seen<'a> {
    pub step: u64,
    pub name: &'a str,
    pub role: &'a Role,
    pub values: &'a mut Vec<f32>,
}

impl Seen<'_> {
    pub fn is(&self, name: &str, role: Role, from_step: u64) -> bool {
        self.name == name && *self.role == role && self.step >= from_step
    }

    pub fn scale(&mut self, factor: f32) {
        self.values.iter_mut().for_each(|value| *value *= factor);
    }
}

#[derive(Clone, Copy)]
pub struct Training {
    pub dtype: &'static str,
    /// The relative noise in each step. Each `seed` rounds in its own way, and seed 0 not at all.
    pub noise: fn(u64) -> f32,
    pub seed: u64,
    pub has_relus: bool,
    pub is_recurrent: bool,
}

pub const BFLOAT16: Training =
    Training { dtype: "bfloat16", noise: |_| 0.006, seed: 1, has_relus: false, is_recurrent: false };
pub const FLOAT32: Training = Training { dtype: "float32", noise: |_| 4e-7, ..BFLOAT16 };

/// Uniform, with a variance of 1.
pub fn draws(seed: u64) -> Vec<f32> {
    (0..SHAPE[0] * SHAPE[1])
        .map(|index| ((mix(mix(seed) ^ index) >> 40) as f32 / 8_388_608.0 - 1.0) * 3f32.sqrt())
        .collect()
}

impl Training {
    pub fn write(self, path: PathBuf, twins: Option<Twins>, fault: &dyn Fn(&mut Seen)) -> PathBuf {
        let command = Settings::from_iter([("command".into(), format!("train.py {}", self.seed).into())]);
        let mut header = Header::new(
            "record",
            command,
            Settings::from_iter([("compute_dtype".into(), self.dtype.into())]),
        );
        (header.has_discrete_choices, header.recurrent) = (self.has_relus, self.is_recurrent);
        let plan = Plan { generate: Some(path.clone()), twins, ..Plan::default() };
        let mut session = Session::start(&plan, &header, &Recording::default()).unwrap();
        let mut recorder = Recorder::new(Vec::new(), false);
        let mut weights: Vec<_> = (0..LAYERS as u64).map(draws).collect();
        for step in 0..=STEPS {
            let mut record = |name: String, phase, role: Role, mut values: Vec<f32>| {
                fault(&mut Seen { step, name: &name, role: &role, values: &mut values });
                let microbatch = (Phase::Data..=Phase::Backward).contains(&phase).then_some(0);
                let shape = [values.len() as u64 / SHAPE[1], SHAPE[1]];
                let view =
                    TensorView { dtype: Dtype::Float32, shape: &shape, bytes: bytemuck::cast_slice(&values) };
                recorder.observe(Place { name: &name, phase, role: &role, microbatch }, view).unwrap();
                values
            };
            if step > 0 {
                self.take_step(step, &mut weights, &mut record);
            }
            let phase = if step == 0 { Phase::Init } else { Phase::Optimizer };
            for (layer, weight) in weights.iter_mut().enumerate() {
                *weight = record(format!("{layer}.weight"), phase, Role::Parameter, weight.clone());
            }
            session.push(&recorder.finish_step(step).unwrap()).unwrap();
        }
        assert!(session.finish(None).judgement.outcome().passed());
        path
    }

    fn take_step(
        self,
        step: u64,
        weights: &mut [Vec<f32>],
        record: &mut dyn FnMut(String, Phase, Role, Vec<f32>) -> Vec<f32>,
    ) {
        let computed = |name: &str| {
            let key = mix(hash_name(name) ^ step);
            let size = if self.seed == 0 { 0.0 } else { (self.noise)(step) };
            draws(key)
                .into_iter()
                .zip(draws(key ^ mix(self.seed)))
                .map(|(value, noise)| value + size * noise)
                .collect()
        };
        record("x".into(), Phase::Data, Role::Input, draws(step));
        for (phase, role, ending) in
            [(Phase::Forward, Role::Activation, ""), (Phase::Backward, Role::ActivationGradient, ".grad")]
        {
            for name in (0..LAYERS).map(|layer| format!("{layer}.out{ending}")) {
                record(name.clone(), phase, role.clone(), computed(&name));
            }
        }
        let names = (0..LAYERS).map(|layer| format!("{layer}.weight.grad"));
        let gradients: Vec<_> = names
            .clone()
            .map(|name| record(name.clone(), Phase::Backward, Role::Gradient, computed(&name)))
            .collect();
        for ((name, gradient), weight) in names.zip(gradients).zip(weights) {
            let received = record(name, Phase::Optimizer, Role::ReceivedGradient, gradient);
            weight.iter_mut().zip(received).for_each(|(value, gradient)| *value -= RATE * gradient);
        }
    }

    pub fn reference(self, folder: &Path, is_calibrated: bool) -> PathBuf {
        let twin = |seed| Self { seed, ..self }.write(folder.join(format!("twin{seed}")), None, &|_| {});
        let twins = is_calibrated.then(|| Twins { probe: None, logs: vec![twin(101), twin(102)] });
        Self { seed: 0, ..self }.write(folder.join("reference"), twins, &|_| {})
    }

    pub fn compare_with(self, options: Options, is_calibrated: bool, fault: impl Fn(&mut Seen)) -> Reported {
        let folder = tempfile::tempdir().unwrap();
        let logs = [
            self.reference(folder.path(), is_calibrated),
            self.write(folder.path().join("run"), None, &fault),
        ];
        let [reference, run] = logs.map(|log| Reader::open(&log).unwrap());
        reported(reference, run, options)
    }

    pub fn compare(self, fault: impl Fn(&mut Seen)) -> Reported {
        self.compare_with(allowing_rounding(), false, fault)
    }
}

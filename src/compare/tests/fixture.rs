//! Small made-up runs, and ways to change them.

use crate::compare::*;
use crate::fingerprint::{Dtype, keys::mix};
use crate::log::{Ending, Header, Phase, Reader, Role, Settings, Step, Writer};
use crate::record::{Place, Recorder, TensorView};
use crate::report::{CauseView, DriftView, LocationView, Report, View};
use crate::verdict::{CauseKind, Verdict};

/// A comparison, and what its JSON report says of it.
#[derive(Debug)]
pub struct Reported {
    pub verdict: Verdict,
    pub passed: bool,
    pub exit_code: u8,
    pub first: Option<LocationView>,
    pub cause: Option<CauseView>,
    pub drift: Option<DriftView>,
    pub error: Option<String>,
    pub not_compared: Vec<String>,
    pub json: String,
    pub comparison: Comparison,
}

impl From<Comparison> for Reported {
    fn from(comparison: Comparison) -> Self {
        let view = Report::of_comparison(&comparison).view().clone();
        let (json, exit_code) = (serde_json::to_string(&view).unwrap(), comparison.outcome.exit_code());
        let View { verdict, passed, first, cause, drift, error, not_compared, .. } = view;
        Self {
            verdict: verdict.unwrap(),
            passed,
            exit_code,
            first,
            cause,
            drift,
            error,
            not_compared,
            json,
            comparison,
        }
    }
}

pub fn reported(reference: Reader, run: Reader, options: Options) -> Reported {
    compare_logs(reference, run, options).into()
}

pub fn steps_of(mut log: Reader) -> Vec<Step> {
    std::iter::from_fn(|| log.next_step().ok().flatten()).collect()
}

pub struct Tensor {
    pub name: &'static str,
    pub phase: Phase,
    pub role: Role,
    pub microbatch: Option<u32>,
    pub values: Vec<f32>,
    pub dtype: Dtype,
}

/// What a step holds before it is recorded.
pub struct Content {
    pub tensors: Vec<Tensor>,
    pub lr: f64,
}

impl Content {
    pub fn new(step: u64) -> Self {
        let training = [
            ("x", Phase::Data, Role::Input),
            ("torch.cpu", Phase::Rng, Role::Generator),
            ("z_first", Phase::Forward, Role::Activation),
            ("a_second", Phase::Forward, Role::Activation),
            ("head.weight.grad", Phase::Backward, Role::Gradient),
            ("embed.weight.grad", Phase::Backward, Role::Gradient),
            ("head.weight.grad", Phase::Optimizer, Role::ReceivedGradient),
            ("head.weight", Phase::Optimizer, Role::Parameter),
            ("norm.running_mean", Phase::Buffers, Role::Buffer),
        ];
        let slots =
            if step == 0 { vec![("head.weight", Phase::Init, Role::Parameter)] } else { training.into() };
        let tensor = |(index, (name, phase, role)): (u64, (&'static str, Phase, Role))| {
            let seed = mix(step * 100 + index);
            let values =
                (0..600).map(|element| 0.5 + (mix(seed.wrapping_add(element)) >> 40) as f32 / 4e7).collect();
            let microbatch = (Phase::Data..=Phase::Backward).contains(&phase).then_some(0);
            Tensor { name, phase, role, microbatch, values, dtype: Dtype::Float32 }
        };
        Self { tensors: (0..).zip(slots).map(tensor).collect(), lr: 0.1 }
    }

    pub fn values(&mut self, name: &str) -> &mut Vec<f32> {
        &mut self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap().values
    }

    pub fn scale(&mut self, name: &str, factor: f32) {
        self.values(name).iter_mut().for_each(|value| *value *= factor);
    }

    pub fn scale_if(&mut self, is_due: bool, name: &str, factor: f32) {
        if is_due {
            self.scale(name, factor);
        }
    }

    /// Everything computed is off by about `error`.
    pub fn drift(&mut self, error: f32) {
        for tensor in self.tensors.iter_mut().filter(|tensor| tensor.phase >= Phase::Forward) {
            tensor.values.iter_mut().for_each(|value| *value *= 1.0 + error);
        }
    }
}

pub struct Run {
    pub threads: u32,
    pub source: &'static str,
    pub steps: std::ops::RangeInclusive<u64>,
    pub ending: Ending,
    /// A live run has the detail of every step.
    pub has_every_detail: bool,
}

pub const BASE: Run =
    Run { threads: 1, source: "train", steps: 0..=9, ending: Ending::FINISHED, has_every_detail: false };
pub const THREADED: Run =
    Run { threads: 2, source: "train", steps: 0..=9, ending: Ending::FINISHED, has_every_detail: false };

impl Run {
    /// Steps 0 to 2 and the last are check steps.
    pub fn log(self, change: impl Fn(u64, &mut Content)) -> Reader {
        self.log_with(change, |_| {})
    }

    /// `edit` gets each step after it is recorded.
    pub fn log_with(self, change: impl Fn(u64, &mut Content), edit: impl Fn(&mut Step)) -> Reader {
        let folder = tempfile::tempdir().unwrap();
        let header = Header::new(
            self.source,
            Settings::new(),
            Settings::from_iter([("threads".into(), self.threads.into())]),
        );
        let mut writer = Writer::create(&folder.path().join("log"), false, &header).unwrap();
        let mut recorder = Recorder::new(Vec::new(), false);
        for number in self.steps {
            let mut content = Content::new(number);
            change(number, &mut content);
            for Tensor { name, phase, role, microbatch, values, dtype } in content.tensors {
                let shape = [(4 * values.len() / dtype.size() / 20) as u64, 20];
                let view = TensorView { dtype, shape: &shape, bytes: bytemuck::cast_slice(&values) };
                recorder.observe(Place { name, phase, role: &role, microbatch }, view).unwrap();
            }
            if number > 0 {
                recorder.setting("lr", content.lr.to_string());
            }
            let mut step = recorder.finish_step(number).unwrap();
            edit(&mut step);
            writer.step(&step, number <= 2 || self.has_every_detail).unwrap();
        }
        writer.finish(&self.ending).unwrap();
        Reader::open(writer.path()).unwrap()
    }

    pub fn compare(self, options: Options, change: impl Fn(u64, &mut Content)) -> Reported {
        reported(BASE.log(|_, _| {}), self.log(change), options)
    }
}

pub fn at(step: u64, change: impl Fn(&mut Content)) -> impl Fn(u64, &mut Content) {
    move |number, content| {
        if number == step {
            change(content)
        }
    }
}

pub fn allowing_rounding() -> Options {
    Options { allow_rounding: true, ..Options::default() }
}

pub fn ignoring(pattern: &str) -> Options {
    Options { ignore: vec![pattern.parse().unwrap()], ..Options::default() }
}

pub fn within(steps: &str) -> Options {
    Options { steps: steps.parse().unwrap(), ..Options::default() }
}

pub fn flip(value: &mut f32, bit: u32) {
    *value = f32::from_bits(value.to_bits() ^ 1 << bit);
}

#[track_caller]
pub fn assert_found(findings: &Reported, verdict: Verdict, step: u64, tensor: &str, cause: CauseKind) {
    let first = findings.first.as_ref().unwrap();
    let found = (
        findings.verdict,
        first.step.unwrap(),
        first.tensor.as_deref().unwrap_or("?"),
        findings.cause.as_ref().unwrap().kind,
    );
    assert_eq!(found, (verdict, step, tensor, cause), "{findings:#?}");
}

#[track_caller]
pub fn assert_no_verdict(findings: &Reported, complaint: &str) {
    assert_eq!((findings.verdict, findings.exit_code), (Verdict::Incomplete, 2));
    assert!(findings.error.as_ref().unwrap().contains(complaint), "{findings:#?}");
}

/// Makes a step as format 1 has it between check steps.
pub fn without_norms(step: &mut Step) {
    step.detail.take_if(|_| step.number > 2);
}

//! Each limit of `docs/verdicts.md`, found by searching for the distance at which the answer changes.

use approx::assert_relative_eq;

use super::fixture::*;
use crate::compare::differences::{Changed, Measure};
use crate::compare::limits::{Circumstances, Limits, at_onset, exceeds_tolerance, of_changed_bits};
use crate::compare::*;
use crate::fingerprint::{Distance, Dtype, Values};
use crate::log::{Phase, Role, Slot, Step};
use crate::verdict::Verdict;

const EPSILON: f64 = f32::EPSILON as f64;
const ONSET: f64 = 256.0 * EPSILON;
const CALM: Circumstances =
    Circumstances { epsilon: EPSILON, gradient_distance: 0.0, forward_distance: None };

/// A role of 10,000 values with a norm of 50, and a tensor of it.
#[derive(Clone)]
struct Case {
    slot: Slot,
    /// Its norm and its number of values.
    own: Option<(f64, u64)>,
    /// Whether the role is as far off as the tensor.
    moves_role: bool,
    values: Values,
}

impl Case {
    fn role(phase: Phase, role: Role) -> Self {
        let slot = Slot {
            name: "x".into(),
            phase,
            role,
            microbatch: None,
            group: "other".into(),
            dtype: Dtype::Float32,
        };
        Self { slot, own: None, moves_role: true, values: Values::default() }
    }

    fn tensor(phase: Phase, role: Role, norm: f64, count: u64) -> Self {
        Self { own: Some((norm, count)), moves_role: false, ..Self::role(phase, role) }
    }

    fn at(&self, absolute: f64) -> Changed<'_> {
        let measure = |absolute, (reference_norm, value_count)| Measure {
            distance: Distance { absolute, reference_norm },
            reference: self.values,
            run: self.values,
            value_count,
        };
        Changed {
            slot: &self.slot,
            shape: &[],
            is_named: true,
            own: self.own.map(|own| measure(absolute, own)),
            role: Some(measure(if self.moves_role { absolute } else { 0.0 }, (50.0, 10_000))),
            includes_ignored: false,
            is_alone: true,
            peak: None,
            word: None,
        }
    }

    #[track_caller]
    fn assert_limit(&self, limits: &Limits, circumstances: Circumstances, expected: f64) {
        let found = boundary(|distance| limits.exceeded_by(&self.at(distance), circumstances));
        assert_relative_eq!(found, expected, max_relative = 1e-6);
    }
}

fn boundary(is_beyond: impl Fn(f64) -> bool) -> f64 {
    let halve = |[low, high]: [f64; 2], _| {
        let middle = (low * high).sqrt();
        if is_beyond(middle) { [low, middle] } else { [middle, high] }
    };
    (0..60).fold([1e-20, 1e9], halve)[0]
}

fn after(case: &Case, distance: f64) -> Limits {
    let mut limits = Limits::default();
    limits.accept(&case.at(distance));
    limits
}

fn recorded(change: impl Fn(&mut Content)) -> Step {
    Run { steps: 1..=1, ..BASE }.log(at(1, change)).next_step().unwrap().unwrap()
}

#[test]
fn the_onset_has_a_limit_for_each_dtype_and_drift_raises_it() {
    let epsilons = [f64::EPSILON, EPSILON, 2f64.powi(-10), 0.125];
    assert_eq!(epsilons.map(at_onset), [1e-10, ONSET, 1.0 / 32.0, 0.25]);
    assert_eq!([0.0, 0.5].map(|drift| rounding_limit(EPSILON, drift)), [ONSET, 15.0]);
}

#[test]
fn a_role_gets_half_of_a_tensors_limit_at_the_onset_and_a_quarter_later() {
    let role = Case::role(Phase::Backward, Role::Gradient);
    let tensor = Case::tensor(Phase::Backward, Role::Gradient, 20.0, 900);
    role.assert_limit(&Limits::default(), CALM, 50.0 * ONSET / 2.0);
    tensor.assert_limit(&Limits::default(), CALM, 20.0 * ONSET);
    let drifted = after(&role, 50.0 * 1e-4);
    role.assert_limit(&drifted, CALM, 50.0 * 30e-4);
    tensor.assert_limit(&drifted, CALM, 20.0 * 120e-4);
    Case { moves_role: true, ..tensor }.assert_limit(&drifted, CALM, 50.0 * 30e-4);
}

#[test]
fn a_tensor_of_zeros_is_measured_against_its_role_except_at_the_start() {
    let zeros = |phase, count| Case::tensor(phase, Role::Parameter, 1e-9, count);
    zeros(Phase::Optimizer, 900).assert_limit(&Limits::default(), CALM, 0.1 * 0.5 * 30.0 * ONSET);
    zeros(Phase::Optimizer, 4).assert_limit(&Limits::default(), CALM, 0.1 * 0.5 * 16.0 * ONSET);
    zeros(Phase::Init, 900).assert_limit(&Limits::default(), CALM, 1e-9 * ONSET);
    let tolerance = Tolerance { relative: 1e-3, absolute: 1e-5 };
    let found = boundary(|distance| exceeds_tolerance(&zeros(Phase::Optimizer, 900).at(distance), tolerance));
    assert_relative_eq!(found, 1e-3 * 0.1 * 0.5 * 30.0 + 1e-5 * 30.0, max_relative = 1e-6);
}

#[test]
fn gradients_are_measured_against_their_fading_peak() {
    let mut limits = Limits::default();
    limits.after_step(&recorded(|content| {
        content.values("head.weight.grad").fill(0.0);
        content.values("head.weight.grad")[0] = 1000.0;
        content.values("embed.weight.grad").fill(0.0);
    }));
    limits.after_step(&recorded(|_| {}));
    Case::role(Phase::Backward, Role::Gradient).assert_limit(&limits, CALM, 900.0 * ONSET / 2.0);
    Case::tensor(Phase::Backward, Role::Gradient, 0.0, 900).assert_limit(
        &limits,
        CALM,
        0.1 * 9.0 * 30.0 * ONSET,
    );
    Case::role(Phase::Forward, Role::Activation).assert_limit(&limits, CALM, 50.0 * ONSET / 2.0);
}

#[test]
fn a_discrete_choice_allows_for_the_root_of_what_differs_before_it() {
    let [activations, gradients] =
        [Case::role(Phase::Forward, Role::Activation), Case::role(Phase::Backward, Role::Gradient)];
    let with_choices = |distance| Circumstances { forward_distance: Some(distance), ..CALM };
    activations.assert_limit(&Limits::default(), with_choices(1e-6), 50.0 * ONSET / 2.0);
    gradients.assert_limit(&Limits::default(), with_choices(1e-6), 50.0 * 30e-3);
    gradients.assert_limit(&Limits::default(), with_choices(1.0), 50.0 * 2.0);
    activations.assert_limit(&after(&activations, 50.0 * 1e-6), with_choices(0.0), 50.0 * 30e-3);
    for (case, has_discrete_choices, drift) in
        [(&activations, true, 1.0 / 900.0), (&activations, false, 1.0 / 30.0), (&gradients, true, 1.0 / 30.0)]
    {
        let found = boundary(|distance| after(case, distance).is_blind(has_discrete_choices));
        assert_relative_eq!(found, 50.0 * drift, max_relative = 1e-6);
    }
}

#[test]
fn once_gradients_differ_parameters_may_differ_by_a_share_of_their_update() {
    let parameters = |step: &Step| step.roles[step.find_role(&Role::Parameter).unwrap()].fingerprint.values;
    let before = recorded(|_| {});
    // Beside one ordinary gradient are one of noise, one just above noise and one of zeros.
    let now = recorded(|content| {
        content.scale("head.weight", 1.5);
        content.tensors.retain(|tensor| tensor.role != Role::ReceivedGradient);
        for (name, value, count) in [
            ("a.grad", 8.0, 600),
            ("noise.grad", 3.9e-4, 600),
            ("small.grad", 4.1e-4, 900),
            ("zero.grad", 0.0, 300),
        ] {
            let (phase, role, values) = (Phase::Optimizer, Role::ReceivedGradient, vec![value; count]);
            content.tensors.push(Tensor {
                name,
                phase,
                role,
                microbatch: None,
                values,
                dtype: Dtype::Float32,
            });
        }
    });
    let update = Distance::between(&parameters(&before), &parameters(&now)).absolute;
    let case = Case { values: parameters(&now), ..Case::role(Phase::Optimizer, Role::Parameter) };
    let differing = Circumstances { gradient_distance: 1e-4, ..CALM };

    let mut limits = Limits::default();
    limits.after_step(&before);
    case.assert_limit(&limits, CALM, 50.0 * ONSET / 2.0);
    case.assert_limit(&limits, differing, update * (0.01 + 0.04));
    limits.inherit(&after(&case, 0.01));
    case.assert_limit(&limits, differing, 0.02 + update * (0.01 + 0.04));
    limits.before_step(&now);
    case.assert_limit(&limits, differing, 0.02 + update * (0.01 + 0.04 + 3.0 * 0.25f64.sqrt()));
}

#[test]
fn that_share_needs_the_received_gradients_to_differ() {
    let verdict = |role: Role| {
        let change = at(3, move |content| {
            let gradient = content.tensors.iter_mut().find(|tensor| tensor.role == role).unwrap();
            gradient.values.iter_mut().for_each(|value| *value *= 1.0 + 2e-7);
            content.scale("head.weight", 1.0 + 1e-3);
        });
        THREADED.compare(Options::default(), change).verdict
    };
    assert_eq!([Role::ReceivedGradient, Role::Gradient].map(verdict), [Verdict::Rounding, Verdict::Diverged]);
}

#[test]
fn changed_bits_are_never_at_a_distance_of_zero() {
    let case = Case::role(Phase::Forward, Role::Activation);
    let distance = |absolute, epsilon| of_changed_bits(&case.at(absolute).role.unwrap(), epsilon);
    assert_eq!(
        [distance(0.0, f64::EPSILON), distance(0.0, EPSILON), distance(0.0, 0.01), distance(25.0, EPSILON)],
        [f64::EPSILON / 8.0, EPSILON / 8.0, EPSILON / 8.0, 0.5]
    );
}

/// Two values of the received gradient, too small to show in any sketch.
fn with_specks(content: &mut Content, size: f32) {
    let gradient = content.tensors.iter_mut().find(|tensor| tensor.role == Role::ReceivedGradient).unwrap();
    gradient.values[..2].fill(size);
}

#[test]
fn gradients_that_differ_below_resolution_still_earn_that_share() {
    let verdict = |size: f32| {
        let reference = BASE.log(at(3, |content| with_specks(content, 1e-20)));
        let run = THREADED.log(at(3, |content| {
            with_specks(content, size);
            content.scale("head.weight", 1.0 + 1e-3);
        }));
        reported(reference, run, Options::default()).verdict
    };
    assert_eq!([2e-20, 1e-20].map(verdict), [Verdict::Rounding, Verdict::Diverged]);
}

//! AdamW and gradient clipping, with the operators of PyTorch's own in the same order.

use anyhow::Result;
use tch::Tensor;

use super::Config;
use super::libtorch::{addcdiv, addcmul, clear_gradient};
use super::models::Named;
use super::probe::Probe;
use crate::log::{Number, Phase, Role};

const BETAS: (f64, f64) = (0.9, 0.999);
const EPS: f64 = 1e-8;

pub struct AdamW {
    /// Each parameter's, from its first gradient on.
    states: Vec<Option<State>>,
}

struct State {
    steps: u64,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
}

impl AdamW {
    pub fn new(parameter_count: usize) -> Self {
        Self { states: (0..parameter_count).map(|_| None).collect() }
    }

    /// Updates the parameters, clears their gradients, and records the optimizer phase.
    pub fn step(
        &mut self,
        config: &Config,
        step: u64,
        parameters: &mut [Named],
        probe: &Probe,
    ) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let lr = config.lr_at(step);
        let settings = [
            ("lr", lr),
            ("beta1", BETAS.0),
            ("beta2", BETAS.1),
            ("eps", EPS),
            ("weight_decay", config.weight_decay),
        ];
        for (name, value) in
            settings.into_iter().chain(config.clip_grad_norm.map(|norm| ("clip_grad_norm", norm)))
        {
            probe.state().recorder.setting(name, Number(value).to_string());
        }

        let mut gradients =
            parameters.iter().map(|parameter| parameter.tensor.f_grad()).collect::<Result<Vec<_>, _>>()?;
        if let Some(max_norm) = config.clip_grad_norm {
            clip(&mut gradients, max_norm)?;
        }
        for ((Named { name, tensor }, gradient), state) in
            parameters.iter_mut().zip(&gradients).zip(&mut self.states)
        {
            if gradient.defined() {
                probe.observe(&format!("{name}.grad"), Phase::Optimizer, Role::ReceivedGradient, gradient)?;
                let state = match state {
                    Some(state) => state,
                    None => state.insert(State {
                        steps: 0,
                        exp_avg: tensor.f_zeros_like()?,
                        exp_avg_sq: tensor.f_zeros_like()?,
                    }),
                };
                state.update(tensor, gradient, lr, config.weight_decay)?;
                for (kind, moment) in [("exp_avg", &state.exp_avg), ("exp_avg_sq", &state.exp_avg_sq)] {
                    probe.observe(
                        &format!("{name}.{kind}"),
                        Phase::Optimizer,
                        Role::State { state: kind.into() },
                        moment,
                    )?;
                }
                clear_gradient(tensor)?;
            }
            probe.observe(name, Phase::Optimizer, Role::Parameter, tensor)?;
        }
        Ok(())
    }
}

impl State {
    fn update(
        &mut self,
        parameter: &mut Tensor,
        gradient: &Tensor,
        lr: f64,
        weight_decay: f64,
    ) -> Result<()> {
        self.steps += 1;
        let correction = |beta: f64| 1.0 - libm::pow(beta, self.steps as f64);
        if weight_decay != 0.0 {
            _ = parameter.f_mul_scalar_(1.0 - lr * weight_decay)?;
        }
        _ = self.exp_avg.f_lerp_(gradient, 1.0 - BETAS.0)?;
        addcmul(&mut self.exp_avg_sq.f_mul_scalar_(BETAS.1)?, gradient, gradient, 1.0 - BETAS.1)?;
        let denominator =
            self.exp_avg_sq.f_sqrt()?.f_div_scalar_(correction(BETAS.1).sqrt())?.f_add_scalar_(EPS)?;
        addcdiv(parameter, &self.exp_avg, &denominator, -(lr / correction(BETAS.0)))
    }
}

fn clip(gradients: &mut [Tensor], max_norm: f64) -> Result<()> {
    let present = gradients.iter().filter(|gradient| gradient.defined());
    let norms = present.map(Tensor::f_norm).collect::<Result<Vec<_>, _>>()?;
    let total = Tensor::f_stack(&norms, 0)?.f_norm()?;
    let factor = total.f_add_scalar(1e-6)?.f_reciprocal()?.f_mul_scalar(max_norm)?.f_clamp_max(1.0)?;
    for gradient in gradients.iter_mut().filter(|gradient| gradient.defined()) {
        _ = gradient.f_mul_(&factor)?;
    }
    Ok(())
}

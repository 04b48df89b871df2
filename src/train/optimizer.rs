//! AdamW, SGD, clipping and loss scaling, with the operators of PyTorch's own in the same order.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::Config;
use super::config::{OptimizerKind, Precision};
use super::libtorch::{add, addcdiv, addcmul, clear_gradient};
use super::models::Named;
use super::probe::Probe;
use crate::log::{Number, Phase, Role};

const BETAS: (f64, f64) = (0.9, 0.999);
const EPS: f64 = 1e-8;
/// Lower than `GradScaler`'s, which would skip a short run's first steps.
const FIRST_LOSS_SCALE: f64 = 1024.0;
const LOSS_SCALE_GROWTH_INTERVAL: u32 = 2000;

pub struct Optimizer {
    pub counters: Counters,
    /// For each parameter, one tensor of each of [`moment_kinds`].
    pub moments: Vec<Vec<Tensor>>,
}

/// The state that is no tensor.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Counters {
    /// Steps that were not skipped.
    updates: u64,
    /// Only in float16.
    pub loss_scale: Option<f64>,
    steps_at_this_scale: u32,
}

pub fn moment_kinds(config: &Config) -> &'static [&'static str] {
    match config.optimizer {
        OptimizerKind::Adamw => &["exp_avg", "exp_avg_sq"],
        OptimizerKind::Sgd if config.momentum > 0.0 => &["momentum_buffer"],
        OptimizerKind::Sgd => &[],
    }
}

impl Optimizer {
    pub fn new(config: &Config, parameters: &[Named]) -> Result<Self> {
        let zeros = |parameter: &Named| {
            moment_kinds(config).iter().map(|_| parameter.tensor.f_zeros_like()).collect()
        };
        let loss_scale = (config.precision == Precision::Float16).then_some(FIRST_LOSS_SCALE);
        Ok(Self {
            counters: Counters { updates: 0, loss_scale, steps_at_this_scale: 0 },
            moments: parameters.iter().map(zeros).collect::<Result<_, _>>()?,
        })
    }

    /// Updates the parameters, clears their gradients, and records the optimizer phase.
    pub fn step(&mut self, config: &Config, lr: f64, parameters: &mut [Named], probe: &Probe) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let mut gradients =
            parameters.iter().map(|parameter| parameter.tensor.f_grad()).collect::<Result<Vec<_>, _>>()?;
        let is_skipped = self.counters.unscale(&mut gradients, probe)?;
        let weight_decay =
            config.weight_decay.unwrap_or(if config.optimizer == OptimizerKind::Adamw { 0.01 } else { 0.0 });
        let own: &[_] = match config.optimizer {
            OptimizerKind::Adamw => &[("beta1", BETAS.0), ("beta2", BETAS.1), ("eps", EPS)],
            OptimizerKind::Sgd => &[("momentum", config.momentum)],
        };
        let clipping = config.clip_grad_norm.map(|norm| ("clip_grad_norm", norm));
        for (name, value) in
            [("lr", lr)].iter().chain(own).chain(&[("weight_decay", weight_decay)]).chain(&clipping)
        {
            probe.state().recorder.setting(name, Number(*value).to_string());
        }
        if let Some(max_norm) = config.clip_grad_norm {
            clip(&mut gradients, max_norm)?;
        }

        self.counters.updates += u64::from(!is_skipped);
        let update = Update { config, lr, weight_decay, count: self.counters.updates };
        for ((Named { name, tensor }, gradient), moments) in
            parameters.iter_mut().zip(&gradients).zip(&mut self.moments)
        {
            probe.observe(&format!("{name}.grad"), Phase::Optimizer, Role::ReceivedGradient, gradient)?;
            if !is_skipped {
                update.apply(tensor, gradient, moments)?;
            }
            for (kind, moment) in moment_kinds(config).iter().zip(moments) {
                probe.observe(
                    &format!("{name}.{kind}"),
                    Phase::Optimizer,
                    Role::State { state: (*kind).into() },
                    moment,
                )?;
            }
            clear_gradient(tensor)?;
            probe.observe(name, Phase::Optimizer, Role::Parameter, tensor)?;
        }
        Ok(())
    }
}

impl Counters {
    /// Takes the loss scale out of the gradients and adapts it. True if they overflowed.
    fn unscale(&mut self, gradients: &mut [Tensor], probe: &Probe) -> Result<bool> {
        let Some(scale) = self.loss_scale else { return Ok(false) };
        let mut peaks = Vec::new();
        for gradient in gradients {
            peaks.push(gradient.f_mul_scalar_(scale.recip())?.f_abs()?.f_max()?);
        }
        let overflowed = !Tensor::f_stack(&peaks, 0)?.f_max()?.f_double_value(&[])?.is_finite();
        probe.state().recorder.setting("loss_scale", Number(scale).to_string());
        if overflowed {
            probe.state().recorder.setting("skipped_for_overflow", "True".into());
        }
        self.steps_at_this_scale += 1;
        if overflowed || self.steps_at_this_scale == LOSS_SCALE_GROWTH_INTERVAL {
            (self.loss_scale, self.steps_at_this_scale) =
                (Some(scale * if overflowed { 0.5 } else { 2.0 }), 0);
        }
        Ok(overflowed)
    }
}

struct Update<'a> {
    config: &'a Config,
    lr: f64,
    weight_decay: f64,
    count: u64,
}

impl Update<'_> {
    fn apply(&self, parameter: &mut Tensor, gradient: &Tensor, moments: &mut [Tensor]) -> Result<()> {
        if let [exp_avg, exp_avg_sq] = moments {
            return self.adamw(parameter, gradient, exp_avg, exp_avg_sq);
        }
        let mut decayed;
        let mut gradient = gradient;
        if self.weight_decay != 0.0 {
            // A GPU has yet to read the gradient as it was received.
            decayed = gradient.f_mul_scalar(1)?;
            add(&mut decayed, parameter, self.weight_decay)?;
            gradient = &decayed;
        }
        match moments {
            [buffer] if self.count == 1 => buffer.f_copy_(gradient)?,
            [buffer] => _ = buffer.f_mul_scalar_(self.config.momentum)?.f_add_(gradient)?,
            _ => {}
        }
        add(parameter, moments.first().unwrap_or(gradient), -self.lr)
    }

    fn adamw(
        &self,
        parameter: &mut Tensor,
        gradient: &Tensor,
        exp_avg: &mut Tensor,
        exp_avg_sq: &mut Tensor,
    ) -> Result<()> {
        let correction = |beta: f64| 1.0 - libm::pow(beta, self.count as f64);
        if self.weight_decay != 0.0 {
            _ = parameter.f_mul_scalar_(1.0 - self.lr * self.weight_decay)?;
        }
        _ = exp_avg.f_lerp_(gradient, 1.0 - BETAS.0)?;
        addcmul(&mut exp_avg_sq.f_mul_scalar_(BETAS.1)?, gradient, gradient, 1.0 - BETAS.1)?;
        // MKL's square root starts from an approximation that differs between processors.
        let mut root = if self.config.portable {
            exp_avg_sq.f_rsqrt()?.f_reciprocal_()?
        } else {
            exp_avg_sq.f_sqrt()?
        };
        let denominator = root.f_div_scalar_(correction(BETAS.1).sqrt())?.f_add_scalar_(EPS)?;
        addcdiv(parameter, exp_avg, &denominator, -(self.lr / correction(BETAS.0)))
    }
}

fn clip(gradients: &mut [Tensor], max_norm: f64) -> Result<()> {
    let norms = gradients.iter().map(Tensor::f_norm).collect::<Result<Vec<_>, _>>()?;
    let total = Tensor::f_stack(&norms, 0)?.f_norm()?;
    let factor = total.f_add_scalar(1e-6)?.f_reciprocal()?.f_mul_scalar(max_norm)?.f_clamp_max(1.0)?;
    for gradient in gradients {
        _ = gradient.f_mul_(&factor)?;
    }
    Ok(())
}

//! Mixtral's mixture of experts, and the auxiliary loss that keeps their loads even.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::Count;
use super::layers::{Activation, Linear};
use super::store::{Init, Store};
use crate::train::probe::Pass;

/// Absent from a dense model's config.
#[derive(Serialize, Deserialize)]
pub struct Routing {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_local_experts: Option<Count>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub num_experts_per_tok: Option<Count>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub router_aux_loss_coef: Option<f64>,
}

pub struct Experts {
    name: String,
    router: Linear,
    gate_up: Tensor,
    down: Tensor,
    count: i64,
    per_token: i64,
}

impl Experts {
    pub fn new(
        store: &mut Store,
        name: String,
        routing: &Routing,
        [width, inner]: [i64; 2],
        init: Init,
    ) -> Result<Option<Self>> {
        let Some((count, per_token)) = routing.num_local_experts.zip(routing.num_experts_per_tok) else {
            return Ok(None);
        };
        let (count, per_token) = (count.get(), per_token.get());
        ensure!(per_token <= count, "a token cannot go to {per_token} of {count} experts");
        Ok(Some(Self {
            router: Linear::new(store, format!("{name}.gate"), [width, count], init, None)?,
            gate_up: store.parameter(
                format!("{name}.experts.gate_up_proj"),
                &[count, 2 * inner, width],
                init,
            )?,
            down: store.parameter(format!("{name}.experts.down_proj"), &[count, width, inner], init)?,
            name,
            count,
            per_token,
        }))
    }

    pub fn forward(
        &self,
        pass: &Pass,
        input: &Tensor,
        activation: Activation,
        balance: &mut Balance,
    ) -> Result<Tensor> {
        let tokens = input.f_flatten(0, 1)?;
        let logits = self.router.forward(pass, &tokens.f_view_as(&tokens)?)?;
        let (shares, chosen) =
            logits.f_to_kind(Kind::Float)?.f_softmax(-1, None)?.f_topk(self.per_token, -1, true, true)?;
        // The router learns through these shares, so they must stay in the graph.
        let shares = shares.f_div(&shares.f_sum_dim_intlist(-1, true, None)?)?;

        let (gate_up, down) = (pass.cast(&self.gate_up)?, pass.cast(&self.down)?);
        let mut output = tokens.f_zeros_like()?;
        balance.loads.resize(self.count as usize, 0.0);
        for (expert, load) in (0..).zip(&mut balance.loads) {
            let hits = chosen.f_transpose(0, 1)?.f_eq(expert)?.f_nonzero()?;
            let (choice, token) = (hits.f_select(1, 0)?, hits.f_select(1, 1)?);
            *load += token.numel() as f32;
            if token.numel() > 0 {
                let halves = tokens
                    .f_index(&[Some(&token)])?
                    .f_linear(&gate_up.f_get(expert)?, None::<Tensor>)?
                    .f_chunk(2, -1)?;
                let inner = activation.apply(&halves[0])?.f_mul(&halves[1])?;
                let own = inner.f_linear(&down.f_get(expert)?, None::<Tensor>)?;
                let weighted =
                    own.f_mul(&shares.f_index(&[Some(&token), Some(&choice)])?.f_unsqueeze(-1)?)?;
                output = output.f_index_add_(0, &token, &pass.cast(&weighted)?)?;
            }
        }
        balance.router_logits.push(logits);
        pass.output(&self.name, output.f_view_as(input)?)
    }
}

/// What all routers did in one forward pass.
#[derive(Default)]
pub struct Balance {
    router_logits: Vec<Tensor>,
    loads: Vec<f32>,
}

impl Balance {
    /// Experts × Σ (share of the tokens an expert got) × (mean probability that it was given).
    pub fn loss(&self, weight: f64) -> Result<Option<Tensor>> {
        let Some(first) = self.router_logits.first().filter(|_| weight != 0.0) else { return Ok(None) };
        let loads = Tensor::f_from_slice(&self.loads)?.f_to_device(first.device())?;
        let mut probabilities = loads.f_zeros_like()?;
        for logits in &self.router_logits {
            probabilities = probabilities.f_add(
                &logits.f_softmax(-1, None)?.f_to_kind(Kind::Float)?.f_sum_dim_intlist(0, false, None)?,
            )?;
        }
        let rows = first.size()[0] as f64 * self.router_logits.len() as f64;
        let sum = loads.f_div_scalar(rows)?.f_mul(&probabilities.f_div_scalar(rows)?)?.f_sum(None)?;
        Ok(Some(sum.f_mul_scalar(self.loads.len() as i64)?.f_mul_scalar(weight)?))
    }
}

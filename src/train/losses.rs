//! The losses of single samples and tokens, in which a few bad ones do not drown.

use anyhow::Result;
use tch::{Device, Reduction, Tensor};

use super::data::IGNORED_LABEL;

const TOP_TOKENS: usize = 16;

#[derive(Default)]
pub struct WorstLosses {
    /// For each microbatch: the loss of every label, and how many labels count in each sample.
    microbatches: Vec<(Tensor, Vec<u64>)>,
}

impl WorstLosses {
    /// `log_probabilities` has one row for each of the `labels`, whose first dimension is the sample.
    pub fn add(&mut self, log_probabilities: &Tensor, labels: &Tensor, loss_tokens: &[u64]) -> Result<()> {
        let each = log_probabilities.f_detach()?.f_nll_loss(
            &labels.f_flatten(0, -1)?,
            None::<Tensor>,
            Reduction::None,
            IGNORED_LABEL,
        )?;
        self.microbatches.push((send_to_host(&each)?, loss_tokens.into()));
        Ok(())
    }

    /// Must not be called before the step has arrived.
    pub fn metrics(self) -> Result<[(&'static str, f64); 2]> {
        let (mut worst_row, mut tokens) = (0.0f64, Vec::new());
        for (each, loss_tokens) in self.microbatches {
            let each = Vec::<f32>::try_from(each)?;
            for (row, count) in each.chunks(each.len() / loss_tokens.len()).zip(loss_tokens) {
                worst_row =
                    worst_row.max(row.iter().copied().map(f64::from).sum::<f64>() / count.max(1) as f64);
            }
            tokens.extend(each.into_iter().filter(|&loss| loss != 0.0));
        }
        if tokens.len() > TOP_TOKENS {
            tokens.select_nth_unstable_by(TOP_TOKENS, |a, b| b.total_cmp(a));
            tokens.truncate(TOP_TOKENS);
        }
        let top = tokens.iter().copied().map(f64::from).sum::<f64>() / tokens.len().max(1) as f64;
        Ok([("loss_worst_row", worst_row), ("loss_top_tokens", top)])
    }
}

/// It does not wait, so the copy is whole only once a tensor that is observed after this call has arrived.
pub fn send_to_host(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_detach()?.f_to_device_(Device::Cpu, tensor.f_kind()?, true, false)?)
}

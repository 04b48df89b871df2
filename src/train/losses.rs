//! The losses of single samples and tokens, in which a few bad ones do not drown.

use anyhow::Result;
use tch::{Reduction, Tensor};

use super::data::IGNORED_LABEL;

const TOP_TOKENS: usize = 16;

#[derive(Default)]
pub struct WorstLosses {
    row: f64,
    tokens: Vec<f32>,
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
        let each = Vec::<f32>::try_from(each.f_to_device(tch::Device::Cpu)?)?;
        for (row, &count) in each.chunks(each.len() / loss_tokens.len()).zip(loss_tokens) {
            self.row = self.row.max(row.iter().copied().map(f64::from).sum::<f64>() / count.max(1) as f64);
        }
        self.tokens.extend(each.into_iter().filter(|&loss| loss != 0.0));
        Ok(())
    }

    pub fn metrics(mut self) -> [(&'static str, f64); 2] {
        if self.tokens.len() > TOP_TOKENS {
            self.tokens.select_nth_unstable_by(TOP_TOKENS, |a, b| b.total_cmp(a));
            self.tokens.truncate(TOP_TOKENS);
        }
        let top = self.tokens.iter().copied().map(f64::from).sum::<f64>() / self.tokens.len().max(1) as f64;
        [("loss_worst_row", self.row), ("loss_top_tokens", top)]
    }
}

//! Batches. Each depends only on the settings and its step's number.

mod chain;
mod corpus;
mod tokenizer;

use std::path::Path;

use anyhow::{Result, ensure};
use tch::Tensor;

use super::Config;
use super::models::Task;
use super::random::Stream;
use chain::Chain;
use corpus::Corpus;

/// A position with this label generates no loss.
pub const IGNORED_LABEL: i64 = -100;

pub struct Batch {
    pub inputs: Tensor,
    pub labels: Tensor,
    pub loss_tokens: u64,
}

pub enum Data {
    BuiltIn(Chain),
    Text(Corpus),
}

impl Data {
    pub fn new(config: &Config, task: &Task) -> Result<Self> {
        let length = config.seq_len.get();
        ensure!(length >= 2, "--seq-len must be at least 2, so that there is a next token to predict");
        ensure!(
            length <= task.max_length,
            "--seq-len {length} is more than the model's {} positions",
            task.max_length
        );
        Ok(match &config.data {
            None => Self::BuiltIn(Chain::new(Stream::new(config.seed, "data"), task.vocab_size)),
            Some(path) => {
                let folder = config.pretrained.then(|| Path::new(&config.model));
                Self::Text(Corpus::read(
                    Path::new(path),
                    folder,
                    task.vocab_size,
                    length as usize,
                    Stream::new(config.seed, "shuffle"),
                )?)
            }
        })
    }

    pub fn sha256(&self) -> Option<String> {
        match self {
            Self::BuiltIn(_) => None,
            Self::Text(corpus) => Some(corpus.sha256.clone()),
        }
    }

    fn rows(&mut self, config: &Config, step: u64) -> Vec<Vec<i64>> {
        let size = u64::from(config.batch_size.get());
        let sample = |index| match self {
            Self::BuiltIn(chain) => chain.sample(index, config.seq_len.get() as usize),
            Self::Text(corpus) => corpus.sample(index),
        };
        ((step - 1) * size..step * size).map(sample).collect()
    }

    pub fn batch(&mut self, config: &Config, step: u64) -> Result<Batch> {
        let rows = self.rows(config, step);
        let labels: Vec<i64> =
            rows.iter().flat_map(|row| row[1..].iter().copied().chain([IGNORED_LABEL])).collect();
        let matrix = |values: &[i64]| Tensor::f_from_slice(values)?.f_view([rows.len() as i64, -1]);
        Ok(Batch {
            inputs: matrix(&rows.concat())?,
            labels: matrix(&labels)?,
            loss_tokens: labels.iter().filter(|&&label| label != IGNORED_LABEL).count() as u64,
        })
    }
}

/// The token ids of a step, so that a test can feed them to another implementation.
pub fn token_batch(config: &Config, step: u64) -> Result<Vec<Vec<i64>>> {
    Ok(Data::new(config, &super::models::architecture(&config.model_config)?.task())?.rows(config, step))
}

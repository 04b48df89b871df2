//! Batches. Each depends only on the settings and its step's number.

mod chain;
mod corpus;
mod patterns;
mod tokenizer;

use std::path::Path;

use anyhow::{Result, ensure};
use tch::Tensor;

use super::Config;
use super::models::Task;
use super::random::Stream;
use chain::Chain;
use corpus::Corpus;
use patterns::Patterns;

/// A position with this label generates no loss.
pub const IGNORED_LABEL: i64 = -100;

/// The first dimension of everything is the sample.
pub struct Batch {
    pub input_name: &'static str,
    pub inputs: Tensor,
    pub labels: Tensor,
    /// Without padding.
    pub tokens: Vec<u64>,
    pub loss_tokens: Vec<u64>,
}

/// Token ids, of which the first `prompt` are given and not to be predicted.
pub struct Sample {
    tokens: Vec<i64>,
    prompt: usize,
}

pub struct Data {
    source: Source,
    task: Task,
    seed: u64,
    /// How many samples there are, if they do not go on for ever.
    count: Option<usize>,
    /// The latest epoch, and its order of samples.
    epoch: Option<(u64, Vec<usize>)>,
}

enum Source {
    Chain(Chain),
    Corpus(Corpus),
    Patterns(Patterns),
}

impl Data {
    pub fn new(config: &Config, task: Task) -> Result<Self> {
        let (length, stream) = (config.length(), Stream::new(config.seed, "data"));
        let source = match task {
            Task::NextToken { vocab_size, max_length } | Task::MaskedTokens { vocab_size, max_length } => {
                ensure!(
                    length >= 2,
                    "--seq-len must be at least 2, so that there is a token to predict from"
                );
                ensure!(
                    length as i64 <= max_length,
                    "--seq-len {length} is more than the model's {max_length} positions"
                );
                let folder = config.pretrained.then(|| Path::new(&config.model));
                match &config.data {
                    None => Source::Chain(Chain::new(stream, vocab_size)),
                    Some(path) => Source::Corpus(Corpus::read(Path::new(path), folder, vocab_size, length)?),
                }
            }
            Task::Sequences { features, classes } => {
                Source::Patterns(Patterns::sequences(stream, [length as i64, features], classes))
            }
            Task::Images { channels, size, classes } => {
                Source::Patterns(Patterns::images(stream, [channels, size, size], classes))
            }
        };
        let is_text = task.max_length().is_some();
        ensure!(
            is_text || config.data.is_none(),
            "--data is text, which this model does not read; leave it out"
        );
        ensure!(
            is_text || config.masked_fraction == 0.0,
            "--masked-fraction masks tokens, and this model has none; leave it out"
        );
        let available = if let Source::Corpus(corpus) = &source { Some(corpus.len()) } else { None };
        let count = available.into_iter().chain(config.sample_count.map(|count| count.get() as usize)).min();
        Ok(Self { source, task, seed: config.seed, count, epoch: None })
    }

    pub fn sha256(&self) -> Option<String> {
        if let Source::Corpus(corpus) = &self.source { Some(corpus.sha256.clone()) } else { None }
    }

    pub fn warning(&self) -> Option<String> {
        if let Source::Corpus(corpus) = &self.source { corpus.warning.clone() } else { None }
    }

    /// Which sample comes at this position of the run. Each epoch is shuffled anew.
    fn sample_at(&mut self, position: u64) -> u64 {
        let Some(count) = self.count else { return position };
        let (epoch, shuffle) = (position / count as u64, Stream::new(self.seed, "shuffle"));
        self.epoch.take_if(|(latest, _)| *latest != epoch);
        let (_, order) = self.epoch.get_or_insert_with(|| (epoch, shuffle.at(epoch).permutation(count)));
        order[(position % count as u64) as usize] as u64
    }

    /// `poison` is the share of tokens, or of class labels, that are replaced by random ones.
    ///
    /// The ranks take their shares in turn, so together they see what one process would with a larger batch.
    pub fn batch(&mut self, config: &Config, step: u64, rank: u32, poison: f64) -> Result<Batch> {
        let size = u64::from(config.batch_size.get());
        let share = (step - 1) * config.ddp.map_or(1, |ddp| u64::from(ddp.ranks)) + u64::from(rank);
        let positions = share * size..(share + 1) * size;
        let indices: Vec<u64> = positions.clone().map(|position| self.sample_at(position)).collect();
        let poisoned = |place: Stream, value: i64, choices: u64| {
            if place.uniform() < poison { place.at(0).below(choices) as i64 } else { value }
        };
        let poison_stream = Stream::new(self.seed, "poison").at(step);
        let (samples, mask_token): (Vec<Sample>, _) = match &self.source {
            Source::Patterns(patterns) => {
                return patterns
                    .batch(&indices, |row, label, classes| poisoned(poison_stream.at(row), label, classes));
            }
            Source::Chain(chain) => {
                (indices.iter().map(|&index| chain.sample(index, config.length())).collect(), None)
            }
            Source::Corpus(corpus) => {
                (indices.iter().map(|&index| corpus.sample(index as usize)).collect(), corpus.mask_token)
            }
        };

        let (mut inputs, mut labels, mut tokens, mut loss_tokens) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (position, Sample { tokens: mut row, prompt }) in positions.zip(samples) {
            let stream = Stream::new(self.seed, "masks").at(position);
            if let Task::NextToken { vocab_size, .. } | Task::MaskedTokens { vocab_size, .. } = self.task {
                for (place, token) in (0..).zip(&mut row) {
                    *token = poisoned(poison_stream.at(position).at(place), *token, vocab_size as u64);
                }
            }
            let prompt = prompt.max(prompt_length(stream, config.masked_fraction, row.len()));
            let mut targets = match self.task {
                Task::MaskedTokens { vocab_size, .. } => {
                    hide_tokens(&mut row, prompt, mask_token.unwrap_or(vocab_size - 1), stream)
                }
                _ => {
                    (1..row.len()).map(|next| if next < prompt { IGNORED_LABEL } else { row[next] }).collect()
                }
            };
            tokens.push(row.len() as u64);
            loss_tokens.push(targets.iter().filter(|&&label| label != IGNORED_LABEL).count() as u64);
            row.resize(config.length(), 0);
            targets.resize(config.length(), IGNORED_LABEL);
            inputs.extend(row);
            labels.extend(targets);
        }
        let matrix = |values: &[i64]| Tensor::f_from_slice(values)?.f_view([size as i64, -1]);
        Ok(Batch {
            input_name: "input_ids",
            inputs: matrix(&inputs)?,
            labels: matrix(&labels)?,
            tokens,
            loss_tokens,
        })
    }
}

/// As widely spread as it can be, with `fraction` of the length as its mean.
fn prompt_length(stream: Stream, fraction: f64, length: usize) -> usize {
    let share = fraction + fraction.min(1.0 - fraction) * (2.0 * stream.named("prompt").uniform() - 1.0);
    (share * length as f64).round() as usize
}

/// BERT's task: picks 15% of the tokens after the prompt, hides four in five of those, and returns the labels.
fn hide_tokens(row: &mut [i64], prompt: usize, mask_token: i64, stream: Stream) -> Vec<i64> {
    let mut labels = vec![IGNORED_LABEL; row.len()];
    let open = row.len().saturating_sub(prompt);
    for offset in stream.named("hidden").permutation(open).into_iter().take((open * 3).div_ceil(20)) {
        let position = prompt + offset;
        labels[position] = row[position];
        if stream.at(position as u64).below(5) > 0 {
            row[position] = mask_token;
        }
    }
    labels
}

/// A step's inputs and labels, each as a shape and values, so that a test can feed them to another implementation.
pub fn export_batch(config: &Config, step: u64) -> Result<[(Vec<i64>, Vec<f64>); 2]> {
    let batch = Data::new(config, super::models::architecture(&config.model_config)?.0.task())?
        .batch(config, step, 0, 0.0)?;
    let export =
        |tensor: &Tensor| Ok::<_, anyhow::Error>((tensor.size(), Vec::try_from(tensor.f_flatten(0, -1)?)?));
    Ok([export(&batch.inputs)?, export(&batch.labels)?])
}

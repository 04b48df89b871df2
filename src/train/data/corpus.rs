//! A text file, cut into samples that each epoch shuffles anew.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::tokenizer::Tokenizer;
use crate::train::random::Stream;

pub struct Corpus {
    pub sha256: String,
    tokens: Vec<u32>,
    length: usize,
    shuffle: Stream,
    /// The latest epoch, and its order of samples.
    epoch: Option<(u64, Vec<usize>)>,
}

impl Corpus {
    pub fn read(
        path: &Path,
        model_folder: Option<&Path>,
        vocab_size: u32,
        length: usize,
        shuffle: Stream,
    ) -> Result<Self> {
        let text = crate::text::read(path)?;
        let tokens = Tokenizer::find(model_folder)?.encode(&text)?;
        let shown = path.display();
        ensure!(
            tokens.len() >= length,
            "{shown} has {} tokens, and one sample needs {length}; give more text, or lower --seq-len",
            tokens.len()
        );
        if let Some(token) = tokens.iter().find(|&&token| token >= vocab_size) {
            bail!(
                "{shown} gives token {token}, but the model knows only {vocab_size}; use a tokenizer that fits the model"
            );
        }
        let sha256 = Sha256::digest(&text).iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { sha256, tokens, length, shuffle, epoch: None })
    }

    pub fn sample(&mut self, index: u64) -> Vec<i64> {
        let count = self.tokens.len() / self.length;
        let epoch = index / count as u64;
        self.epoch.take_if(|(latest, _)| *latest != epoch);
        let (_, order) = self.epoch.get_or_insert_with(|| (epoch, self.shuffle.at(epoch).permutation(count)));
        let start = order[(index % count as u64) as usize] * self.length;
        self.tokens[start..start + self.length].iter().map(|&token| token.into()).collect()
    }
}

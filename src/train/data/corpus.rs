//! A user's file as samples: plain text cut into windows, or JSON Lines of prompt and completion.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::Sample;
use super::tokenizer::Tokenizer;

pub struct Corpus {
    pub sha256: String,
    pub mask_token: Option<i64>,
    pub warning: Option<String>,
    tokens: Vec<u32>,
    /// Each sample's tokens, and the length of its prompt.
    samples: Vec<(Range<usize>, usize)>,
}

#[derive(serde::Deserialize)]
struct Pair {
    prompt: String,
    completion: String,
}

impl Corpus {
    pub fn read(path: &Path, model_folder: Option<&Path>, vocab_size: i64, length: usize) -> Result<Self> {
        let (text, shown) = (crate::text::read(path)?, path.display());
        let tokenizer = Tokenizer::find(model_folder)?;
        let sha256 = Sha256::digest(&text).iter().map(|byte| format!("{byte:02x}")).collect();
        let mut corpus = Self {
            sha256,
            mask_token: tokenizer.mask_token(),
            warning: tokenizer.round_trip_warning(&text)?,
            tokens: Vec::new(),
            samples: Vec::new(),
        };
        if is_json_lines(path, &text) {
            for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
                let pair = serde_json::from_str(line);
                let pair = pair.with_context(|| {
                    format!("line {number} of {shown} is not an object with a prompt and a completion")
                })?;
                corpus.add_pair(&pair, &tokenizer, length)?;
            }
            let has_target = corpus.samples.iter().any(|(tokens, prompt)| tokens.len() > *prompt.max(&1));
            ensure!(has_target, "no completion in {shown} begins within {length} tokens; raise --seq-len");
        } else {
            corpus.tokens = tokenizer.encode(&text)?;
            let count = corpus.tokens.len();
            ensure!(
                count >= length,
                "{shown} has {count} tokens, and one sample needs {length}; give more text, or lower --seq-len"
            );
            corpus.samples =
                (0..count / length).map(|index| (index * length..(index + 1) * length, 0)).collect();
        }
        if let Some(token) = corpus.tokens.iter().find(|&&token| i64::from(token) >= vocab_size) {
            bail!(
                "{shown} gives token {token}, but the model knows only {vocab_size}; use a tokenizer that fits the model"
            );
        }
        Ok(corpus)
    }

    fn add_pair(&mut self, pair: &Pair, tokenizer: &Tokenizer, length: usize) -> Result<()> {
        let (start, prompt) = (self.tokens.len(), tokenizer.encode(&pair.prompt)?);
        let prompt_length = prompt.len();
        self.tokens.extend(prompt.into_iter().chain(tokenizer.encode(&pair.completion)?).take(length));
        self.samples.push((start..self.tokens.len(), prompt_length));
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.samples.len()
    }

    pub fn sample(&self, index: usize) -> Sample {
        let (range, prompt) = self.samples[index].clone();
        Sample { tokens: self.tokens[range].iter().map(|&token| token.into()).collect(), prompt }
    }
}

/// By its name or its first line, so that a misspelt key is an error and not a file of plain text.
fn is_json_lines(path: &Path, text: &str) -> bool {
    let first_line = text.trim_start().lines().next().unwrap_or_default();
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl"))
        || serde_json::from_str::<serde_json::Value>(first_line).is_ok_and(|first| first.is_object())
}

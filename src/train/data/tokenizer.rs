//! Text to token ids: by a Hugging Face folder's tokenizer, or else byte by byte.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// The library needs some hundred bytes per token, so long texts go through it in pieces.
const PIECE_BYTES: usize = 1 << 16;
/// Signs of a tokenizer in a form that cannot be loaded here.
const TOKENIZER_FILES: [&str; 3] = ["tokenizer.model", "vocab.txt", "tokenizer_config.json"];

pub enum Tokenizer {
    Bytes,
    Trained(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    pub fn find(folder: Option<&Path>) -> Result<Self> {
        let Some(folder) = folder else { return Ok(Self::Bytes) };
        let [whole, vocab, merges] =
            ["tokenizer.json", "vocab.json", "merges.txt"].map(|name| folder.join(name));
        let loaded = if whole.exists() {
            crate::text::read(&whole)?.parse()
        } else if vocab.exists() && merges.exists() {
            BPE::from_file(&vocab.to_string_lossy(), &merges.to_string_lossy()).build().map(|model| {
                let mut tokenizer = tokenizers::Tokenizer::new(model);
                let byte_level = ByteLevel::default().add_prefix_space(false);
                tokenizer.with_pre_tokenizer(Some(byte_level)).with_decoder(Some(byte_level));
                tokenizer
            })
        } else if TOKENIZER_FILES.iter().any(|name| folder.join(name).exists()) {
            bail!(
                "{} has no tokenizer.json; save a fast tokenizer there with save_pretrained",
                folder.display()
            );
        } else {
            return Ok(Self::Bytes);
        };
        let whole_text = loaded.and_then(|mut tokenizer| {
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(Self::Trained(Box::new(tokenizer)))
        });
        whole_text
            .map_err(|error| anyhow!(error))
            .with_context(|| format!("cannot load the tokenizer in {}", folder.display()))
    }

    pub fn mask_token(&self) -> Option<i64> {
        if let Self::Trained(tokenizer) = self {
            tokenizer.token_to_id("[MASK]").map(i64::from)
        } else {
            None
        }
    }

    /// Says where the start of the text, encoded and decoded, first comes back changed.
    pub fn round_trip_warning(&self, text: &str) -> Result<Option<String>> {
        let Self::Trained(tokenizer) = self else { return Ok(None) };
        let sample = text[..text.floor_char_boundary(PIECE_BYTES)].trim();
        let back = tokenizer
            .decode(&self.encode(sample)?, false)
            .map_err(|error| anyhow!("the tokenizer failed: {error}"))?;
        let agreed =
            sample.chars().zip(back.trim().chars()).take_while(|(given, back)| given == back).count();
        let excerpt = |text: &str| text.chars().skip(agreed).take(24).collect::<String>();
        Ok((sample != back.trim()).then(|| {
            format!(
                "the tokenizer does not give the text back: {:?} became {:?}; check that it fits the data",
                excerpt(sample),
                excerpt(back.trim())
            )
        }))
    }

    pub fn encode(&self, mut text: &str) -> Result<Vec<u32>> {
        let Self::Trained(tokenizer) = self else { return Ok(text.bytes().map(u32::from).collect()) };
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let from = text.ceil_char_boundary(PIECE_BYTES);
            let piece;
            (piece, text) =
                text.split_at(text[from..].find([' ', '\n']).map_or(text.len(), |space| from + space));
            let encoding = tokenizer
                .encode_fast(piece, false)
                .map_err(|error| anyhow!("the tokenizer failed: {error}"))?;
            tokens.extend(encoding.get_ids());
        }
        Ok(tokens)
    }
}

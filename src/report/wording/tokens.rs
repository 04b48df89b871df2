//! The sentences about single tokens, and about a sampler.

use super::{counted, steps};
use crate::health::SamplerTally;
use crate::log::tokens::{OddTokens, StaleWeight, Token, TokenCount, TokenDifference};

fn token(Token { id, position }: Token) -> String {
    format!("token {id}{}", position.map(|own| format!(" at position {own}")).unwrap_or_default())
}

pub fn difference(name: &str, found: &TokenDifference) -> String {
    let TokenDifference { affected, paired, distance, .. } = found;
    let first = match found.token {
        Some(first) => first,
        None if *affected > 0 => return format!("{name} differs in {affected} of {paired} paired sequences"),
        None => {
            return format!(
                "{name} differs by a relative {distance:.2} over all {paired} tokens, though in none of those that were kept"
            );
        }
    };
    let place = |kind: &OddTokens| match kind {
        OddTokens::InPaddedRows => ", only in padded sequences",
        OddTokens::AfterBorder => ", only after a document's border",
        OddTokens::Decoded => ", only once decoding began",
    };
    let only: String = found.only.iter().map(place).collect();
    let size = if distance.0.is_finite() { format!(", by a relative {distance:.2}") } else { String::new() };
    format!(
        "{name} differs in {affected} of {paired} paired tokens{only}; the first is {}{size}",
        token(first)
    )
}

pub fn cause(only: &[OddTokens]) -> String {
    let advice = |kind: &OddTokens| match kind {
        OddTokens::InPaddedRows => {
            "Padding may change real tokens: check the attention mask, and that positions do not count the padding."
        }
        OddTokens::AfterBorder => {
            "A packed document may see the one before it: check that this module's mask, positions or state start anew at each border."
        }
        OddTokens::Decoded => {
            "Decoding may compute otherwise than a whole pass: check the cache, and the positions of new tokens."
        }
    };
    match only {
        [] => "This module computes something else for the same tokens. Check its settings and dtype, and that dropout is off.".into(),
        kinds => kinds.iter().map(advice).collect::<Vec<_>>().join(" "),
    }
}

pub fn other_tokens([old, new]: [u64; 2], lacking: Option<Token>) -> String {
    let counts = (old != new).then(|| format!("{} became {new}", counted(old, "token")));
    let lacking = lacking.map(|own| format!("{} has no partner", token(own)));
    let parts: Vec<_> = counts.into_iter().chain(lacking).collect();
    if parts.is_empty() { "the tokens are other ones".into() } else { parts.join(", and ") }
}

pub fn stale(StaleWeight { name, lag }: &StaleWeight, step: u64) -> String {
    match lag {
        Some(lag) => format!(
            "the sampler's {name} is the trainer's from after step {}",
            step.saturating_sub(lag.saturating_add(1))
        ),
        None => format!("the sampler's {name} is not the trainer's, of this step or of a recent one"),
    }
}

pub fn paired(TokenCount { total, paired, paired_at_every_module, flipped_routes }: TokenCount) -> String {
    let at_modules = if paired_at_every_module < paired {
        format!(", {paired_at_every_module} of them at every module")
    } else {
        String::new()
    };
    let flipped = if flipped_routes > 0 {
        format!(" Rounding has flipped the route of {flipped_routes}.")
    } else {
        String::new()
    };
    format!("Of {}, {paired} were paired{at_modules}.{flipped}", counted(total, "token"))
}

pub fn sampler(tally: &SamplerTally, all_steps: u64) -> Vec<String> {
    let age = match tally.largest_lag {
        0 => String::new(),
        lag => format!(", and up to {} old", steps(lag)),
    };
    let weights = format!(
        "By their digests, {} of the sampler's weights are the trainer's{age}.",
        tally.weights_proved
    );
    let mismatch = tally.mean_mismatch.zip(tally.largest_mismatch).map(|(mean, largest)| {
        let origin = tally.arises_at.as_ref().map(|name| format!(" The distance grows most at {name}.")).unwrap_or_default();
        format!("The sampled tokens' log-probabilities differ by {mean:.2} on average, and by {largest:.2} at most.{origin}")
    });
    let lines = [
        (tally.weights_proved > 0).then_some(weights),
        (tally.steps > 0).then(|| {
            format!(
                "Tokens were compared in {} of {}. {}",
                tally.steps,
                steps(all_steps),
                paired(tally.tokens)
            )
        }),
        mismatch,
    ];
    lines.into_iter().flatten().collect()
}

//! Compares two sides token by token, however each has arranged its tokens. `docs/tokens.md` gives the rules.

mod first;
mod pairing;
mod sampler;

use std::collections::HashSet;

use super::Options;
use super::judge::{WIDENED_LIMIT, first_limit};
use crate::log::tokens::{OddTokens, Row, Token, TokenCount, TokenDifference, Tokens};
use crate::log::{Number, Phase, Samples, Step};
use crate::verdict::{Cause, Detail, Finding, Location, Names};
use first::Profile;
use pairing::{Pairing, Spare};
pub use sampler::{hold_sampler, share_sampled};

/// Relative distances of rows.
#[derive(Clone, Copy)]
pub struct Limits {
    /// For the median over the tokens.
    typical: f64,
    /// For any one token. Its sketch is a rough measure, and a model may enlarge one token's rounding tenfold.
    pub single: f64,
    /// What rounding gives at the least, so that a distance which is small by luck is no yardstick.
    least: f64,
    /// Whether whatever is over the limit is a fault.
    is_exact: bool,
}

impl Limits {
    pub const WIDENED: Self = Self::exact(WIDENED_LIMIT);

    pub const fn exact(limit: f64) -> Self {
        Self { typical: limit, single: limit, least: limit / 1e4, is_exact: true }
    }

    pub fn of_dtype(epsilon: f64) -> Self {
        let typical = first_limit(epsilon);
        Self { typical, single: 8.0 * typical, least: typical / 16.0, is_exact: false }
    }

    /// For a step before which the weights have moved apart by this much.
    pub fn after_drift(self, drift: f64) -> Self {
        Self { least: self.least.max(drift), ..self }
    }
}

/// Whether the sides have the same tokens. Each kind names one that the other side lacks, if the rows have one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sameness {
    Same,
    /// The run has all the reference's, and more.
    More,
    Fewer(Option<Token>),
    Other(Option<Token>),
}

pub struct Compared {
    pub count: TokenCount,
    pub counts: [u64; 2],
    pub sameness: Sameness,
    /// The first step that has a token which the run lacks.
    pub lacking_from: Option<u64>,
    /// Among other tokens, it is there only if it shows in prompts that both sides have.
    pub difference: Option<TokenDifference>,
    /// The largest median distance of any output.
    pub largest: f64,
    /// The reference's results for which no token has a row on both sides.
    pub without_rows: Names,
}

/// Whether tokens must stand in for the tensors of the forward passes, of which padding's rows mean nothing.
pub fn needs_rows([old, new]: [&Step; 2]) -> bool {
    let forward = |step: &Step| -> Vec<u32> {
        let slots = step.layout.slots.iter().zip(&step.tags);
        slots.filter(|(slot, _)| slot.microbatch.is_some()).map(|(_, tag)| *tag).collect()
    };
    old.tokens.as_ref().zip(new.tokens.as_ref()).is_some_and(|(own, other)| {
        own.arrangement != other.arrangement || (own.is_padded() && forward(old) != forward(new))
    })
}

/// One side's tokens in one step. Ranks that share a model's tensors see the same ones, which count once.
pub fn of_ranks(ranks: &[Step]) -> Option<Tokens> {
    let (mut all, mut seen) = (Tokens::default(), HashSet::new());
    for step in ranks {
        let tokens = step.tokens.as_deref()?;
        if seen.insert(tokens.arrangement) {
            all.add(tokens, ranks.len());
        }
    }
    all.date(ranks.first()?.number);
    Some(all)
}

pub fn compare(sides @ [old, new]: [&Tokens; 2], limits: Limits, options: &Options) -> Compared {
    let pairings @ [modules, ends, pooled] = &pair(sides, limits, options, |_| true);
    let lone = |side: usize| pairings.iter().flat_map(move |own| &own.lone[side]).min_by_key(|row| row.step);
    let lacking = [modules, ends].into_iter().flat_map(|own| &own.lone[0]).min_by_key(|row| row.step);
    let token = lacking.map(|row| row.token);
    let is_shared = pairings.iter().any(|own| own.has_shared);
    let sameness = match [lone(0), lone(1)].map(|own| own.is_some()) {
        [true, true] => Sameness::Other(token),
        [true, false] => Sameness::Fewer(token),
        [false, true] => Sameness::More,
        [false, false] if is_shared => Sameness::Same,
        [false, false] => by_counts(sides),
    };
    let profiles = Profile::of_each(pairings, limits);
    let difference = match sameness {
        Sameness::Same | Sameness::More => first_of(&profiles).or_else(|| of_totals(sides, limits)),
        // A fault makes a model generate other tokens, so the prompts may show its cause.
        _ if old.decoded > 0 && new.decoded > 0 => {
            let prompts = pair(sides, limits, options, |row| !row.is(OddTokens::Decoded));
            let are_same = prompts[..2].iter().all(|own| own.lone.iter().all(Vec::is_empty));
            first_of(&Profile::of_each(&prompts, limits)).filter(|own| are_same && own.is_certain)
        }
        _ => None,
    };
    let mut without_rows = Names::default();
    let unmeasured = ends.unmeasured().chain(pooled.unmeasured());
    for name in unmeasured.chain(old.without_rows.iter().map(String::as_str)) {
        if !options.ignore.iter().any(|pattern| pattern.matches(name)) {
            without_rows.add(name);
        }
    }
    Compared {
        count: count(old, pairings, &profiles),
        counts: [old.count, new.count],
        sameness,
        lacking_from: lone(0).map(|row| row.step),
        difference,
        largest: profiles.iter().map(|own| own.largest).fold(0.0, f64::max),
        without_rows,
    }
}

fn pair<'a>(
    sides: [&'a Tokens; 2],
    limits: Limits,
    options: &Options,
    is_wanted: fn(&Row) -> bool,
) -> [Pairing<'a>; 3] {
    let spare = [0, 1].map(|side| Spare {
        last: sides[1 - side].may_lack_ends_of(sides[side]),
        padding: sides[side].padding.map(|(id, _)| id),
    });
    let tables =
        [sides.map(|side| &side.modules), sides.map(|side| &side.ends), sides.map(|side| &side.pooled)];
    tables.map(|tables| Pairing::new(tables, &is_wanted, spare, limits, options))
}

fn count(reference: &Tokens, [modules, ends, _]: &[Pairing; 3], profiles: &[Profile; 3]) -> TokenCount {
    TokenCount {
        total: reference.count,
        paired: modules.pairs.len().max(ends.pairs.len()) as u64,
        paired_at_every_module: modules.pairs.len() as u64,
        flipped_routes: profiles[0].flipped + profiles[2].flipped,
    }
}

/// A fault goes before a doubt, and a module before the model's end.
fn first_of(profiles: &[Profile]) -> Option<TokenDifference> {
    profiles.iter().filter_map(|own| own.difference.clone()).min_by_key(|own| !own.is_certain)
}

/// For the tokens whose rows are not kept.
fn by_counts([old, new]: [&Tokens; 2]) -> Sameness {
    let (more, change) = (new.count.wrapping_sub(old.count), new.sum.wrapping_sub(old.sum));
    let mut paddings =
        [old, new].into_iter().filter_map(|side| side.padding).map(|(id, _)| Tokens::term(id)).chain([0]);
    let is_padding = |term: u64| {
        (term > 0 || more == 0) && change.wrapping_sub(more.wrapping_mul(term)) & Samples::MASK == 0
    };
    let spare = |own: &Tokens, other: &Tokens| {
        own.padding.map_or(0, |(_, count)| count).saturating_add(if other.may_lack_ends_of(own) {
            own.sequences
        } else {
            0
        })
    };
    match old.count.cmp(&new.count) {
        _ if paddings.any(is_padding) => Sameness::Same,
        std::cmp::Ordering::Less => Sameness::More,
        std::cmp::Ordering::Equal if old.decoded == 0 && new.decoded == 0 => Sameness::Other(None),
        _ if new.decoded > 0 && old.count - new.count <= spare(old, new) => Sameness::Same,
        _ => Sameness::Fewer(None),
    }
}

fn of_totals([old, new]: [&Tokens; 2], limits: Limits) -> Option<TokenDifference> {
    let [own, other] = [old, new].map(|side| side.total.map(|number| number.0));
    let distance = pairing::distance(own, other, own[0]);
    let are_comparable = (old.count, old.sum, old.padding, new.padding) == (new.count, new.sum, None, None);
    let output = old.ends.outputs.first().filter(|_| are_comparable && distance > limits.single)?;
    Some(TokenDifference {
        output: output.name.clone(),
        token: None,
        step: old.ends.rows().map(|row| row.step).min()?,
        distance: Number(distance),
        affected: 0,
        paired: old.count,
        only: Vec::new(),
        is_certain: limits.is_exact,
    })
}

impl Compared {
    pub fn other_data(&self, step: u64) -> Finding {
        let token =
            if let Sameness::Fewer(token) | Sameness::Other(token) = self.sameness { token } else { None };
        let detail = Detail::OtherTokens { counts: self.counts, token };
        Finding {
            location: Location::new(self.lacking_from.unwrap_or(step), 0, Phase::Data, detail),
            cause: Cause::OtherData,
        }
    }
}

impl From<TokenDifference> for Finding {
    fn from(difference: TokenDifference) -> Self {
        let (step, only) = (difference.step, difference.only.clone());
        let location = Location {
            tensor: Some(difference.output.clone()),
            relative_l2: Some(difference.distance.0).filter(|distance| distance.is_finite()),
            ..Location::new(step, 0, Phase::Forward, Detail::Rows(difference.into()))
        };
        Self { location, cause: Cause::OtherRows(only) }
    }
}

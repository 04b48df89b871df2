//! Follows paired tokens through the model, to the first output at which some of them differ.

use super::Limits;
use super::pairing::{Pair, Pairing, quantile};
use crate::log::Number;
use crate::log::tokens::{OddTokens, Output, Token, TokenDifference};

/// From one output to the next, the healthy median rises by up to 2.3 times, and one token's sketch by more.
const JUMP_OF_MOST: f64 = 5.0;
const JUMP_OF_ONE: f64 = 10.0;
/// A fault may have begun where most of its tokens first rose by this.
const FIRST_RISE: f64 = 4.0;
/// The level of an output is the distance that this share of the tokens stays under.
const MOST: f64 = 0.9;

#[derive(Default)]
pub struct Profile {
    pub difference: Option<TokenDifference>,
    /// The largest median distance of any output.
    pub largest: f64,
    /// The output at which the level rises most.
    pub steepest: Option<String>,
    pub flipped: u64,
    /// The highest level of any output.
    level: f64,
}

impl Profile {
    /// Those of the modules, the ends and the pooled outputs. The last two inherit the rounding of the first.
    pub fn of_each([modules, ends, pooled]: &[Pairing; 3], limits: Limits) -> [Self; 3] {
        let of_modules = Self::of(modules, limits);
        let later = limits.after_drift(of_modules.level);
        let mut of_pooled = Self::of(pooled, later);
        // The id of a pooled row is a digest, and no token.
        of_pooled.difference.iter_mut().for_each(|own| own.token = None);
        [of_modules, Self::of(ends, later), of_pooled]
    }

    /// A fault changes which rows of a frequent id are kept, so the surest pairs are asked first where it began.
    fn of(pairing: &Pairing, limits: Limits) -> Self {
        let among = |is_sure: fn(Option<usize>) -> bool| {
            let pairs = pairing.pairs.iter().filter(|pair| is_sure(pair.place_in_crowd));
            Self::among(pairs.collect(), pairing.outputs, limits)
        };
        let mut all = among(|_| true);
        if all.difference.is_some() {
            let surer = [among(|place| place.is_none()), among(|place| place.is_none_or(|own| own == 0))];
            let fault = surer.into_iter().find_map(|own| own.difference.filter(|own| own.is_certain));
            all.difference = fault.or(all.difference);
        }
        all
    }

    fn among(mut pairs: Vec<&Pair>, outputs: &[Output], limits: Limits) -> Self {
        let (mut profile, mut steepest_rise) = (Self::default(), 0.0);
        // The highest level before each output.
        let mut levels = vec![limits.least];
        for (index, output) in outputs.iter().enumerate() {
            let level = levels[index];
            let over = |pairs: &[&Pair], limit: f64| {
                pairs.iter().filter(|pair| pair.distances[index] > Some(limit)).count()
            };
            let flip = (JUMP_OF_ONE * level).max(limits.typical);
            if output.is_routed && !limits.is_exact && over(&pairs, flip) <= over(&pairs, -1.0) / 2 {
                profile.flipped += over(&pairs, flip) as u64;
                pairs.retain(|pair| pair.distances[index] <= Some(flip));
            }
            let mut distances: Vec<_> = pairs.iter().filter_map(|pair| pair.distances[index]).collect();
            let [median, most, worst] = [0.5, MOST, 1.0].map(|share| quantile(&mut distances, share));
            let [of_most, of_one] = match limits.is_exact {
                true => [limits.typical, limits.single],
                false => [
                    (JUMP_OF_MOST * level).clamp(limits.typical / 2.0, limits.single / 2.0),
                    (JUMP_OF_ONE * level).max(limits.single / 2.0),
                ],
            };
            let beyond = |limit, is_certain| Some(difference(&pairs, outputs, &levels, limit, is_certain));
            if median > of_most || worst > of_one {
                profile.difference = beyond(if median > of_most { of_most } else { of_one }, true);
                break;
            } else if profile.difference.is_none() && (worst > limits.single || median > limits.typical) {
                profile.difference =
                    beyond(if median > limits.typical { limits.typical } else { limits.single }, false);
            }
            if most - level.min(most) > steepest_rise || (profile.steepest.is_none() && most > 0.0) {
                (steepest_rise, profile.steepest) = (most - level.min(most), Some(output.name.clone()));
            }
            profile.largest = profile.largest.max(median);
            profile.level = level.max(most);
            levels.push(profile.level);
        }
        profile
    }
}

/// Describes the tokens that are over the `limit` at the output which `levels` has reached.
fn difference(
    pairs: &[&Pair],
    outputs: &[Output],
    levels: &[f64],
    limit: f64,
    is_certain: bool,
) -> TokenDifference {
    let deciding = levels.len() - 1;
    let affected: Vec<_> = pairs.iter().filter(|pair| pair.distances[deciding] > Some(limit)).collect();
    let has_risen = |&index: &usize| {
        let risen = affected.iter().filter(|pair| pair.distances[index] > Some(FIRST_RISE * levels[index]));
        2 * risen.count() > affected.len()
    };
    let index = (0..deciding).find(has_risen).unwrap_or(deciding);
    let measured: Vec<_> = pairs.iter().filter(|pair| pair.distances[deciding].is_some()).collect();
    let count_of =
        |pairs: &[&&Pair], kind| pairs.iter().filter(|pair| pair.rows.iter().any(|row| row.is(kind))).count();
    let is_pattern = |&kind: &OddTokens| {
        count_of(&affected, kind) == affected.len() && count_of(&measured, kind) < measured.len()
    };
    let patterns = OddTokens::ALL.into_iter().filter(is_pattern);
    let fewest = patterns.clone().map(|kind| count_of(&measured, kind)).min();
    let position = |pair: &Pair| pair.rows.iter().find_map(|row| row.token.position);
    let first = affected.iter().min_by_key(|pair| (pair.rows[0].step, position(pair).unwrap_or(u32::MAX)));
    TokenDifference {
        output: outputs[index].name.clone(),
        token: first.map(|pair| Token { position: position(pair), ..pair.rows[0].token }),
        step: first.map_or(0, |pair| pair.rows[0].step),
        distance: Number(
            first.and_then(|pair| pair.distances[index].or(pair.distances[deciding])).unwrap_or(f64::NAN),
        ),
        affected: affected.len() as u64,
        paired: measured.len() as u64,
        only: patterns.filter(|&kind| Some(count_of(&measured, kind)) == fewest).collect(),
        is_certain,
    }
}

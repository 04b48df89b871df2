//! Pairs the rows of two tables by their content: the same id, and the nearest over all outputs.

use super::Limits;
use crate::compare::Options;
use crate::log::tokens::{Group, Output, Row, Sketch, Table};

/// One token of both sides.
pub struct Pair<'a> {
    pub rows: [&'a Row; 2],
    /// One for each of the reference's outputs that both sides have for this token.
    pub distances: Vec<Option<f64>>,
    /// For an id of which only some rows are kept, how many of its pairs are nearer.
    pub place_in_crowd: Option<usize>,
}

/// The rows of one side that need no partner.
#[derive(Clone, Copy)]
pub struct Spare {
    /// A sampler never runs the model on the last token that it has drawn.
    pub last: bool,
    pub padding: Option<u32>,
}

pub struct Pairing<'a> {
    /// The reference's.
    pub outputs: &'a [Output],
    pub pairs: Vec<Pair<'a>>,
    /// Each side's rows that the other lacks.
    pub lone: [Vec<&'a Row>; 2],
    /// Whether one side has computed once what the other has repeated, as with a shared prefix.
    pub has_shared: bool,
    /// For each of those outputs, the run's index for it and the median norm of its rows.
    partners: Vec<(Option<usize>, f64)>,
    ignored: Vec<bool>,
    limits: Limits,
}

impl<'a> Pairing<'a> {
    pub fn new(
        tables @ [old, new]: [&'a Table; 2],
        is_wanted: &dyn Fn(&Row) -> bool,
        spare: [Spare; 2],
        limits: Limits,
        options: &Options,
    ) -> Self {
        let is_ignored = |output: &Output| options.ignore.iter().any(|pattern| pattern.matches(&output.name));
        let partner = |(index, output): (usize, &Output)| {
            let mut norms: Vec<_> = old.rows().filter_map(|row| Some(row.sketches[index]?[0])).collect();
            (
                partner_of(output, &new.outputs, options).filter(|_| !is_ignored(output)),
                quantile(&mut norms, 0.5),
            )
        };
        let mut pairing = Self {
            outputs: &old.outputs,
            pairs: Vec::new(),
            lone: Default::default(),
            has_shared: false,
            partners: old.outputs.iter().enumerate().map(partner).collect(),
            ignored: old.outputs.iter().map(is_ignored).collect(),
            limits,
        };
        let only_in_run = new.groups.keys().filter(|rank| !old.groups.contains_key(rank));
        for rank in old.groups.keys().chain(only_in_run) {
            if tables.iter().all(|table| table.covers(*rank as u32)) {
                pairing.add(tables.map(|table| table.groups.get(rank)), is_wanted, spare);
            }
        }
        pairing
    }

    /// The reference's outputs at which no token was compared.
    pub fn unmeasured(&self) -> impl Iterator<Item = &'a str> {
        let is_measured = |index: usize| self.pairs.iter().any(|pair| pair.distances[index].is_some());
        let unmeasured =
            (0..self.outputs.len()).filter(move |&index| !self.ignored[index] && !is_measured(index));
        unmeasured.map(|index| self.outputs[index].name.as_str())
    }

    /// Takes the rows of one id.
    fn add(&mut self, groups: [Option<&'a Group>; 2], is_wanted: &dyn Fn(&Row) -> bool, spare: [Spare; 2]) {
        let last_key =
            groups.iter().filter_map(|group| group.and_then(|own| own.first_left_out)).reduce(f32::min);
        let is_kept = |row: &&Row| is_wanted(row) && last_key.is_none_or(|last| row.key <= last);
        let rows: [Vec<_>; 2] =
            groups.map(|group| group.iter().flat_map(|own| &own.rows).filter(is_kept).collect());
        let is_last = |side: usize, row: &Row| spare[side].last && row.is_last();
        let is_padding = |side: usize, row: &Row| spare[side].padding == Some(row.token.id);
        let is_spare = |side: usize, row: &Row| is_last(side, row) || is_padding(side, row);
        let mut candidates = Vec::new();
        for (own, old) in rows[0].iter().enumerate() {
            for (other, new) in rows[1].iter().enumerate() {
                let logarithms =
                    self.distances([old, new]).flatten().map(|own| own.max(self.limits.least).ln());
                let (count, sum) = logarithms.fold((0.0, 0.0), |(count, sum), own| (count + 1.0, sum + own));
                candidates.extend((count > 0.0).then(|| (sum / count, [own, other])));
            }
        }
        candidates.sort_by(|one, other| one.0.total_cmp(&other.0));

        let mut is_paired = rows.each_ref().map(|side| vec![false; side.len()]);
        let mut pairs = Vec::new();
        for (_, at) in candidates {
            let pair @ [old, new] = [0, 1].map(|side| rows[side][at[side]]);
            // A row whose partner need not be there must not take another's.
            let may_lack = is_last(0, old)
                || is_last(1, new)
                || (last_key.is_some() && (is_padding(0, old) || is_padding(1, new)));
            let is_taken = is_paired[0][at[0]] || is_paired[1][at[1]];
            let are_padding = is_padding(0, old) && is_padding(1, new);
            if !is_taken && !are_padding && (!may_lack || self.is_near(self.distances(pair))) {
                (is_paired[0][at[0]], is_paired[1][at[1]]) = (true, true);
                let place_in_crowd = last_key.map(|_| pairs.len());
                pairs.push(Pair { rows: pair, distances: self.distances(pair).collect(), place_in_crowd });
            }
        }
        if last_key.is_some() {
            // Rounding moves some keys across the last one, so the furthest pairs may be of two tokens.
            pairs.truncate(pairs.len() / 2);
        } else {
            for side in 0..2 {
                let of_side = |is_wanted: bool| {
                    rows[side].iter().zip(&is_paired[side]).filter(move |(_, is)| **is == is_wanted)
                };
                for (&row, _) in of_side(false).filter(|(row, _)| !is_spare(side, row)) {
                    match of_side(true).any(|(other, _)| self.is_near(within_side([row, other]))) {
                        true => self.has_shared = true,
                        false => self.lone[side].push(row),
                    }
                }
            }
        }
        self.pairs.extend(pairs);
    }

    fn distances(&self, [old, new]: [&Row; 2]) -> impl Iterator<Item = Option<f64>> {
        self.partners.iter().zip(&old.sketches).zip(self.outputs).map(
            |((&(partner, typical), own), output)| {
                let (own, other) = own.zip(new.sketches[partner?])?;
                Some(match output.dtype.epsilon() {
                    // A row that is small by cancelling has the errors of its larger terms.
                    Some(_) => distance(own, other, own[0].max(typical)),
                    None => distance(own, other, 0.0),
                })
            },
        )
    }

    fn is_near(&self, distances: impl Iterator<Item = Option<f64>>) -> bool {
        distances.flatten().all(|own| own <= 2.0 * self.limits.typical)
    }
}

fn within_side([one, other]: [&Row; 2]) -> impl Iterator<Item = Option<f64>> {
    let sketches = one.sketches.iter().zip(&other.sketches);
    sketches.map(|(one, other)| one.zip(*other).map(|(one, other)| distance(one, other, one[0])))
}

/// A wrapper adds to the front of every name, and a call of the inner model takes from it.
fn partner_of(output: &Output, others: &[Output], options: &Options) -> Option<usize> {
    let renamed = options.renames.iter().find_map(|rename| rename.apply(&output.name));
    let name = renamed.as_deref().unwrap_or(&output.name);
    let is_under =
        |long: &str, short: &str| long.strip_suffix(short).is_some_and(|front| front.ends_with('.'));
    let fitting = || others.iter().enumerate().filter(|(_, other)| other.width == output.width);
    let mut wrapped =
        fitting().filter(|(_, other)| is_under(name, &other.name) || is_under(&other.name, name));
    let only_wrapped = || {
        wrapped
            .next()
            .filter(|(_, other)| wrapped.next().is_none() && has_layer(name) == has_layer(&other.name))
    };
    fitting().find(|(_, other)| other.name == name).or_else(only_wrapped).map(|(index, _)| index)
}

/// The `norm` at a model's end is not the `norm` of one of its layers.
fn has_layer(name: &str) -> bool {
    name.split('.').any(|part| part.parse::<u32>().is_ok())
}

/// An estimate of the L2 distance of two rows, relative to `size`.
pub fn distance([own_norm, own @ ..]: Sketch, [other_norm, other @ ..]: Sketch, size: f64) -> f64 {
    let of_sums =
        own.into_iter().zip(other).map(|(own, other)| (other - own).powi(2)).sum::<f64>() / own.len() as f64;
    let change = of_sums.sqrt().max((other_norm - own_norm).abs());
    match change / size {
        _ if change == 0.0 => 0.0,
        relative if relative.is_nan() => f64::INFINITY,
        relative => relative,
    }
}

/// It is 0 for no values.
pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by((last as f64 * share) as usize, f64::total_cmp).1
}

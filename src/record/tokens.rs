//! Turns one call of a model into [`Tokens`]: which are real, where each stands, and whose rows are kept.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::fingerprint::Dtype;
use crate::fingerprint::keys::mix;
use crate::log::Samples;
use crate::log::tokens::{MODULE_BYTES, OddTokens, Output, Row, Sketch, Table, Token, Tokens, rank_of};

/// What reached the embedding. Each list has one entry for each place of the batch, row after row.
pub struct Batch {
    pub ids: Vec<u32>,
    /// The length of a row.
    pub length: usize,
    /// True for a real token.
    pub mask: Option<Vec<bool>>,
    pub positions: Option<Vec<i64>>,
    /// The id that the model itself names for padding.
    pub padding: Option<u32>,
}

/// One output's sketches, for some of the batch's places.
pub struct Column {
    pub output: Output,
    pub places: Vec<usize>,
    pub sketches: Vec<Sketch>,
}

pub struct Call {
    /// It lacks its tables.
    tokens: Tokens,
    /// A row without sketches for each place that has a real token.
    heads: Vec<Option<Row>>,
    /// An id for each sequence.
    sequences: Vec<u32>,
    /// The places whose rows are wanted at every module.
    pub chosen: Vec<usize>,
    first_left_out: Option<u32>,
    room: usize,
}

impl Call {
    /// `outputs` is about how many outputs the model has, and `room` how many steps' worth of rows are kept.
    pub fn new(batch: &Batch, outputs: usize, is_wide: bool, room: usize) -> Result<Self> {
        let Batch { ids, length, mask, positions, .. } = batch;
        let lengths = mask.iter().map(Vec::len).chain(positions.iter().map(Vec::len));
        ensure!(
            *length > 0 && ids.len() % length == 0 && lengths.into_iter().all(|own| own == ids.len()),
            "internal error, please report it: a batch's mask or positions do not fit its ids"
        );
        let mut call = Self {
            tokens: Tokens { arrangement: *length as u64, ..Tokens::default() },
            heads: vec![None; ids.len()],
            sequences: Vec::new(),
            chosen: Vec::new(),
            first_left_out: None,
            room,
        };
        call.tokens.padding = batch.unmasked_padding();
        (0..ids.len()).step_by(*length).for_each(|start| call.read_row(batch, start));
        let tokens = &mut call.tokens;
        for head in &call.heads {
            let term = head.as_ref().map_or(0, |row| Tokens::term(row.token.id));
            (tokens.count, tokens.sum) =
                (tokens.count + u64::from(head.is_some()), tokens.sum.wrapping_add(term));
            tokens.arrangement = mix(tokens.arrangement ^ term);
            tokens.has_masked |= head.is_none();
        }
        (tokens.sum, tokens.sequences) = (tokens.sum & Samples::MASK, call.sequences.len() as u64);
        call.choose(Table::room(outputs, is_wide, room * MODULE_BYTES));
        Ok(call)
    }

    pub fn has_decoded(&self) -> bool {
        self.tokens.decoded > 0
    }

    pub fn sequence_count(&self) -> usize {
        self.sequences.len()
    }

    /// Cuts one row of the batch into its sequences.
    fn read_row(&mut self, batch: &Batch, start: usize) {
        let places = start..start + batch.length;
        let shown: Vec<_> = places.filter(|&at| batch.mask.as_ref().is_none_or(|mask| mask[at])).collect();
        let is_real = |&at: &usize| self.tokens.padding.is_none_or(|(id, _)| batch.ids[at] != id);
        // A decoding step's only token may be the padding of a finished sequence, and is kept all the same.
        let [first, last] = [shown.iter().position(is_real), shown.iter().rposition(is_real)];
        let real = first.zip(last).map_or(&shown[..0], |(first, last)| &shown[first..=last]);
        let is_padded = real.len() < batch.length;
        for &at in &shown {
            self.heads[at] =
                Some(Row { token: Token { id: batch.ids[at], position: None }, ..Row::default() });
        }
        let given = |at: usize| batch.positions.as_ref().map(|positions| positions[at]);
        let follows =
            |&one: &usize, &next: &usize| given(one).map(|own| own.saturating_add(1)) == given(next);
        for (index, sequence) in real.chunk_by(follows).enumerate() {
            // Some models count from 1 or 2, and positions that count the padding do not start at 0 either.
            let offset = if sequence.len() > 1 { 2 } else { 0 };
            let goes_on = given(sequence[0])
                .map_or(batch.length == 1, |first| first > offset && (index > 0 || sequence[0] == start));
            let kinds = [
                (OddTokens::InPaddedRows, is_padded),
                (OddTokens::AfterBorder, index > 0),
                (OddTokens::Decoded, goes_on),
            ];
            let marks: u8 = kinds.into_iter().filter(|&(_, is_so)| is_so).map(|(kind, _)| kind.bit()).sum();
            let mut id = 0;
            for (offset, &at) in sequence.iter().enumerate() {
                let position = if goes_on { given(at) } else { Some(offset as i64) };
                let token =
                    Token { id: batch.ids[at], position: position.and_then(|own| own.try_into().ok()) };
                let marks = marks | if offset + 1 == sequence.len() { Row::IS_LAST } else { 0 };
                self.heads[at] = Some(Row { token, marks, ..Row::default() });
                id = mix(id ^ Tokens::term(token.id));
            }
            self.sequences.push(id as u32);
            self.tokens.decoded += u64::from(goes_on && sequence.len() == 1);
        }
    }

    /// All tokens of the first ids. Which of an id's rows stay shows only once they are computed.
    fn choose(&mut self, [mut room, of_one_id]: [usize; 2]) {
        let mut places = BTreeMap::<u64, Vec<usize>>::new();
        for (at, row) in self.heads.iter().enumerate().filter_map(|(at, row)| Some((at, row.as_ref()?))) {
            places.entry(rank_of(row.token.id)).or_default().push(at);
        }
        for (rank, of_id) in places {
            let Some(left) = room.checked_sub(of_id.len().min(of_one_id)) else {
                self.first_left_out = Some(rank as u32);
                break;
            };
            room = left;
            self.chosen.extend(of_id);
        }
    }

    /// The first of `ends` is the last hidden state, at every place. The places of `pooled` are sequences.
    pub fn finish(&self, [modules, ends, pooled]: [&[Column]; 3], next: &[Vec<(u32, f32)>]) -> Tokens {
        let mut tokens = self.tokens.clone();
        let mut heads = self.heads.clone();
        for (&at, &sketch) in
            ends.first().iter().flat_map(|hidden| hidden.places.iter().zip(&hidden.sketches))
        {
            if let Some(Some(head)) = heads.get_mut(at) {
                head.key = key_of(sketch);
                let sign = if Tokens::term(head.token.id) & 1 == 0 { 1.0 } else { -1.0 };
                tokens.add_to_total(sketch.map(|number| sign * number));
            }
        }
        tokens.ends = table(heads.clone(), ends);
        let mut chosen = vec![None; heads.len()];
        for (index, &at) in self.chosen.iter().enumerate() {
            chosen[at] = heads[at]
                .take()
                .map(|head| Row { next: next.get(index).cloned().unwrap_or_default(), ..head });
        }
        tokens.modules = Table { first_left_out: self.first_left_out, ..table(chosen, modules) };
        if let Some(first) = pooled.first() {
            let head = |(&id, &sketch)| {
                Some(Row { token: Token { id, position: None }, key: key_of(sketch), ..Row::default() })
            };
            tokens.pooled = table(self.sequences.iter().zip(&first.sketches).map(head).collect(), pooled);
        }
        let mut kept = Tokens::default();
        kept.add(&tokens, self.room);
        kept
    }
}

fn key_of([norm, sum, ..]: Sketch) -> f32 {
    Some((sum / norm) as f32).filter(|key| key.is_finite()).unwrap_or(0.0)
}

fn table(mut heads: Vec<Option<Row>>, columns: &[Column]) -> Table {
    let mut table =
        Table { outputs: columns.iter().map(|own| own.output.clone()).collect(), ..Table::default() };
    let is_wide = table.outputs.iter().any(|output| output.dtype == Dtype::Float64);
    heads.iter_mut().flatten().for_each(|row| row.sketches = vec![None; columns.len()]);
    for (index, Column { places, sketches, .. }) in columns.iter().enumerate() {
        for (&at, sketch) in places.iter().zip(sketches) {
            if let Some(Some(row)) = heads.get_mut(at) {
                // A live run must hold the same numbers as its log.
                row.sketches[index] = Some(sketch.map(|own| if is_wide { own } else { (own as f32).into() }));
            }
        }
    }
    heads.into_iter().flatten().filter(|_| !columns.is_empty()).for_each(|row| table.push(row));
    table
}

impl Batch {
    /// The id that fills the edges of the rows. With a mask, only a sequence that has finished decoding has such padding.
    fn unmasked_padding(&self) -> Option<(u32, u64)> {
        if self.length == 1 {
            let finished = self.ids.iter().filter(|&&id| Some(id) == self.padding).count();
            return self.padding.zip(Some(finished as u64)).filter(|_| finished > 0);
        } else if self.mask.is_some() {
            return None;
        }
        let mut runs = BTreeMap::<u32, Vec<usize>>::new();
        for row in self.ids.chunks(self.length) {
            let mut of_row = row.chunk_by(|one, other| one == other);
            for run in of_row.next().into_iter().chain(of_row.next_back()) {
                runs.entry(run[0]).or_default().push(run.len());
            }
        }
        // A token that begins or ends every row once is a marker, and no padding.
        let rows = self.ids.len() / self.length;
        let is_padding = |id: u32, runs: &[usize]| {
            let longest = runs.iter().copied().max().unwrap_or(0);
            longest > 2
                || (id == self.padding.unwrap_or(0) && (longest > 1 || !runs.len().is_multiple_of(rows)))
        };
        let candidates = runs.into_iter().filter(|(id, runs)| is_padding(*id, runs));
        candidates.map(|(id, runs)| (id, runs.iter().sum::<usize>() as u64)).max_by_key(|&(_, votes)| votes)
    }
}

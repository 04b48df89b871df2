//! Tells which numbers of one line count steps, which are metrics, and which belong to a logger's prefix.

use std::rc::Rc;

use super::fields::{Field, Line, Value};
use super::vocabulary::{Meaning, Role, Vocabulary};
use crate::log::import::cell::Reading;
use crate::log::import::{Kind, names};

/// Longer lists are data, such as a batch of tokens, or a configuration.
const MOST_CELLS: usize = 1024;
/// What a counter is called if it is written as `12/100` and has no name.
pub const FRACTION: &str = "/";

/// Lines of one shape come from one place in the script.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The best name for the step that such a line has, and the mark after it.
    pub counter: Option<(Rc<str>, char)>,
    /// The first result of a line without a step.
    lead: Option<Rc<str>>,
    pub evaluation: Option<&'static str>,
    pub content: Content,
    /// A progress bar is drawn by the clock, and often more than once in a step.
    pub is_bar: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Content {
    NoResult,
    Results,
    Scores,
}

pub struct Cell<'a> {
    pub name: Rc<str>,
    pub role: Role,
    pub is_score: bool,
    pub reading: Reading,
    pub is_whole: bool,
    pub hash: Option<&'a str>,
    pub total: Option<u64>,
    pub separator: char,
    may_be_prefix: bool,
    is_enclosed: bool,
}

pub struct Record<'a> {
    pub shape: Shape,
    pub cells: Vec<Cell<'a>>,
    pub rank: Option<u32>,
    pub epoch: Option<u32>,
    /// A number without a name that may be the epoch, and whether it has a total.
    pub outer_count: Option<(u32, bool)>,
    small_words: usize,
    pub has_null_loss: bool,
    pub has_unnamed_real: bool,
    /// Any of its words is a score, with or without a number.
    mentions_score: bool,
    /// Any of its words is one such as `val`, even within the name of a metric.
    pub mentions_evaluation: bool,
}

impl<'a> Record<'a> {
    /// `None` for a line that tells nothing about the training.
    pub fn new(line: Line<'a>, is_bar: bool, vocabulary: &mut Vocabulary) -> Option<Self> {
        if line.fields.is_empty() || line.fields.len() > MOST_CELLS {
            return None;
        }
        let shape = Shape { counter: None, lead: None, evaluation: None, content: Content::NoResult, is_bar };
        let cells = Vec::with_capacity(line.fields.len());
        let labels: Vec<_> = line.labels.iter().map(|label| vocabulary.get(label)).collect();
        let mut record = Self {
            shape,
            cells,
            rank: None,
            epoch: None,
            outer_count: None,
            small_words: labels.iter().map(|label| label.small_words).sum(),
            has_null_loss: false,
            has_unnamed_real: false,
            mentions_score: labels.iter().any(|label| label.is_score),
            mentions_evaluation: labels.iter().any(|label| label.evaluation.is_some()),
        };
        for label in &labels {
            record.note(label);
        }
        // Such as `time (ms) | forward: 12.5 | backward: 25.1`.
        let is_about_costs = line
            .labels
            .iter()
            .zip(&labels)
            .any(|(text, label)| label.role == Role::Metric(Kind::Cost) && text.ends_with(')'));
        let mut before: Option<Rc<Meaning>> = None;
        for field in &line.fields {
            let subject =
                before.as_ref().filter(|_| field.name.is_empty()).and_then(|own| own.subject.clone());
            let list = before.take().filter(|own| field.is_extra && matches!(own.role, Role::Metric(_)));
            let meaning = subject.or(list).unwrap_or_else(|| vocabulary.get(&field.name));
            record.add(field, &meaning, is_about_costs);
            before = Some(meaning);
        }
        record.set_prefix_apart();
        record.find_shape();
        let is_heading = record.shape.counter.is_some() || record.epoch.is_some();
        let is_plain = |cell: &Cell| cell.is_whole && !cell.is_score && cell.hash.is_none();
        let has_reals = record.shape.content > Content::NoResult && !record.cells.iter().all(is_plain);
        (is_heading || has_reals || record.may_hide_result()).then_some(record)
    }

    /// Whether it has a number without a name where a result is likely.
    pub fn may_hide_result(&self) -> bool {
        self.has_unnamed_real && (self.mentions_score || self.has_score() || self.mentions_evaluation)
    }

    pub fn is_sentence(&self) -> bool {
        self.small_words > 1
    }

    pub fn has_score(&self) -> bool {
        self.shape.content == Content::Scores
    }

    fn note(&mut self, words: &Meaning) {
        self.rank = self.rank.or(words.rank);
        self.shape.evaluation = self.shape.evaluation.or(words.evaluation);
    }

    fn add(&mut self, field: &Field<'a>, meaning: &Meaning, is_about_costs: bool) {
        let (reading, hash) = match field.value {
            Value::Whole(reading) | Value::Real(reading) => (reading, None),
            Value::Hash(text) => (Reading::of_hash(text), Some(text)),
            Value::Null => return self.has_null_loss |= names::is_the_loss(&meaning.name),
        };
        let is_whole = matches!(field.value, Value::Whole(_));
        // A float that counts is printed as `3.0`.
        let counts = reading.value >= 0.0
            && (is_whole || (reading.value.fract() == 0.0 && reading.precision.decimals == 1));
        let follows_score = self.cells.iter().any(|cell| cell.is_score);
        // Such as `step 5 solved 70/100`.
        let is_tally = meaning.role == Role::Metric(Kind::Result)
            && self.cells.iter().any(|cell| matches!(cell.role, Role::Step(_)));
        self.rank = self.rank.or(meaning.rank);
        self.small_words += meaning.small_words;
        self.mentions_evaluation |= meaning.evaluation.is_some();
        let mut name = meaning.name.clone();
        let role = match meaning.role {
            Role::Metric(_)
                if meaning.is_score && (!field.has_cost_unit || names::ends_with_score(&name)) =>
            {
                meaning.role
            }
            _ if field.has_cost_unit => Role::Metric(Kind::Cost),
            // Such as `val loss epoch: 3.2`, or `loss 2.5 (id: 0.5)`.
            Role::Step(_) | Role::Epoch if !counts && is_subject_of_name(field, meaning) => {
                name = field.name.as_ref().into();
                Role::Metric(Kind::Result)
            }
            Role::Identifier if !counts && follows_score => Role::Metric(Kind::Result),
            Role::Rank if counts && !follows_score => return self.rank = Some(reading.value as u32),
            Role::Identifier => return,
            Role::Rank => Role::Metric(Kind::Result),
            Role::Step(_) if !counts => Role::Metric(Kind::Cost),
            Role::Unnamed | Role::Metric(Kind::Result | Kind::Bookkeeping)
                if field.total.is_some() && (name.is_empty() || !(follows_score || is_tally)) =>
            {
                name = FRACTION.into();
                Role::Unnamed
            }
            Role::Unnamed if name.is_empty() && !is_whole => {
                return self.has_unnamed_real |= reading.value < 1e9;
            }
            Role::Unnamed if !is_whole => Role::Metric(Kind::Result),
            Role::Unnamed if follows_score => return,
            Role::Metric(_) if is_about_costs => Role::Metric(Kind::Cost),
            role => role,
        };
        if !matches!(role, Role::Metric(_)) {
            self.note(meaning);
        }
        if role == Role::Epoch {
            self.epoch = Some(reading.value as u32);
        }
        self.cells.push(Cell {
            name,
            role,
            is_score: (meaning.is_score && role != Role::Metric(Kind::Cost)) || hash.is_some(),
            reading,
            is_whole,
            hash,
            total: field.total,
            separator: field.separator,
            may_be_prefix: is_whole && !field.is_in_dict && !meaning.is_score,
            is_enclosed: field.is_enclosed,
        });
    }

    /// A whole number before the step or in brackets, such as that of `node7:4711`, is the logger's.
    fn set_prefix_apart(&mut self) {
        let is_counter =
            |cell: &Cell| matches!(cell.role, Role::Step(_) | Role::Epoch) || &*cell.name == FRACTION;
        let length = self.cells.iter().take_while(|cell| cell.may_be_prefix && !is_counter(cell)).count();
        let has_step = self.cells.get(length).is_some_and(is_counter);
        for cell in &mut self.cells[..length] {
            if (has_step || cell.is_enclosed) && cell.role == Role::Metric(Kind::Result) {
                cell.role = Role::Unnamed;
            }
        }
    }

    fn find_shape(&mut self) {
        let steps = self.cells.iter().filter_map(|cell| match cell.role {
            Role::Step(rank) => Some((rank, cell)),
            _ => None,
        });
        let named = steps.min_by_key(|&(rank, _)| rank).map(|(_, cell)| (cell.name.clone(), cell.separator));
        let fraction = self.cells.iter().rposition(|cell| &*cell.name == FRACTION);
        self.shape.counter = named.or(fraction.map(|_| (FRACTION.into(), ' ')));
        let mut results = self.cells.iter().filter(|cell| cell.role == Role::Metric(Kind::Result));
        self.shape.content = match results.clone().map(|cell| cell.is_score).max() {
            None => Content::NoResult,
            Some(false) => Content::Results,
            Some(true) => Content::Scores,
        };
        let lead = results.clone().find(|cell| cell.is_score).or(results.next());
        self.shape.lead = lead.filter(|_| self.shape.counter.is_none()).map(|cell| cell.name.clone());

        // Such as the 3 of `[3/90][10/500]`, or of `[3, 2000]`.
        let inner = fraction.or(self.cells.iter().rposition(|cell| cell.role == Role::Unnamed));
        let outer =
            inner.and_then(|inner| self.cells[..inner].last()).filter(|cell| cell.role == Role::Unnamed);
        if self.epoch.is_none() && self.shape.counter.as_ref().is_none_or(|(name, _)| &**name == FRACTION) {
            self.outer_count = outer.map(|cell| (cell.reading.value as u32, cell.total.is_some()));
        }
        // Such as `epochs: 90`, which tells how many there will be.
        let is_setting = |cell: &Cell| cell.name.ends_with(['s', 'S']) && cell.total.is_none();
        if !self.has_score() && self.cells.iter().filter(|cell| cell.role == Role::Epoch).all(is_setting) {
            self.epoch = None;
        }
    }
}

/// Whether the number belongs to the score in a name such as `loss epoch`. In `loss at epoch 0.5` it does not.
fn is_subject_of_name(field: &Field, meaning: &Meaning) -> bool {
    meaning
        .subject
        .as_ref()
        .is_some_and(|subject| field.name.ends_with(&format!("{} {}", subject.name, meaning.name)))
}

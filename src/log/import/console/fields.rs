//! Finds the names and numbers of one line, by their spelling alone.

use std::borrow::Cow;
use std::ops::Range;

use super::tokens::{Numeral, Token, Tokens};
use crate::log::import::cell::{self, Reading};
use crate::log::import::names;

/// After one of these, `nan` is a word, as in `number of nan iterations`.
const BEFORE_WORDS: &str = "of no num number has have with or and for skip skipped check found contains";
const LONGEST_UNIT_IN_NAME: usize = 24;
const DEEPEST_DICT: usize = 8;

pub struct Field<'a> {
    /// The words before the value, which may be none.
    pub name: Cow<'a, str>,
    pub value: Value<'a>,
    /// The mark between name and value, or a space.
    pub separator: char,
    pub total: Option<u64>,
    /// Its unit, or its form, is that of a timing or a memory figure.
    pub has_cost_unit: bool,
    /// It belongs to the field before it, as in `loss 2.3 (2.5)` or `lr=[1, 2]`.
    pub is_extra: bool,
    pub is_in_dict: bool,
    /// A bracket closes after it, as it does around a logger's prefix.
    pub is_enclosed: bool,
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    /// Written without a fraction.
    Whole(Reading),
    Real(Reading),
    Hash(&'a str),
    Null,
}

#[derive(Default)]
pub struct Line<'a> {
    pub fields: Vec<Field<'a>>,
    /// The runs of words that name no value.
    pub labels: Vec<&'a str>,
}

pub fn parse(text: &str) -> Line<'_> {
    let mut parser = Parser {
        text,
        tokens: Tokens::new(text),
        line: Line::default(),
        name: None,
        first_label: None,
        separator: ' ',
        is_name_open: false,
        follows: Follows::Nothing,
        dicts: Vec::new(),
    };
    while let Some(token) = parser.tokens.next() {
        match token {
            Token::Word(word) => parser.word(word),
            Token::Number(numeral) => parser.number(numeral),
            Token::Clock(clock) => parser.clock(clock),
            Token::Mark(mark) => parser.mark(mark),
            Token::Gap => parser.is_name_open = false,
        }
    }
    parser.drop_name();
    parser.line
}

/// What a number without a name would belong to.
#[derive(Clone, Copy, PartialEq)]
enum Follows {
    Nothing,
    Value,
    /// A value and a mark such as `(`, `/` or `±`.
    ValueAndMark,
    List,
}

struct Parser<'a> {
    text: &'a str,
    tokens: Tokens<'a>,
    line: Line<'a>,
    name: Option<Range<usize>>,
    first_label: Option<Range<usize>>,
    separator: char,
    /// Whether another word would lengthen the name.
    is_name_open: bool,
    follows: Follows,
    /// The key of each dict that is open.
    dicts: Vec<&'a str>,
}

impl<'a> Parser<'a> {
    fn take_name(&mut self) -> &'a str {
        (self.separator, self.is_name_open) = (' ', false);
        self.name.take().map_or("", |name| &self.text[name])
    }

    fn drop_name(&mut self) {
        self.first_label = self.first_label.take().or(self.name.clone());
        let label = self.take_name();
        self.line.labels.extend(Some(label).filter(|label| !label.is_empty()));
    }

    fn has_separator(&self) -> bool {
        self.separator != ' '
    }

    fn has_name(&self, fits: fn(&str) -> bool) -> bool {
        self.name.clone().is_some_and(|name| fits(&self.text[name]))
    }

    fn word(&mut self, word: &'a str) {
        if self.tokens.rest().starts_with('(') && cell::is_wrapper(word) {
            return self.wrapped_number();
        }
        if self.has_separator() && ["None", "null", "N/A"].contains(&word) {
            return self.push(Value::Null, None, false);
        }
        let is_hex =
            word.len() >= 6 && word.trim_start_matches("0x").bytes().all(|byte| byte.is_ascii_hexdigit());
        if (is_hex || self.has_separator()) && self.has_name(names::is_hash) {
            return self.push(Value::Hash(word), None, false);
        }
        match &mut self.name {
            Some(name) if self.is_name_open => name.end = self.tokens.end,
            _ => {
                self.drop_name();
                self.name = Some(self.tokens.start..self.tokens.end);
            }
        }
        (self.is_name_open, self.follows) = (true, Follows::Nothing);
    }

    fn wrapped_number(&mut self) {
        let is_in_list = self.follows == Follows::List;
        let is_keyword = |token: &Token| matches!(token, Token::Word(_) | Token::Mark(')'));
        while let Some(token) = self.tokens.clone().next().filter(|token| !is_keyword(token)) {
            self.tokens.next();
            if let Token::Number(numeral) = token {
                self.number(numeral);
                self.follows = Follows::List;
            }
        }
        self.tokens.find(|token| *token == Token::Mark(')'));
        self.follows = if is_in_list { Follows::List } else { Follows::Nothing };
    }

    fn mark(&mut self, mark: char) {
        let follows = std::mem::replace(&mut self.follows, Follows::Nothing);
        let is_name_open = std::mem::take(&mut self.is_name_open);
        match mark {
            ':' | '=' | '→' if self.name.is_some() => self.separator = mark,
            '-' if self.name.is_some() && self.tokens.rest().starts_with('>') => self.separator = '=',
            '-' if is_name_open && self.has_name(names::ends_with_score) => self.separator = mark,
            // As in `Average Precision @[ IoU=0.5 ] = 0.64`.
            '=' if self.text[..self.tokens.start].trim_end().ends_with(']') => {
                (self.name, self.separator) = (self.first_label.clone(), mark);
            }
            '>' if self.separator == '=' => {}
            '\'' | '"' | '#' | '*' => self.follows = follows,
            '|' if self.is_row_of_one_field() => self.separator = mark,
            '(' | '[' if is_name_open && self.lengthen_name_by_unit() => {}
            '(' | '[' if self.name.is_some() => self.follows = Follows::List,
            '(' | '/' | '±' if follows == Follows::Value => self.follows = Follows::ValueAndMark,
            '(' | '[' | ',' if follows == Follows::List => self.follows = follows,
            '{' => {
                let is_nested = !self.dicts.is_empty();
                let key = if is_nested { self.take_name() } else { "" };
                self.dicts.extend((self.dicts.len() < DEEPEST_DICT).then_some(key));
                self.drop_name();
            }
            _ => {
                self.dicts.pop_if(|_| mark == '}');
                if let Some(field) = self.line.fields.last_mut().filter(|_| mark == ']' || mark == ')') {
                    field.is_enclosed = true;
                }
                self.drop_name();
            }
        }
    }

    /// Such as `| loss | 0.5 |`, in a table that has a row for each metric.
    fn is_row_of_one_field(&self) -> bool {
        self.name.is_some() && self.text.trim_start().starts_with('|') && self.text.matches('|').count() == 3
    }

    /// Such as `time (ms)` or `Epoch(val)`.
    fn lengthen_name_by_unit(&mut self) -> bool {
        let rest = self.tokens.rest();
        let touches = self.name.as_ref().is_some_and(|name| name.end == self.tokens.start);
        let Some(length) = rest.bytes().take(LONGEST_UNIT_IN_NAME).position(|byte| b")]".contains(&byte))
        else {
            return false;
        };
        let is_named_by_it = rest[length + 1..].trim_start_matches(['\'', '"']).starts_with([':', '=']);
        let holds_words = Tokens::new(&rest[..length]).all(|token| match token {
            Token::Word(_) => true,
            other => other == Token::Mark('%') || other == Token::Mark('/'),
        });
        let name = self.name.as_mut().filter(|_| holds_words || (touches && is_named_by_it));
        name.map(|name| {
            self.tokens.end += length + 1;
            name.end = self.tokens.end;
        })
        .is_some()
    }

    fn clock(&mut self, clock: &str) {
        let seconds =
            clock.split(':').try_fold(0.0, |sum, part| Some(60.0 * sum + part.parse::<f64>().ok()?));
        match seconds.filter(|_| self.has_separator()) {
            Some(seconds) => self.push(Value::Real(Reading::float64(seconds)), None, true),
            None => self.drop_name(),
        }
        self.follows = Follows::Nothing;
    }

    fn number(&mut self, Numeral { digits, unit, total }: Numeral<'a>) {
        let whole_token = &self.text[self.tokens.start..self.tokens.end];
        let is_non_finite = digits.ends_with(char::is_alphabetic);
        if (is_non_finite && self.is_word_nan())
            || (!digits.contains('.') && !is_non_finite && self.has_name(names::is_hash))
        {
            let is_hash = !is_non_finite;
            return if is_hash {
                self.push(Value::Hash(whole_token), None, false)
            } else {
                self.word(whole_token)
            };
        }
        // A z-score is derived from the value before it, and is NaN until there are enough of those.
        if unit == "z" {
            return self.drop_name();
        }
        let power = ["k", "K", "M", "G", "B"].iter().position(|known| *known == unit);
        let mut digits = without_commas(digits);
        if let Some(power) = power {
            digits = format!("{digits}e{}", [3, 3, 6, 9, 9][power]).into();
        }
        let unit = if unit.is_empty() { self.take_detached_unit() } else { unit };
        let has_cost_unit = names::is_cost_unit(unit);
        if !has_cost_unit && power.is_none() && !["", "%", "dB"].contains(&unit) {
            // The next line has been printed without a line end, or this is a word such as `3rd`.
            if unit.len() < 3 || !digits.contains('.') {
                return self.word(whole_token);
            }
            self.tokens.end -= unit.len();
        }
        let Some(reading) = Reading::parse(&digits) else { return self.drop_name() };
        if self.name.is_none() && has_cost_unit {
            let end = self.tokens.end;
            (self.name, self.follows) = (Some(end - unit.len()..end), Follows::Nothing);
        }
        let is_whole = reading.precision.decimals <= 0 && reading.value.is_finite();
        self.push(if is_whole { Value::Whole(reading) } else { Value::Real(reading) }, total, has_cost_unit);
    }

    fn is_word_nan(&self) -> bool {
        let Some(name) = self.name.clone() else {
            let is_announced = self.text[..self.tokens.start].trim_end().ends_with([':', '=']);
            return self.follows == Follows::Nothing && !is_announced;
        };
        let before = self.text[name].rsplit(' ').next().unwrap_or_default();
        !self.has_separator()
            && (BEFORE_WORDS.split(' ').any(|word| word.eq_ignore_ascii_case(before))
                || self.tokens.rest().starts_with([':', '=']))
    }

    /// The `ms` of `30 ms`, unless that word names a number of its own.
    fn take_detached_unit(&mut self) -> &'a str {
        let mut ahead = self.tokens.clone();
        let Some(Token::Word(unit)) = ahead.next() else { return "" };
        let after_unit = ahead.clone();
        let is_name = matches!(ahead.next_solid(), Some(Token::Mark(':' | '=') | Token::Number(_)));
        if is_name || !names::is_cost_unit(unit) {
            return "";
        }
        self.tokens = after_unit;
        unit
    }

    fn push(&mut self, value: Value<'a>, total: Option<u64>, has_cost_unit: bool) {
        let (separator, follows) = (self.separator, self.follows);
        let name = self.take_name();
        let is_extra = name.is_empty() && matches!(follows, Follows::ValueAndMark | Follows::List);
        let name = match self.dicts.get(1..) {
            Some(keys @ [_, ..]) if !name.is_empty() => format!("{}.{name}", keys.join(".")).into(),
            _ => name.into(),
        };
        let is_in_dict = !self.dicts.is_empty();
        let field =
            Field { name, value, separator, total, has_cost_unit, is_extra, is_in_dict, is_enclosed: false };
        self.line.fields.push(field);
        self.follows = if follows == Follows::List { follows } else { Follows::Value };
    }
}

/// Commas mark thousands where three digits follow each, and else decimals.
fn without_commas(digits: &str) -> Cow<'_, str> {
    let Some((whole, after)) = digits.split_once(',') else { return digits.into() };
    let is_grouped =
        after.bytes().take_while(u8::is_ascii_digit).count() == 3 && !whole.ends_with("-0") && whole != "0";
    digits.replace(',', if is_grouped { "" } else { "." }).into()
}

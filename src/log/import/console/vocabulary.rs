//! What the words before a number mean.

use std::collections::HashMap;
use std::rc::Rc;

use crate::log::import::Kind;
use crate::log::import::names::{self, is_among};

/// Names of the step that only console output uses. They come after those of tables.
const MORE_STEPS: &str = "globaliter globalsteps optstep optimstep gstep update updates up iterations iters itr it \
    round episode batchidx batch minibatch totaltimesteps timesteps timestep";
/// These are a step even at the end of a sentence.
const SINGULAR_STEPS: &str = "step iter iteration itr update batch epoch";
/// After these, a step is a unit or a record, and no position.
const BEFORE_OTHER_STEPS: &str = "per each every this best last max total skipped";
/// A name starts after the last of these.
const NOISE: &str = "info debug warning warn critical stdout stderr root and with the at on has";
const FILLERS: &str = "is was of at after for in on to";
const RANKS: &str = "rank globalrank localrank worker process proc";
const IDENTIFIERS: &str =
    "pid tid port line lineno vnum version job jobid id runid cuda device node host subprocess thread";
const SOURCE_FILES: [&str; 6] = [".py", ".cc", ".cpp", ".cu", ".c", ".go"];
const EVALUATION: &str =
    "val valid validation validating validate eval evaluation evaluating evaluate test testing dev";
const TRAINING: &str = "train training inner progress";
/// A sentence has several of these, and a list of metrics hardly any.
const SMALL_WORDS: &str =
    "the a an of to in and that was were had his her he she they we you but by with for from";
const MOST_WORDS: usize = 8;
const MOST_REMEMBERED: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Lower is better.
    Step(usize),
    Epoch,
    Rank,
    /// Such as a process or a line of a source file.
    Identifier,
    /// It has no name, or one that says only which part of the training this is.
    Unnamed,
    Metric(Kind),
}

pub struct Meaning {
    pub name: Rc<str>,
    pub role: Role,
    /// Whether it names a loss, an accuracy or the like.
    pub is_score: bool,
    /// A word such as `val`, if it has one.
    pub evaluation: Option<&'static str>,
    /// The number in a word such as `rank3`.
    pub rank: Option<u32>,
    /// The `Loss` of `Loss at step`.
    pub subject: Option<Rc<Meaning>>,
    /// How many of its words are such as `the`.
    pub small_words: usize,
}

/// A log repeats few names many times.
pub struct Vocabulary {
    known: HashMap<String, Rc<Meaning>>,
    /// What the user has named as the step.
    step: Option<String>,
}

impl Vocabulary {
    pub fn new(step: Option<&str>) -> Self {
        Self { known: HashMap::new(), step: step.map(names::normal) }
    }

    pub fn get(&mut self, words: &str) -> Rc<Meaning> {
        if let Some(known) = self.known.get(words) {
            return known.clone();
        }
        if self.known.len() >= MOST_REMEMBERED {
            self.known.clear();
        }
        let meaning = Rc::new(self.interpret(words));
        self.known.insert(words.into(), meaning.clone());
        meaning
    }

    fn interpret(&self, text: &str) -> Meaning {
        let all: Vec<_> = text.split(' ').collect();
        let meaning = self.interpret_words(without_prefix(&all), &all);
        // In `Loss on the test set`, what looked like a prefix is the name.
        let score = all.iter().position(|word| names::is_score(word) && !word.contains('.'));
        match (meaning.role, score) {
            (Role::Unnamed | Role::Metric(Kind::Result), Some(score)) if !meaning.is_score => {
                self.interpret_words(&all[score..all.len().min(score + MOST_WORDS)], &all)
            }
            _ => meaning,
        }
    }

    fn interpret_words(&self, words: &[&str], all: &[&str]) -> Meaning {
        let name = words.join(" ");
        let parts = names::words(&name);
        let (last, before) = words.split_last().unwrap_or((&"", &[]));
        let head = names::normal(last.split(['(', '[']).next().unwrap_or(last));
        let (normal, kind) = (names::normal(&name), names::kind(&name));
        let ends_with_step = is_among(SINGULAR_STEPS, &head)
            && !before.last().is_some_and(|word| is_among(BEFORE_OTHER_STEPS, &word.to_lowercase()))
            && names::kind(&before.join(" ")) != Kind::Cost;
        let counter = self.counter(&normal).or_else(|| self.counter(&head).filter(|_| ends_with_step));
        let role = match counter {
            Some(role) => role,
            None if is_among(RANKS, &head) && !names::is_score(&name) => Role::Rank,
            None if is_among(IDENTIFIERS, &head) || SOURCE_FILES.iter().any(|end| last.ends_with(end)) => {
                Role::Identifier
            }
            None if parts
                .split_whitespace()
                .all(|part| is_among(EVALUATION, part) || is_among(TRAINING, part)) =>
            {
                Role::Unnamed
            }
            None => Role::Metric(kind),
        };
        let subject = before.join(" ");
        let has_subject = ends_with_step && names::is_score(&subject);
        let is_path = all.iter().any(|word| word.contains('.') && word.contains('/'));
        Meaning {
            is_score: matches!(role, Role::Metric(Kind::Result)) && names::is_score(&name),
            name: if counter.is_some() && ends_with_step { (*last).into() } else { name.into() },
            role,
            evaluation: (!is_path).then(|| evaluation(all)).flatten(),
            rank: all.iter().find_map(|word| rank_in(word)),
            small_words: all.iter().filter(|word| is_among(SMALL_WORDS, &word.to_lowercase())).count(),
            subject: has_subject.then(|| self.interpret(&subject).into()),
        }
    }

    fn counter(&self, normal: &str) -> Option<Role> {
        let rank_of_table = names::step_rank(normal);
        match normal {
            _ if self.step.as_deref() == Some(normal) => Some(Role::Step(0)),
            "epoch" | "epochs" | "ep" => Some(Role::Epoch),
            _ => {
                let later = MORE_STEPS.split(' ').position(|known| known == normal).map(|rank| rank + 100);
                rank_of_table.or(later).map(|rank| Role::Step(rank + 1))
            }
        }
    }
}

/// Leaves out what a logger has put before the name, and the words that lead over to the number.
fn without_prefix<'a>(mut words: &'a [&'a str]) -> &'a [&'a str] {
    while let [rest @ .., last] = words
        && is_among(FILLERS, &last.to_lowercase())
    {
        words = rest;
    }
    let is_noise = |(index, word): (usize, &&str)| {
        let is_host_or_file =
            word.contains('.') || (word.len() > 5 && word.ends_with(|last: char| last.is_ascii_digit()));
        let is_last = index + 1 == words.len();
        // The `at` of `Loss at step` is part of a sentence.
        let leads_to_step =
            index + 2 == words.len() && is_among(SINGULAR_STEPS, &names::normal(words[index + 1]));
        (is_among(NOISE, &word.to_lowercase()) && !leads_to_step)
            || (!is_last && (is_host_or_file || rank_in(word).is_some()))
    };
    let start = words.iter().enumerate().rposition(is_noise).map_or(0, |index| index + 1);
    &words[start.max(words.len().saturating_sub(MOST_WORDS))..]
}

fn evaluation(words: &[&str]) -> Option<&'static str> {
    let plain = words.iter().filter(|word| !word.contains('.')).map(|word| names::words(word));
    let parts = plain.collect::<Vec<_>>().join(" ");
    EVALUATION.split(' ').find(|known| is_among(&parts, known))
}

fn rank_in(word: &str) -> Option<u32> {
    let word = word.to_lowercase();
    let digits = ["rank", "default", "gpu", "worker"].iter().find_map(|start| word.strip_prefix(start))?;
    digits.trim_start_matches(['_', '-']).parse().ok()
}

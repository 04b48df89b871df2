//! Chooses the lines that a log is about, and makes series of the columns that are no noise.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use anyhow::Result;

use super::numbering::{self, Numbered};
use super::record::Content;
use super::restarts::reprinted_settings;
use super::sheet::{Column, Lines, Row, Sheet};
use super::vocabulary::Role;
use crate::log::import::{Format, ImportFailure, Kind, Point, Scalars, StepFrom, StepSource, Unread, names};

/// `None` if no lines repeat with results.
pub fn assemble(mut sheet: Sheet, wanted: Option<&StepFrom>) -> Result<Option<Scalars>> {
    sheet.settle_unnamed_epochs();
    let Some(main) = main_shape(&sheet) else { return Ok(None) };
    let numbered = numbering::number(&sheet, &sheet.shapes[main], wanted)?;
    let (steps, has_own_steps) = steps_of_rows(&sheet, main, &numbered);
    let settings = reprinted_settings(&sheet, &sheet.shapes[main], &numbered.steps);
    let main_names: HashSet<_> =
        sheet.columns_of(&sheet.shapes[main]).map(|column| column.name.clone()).collect();
    let main_rows = &sheet.shapes[main].rows;
    let training = main_rows[0]..=main_rows[main_rows.len() - 1];
    // Ranks that have no label print in any order.
    let main_places = main_rows.iter().zip(&numbered.steps).map(|(&row, step)| (step, sheet.rows[row].rank));
    let has_unlabelled_ranks = main_places.clone().zip(main_places.skip(1)).any(|(own, next)| own == next);
    let places: Vec<_> = sheet.shapes.iter().map(|lines| place(&sheet, lines, &sheet.shapes[main])).collect();
    let counts_by_field =
        |column: &Column| numbered.numbering.source == StepSource::Counter(Some(column.name.clone()));

    let mut scalars = Scalars::new(Format::Console);
    let (mut stray, mut unnamed) = (Vec::new(), None);
    for (index, (lines, &place)) in sheet.shapes.iter().zip(&places).enumerate() {
        for &column in &lines.columns {
            let (is_setting, column) = (settings.contains(&column), &mut sheet.columns[column]);
            let kind = match column.role {
                _ if counts_by_field(column) => continue,
                Role::Metric(kind) if !is_setting && is_signal(column, lines, place, &training) => kind,
                Role::Metric(Kind::Result)
                    if !column.is_whole && (column.is_score || place != Place::Preamble) =>
                {
                    stray.push(column.name.clone());
                    continue;
                }
                Role::Epoch if index == main && numbered.numbering.source == StepSource::Order => {
                    Kind::Bookkeeping
                }
                _ => continue,
            };
            let mut name = column.name.clone();
            match lines.shape.evaluation.filter(|_| index != main) {
                Some(word) if !names::normal(&name).contains(&word[..3]) => name = format!("{word} {name}"),
                _ if place == Place::EarlierPhase && main_names.contains(&name) => name += "[earlier lines]",
                _ if !has_own_steps[index] && main_names.contains(&name) => name += "[other lines]",
                _ => {}
            }
            let ranks = by_rank(std::mem::take(&mut column.points), &sheet.rows);
            for (position, (rank, mut points)) in ranks.into_iter().enumerate() {
                if lines.shape.is_bar {
                    keep_last_drawings(&mut points, &sheet.rows, &steps);
                }
                points.iter_mut().for_each(|point| point.step = steps[point.step as usize]);
                let suffix = rank.filter(|_| position > 0).map(|rank| format!("[rank {rank}]"));
                let series = scalars.extend(
                    &(name.clone() + &suffix.unwrap_or_default()),
                    column.precision,
                    points,
                )?;
                (series.kind, series.is_sampled) = (kind, lines.shape.is_bar);
                series.is_interleaved = !has_own_steps[index] && numbered.restarts() == 0;
            }
        }
        let matters = index == main || (lines.may_hide_result && place != Place::Preamble);
        unnamed = unnamed.or(lines.unnamed_on_line.filter(|_| matters));
    }
    scalars.unread.extend(unnamed.map(|line| Unread::NumbersWithoutName { line }));
    scalars.unread.extend((!stray.is_empty()).then_some(Unread::StrayNumbers(stray)));
    scalars.unread.extend(sheet.has_dropped_costs.then_some(Unread::LaterCosts));
    scalars.unread.extend(sheet.has_nulls.then_some(Unread::NullLosses));
    // A bar, another rank or the error itself may show the last step after a crash, and that is no resume.
    let before_last_step = numbered.steps.iter().rposition(|step| Some(step) != numbered.steps.last());
    let [start, end] = [0, before_last_step.unwrap_or(0)].map(|index| sheet.rows[main_rows[index]].line);
    let mut crashes = sheet.crashes.iter().copied();
    let resumed = crashes.clone().find(|line| (start..end).contains(line));
    scalars.unread.extend(resumed.map(|line| Unread::Crash { line }));
    scalars.failure = crashes.find(|&line| line >= end).map(|line| ImportFailure::Crashed { line }.into());
    (scalars.has_nulls, scalars.hashes, scalars.numbering) =
        (sheet.has_nulls, sheet.hashes, Some(numbered.numbering));
    let mut scalars = scalars.finish();
    for series in scalars.series.iter_mut().filter(|series| series.is_interleaved && has_unlabelled_ranks) {
        series.sort_within_steps();
    }
    Ok(Some(scalars))
}

/// The lines with the training loss, if there are any.
fn main_shape(sheet: &Sheet) -> Option<usize> {
    let merit = |lines: &Lines| {
        let (shape, columns) = (&lines.shape, sheet.columns_of(lines));
        let has_loss = names::find_loss(columns.map(|column| column.name.as_str())).is_some();
        let repeats = lines.rows.len() > 1;
        (
            shape.content,
            repeats,
            shape.evaluation.is_none(),
            has_loss,
            shape.counter.is_some(),
            lines.rows.len(),
        )
    };
    let candidates = sheet.shapes.iter().enumerate().filter(|(_, lines)| tells_of_training(sheet, lines));
    candidates.rev().max_by_key(|(_, lines)| merit(lines)).map(|(index, _)| index)
}

/// A configuration and a script's source hold names and numbers too, but theirs have no step and do not change.
fn tells_of_training(sheet: &Sheet, lines: &Lines) -> bool {
    let has_step =
        lines.shape.counter.is_some() || sheet.columns_of(lines).any(|column| column.role == Role::Epoch);
    sheet.columns_of(lines).filter(|column| column.is_result()).any(|column| {
        let count = column.points.len();
        match (has_step, column.is_score) {
            (true, true) => count > 1 || (names::is_the_loss(&column.name) && !column.is_whole),
            (true, false) => count > 1 && (!column.is_whole || (column.is_explicit && column.varies())),
            (false, true) => (count > 2 && !column.is_whole) || column.varies(),
            (false, false) => count > 2 && column.is_explicit && !column.is_whole && column.varies(),
        }
    })
}

/// Where the lines of one shape stand in the run.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Training,
    /// All before the first step, such as a warm-up or a first evaluation.
    EarlierPhase,
    /// A configuration, or the script's source.
    Preamble,
}

fn place(sheet: &Sheet, lines: &Lines, main: &Lines) -> Place {
    let separator = |lines: &Lines| lines.shape.counter.as_ref().map(|&(_, separator)| separator);
    let has_scores = lines.shape.content == Content::Scores;
    let is_spelled_alike = separator(lines).is_some() && separator(lines) == separator(main) && has_scores;
    let counts = || {
        let mut columns = sheet.columns_of(lines);
        columns.any(|column| matches!(column.role, Role::Step(_) | Role::Epoch) && column.varies())
    };
    match () {
        _ if lines.rows.last() >= main.rows.first() || is_spelled_alike => Place::Training,
        _ if lines.is_evaluation()
            || (counts() && lines.rows.len() > 2 && tells_of_training(sheet, lines)) =>
        {
            Place::EarlierPhase
        }
        _ => Place::Preamble,
    }
}

/// Sentences hold numbers too, as in `saved 4 shards`.
fn is_signal(column: &Column, lines: &Lines, place: Place, training: &RangeInclusive<usize>) -> bool {
    let has_step = lines.shape.counter.is_some();
    let is_counted =
        |point: &&Point| has_step || place == Place::EarlierPhase || point.step as usize >= *training.start();
    let count = column.points.iter().filter(is_counted).count();
    let is_final = column.points.last().is_some_and(|point| point.step as usize > *training.end());
    // What the training loop prints comes again in the same words, and what a model writes does not.
    let is_generated = column.is_in_sentence
        && !column.is_explicit
        && count == 1
        && !is_final
        && !lines.is_evaluation()
        && training.start() < training.end();
    match column.role {
        _ if place == Place::Preamble || count == 0 || is_generated => false,
        _ if column.is_beside_score => true,
        Role::Metric(Kind::Cost) => count > 1,
        _ if column.is_whole => has_step && count > 1 && column.is_explicit,
        _ if lines.mentions_evaluation || (is_final && column.is_explicit) => true,
        _ => count > 1 && (has_step || column.is_explicit),
    }
}

/// A line without a step of its own has that of the main line before it. Also tells which shapes have their own.
fn steps_of_rows(sheet: &Sheet, main: usize, numbered: &Numbered) -> (Vec<u64>, Vec<bool>) {
    let before_first = numbered.steps[0].saturating_sub(1);
    let (mut steps, mut main_steps) = (Vec::with_capacity(sheet.rows.len()), numbered.steps.iter());
    let (mut latest, mut latest_of_rank) = (before_first, HashMap::new());
    for row in &sheet.rows {
        if row.shape as usize == main {
            latest = main_steps.next().copied().unwrap_or(latest);
            latest_of_rank.insert(row.rank, latest);
        }
        steps.push(latest_of_rank.get(&row.rank).copied().unwrap_or(latest));
    }

    let source = &numbered.numbering.source;
    let is_shared = !numbered.numbering.through_epochs
        && !matches!(source, StepSource::Order | StepSource::Counter(_))
        && !matches!(source, StepSource::Field(name) if names::normal(name).starts_with("ep"));
    // An evaluation counts its own batches, again and again.
    let follows = |own: &Numbered| !own.numbering.through_epochs && own.restarts() <= numbered.restarts();
    let mut has_own_steps = vec![false; sheet.shapes.len()];
    has_own_steps[main] = true;
    for (index, lines) in sheet.shapes.iter().enumerate().filter(|&(index, _)| is_shared && index != main) {
        if let Some(own) = numbering::own_steps(sheet, lines).filter(follows) {
            lines.rows.iter().zip(own.steps).for_each(|(&row, step)| steps[row] = step);
            has_own_steps[index] = true;
        }
    }
    (steps, has_own_steps)
}

fn by_rank(points: Vec<Point>, rows: &[Row]) -> BTreeMap<Option<u32>, Vec<Point>> {
    let rank = |point: &Point| rows[point.step as usize].rank;
    if points.iter().all(|point| rank(point) == rank(&points[0])) {
        return [(None, points)].into();
    }
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    points.into_iter().for_each(|point| ranks.entry(rank(&point)).or_default().push(point));
    ranks
}

/// Keeps the last drawing of each step, and of each bar that has come to its end within a step.
fn keep_last_drawings(points: &mut Vec<Point>, rows: &[Row], steps: &[u64]) {
    points.dedup_by(|later, earlier| {
        let [old, new] = [earlier.step as usize, later.step as usize];
        let is_next_bar = rows[old].is_complete && rows[old].line != rows[new].line;
        let is_redrawn = steps[old] == steps[new] && (!is_next_bar || earlier.value == later.value);
        *earlier = if is_redrawn { *later } else { *earlier };
        is_redrawn
    });
}

//! Chooses the lines that a log is about, and makes series of the columns that are no noise.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;

use super::numbering::{self, Numbered};
use super::record::Content;
use super::sheet::{Column, Lines, Row, Sheet};
use super::vocabulary::Role;
use crate::log::import::{Format, Kind, Point, Scalars, StepFrom, StepSource, Unread, names};

/// `None` if no lines repeat with results.
pub fn assemble(mut sheet: Sheet, wanted: Option<&StepFrom>) -> Result<Option<Scalars>> {
    let Some(main) = main_shape(&sheet) else { return Ok(None) };
    let numbered = numbering::number(&sheet, &sheet.shapes[main], wanted)?;
    let (steps, has_own_steps) = steps_of_rows(&sheet, main, &numbered);
    let main_names: HashSet<_> =
        sheet.columns_of(&sheet.shapes[main]).map(|column| column.name.clone()).collect();
    let first_row = sheet.shapes[main].rows[0];
    let counts_by_field =
        |column: &Column| numbered.numbering.source == StepSource::Counter(Some(column.name.clone()));

    let mut scalars = Scalars::new(Format::Console);
    for (index, lines) in sheet.shapes.iter().enumerate() {
        if !belongs(lines, &sheet.shapes[main]) {
            continue;
        }
        for &column in &lines.columns {
            let column = &mut sheet.columns[column];
            let kind = match column.role {
                Role::Metric(kind) if is_signal(column, lines, first_row) && !counts_by_field(column) => kind,
                Role::Epoch if index == main && numbered.numbering.source == StepSource::Order => {
                    Kind::Bookkeeping
                }
                _ => continue,
            };
            let mut name = column.name.clone();
            match lines.shape.evaluation.filter(|_| index != main) {
                Some(word) if !names::normal(&name).contains(&word[..3]) => name = format!("{word} {name}"),
                _ if !has_own_steps[index] && main_names.contains(&name) => name += "[other lines]",
                _ => {}
            }
            let ranks = by_rank(std::mem::take(&mut column.points), &sheet.rows);
            for (position, (rank, mut points)) in ranks.into_iter().enumerate() {
                points.iter_mut().for_each(|point| point.step = steps[point.step as usize]);
                if lines.shape.is_bar {
                    keep_last_of_each_step(&mut points);
                }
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
        if let Some(line) = lines.unnamed_on_line.filter(|_| index == main) {
            scalars.leave_out(Unread::NumbersWithoutName { line });
        }
    }
    scalars.unread.extend(sheet.has_dropped_costs.then_some(Unread::LaterCosts));
    scalars.unread.extend(sheet.has_nulls.then_some(Unread::NullLosses));
    (scalars.has_nulls, scalars.hashes, scalars.numbering) =
        (sheet.has_nulls, sheet.hashes, Some(numbered.numbering));
    let mut scalars = scalars.finish();
    // Ranks that have no label print in any order.
    scalars
        .series
        .iter_mut()
        .filter(|series| series.is_interleaved)
        .for_each(|series| series.sort_within_steps());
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

/// Of the lines that come only before the first step, those count that spell the step as the main ones do.
fn belongs(lines: &Lines, main: &Lines) -> bool {
    let separator = |lines: &Lines| lines.shape.counter.as_ref().map(|&(_, separator)| separator);
    lines.rows.last() >= main.rows.first()
        || (separator(lines).is_some()
            && separator(lines) == separator(main)
            && lines.shape.content == Content::Scores)
}

/// Sentences hold numbers too, as in `saved 4 shards`.
fn is_signal(column: &Column, lines: &Lines, first_row: usize) -> bool {
    let has_step = lines.shape.counter.is_some();
    let count = column.points.iter().filter(|point| has_step || point.step >= first_row as u64).count();
    match column.role {
        _ if column.is_beside_score => count > 0,
        Role::Metric(Kind::Cost) => count > 1,
        _ if has_step => count > 1 && (column.is_explicit || !column.is_whole),
        _ => count > 1 && column.is_explicit && !column.is_whole,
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

fn keep_last_of_each_step(points: &mut Vec<Point>) {
    points.dedup_by(|later, earlier| {
        let is_same_step = later.step == earlier.step;
        *earlier = if is_same_step { *later } else { *earlier };
        is_same_step
    });
}

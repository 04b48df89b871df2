//! Finds the settings that a job prints again when it is restarted.

use std::collections::{HashMap, HashSet};

use super::sheet::{Column, Lines, Sheet};

/// The columns that stand before the first step, and later only come again, unchanged, where the job starts anew.
///
/// `steps` are those of the `main` lines. A pause is what lies between two of these, or after the last.
pub fn reprinted_settings(sheet: &Sheet, main: &Lines, steps: &[u64]) -> HashSet<usize> {
    let pause_of = |row: u64| main.rows.partition_point(|&own| (own as u64) < row);
    let opening = sheet.shapes.iter().filter(|lines| lines.rows[0] < main.rows[0] && !lines.is_evaluation());
    let is_in_opening =
        |column: &Column| column.points.first().is_some_and(|point| pause_of(point.step) == 0);
    let columns = opening.flat_map(|lines| &lines.columns).filter(|&&own| is_in_opening(&sheet.columns[own]));
    let pauses_if_unchanged = |column: &Column| {
        let (first, later) =
            column.points.split_at(column.points.partition_point(|own| pause_of(own.step) == 0));
        let known: HashSet<_> = first.iter().map(|point| point.value.to_bits()).collect();
        let pauses = later.iter().map(|own| known.contains(&own.value.to_bits()).then(|| pause_of(own.step)));
        // What comes in most pauses is printed by the training loop.
        pauses.collect::<Option<HashSet<_>>>().filter(|pauses| 2 * pauses.len() <= main.rows.len())
    };
    let unchanged: Vec<_> =
        columns.clone().filter_map(|&own| Some((own, pauses_if_unchanged(&sheet.columns[own])?))).collect();

    let mut repeated = HashMap::<_, usize>::new();
    unchanged
        .iter()
        .flat_map(|(_, pauses)| pauses)
        .for_each(|pause| *repeated.entry(*pause).or_default() += 1);
    let after_crash: HashSet<_> = sheet
        .crashes
        .iter()
        .map(|&line| main.rows.partition_point(|&row| sheet.rows[row].line <= line))
        .collect();
    let half_of_opening = (columns.count() / 2).max(1);
    let is_restart = |pause: &usize| {
        let goes_back = steps.get(*pause).is_some_and(|&next| next < steps[pause - 1]);
        goes_back || after_crash.contains(pause) || repeated[pause] > half_of_opening
    };
    let settings = unchanged.iter().filter(|(_, pauses)| !pauses.is_empty() && pauses.iter().all(is_restart));
    settings.map(|&(column, _)| column).collect()
}

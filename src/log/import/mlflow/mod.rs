//! MLflow's two stores: a folder of files, and a SQLite database.

pub mod database;
pub mod files;

use super::{ImportFailure, Point, Scalars};

/// Gives the run its steps and its ending, by MLflow's name for its status.
fn finish(mut run: Scalars, status: Option<&str>) -> Scalars {
    // A script that gives no step leaves 0 on every value.
    for series in run.series.iter_mut().filter(|series| series.points.iter().all(|point| point.step == 0)) {
        series.points =
            (0..).zip(series.points.iter()).map(|(step, point)| Point { step, ..point }).collect();
    }
    let unfinished = status.filter(|&status| status != "FINISHED");
    run.failure = unfinished.map(|status| ImportFailure::Status(status.into()).into());
    run.finish()
}

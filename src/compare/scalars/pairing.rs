//! Decides which metric of one log is which of the other.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use crate::compare::{CompareError, Options};
use crate::log::import::{Format, Kind, Point, Scalars, Series, names};
use crate::spelling::Suggestion;
use crate::text::NotUtf8;
use crate::verdict::{Coverage, Gap, Item, Side};

pub struct Pairing<'a> {
    /// They are in the reference's order, but the loss and the other results come first.
    pub pairs: Vec<Pair<'a>>,
    pub gaps: Vec<Gap>,
}

/// One metric in the reference and in the run.
pub struct Pair<'a> {
    pub sides: [&'a Series; 2],
    /// Whether the comparison is about this metric, so that a step which holds it counts as compared.
    pub is_subject: bool,
}

/// Tells `coverage` of each metric that has no partner.
pub fn pair<'a>(
    reference: &'a Scalars,
    run: &'a Scalars,
    options: &Options,
    coverage: &mut Coverage,
) -> Result<Pairing<'a>> {
    let (partners, asked_for) = find_partners(reference, run, options)?;
    let (mut pairs, mut costs, mut lone) = (Vec::new(), Vec::new(), Vec::new());
    for ((old, partner), is_asked_for) in reference.series.iter().zip(&partners.of_reference).zip(asked_for) {
        let new = partner.map(|partner| &run.series[partner]);
        // Both names are tried, so that each pattern that matches counts as used.
        if coverage.ignores(&old.name) | new.is_some_and(|new| coverage.ignores(&new.name)) {
            continue;
        }
        match new {
            _ if old.kind == Kind::Cost && !is_asked_for => costs.push(old.name.clone()),
            Some(new) => {
                require_whole_name(reference, old).and_then(|()| require_whole_name(run, new))?;
                pairs.push(Pair { sides: [old, new], is_subject: is_asked_for || old.kind == Kind::Result });
            }
            None => lone.push((Side::Reference, old)),
        }
    }
    for (new, _) in run.series.iter().zip(&partners.is_taken).filter(|(_, is_taken)| !**is_taken) {
        match new.kind {
            _ if coverage.ignores(&new.name) => {}
            Kind::Cost => costs.push(new.name.clone()),
            _ => lone.push((Side::Run, new)),
        }
    }

    let training_loss = reference.loss().map(|loss| &reference.series[loss].name);
    let is_training_loss = |pair: &Pair| Some(&pair.sides[0].name) == training_loss;
    let logs = [reference, run];
    let (mut gaps, is_one_format) = (Vec::new(), reference.format == run.format);
    for (side, series) in lone {
        let log = logs[side as usize];
        require_whole_name(log, series)?;
        let is_its_training_loss = log.loss().is_some_and(|loss| log.series[loss].name == series.name);
        let is_needed = match side {
            // Hugging Face closes its log with `train_loss`, which is only the mean of its `loss`.
            Side::Reference => {
                is_its_training_loss || (names::is_loss(&series.name) && !names::is_the_loss(&series.name))
            }
            Side::Run => is_its_training_loss && !is_one_format && options.metrics.is_empty(),
        };
        let item = match (is_needed, is_one_format) {
            (true, _) => Item::Loss,
            (false, true) => Item::Metric,
            (false, false) => Item::MetricOfOtherTool,
        };
        coverage.add_lone_name(side, item, &series.name);
        let mut points = series.latest().filter(|point| options.steps.contains(point.step));
        if let Some(point) = points.find(|point| series.kind == Kind::Result && breaks_down(series, point)) {
            gaps.push(Gap::NonFiniteOnlyIn { side, metric: series.name.clone(), step: point.step });
        }
    }
    // Steps without the training loss say too little, whatever else agrees in them.
    if options.metrics.is_empty() && pairs.iter().any(is_training_loss) {
        for pair in &mut pairs {
            pair.is_subject &= is_training_loss(pair);
        }
    }
    pairs.sort_by_key(|pair| (pair.sides[0].kind != Kind::Result, !is_training_loss(pair)));

    if !pairs.iter().any(|pair| pair.is_subject) {
        gaps.insert(0, no_common_metric(logs));
    }
    gaps.extend((!costs.is_empty()).then_some(Gap::Costs(costs)));
    Ok(Pairing { pairs, gaps })
}

/// Under a loss scaler, a gradient norm is infinite now and then, and recovers.
pub fn breaks_down(series: &Series, point: &Point) -> bool {
    let recovers = || series.points.last().is_some_and(|last| last.value.is_finite());
    !point.value.is_finite() && (names::is_loss(&series.name) || !recovers())
}

/// Also returns, for each of the reference's metrics, whether `--metric` has named it.
fn find_partners(reference: &Scalars, run: &Scalars, options: &Options) -> Result<(Partners, Vec<bool>)> {
    let mut partners = Partners {
        of_reference: vec![None; reference.series.len()],
        is_taken: vec![false; run.series.len()],
    };
    for pair in &options.metrics {
        let (old, new) = (find(reference, &pair.reference)?, find(run, &pair.run)?);
        partners.join(old, new);
        ensure!(
            partners.of_reference[old] == Some(new),
            CompareError::MetricPairedTwice { reference: pair.reference.clone(), run: pair.run.clone() }
        );
    }
    let asked_for: Vec<_> = partners.of_reference.iter().map(Option::is_some).collect();
    partners.join_by(reference, run, str::to_owned);
    partners.join_by(reference, run, names::normal);
    if let Some((old, new)) = reference.loss().zip(run.loss()) {
        partners.join(old, new);
    }
    partners.join_by(reference, run, |name| names::normal(name).replace("learningrate", "lr"));
    let only_rate = |log: &Scalars| {
        let mut rates =
            (0..log.series.len()).filter(|&index| names::is_learning_rate(&log.series[index].name));
        rates.next().filter(|_| rates.next().is_none())
    };
    if let Some((old, new)) = only_rate(reference).zip(only_rate(run)) {
        partners.join(old, new);
    }
    Ok((partners, asked_for))
}

fn require_whole_name(log: &Scalars, series: &Series) -> Result<(), CompareError> {
    let Some(line) = series.damaged_on_line else { return Ok(()) };
    Err(CompareError::DamagedName {
        log: log.name.clone(),
        metric: series.name.clone(),
        source: NotUtf8 { line },
    })
}

fn no_common_metric(logs: [&Scalars; 2]) -> Gap {
    let names: [Vec<_>; 2] = logs.map(|log| {
        let results = log.series.iter().filter(|series| series.kind == Kind::Result);
        results.map(|series| series.name.clone()).collect()
    });
    Gap::NoCommonMetric {
        needs_superbench_flag: logs[0].format == Format::Superbench && names[0].is_empty(),
        names,
    }
}

fn find(log: &Scalars, name: &str) -> Result<usize> {
    let names = || log.series.iter().map(|series| series.name.as_str());
    let found = names()
        .position(|known| known == name)
        .or_else(|| names().position(|known| names::normal(known) == names::normal(name)));
    found.with_context(|| CompareError::UnknownMetric {
        log: log.name.clone(),
        metric: name.into(),
        suggestion: Suggestion::new(name, names()),
    })
}

struct Partners {
    of_reference: Vec<Option<usize>>,
    is_taken: Vec<bool>,
}

impl Partners {
    fn join(&mut self, reference: usize, run: usize) {
        if self.of_reference[reference].is_none() && !self.is_taken[run] {
            (self.of_reference[reference], self.is_taken[run]) = (Some(run), true);
        }
    }

    fn join_by(&mut self, reference: &Scalars, run: &Scalars, key: fn(&str) -> String) {
        let free = run.series.iter().enumerate().filter(|&(index, _)| !self.is_taken[index]);
        let by_key: HashMap<_, _> = free.map(|(index, series)| (key(&series.name), index)).collect();
        for (index, series) in reference.series.iter().enumerate() {
            if let Some(&partner) = by_key.get(&key(&series.name)) {
                self.join(index, partner);
            }
        }
    }
}

//! Decides which metric of one log is which of the other.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use crate::compare::Options;
use crate::log::import::{Format, Kind, Scalars, Series, names};
use crate::text::{listing, suggestion};

pub struct Pairing<'a> {
    /// In the reference's order, but with the loss first unless that order is one of execution.
    pub pairs: Vec<[&'a Series; 2]>,
    pub not_compared: Vec<String>,
    /// Why the comparison cannot pass.
    pub gap: Option<String>,
}

pub fn pair<'a>(reference: &'a Scalars, run: &'a Scalars, options: &Options) -> Result<Pairing<'a>> {
    let mut partners = Partners {
        of_reference: vec![None; reference.series.len()],
        is_taken: vec![false; run.series.len()],
    };
    for pair in &options.metrics {
        let (old, new) = (find(reference, &pair.reference)?, find(run, &pair.run)?);
        partners.join(old, new);
        ensure!(
            partners.of_reference[old] == Some(new),
            "--metric pairs {} or {} twice; give each metric one partner",
            pair.reference,
            pair.run
        );
    }
    let asked_for: Vec<_> = partners.of_reference.iter().map(Option::is_some).collect();
    partners.join_by(reference, run, str::to_owned);
    partners.join_by(reference, run, names::normal);
    let is_one_format = reference.format == run.format;
    if let Some((old, new)) = reference.loss().zip(run.loss()) {
        partners.join(old, new);
    }

    let is_ignored = |series: &Series| options.ignore.iter().any(|pattern| pattern.matches(&series.name));
    let (mut pairs, mut costs, mut missing) = (Vec::new(), Vec::new(), Vec::new());
    let mut has_subject = false;
    for ((old, partner), is_asked_for) in reference.series.iter().zip(&partners.of_reference).zip(asked_for) {
        match partner.map(|partner| &run.series[partner]) {
            new if is_ignored(old) || new.is_some_and(is_ignored) => {}
            _ if old.kind == Kind::Cost && !is_asked_for => costs.push(old.name.as_str()),
            Some(new) => {
                has_subject |= is_asked_for || old.kind == Kind::Result;
                pairs.push([old, new]);
            }
            None => missing.push(old.name.as_str()),
        }
    }
    let unpaired =
        run.series.iter().zip(&partners.is_taken).filter(|(series, taken)| !**taken && !is_ignored(series));
    let (more_costs, extra): (Vec<_>, Vec<_>) =
        unpaired.map(|(series, _)| series).partition(|series| series.kind == Kind::Cost);
    costs.extend(more_costs.iter().map(|series| series.name.as_str()));
    let extra: Vec<_> = extra.iter().map(|series| series.name.as_str()).collect();
    let loss = reference.loss().map(|loss| &reference.series[loss].name);
    pairs.sort_by_key(|[old, _]| (old.kind != Kind::Result, Some(&old.name) != loss));

    let line = |names: &[&str], remark: &str| {
        (!names.is_empty()).then(|| format!("{}: {remark}", listing(names.to_vec())))
    };
    let lines = [
        line(&costs, "timings and memory figures, unless --metric names them"),
        line(&missing, "only in the reference"),
        line(&extra, "only in the run"),
    ];
    let ignored = options.ignored(|_, pattern| {
        reference.series.iter().chain(&run.series).any(|series| pattern.matches(&series.name))
    });
    let gap = if !has_subject {
        Some(no_common_result(reference, run))
    } else {
        (is_one_format && !missing.is_empty()).then(|| {
            format!(
                "the run lacks metrics that the reference has ({}); pair them with --metric A=B, or leave them out with --ignore",
                listing(missing)
            )
        })
    };
    Ok(Pairing { pairs, not_compared: ignored.chain(lines.into_iter().flatten()).collect(), gap })
}

fn no_common_result(reference: &Scalars, run: &Scalars) -> String {
    let [old, new] = [reference, run].map(|log| {
        let results = log.series.iter().filter(|series| series.kind == Kind::Result);
        Some(listing(results.map(|series| series.name.as_str()).collect())).filter(|names| !names.is_empty())
    });
    let remedy = match reference.format {
        Format::Superbench if old.is_none() => "run SuperBench with --enable_determinism",
        _ => "pair two with --metric A=B",
    };
    let [old, new] = [old, new].map(|names| names.unwrap_or("none".into()));
    format!(
        "nothing was compared: no metric that training computed is left in common \
         (the reference has {old}, the run {new}); {remedy}"
    )
}

fn find(log: &Scalars, name: &str) -> Result<usize> {
    let names = || log.series.iter().map(|series| series.name.as_str());
    let found = names()
        .position(|known| known == name)
        .or_else(|| names().position(|known| names::normal(known) == names::normal(name)));
    found.with_context(|| {
        format!(
            "--metric: {} has no {name} (samerun show lists its metrics){}",
            log.name,
            suggestion(name, names())
        )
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
            by_key.get(&key(&series.name)).into_iter().for_each(|&partner| self.join(index, partner));
        }
    }
}

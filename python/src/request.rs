//! What Python asks for, as JSON, turned into the library's own types.

use anyhow::{Context, Result, ensure};
use samerun::compare::{MetricPair, Options, Tolerance};
use samerun::launch::Hello;
use samerun::log::import::Hints;
use samerun::log::{Code, Header, ParameterGroup, Settings};
use samerun::record::precision::Arithmetic;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Comparing {
    allow_rounding: bool,
    #[serde(default)]
    allow_drift: bool,
    steps: Option<String>,
    ignore: Vec<String>,
    keep_going: bool,
    rtol: Option<f64>,
    atol: Option<f64>,
    #[serde(default)]
    metrics: Vec<(String, String)>,
    #[serde(default)]
    rename: Vec<(String, String)>,
    step_from: Option<String>,
}

impl Comparing {
    pub fn parse(json: &str) -> Result<Options> {
        let Self {
            allow_rounding,
            allow_drift,
            steps,
            ignore,
            keep_going,
            rtol,
            atol,
            metrics,
            rename,
            step_from,
        } = serde_json::from_str(json)?;
        let allow_rounding = allow_rounding || allow_drift;
        ensure!(rtol.into_iter().chain(atol).all(|limit| limit >= 0.0), "rtol and atol must be at least 0");
        ensure!(
            !allow_rounding || rtol.or(atol).is_none(),
            "give allow_rounding, or rtol and atol, but not both"
        );
        Ok(Options {
            steps: steps
                .map(|steps| steps.parse())
                .transpose()
                .context("steps is not a range")?
                .unwrap_or_default(),
            ignore: ignore.iter().map(|pattern| pattern.parse()).collect::<Result<_>>()?,
            allow_rounding,
            allow_drift,
            keep_going,
            tolerance: Tolerance::new(rtol, atol),
            hints: Hints { step_from: step_from.map(Into::into), wants_costs: !metrics.is_empty() },
            metrics: metrics.into_iter().map(|(reference, run)| MetricPair { reference, run }).collect(),
            renames: rename.iter().map(|(old, new)| format!("{old}={new}").parse()).collect::<Result<_>>()?,
            trace: true,
            ..Options::default()
        })
    }
}

/// What only the script's process knows about its run.
#[derive(Deserialize)]
pub struct Process {
    #[serde(flatten)]
    hello: Hello,
    run: Option<String>,
    rank: u32,
    world_size: u32,
    shard: Option<String>,
    layout: Option<String>,
    stage: Option<String>,
    parameter_groups: Vec<ParameterGroup>,
    repeatable: bool,
    has_discrete_choices: bool,
    has_routers: bool,
    recurrent: bool,
    compiled: bool,
    arithmetic: Arithmetic,
    config: Settings,
    environment: Settings,
    code: Code,
}

impl Process {
    pub fn parse(json: &str) -> Result<(Header, Hello)> {
        let Self {
            hello,
            run,
            rank,
            world_size,
            shard,
            layout,
            stage,
            parameter_groups,
            repeatable,
            has_discrete_choices,
            has_routers,
            recurrent,
            compiled,
            arithmetic,
            config,
            mut environment,
            code,
        } = serde_json::from_str(json)?;
        environment.extend(samerun::machine::describe());
        let compute_dtype = arithmetic.compute_dtype(&environment).into();
        environment.insert("compute_dtype".into(), compute_dtype);
        let header = Header {
            run,
            rank,
            world_size,
            shard,
            layout,
            stage,
            parameter_groups,
            repeatable,
            has_discrete_choices,
            has_routers,
            recurrent,
            compiled,
            code,
            ..Header::new("record", config, environment)
        };
        Ok((header, hello))
    }
}

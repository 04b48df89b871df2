//! `samerun check`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::checkpoint::Checkpoint;
use crate::compare::{Findings, check_replicas, merge};
use crate::health::{Guards, NumberFormat, check_checkpoint, check_log, check_range, check_scalars};
use crate::log::import::Scalars;
use crate::log::{Log, Reader, ranks};
use crate::report::{NextCommand, Report};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun check run.jsonl
  samerun check run.jsonl --range fp8-e4m3
  samerun check trainer_state.json
  samerun check model.safetensors")]
pub struct Arguments {
    /// A log (ours, rank 0's for a distributed run, or another tool's), a checkpoint, or a folder of weights
    file: PathBuf,
    /// Say instead which tensors would overflow or vanish in fp16, fp8-e4m3, fp8-e5m2 or fixed:TOTAL:FRACTION
    #[arg(long, value_name = "FORMAT")]
    range: Option<NumberFormat>,
    #[arg(from_global)]
    html: Option<PathBuf>,
    #[command(flatten)]
    guards: Guards,
}

pub fn run(Arguments { file, range, html, guards }: &Arguments) -> Result<Report> {
    if Checkpoint::is_one(file) {
        ensure!(
            range.is_none(),
            "--range needs a log, which has the activations and gradients that a checkpoint lacks"
        );
        return Ok(Report {
            findings: Some(check_checkpoint(&Checkpoint::open(file)?)?),
            ..Report::default()
        });
    }
    let log = match Log::open(file)? {
        Log::Own(log) => *log,
        Log::Foreign(nodes) => {
            ensure!(range.is_none(), "--range needs a samerun log, which has the size of every tensor");
            return Ok(Report {
                findings: Some(check_nodes(&nodes, *guards, html.is_some())),
                ..Report::default()
            });
        }
    };
    let check = |log| check_log(log, *guards, html.is_some());
    if let Some(format) = range {
        let (findings, range) = check_range(log, format);
        return Ok(Report { findings: Some(findings), range: Some(range), ..Report::default() });
    }
    let rank = log.header().rank;
    let is_set = rank == 0;
    let mut findings = if is_set { check_set(file, log, check)? } else { check(log) };
    if !is_set {
        findings
            .not_compared
            .push(format!("all ranks but {rank}: name the log of rank 0 to check the whole set"));
    }
    let next = findings.first.as_ref().map(|first| {
        let log = if is_set { ranks::path(file, first.rank) } else { file.clone() };
        NextCommand {
            purpose: "look at that step",
            command: format!("samerun show {} --step {}", super::advice::quoted(log), first.step),
        }
    });
    Ok(Report { findings: Some(findings), next, ..Report::default() })
}

fn check_nodes(nodes: &[Scalars], guards: Guards, is_traced: bool) -> Findings {
    let check = |node: &Scalars| {
        let mut findings = check_scalars(node, guards, is_traced);
        findings.name_node(node.host.as_deref().filter(|_| nodes.len() > 1));
        findings
    };
    merge(nodes.iter().map(check).collect())
}

/// Each rank by itself, and then the replicas against each other.
fn check_set(set: &Path, first: Reader, check: impl Fn(Reader) -> Findings) -> Result<Findings> {
    let world_size = first.header().world_size;
    let mut all = vec![check(first)];
    for rank in 1..world_size {
        all.push(check(ranks::open(set, rank, world_size)?));
    }
    match check_replicas(set, world_size)? {
        Some(replicas) => all.push(replicas),
        None if world_size > 1 => {
            all[0].not_compared.push("replicas: no two ranks hold the same shard".into())
        }
        None => {}
    }
    Ok(merge(all))
}

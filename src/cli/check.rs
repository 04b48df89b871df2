//! `samerun check`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::checkpoint::Checkpoint;
use crate::compare::{Findings, check_replicas, merge};
use crate::health::{Guards, NumberFormat, check_checkpoint, check_log, check_range};
use crate::log::{Reader, ranks};
use crate::report::{NextCommand, Report};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun check run.jsonl
  samerun check run.jsonl --range fp8-e4m3
  samerun check model.safetensors")]
pub struct Arguments {
    /// A log (rank 0's for a distributed run), a checkpoint, or a folder of weights
    file: PathBuf,
    /// Say instead which tensors would overflow or vanish in fp16, fp8-e4m3, fp8-e5m2 or fixed:TOTAL:FRACTION
    #[arg(long, value_name = "FORMAT")]
    range: Option<NumberFormat>,
    #[command(flatten)]
    guards: Guards,
}

pub fn run(Arguments { file, range, guards }: &Arguments) -> Result<Report> {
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
    let log = Reader::open(file)?;
    if let Some(format) = range {
        let (findings, range) = check_range(log, format);
        return Ok(Report { findings: Some(findings), range: Some(range), ..Report::default() });
    }
    let rank = log.header().rank;
    let is_set = rank == 0;
    let mut findings = if is_set { check_set(file, log, *guards)? } else { check_log(log, *guards) };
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

/// Each rank by itself, and then the replicas against each other.
fn check_set(set: &Path, first: Reader, guards: Guards) -> Result<Findings> {
    let world_size = first.header().world_size;
    let mut all = vec![check_log(first, guards)];
    for rank in 1..world_size {
        all.push(check_log(ranks::open(set, rank, world_size)?, guards));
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

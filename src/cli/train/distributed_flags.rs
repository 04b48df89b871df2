//! SuperBench's flags for data parallelism, and the launcher's variables that it needs.

use anyhow::{Context, Result, ensure};

use crate::cli::invocation::Invocation;
use crate::cli::launcher::Task;
use crate::train::{Backend, Config, Ddp, DeviceName, Seat};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Implementation {
    Ddp,
}

#[derive(clap::Args)]
#[command(next_help_heading = "As in SuperBench")]
pub struct DistributedFlags {
    /// Train one model on all ranks of torchrun, each with --batch-size samples of its own
    #[arg(long, value_name = "IMPL")]
    distributed_impl: Option<Implementation>,
    /// What carries the gradients [default: gloo on a CPU, nccl on a GPU]
    #[arg(long, value_name = "BACKEND")]
    distributed_backend: Option<Backend>,
}

impl DistributedFlags {
    pub fn asks_for_ddp(&self) -> bool {
        self.distributed_impl.is_some()
    }

    /// Returns this process's seat, if the flags or the earlier run from which `config` comes ask for DDP.
    pub fn apply(
        &self,
        config: &mut Config,
        has_earlier_run: bool,
        typed: &Invocation,
    ) -> Result<Option<Seat>> {
        let earlier = config.ddp;
        if !self.asks_for_ddp() && earlier.is_none() {
            ensure!(self.distributed_backend.is_none(), "--distributed-backend needs --distributed-impl ddp");
            return Ok(None);
        }
        let earlier_ranks = earlier.map_or(1, |ddp| ddp.ranks);
        let Task { rank, count, .. } = Task::of_launcher().with_context(|| {
            format!(
                "DDP needs a launcher; start this with: torchrun --nproc-per-node {} --no-python samerun train …",
                earlier.map_or("N".into(), |ddp| ddp.ranks.to_string())
            )
        })?;
        ensure!(rank < count, "there is no rank {rank} among {count}; check RANK and WORLD_SIZE");
        ensure!(
            !has_earlier_run || count == earlier_ranks || typed.has("batch-size"),
            "the earlier run took {} samples a step, and this one would take {} on each of {count} ranks; start as \
             many ranks as it had ({earlier_ranks}), or share its samples out with --batch-size",
            u64::from(earlier_ranks) * u64::from(config.batch_size.get()),
            config.batch_size
        );
        let is_on_cpu = config.device == DeviceName::CPU;
        let usual = if is_on_cpu { Backend::Gloo } else { Backend::Nccl };
        let backend = self.distributed_backend.or(earlier.map(|ddp| ddp.backend)).unwrap_or(usual);
        ensure!(
            !is_on_cpu || backend == Backend::Gloo,
            "NCCL needs GPUs, and this run is on the CPU; pass --device cuda, or --distributed-backend gloo"
        );
        config.ddp = Some(Ddp { backend, ranks: count });

        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let port = variable("MASTER_PORT").and_then(|port| port.parse().ok()).filter(|&port| port > 0);
        let (host, port) = variable("MASTER_ADDR").zip(port).context(
            "the ranks cannot find each other; use torchrun, or set MASTER_ADDR and MASTER_PORT to the address of rank 0 \
             and a free port",
        )?;
        let launcher_has_store = variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|flag| flag == "True");
        let attempt = variable("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
        Ok(Some(Seat { rank, count, host, port, serves_store: rank == 0 && !launcher_has_store, attempt }))
    }
}

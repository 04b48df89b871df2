"""Two ranks under one of torch's own tools, which the argument names."""

import os
import sys

import small
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel


def zero_redundancy(model, rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    parallel = DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(small.groups(model), torch.optim.AdamW)
    for x in small.batches(model.head.weight, rank):
        optimizer.zero_grad()
        F.mse_loss(parallel(x), x).backward()
        optimizer.step()


def sharded_scaler(model, rank):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    parallel, scaler = DistributedDataParallel(model), ShardedGradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    for step, x in enumerate(small.batches(model.head.weight, rank), start=1):
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(parallel(x), x)).backward()
        if step == 2:
            model.head.bias.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()


def pipeline(rank, name):
    from torch.distributed import pipelining

    own = [small.network() for _ in range(2 if "Interleaved" in name else 1)]
    stages = [
        pipelining.PipelineStage(part, rank + 2 * index, 2 * len(own), torch.device("cpu"))
        for index, part in enumerate(own)
    ]
    schedule = getattr(pipelining, name)(stages if len(stages) > 1 else stages[0], 4, F.mse_loss)
    optimizers = [torch.optim.AdamW(part.parameters()) for part in own]
    for x in small.batches(own[-1].head.weight):
        schedule.step(x) if rank == 0 else schedule.step(target=x)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def spawned(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    zero_redundancy(small.network(), rank)


if __name__ == "__main__":
    kind = sys.argv[1]
    if kind == "spawn":
        torch.multiprocessing.spawn(spawned, (os.path.abspath(f"store{os.getpid()}"),), 2)
    else:
        dist.init_process_group("gloo")
        if kind.startswith("Schedule"):
            pipeline(dist.get_rank(), kind)
        else:
            globals()[kind](small.network(), dist.get_rank())
        dist.destroy_process_group()

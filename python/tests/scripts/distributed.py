"""DDP or FSDP2 on gloo. FAULT=gradient or FAULT=parameter strikes rank 1 at step 3."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
weight = lambda: next(model.parameters())  # noqa: E731
if sys.argv[1] == "fsdp":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + dist.get_rank())


def strike(kind, step, tensor):
    if (kind, step, dist.get_rank()) == (os.environ.get("FAULT"), 3, 1):
        getattr(tensor, "_local_tensor", tensor).detach().view(torch.int32)[1, 2] ^= 1 << 20


for step in range(1, 6):
    optimizer.zero_grad()
    model(torch.randn(8, 6)).square().mean().backward()
    strike("gradient", step, weight().grad)
    strike("parameter", step, weight())
    optimizer.step()
dist.destroy_process_group()

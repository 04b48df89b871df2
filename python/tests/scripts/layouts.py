"""One small transformer in each of several layouts: layouts.py LAYOUT[:BUG] ...

With several, each is recorded into a log of that name, which spares starting the ranks again.
"""

import os
import sys

import samerun
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

VOCABULARY, WIDTH, HEAD = 21, 32, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (
            each(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def split_heads(model, mesh):
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    for block in model.blocks:
        parallelize_module(block, mesh, plan | {"out": RowwiseParallel(), "down": RowwiseParallel()})


def deepspeed_engine(model, optimizer):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": 2, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(layout, bug=""):
    torch.manual_seed(0)
    model = forward = Transformer()
    share, shares = (dist.get_rank(), dist.get_world_size()) if layout in ("ddp", "fsdp", "zero") else (0, 1)
    if layout == "ddp":
        forward = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (shares,)))
    elif layout == "tensor":
        split_heads(model, dist.init_device_mesh("cpu", (2,)))
    elif layout == "mesh":
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        split_heads(model, mesh["tensor"])
        fully_shard(model, mesh=mesh["data"])
        share, shares = mesh["data"].get_local_rank(), 2
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    if bug == "wrapped":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3, foreach=False)
    if bug == "decay" and share == 1:
        optimizer.param_groups[0]["weight_decay"] = 0.0
    if layout == "zero":
        forward = deepspeed_engine(model, optimizer)

    is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1

    def strike(*_):
        weight = model.blocks[1].down.weight
        if bug == "gradient" and step == 4 and layout != "zero":
            weight.grad.mul_(1.1)
        if bug == "unreduced" and step == 4 and is_last:
            model.head.weight.grad.mul_(1.1)
        if bug == "flip" and step == 4 and is_last:
            weight.grad.to_local().view(torch.int32)[1, 2] ^= 1 << 30

    if layout == "zero":
        model.blocks[1].down.weight.register_hook(
            lambda own: own * (1.1 if bug == "gradient" and step == 4 else 1)
        )
    for step in range(1, 7):
        tokens = torch.randint(VOCABULARY, (8, 12), generator=torch.Generator().manual_seed(step))
        tokens = tokens[0 if bug == "data" and step == 4 else share :: shares]
        loss = F.cross_entropy(forward(tokens).transpose(1, 2), tokens.roll(1, 1))
        loss = loss * shares if bug == "summed" else loss
        forward.backward(loss) if layout == "zero" else loss.backward()
        strike()
        forward.step() if layout == "zero" else optimizer.step()
        optimizer.zero_grad()
    if bug == "final" and is_last:
        model.head.weight.data.zero_()


torch.set_num_threads(1)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
for name in sys.argv[1:]:
    if len(sys.argv) == 2:
        train(*name.split(":"))
    else:
        with samerun.record(name):
            train(*name.split(":"))
if dist.is_initialized():
    dist.destroy_process_group()

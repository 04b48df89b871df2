"""A small transformer in which one computation can go wrong: guarded.py STEPS [OPTION ...]"""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def flip(tensor, index=3, mask=1):
    words = tensor.data.view(WORDS[tensor.element_size()])
    words[torch.unravel_index(torch.tensor(index % tensor.numel()), tensor.shape)] ^= mask


class Fault:
    """Goes off once, in the `call`-th computation of `step`."""

    def __init__(self, step=None, call=0, index=3, mask=1):
        self.step, self.call, self.index, self.mask = step, call, index, mask
        self.calls = None

    def begin(self, step):
        self.calls = 0 if step == self.step else None

    def strike(self, tensor):
        if self.calls is not None:
            self.calls += 1
            if self.calls - 1 == self.call:
                flip(tensor, self.index, self.mask)
        return tensor


fault = Fault()


@torch.library.custom_op("guarded::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return fault.strike(x / 2)


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda _, gradient: halve(gradient))


class Halve(nn.Module):
    def forward(self, x):
        return halve(x)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.halve, self.drop, self.out = Halve(), nn.Dropout(0.1), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)
        return x + self.out(self.drop(F.gelu(self.halve(mixed))))


class Model(nn.Module):
    def __init__(self, options, width=16):
        super().__init__()
        self.options, self.embed = options, nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(width, 11)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            if self.options & {"checkpoint", "reentrant"}:
                keeps = "forgetful" not in self.options
                x = checkpoint(block, x, use_reentrant="reentrant" in self.options, preserve_rng_state=keeps)
            else:
                x = block(x)
        return self.head(self.norm(x))


def train(steps, *options, planted=None, after_backward=None, after_step=None, seed=0):
    """Returns a hash of the weights, the buffers and the generator."""
    global fault
    fault, options = planted or Fault(), set(options)
    torch.manual_seed(seed)
    model = forward = Model(options)
    if "ddp" in options:
        forward = nn.parallel.DistributedDataParallel(model)
    elif "fsdp" in options:
        from torch.distributed.fsdp import fully_shard

        whole = set(model.head.parameters()) if "unreduced" in options else None
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)), ignored_params=whole)
    elif "compiled" in options:
        forward = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in options)
    data = torch.Generator().manual_seed(seed + (dist.get_rank() if dist.is_initialized() else 0))
    for step in range(1, steps + 1):
        fault.begin(step)
        tokens = torch.randint(11, (4, 8), generator=data)
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in options):
            loss = F.cross_entropy(forward(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())
        optimizer.zero_grad()
        loss.backward()
        if after_backward:
            after_backward(step, model)
        if "unreduced" not in options:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if after_step:
            after_step(step, model)
    state = [getattr(each, "_local_tensor", each) for each in model.state_dict().values()]
    return hashlib.sha256(
        b"".join(each.numpy().tobytes() for each in [*state, torch.get_rng_state()])
    ).hexdigest()


def drift(step, model):
    if step == 4 and dist.get_rank() == 1:
        flip(model.head.weight, mask=1 << 8)


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    is_struck = "fault" in sys.argv and int(os.environ.get("RANK", 1)) == 1
    hashed = train(
        int(sys.argv[1]),
        *sys.argv[2:],
        planted=Fault(4, mask=1 << 22) if is_struck else None,
        after_backward=drift if "drift" in sys.argv else None,
    )
    print(f"weights {hashed}", file=sys.stderr)
    if "RANK" in os.environ:
        dist.destroy_process_group()

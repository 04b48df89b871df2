"""Trains a Hugging Face GPT-2, one step for each request: SOCKET WATCHER LAYERS WIDTH LENGTH [RANK].

With a RANK, the model is frozen, and adapters of that rank train beside its attention.
"""

from __future__ import annotations

import hashlib
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._debug_mode import DebugMode
from transformers import GPT2Config, GPT2LMHeadModel

address, watcher = sys.argv[1:3]
layers, width, length, *rank = map(int, sys.argv[3:])
torch.manual_seed(0)
torch.set_num_threads(1)
shape: dict[str, Any] = {
    "vocab_size": 256,
    "n_positions": 256,
    "n_embd": width,
    "n_layer": layers,
    "n_head": width // 64,
}
config = GPT2Config(**shape, bos_token_id=0, eos_token_id=0, use_cache=False)
if watcher == "strict":
    # As `samerun train` runs it.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    config._attn_implementation = "eager"
model = GPT2LMHeadModel(config).train()
model.loss_type = "ForCausalLM"


class Adapted(torch.nn.Module):
    def __init__(self, base: torch.nn.Module) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = torch.nn.Linear(width, rank[0]), torch.nn.Linear(rank[0], 3 * width)

    def forward(self, x: torch.Tensor) -> Any:
        return self.base(x) + self.up(self.down(x))


if rank:
    blocks: Any = model.requires_grad_(False).transformer.h
    for block in blocks:
        block.attn.c_attn = Adapted(block.attn.c_attn)
optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
if watcher == "samerun-without-frozen":
    from samerun.recording.untrained import Untrained

    setattr(Untrained, "_frozen", lambda *_: ())  # noqa: B010


def sha256(tensor: torch.Tensor) -> object:
    return hashlib.sha256(tensor.detach().contiguous().numpy().data).digest()


def hash_and_statistics(tensor: torch.Tensor) -> object:
    values = tensor.detach()
    return [
        each.item() for each in (torch.hash_tensor(values), values.mean(), values.norm(), *values.aminmax())
    ]


def watch(read: Callable[[torch.Tensor], object]) -> None:
    """The outputs of leaf modules, gradients and parameters: less than samerun reads."""

    def on_output(_module: object, _inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            read(output)

    def on_step(*_: object) -> None:
        for parameter in model.parameters():
            read(parameter)
            read(parameter if parameter.grad is None else parameter.grad)

    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(on_output)
    optimizer.register_step_post_hook(on_step)


def contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    return (
        (DebugMode(), DebugMode.log_tensor_hashes()) if watcher == "debug" else (nullcontext(), nullcontext())
    )


if read := {"sha256": sha256, "statistics": hash_and_statistics}.get(watcher):
    watch(read)
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(address)
    while connection.recv(1):
        # The process's CPU time, so that work in another thread counts too.
        started = time.process_time()
        mode, hashes = contexts()
        with mode, hashes:
            ids = torch.randint(256, (8, length))
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        connection.sendall(struct.pack("d", time.process_time() - started))

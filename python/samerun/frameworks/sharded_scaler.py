"""FSDP's `ShardedGradScaler` scales the loss without calling its base class."""

from __future__ import annotations

from ._framework import Framework


class ShardedScaler(Framework):
    module = "torch.distributed.fsdp.sharded_grad_scaler"
    scalings = (f"{module}:ShardedGradScaler.scale",)

"""torch's distributed checkpoints step a fresh optimizer with zeros, to learn the shapes of its state."""

from __future__ import annotations

from ._framework import Framework


class Checkpointing(Framework):
    module = "torch.distributed.checkpoint.state_dict"
    warm_ups = ("_init_optim_state",)

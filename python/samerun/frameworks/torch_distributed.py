"""The parts of `torch.distributed` that step or scale in ways of their own."""

import sys

from torch import Tensor

from .. import torch_compat
from ..support import stack
from .framework import Framework


class Checkpointing(Framework):
    """It steps a fresh optimizer with zeros, to learn the shapes of its state."""

    module = "torch.distributed.checkpoint.state_dict"
    warm_ups = (torch_compat.OPTIMIZER_WARM_UP,)


class Pipelining(Framework):
    """Its schedules give each rank other stages, and the zero-bubble ones split backward in two."""

    module = "torch.distributed.pipelining.stage"
    input_backwards = (f"{module}:stage_backward_input",)
    detaches_activations = True

    def shard(self, parameters: list[Tensor]) -> object:
        return self.stage()

    def stage(self) -> object:
        stages = stack.alive(getattr(sys.modules[self.module], torch_compat.PIPELINE_STAGE))
        return sorted({each.stage_index for each in stages}) or None


class ShardedScaler(Framework):
    """FSDP's scaler scales the loss without calling its base class."""

    module = "torch.distributed.fsdp.sharded_grad_scaler"
    scalings = (f"{module}:ShardedGradScaler.scale",)

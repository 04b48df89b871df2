"""torch's pipeline schedules give each rank other stages, and the zero-bubble ones split backward in two."""

from __future__ import annotations

import gc
import sys

from torch import Tensor

from ._framework import Framework


class Pipelining(Framework):
    module = "torch.distributed.pipelining.stage"
    input_backwards = (f"{module}:stage_backward_input",)
    detaches_activations = True

    def shard(self, parameters: list[Tensor]) -> object:
        return self.stage()

    def stage(self) -> object:
        stage = sys.modules[self.module]._PipelineStageBase
        return sorted({each.stage_index for each in gc.get_objects() if stage in type(each).__mro__}) or None

"""Megatron Core chains its own optimizers around torch's, and splits a model over several kinds of rank."""

import itertools
import sys
from typing import Any, cast

from torch import Tensor

from ..tensors.shards import Box, of_offsets
from .framework import Framework

_OPTIMIZERS = "megatron.core.optimizer"


class Megatron(Framework):
    module = "megatron.core"
    wrappers = ("_BaseDataParallel", "DistributedDataParallel", "Float16Module")
    steps = (
        f"{_OPTIMIZERS}.optimizer:ChainedOptimizer.step",
        f"{_OPTIMIZERS}.optimizer:FP32Optimizer.step",
        f"{_OPTIMIZERS}.optimizer:MixedPrecisionOptimizer.step",
        f"{_OPTIMIZERS}.layer_wise_optimizer:LayerWiseDistributedOptimizer.step",
    )
    warm_ups = ("_init_optimizer_states_with_dummy_values",)
    detaches_activations = True

    def has_skipped(self, owner: Any, result: Any) -> bool:
        return isinstance(result, tuple) and result[0] is False

    def loss_scale(self, owner: Any) -> Tensor | float:
        scaled = (
            getattr(each, "grad_scaler", None) for each in getattr(owner, "chained_optimizers", [owner])
        )
        return next((scaler.scale for scaler in scaled if scaler is not None), 1.0)

    def counterpart(self, owner: Any, master: Tensor) -> Tensor | None:
        for each in map(vars, getattr(owner, "chained_optimizers", [owner])):
            groups = each.get("shard_fp32_from_float16_groups", ()), each.get("shard_float16_groups", ())
            for high, low in zip(*map(itertools.chain.from_iterable, groups), strict=False):
                if high is master:
                    return cast(Tensor | None, low)
        return None

    def box(self, parameter: Tensor) -> Box | None:
        """Experts are left to the comparison, since ranks hold different ones under one name."""
        marks, size = vars(parameter), _ask("get_tensor_model_parallel_world_size") or 1
        if not marks.get("tensor_model_parallel") or size == 1 or not marks.get("allreduce", True):
            return None
        dimension, shape, offsets = marks["partition_dim"], list(parameter.shape), [0] * parameter.dim()
        offsets[dimension] = shape[dimension] * (_ask("get_tensor_model_parallel_rank") or 0)
        shape[dimension] *= size
        box = of_offsets(shape, parameter.shape, offsets)._replace(
            is_copy=bool(_ask("get_data_parallel_rank"))
        )
        return box if marks.get("partition_stride", 1) == 1 else box._replace(at=None)

    def stage(self) -> object:
        is_pipelined = (_ask("get_pipeline_model_parallel_world_size") or 1) > 1
        return _ask("get_pipeline_model_parallel_rank") if is_pipelined else None

    def shard(self, parameters: list[Tensor]) -> object:
        kinds = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
        ranks = tuple(_ask(f"get_{kind}_parallel_rank") for kind in kinds)
        return None if ranks[0] is None else ranks


def _ask(function: str) -> int | None:
    """None if this version lacks the function, or the script has not set up its groups."""
    try:
        return int(getattr(sys.modules.get("megatron.core.parallel_state"), function)())
    except (AssertionError, AttributeError, RuntimeError, ValueError):
        return None

"""Megatron Core chains its own optimizers around torch's, and splits a model over several kinds of rank."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from ._framework import Framework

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

    def shard(self, parameters: list[Tensor]) -> object:
        state = sys.modules.get("megatron.core.parallel_state")
        if state is None or not state.model_parallel_is_initialized():
            return None
        kinds = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
        return tuple(getattr(state, f"get_{kind}_parallel_rank")() for kind in kinds)

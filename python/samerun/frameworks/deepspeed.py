"""DeepSpeed steps a torch optimizer once for each group, on a flat float32 partition of its parameters."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..tensors.shards import Box, whole
from .framework import Framework


class DeepSpeed(Framework):
    module = "deepspeed"
    wrappers = ("DeepSpeedEngine",)
    steps = (
        "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.step",
        "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.step",
        "deepspeed.runtime.bf16_optimizer:BF16_Optimizer.step",
        "deepspeed.runtime.fp16.fused_optimizer:FP16_Optimizer.step",
        "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer.step",
    )
    warm_ups = ("initialize_optimizer_states",)

    def has_skipped(self, owner: Any, result: Any) -> bool:
        return bool(getattr(owner, "overflow", False))

    def loss_scale(self, owner: Any) -> Tensor | float:
        scaler = getattr(owner, "loss_scaler", None) or getattr(owner, "loss_scale_config", owner)
        return getattr(scaler, "cur_scale", 1.0)

    def counterpart(self, owner: Any, master: Tensor) -> Tensor | None:
        return next((low for high, low in _pairs(owner) if high is master), None)

    def values(self, parameter: Tensor) -> Tensor:
        """ZeRO-3 empties a parameter and keeps a partition, whose padding is not initialised."""
        marks = vars(parameter)
        partition: Tensor | None = marks.get("ds_tensor")
        if partition is None:
            return parameter
        before = dist.get_rank(marks["ds_process_group"]) * partition.numel()
        return partition.detach()[: max(marks["ds_numel"] - before, 0)]

    def box(self, parameter: Tensor) -> Box | None:
        marks = vars(parameter)
        if marks.get("ds_tensor") is None:
            return None
        rank, count = dist.get_rank(marks["ds_process_group"]), marks["ds_tensor"].numel()
        return whole(marks["ds_shape"]).narrowed(rank * count, count)

    def shard(self, parameters: list[Tensor]) -> object:
        """Partitions, experts and the layers of a pipeline are a rank's own."""
        marks = ("ds_tensor", "ds_pipe_replicated", "group_name")
        return dist.get_rank() if any(mark in vars(each) for each in parameters for mark in marks) else None


def _pairs(owner: Any) -> Iterable[tuple[Tensor, Tensor | None]]:
    """Each master with its counterpart."""
    held = vars(owner)
    for masters, partitions in (
        ("single_partition_of_fp32_groups", "parallel_partitioned_bit16_groups"),
        ("fp32_groups_flat_partition", "bf16_partitioned_groups"),
    ):
        if masters in held:
            groups = zip(held[masters], held[partitions], owner.real_dp_process_group, strict=False)
            return [(master, of_ranks[dist.get_rank(group)]) for master, of_ranks, group in groups]
    for masters, flats in (
        ("fp32_partitioned_groups_flat", "fp16_partitioned_groups_flat"),
        ("fp32_groups_flat", "fp16_groups_flat"),
    ):
        if masters in held:
            return zip(held[masters], held[flats], strict=False)
    unfused = zip(held.get("fp32_groups", ()), held.get("fp16_groups", ()), strict=False)
    return [pair for group in unfused for pair in zip(*group, strict=False)]

"""FSDP1 lays a unit's parameters end to end, and gives each rank one stretch of them."""

import math
import sys
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_compat
from .._native import Placed
from ..support import stack
from ..tensors import shards
from ..tensors.shards import Box


class Stretch(NamedTuple):
    """What a rank holds of one parameter."""

    path: str | None
    """It counts from the module of the flat parameter. An original parameter has its own."""
    start: int
    length: int
    box: Box

    def name(self, name: str) -> str:
        return name if self.path is None else ".".join(filter(None, (name.rpartition(".")[0], self.path)))

    def of(self, shard: Tensor) -> Tensor | Placed:
        values = shard.detach().narrow(0, self.start, self.length)
        return (
            values.view(self.box.whole)
            if self.length == math.prod(self.box.whole)
            else self.box.around(values)
        )


def is_flat(parameter: Tensor) -> bool:
    return any(mark in vars(parameter) for mark in torch_compat.FLAT_SHARD_MARKS)


def coordinates() -> tuple[int, ...]:
    """This rank's places in the groups that share flat parameters out. Replicas have the same."""
    units = _units()
    places = {unit.rank for unit in units if unit.sharding_strategy.name != "NO_SHARD"}
    return tuple(sorted(places)) if units else (dist.get_rank(),)


def _units() -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return stack.alive(fsdp.FullyShardedDataParallel) if fsdp else []


class FlatShards:
    def __init__(self) -> None:
        self._known: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def stretches(self, parameter: Tensor) -> list[Stretch] | None:
        """`None` for any other parameter, and for one that FSDP has gathered at the moment."""
        if not is_flat(parameter):
            return None
        if parameter not in self._known:
            self._known[parameter] = None, None
            for unit in _units():
                self._learn(unit)
        shape, stretches = self._known[parameter]
        return stretches if parameter.shape == shape else None

    def _learn(self, unit: Any) -> None:
        if (layout := torch_compat.flat_layout(unit)) is None:
            return
        is_copy = layout.replicas is not None and dist.get_rank(layout.replicas) > 0
        stretches = []
        for path, shape, place, original in zip(
            layout.paths, layout.shapes, layout.places, layout.originals, strict=True
        ):
            own = []
            if place.in_shard:
                count = place.numel_in_shard
                box = (
                    shards.whole(shape).narrowed(place.intra_param_start_idx, count)._replace(is_copy=is_copy)
                )
                plain_path = ".".join(
                    part for part in path.split(".") if part not in torch_compat.WRAPPED_MODULES
                )
                own = [Stretch(plain_path, place.offset_in_shard, count, box)]
            stretches += own
            if original is not None:
                shape_now = (sum(each.length for each in own),)
                self._known[original] = shape_now, [each._replace(path=None, start=0) for each in own]
        self._known[layout.flat] = layout.shard_shape, stretches

"""Where a rank's shard lies in its whole tensor. No collective call is needed to tell."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_compat
from .._native import Part, Placed


class Box(NamedTuple):
    """The shard's elements come in runs, and run k begins at element `start + k * stride` of the whole."""

    whole: tuple[int, ...]
    at: tuple[int, int, int] | None
    """The start, the run and the stride, if they are known."""
    is_copy: bool = False
    is_term: bool = False

    def around(self, tensor: Tensor) -> Placed:
        return Placed(tensor, _native_part(self))

    def narrowed(self, start: int, count: int) -> "Box":
        """The place of `count` of the shard's elements."""
        is_one_run = self.at is not None and self.at[1] >= self.at[2]
        return self._replace(at=(self.at[0] + start, count, count) if self.at and is_one_run else None)


@functools.lru_cache(maxsize=1 << 14)
def _native_part(box: Box) -> Part:
    return Part(box.whole, box.at, box.is_copy, box.is_term)


def whole(shape: Sequence[int]) -> Box:
    return Box(tuple(shape), (0, math.prod(shape), math.prod(shape)))


def of_offsets(whole: Sequence[int], shape: Sequence[int], offsets: Sequence[int]) -> Box:
    """A shard of this `shape`, which begins at these indices."""
    steps = [math.prod(whole[dimension + 1 :]) for dimension in range(len(whole))]
    start, count = sum(map(math.prod, zip(offsets, steps, strict=True))), math.prod(shape)
    cut = [dimension for dimension in range(len(whole)) if shape[dimension] != whole[dimension]]
    if not cut or cut == [0]:
        return Box(tuple(whole), (start, count, count))
    # Only the first dimension may be cut as well, or the runs would lie at uneven distances.
    is_regular = all(dimension == 0 for dimension in cut[:-1])
    return Box(
        tuple(whole), (start, shape[cut[-1]] * steps[cut[-1]], steps[cut[-1] - 1]) if is_regular else None
    )


def of_dtensor(tensor: Any) -> Box | None:
    """None for any other tensor, and for one that each rank holds whole."""
    if not hasattr(type(tensor), "device_mesh"):
        return None
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    box = _of_placements(tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate))
    return box._replace(is_copy=True) if box and _repeats_another(mesh) else box


@functools.lru_cache(maxsize=64)
def _repeats_another(mesh: Any) -> bool:
    """Whether this is a later slice of a larger mesh. A pipeline's other stages repeat nothing."""
    root = torch_compat.root_mesh(mesh)
    own = torch.isin(root.mesh, mesh.mesh).nonzero()
    names = root.mesh_dim_names or [""] * root.ndim
    return any(
        index > 0 and not name.startswith(("pp", "pipe", "stage"))
        for name, index in zip(names, own[0].tolist(), strict=True)
    )


@functools.lru_cache(maxsize=1 << 14)
def _of_placements(
    whole: tuple[int, ...], placements: tuple[Any, ...], sizes: tuple[int, ...], coordinate: tuple[int, ...]
) -> Box | None:
    spread = [each for each in zip(placements, sizes, coordinate, strict=True) if each[1] > 1]
    if all(placement.is_replicate() for placement, _, _ in spread):
        return None
    is_copy = any(placement.is_replicate() and index > 0 for placement, _, index in spread)
    if any(placement.is_partial() for placement, _, _ in spread):
        return Box(whole, None, is_copy, is_term=True)
    shards = [each for each in spread if not each[0].is_replicate()]
    shape, offsets = list(whole), [0] * len(whole)
    # FSDP2 cuts what tensor parallelism has cut before, though its own mesh dimension comes first.
    for placement, size, index in sorted(shards, key=lambda each: getattr(each[0], "split_factor", 1) > 1):
        dimension = getattr(placement, "dim", None)
        others = (
            size
            for other, size, _ in shards
            if other is not placement and getattr(other, "dim", None) == dimension
        )
        if dimension is None or getattr(placement, "split_factor", 1) not in (1, math.prod(others)):
            return Box(whole, None, is_copy)
        chunk = -(-shape[dimension] // size)
        skipped = min(index * chunk, shape[dimension])
        offsets[dimension] += skipped
        shape[dimension] = min(chunk, shape[dimension] - skipped)
    return of_offsets(whole, shape, offsets)._replace(is_copy=is_copy)

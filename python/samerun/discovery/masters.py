"""Master weights and flat buffers: an optimizer's tensors that stand in for a model's parameters."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import frameworks
from .._native import Placed
from ..tensors import autograd_graph, shards
from ..tensors.reading import unseen
from ..tensors.shards import Box
from .models import Models
from .names import ParameterNames

# A master has more digits than its parameter, and `--calibrate` perturbs only the parameter.
_CLOSE = 0.03


class Piece(NamedTuple):
    """The elements of a master that belong to one parameter."""

    name: str
    span: slice
    shape: Sequence[int]
    """It is flat if this rank holds only a part."""
    is_copy: bool
    box: Box | None

    def of(self, flat: Tensor) -> Tensor | Placed:
        values = flat.detach().reshape(-1)[self.span].view(self.shape)
        return self.box.around(values) if self.box else values


class _Match(NamedTuple):
    own: Tensor
    """What this rank holds of a parameter."""
    span: slice
    skipped: int | None = 0
    """How many of its elements come before the span's, if that is known."""


class MasterWeights:
    def __init__(self, models: Models, names: ParameterNames) -> None:
        self._models, self._names = models, names
        self._pieces: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._loose: tuple[list[int], bool] = [], False
        """The optimizers' tensors that are in no model, and whether autograd passes one of them by."""
        self.mastered: list[Tensor] = []
        """The parameters that something may stand in for in this step."""
        self.counterpart: Callable[[Tensor], Tensor | None] | None = None
        """It is there while a framework takes its step."""

    def find_mastered(self, optimized: list[Tensor], losses: Sequence[Tensor]) -> None:
        """They require a gradient and are in no optimizer, which holds something else that gets none."""
        loose = [id(each) for each in optimized if self._models.find(each) is None]
        if optimized and not loose:
            return
        held = set(map(id, optimized))
        owned = (each for model in self._models.called for _, each in model.named_parameters())
        mastered = [each for each in owned if each.requires_grad and id(each) not in held]
        if mastered and loose != self._loose[0]:
            self._loose = loose, not set(map(id, autograd_graph.leaves(losses))).issuperset(loose)
        self.mastered = mastered if self._loose[1] or not optimized else []

    def forget(self, tensor: Tensor) -> None:
        self._pieces.pop(tensor, None)

    def end_step(self) -> None:
        self.mastered, self.counterpart = [], None

    def pieces(self, tensors: list[Tensor]) -> list[list[Piece]]:
        """For each master, in the order of its optimizer. One that fits no parameter has none."""
        if new := [each for each in tensors if each not in self._pieces]:
            with unseen():
                self._pair(new)
        return [self._pieces[each] for each in tensors]

    def _pair(self, tensors: list[Tensor]) -> None:
        values = frameworks.values(self.mastered)
        owner = {id(own): parameter for own, parameter in zip(values, self.mastered, strict=True)}
        marked = {
            id(vars(each).get("main_param")): own for each, own in zip(self.mastered, values, strict=True)
        }
        unpaired = [each for each in values if _is_plain(each)]
        for tensor in tensors:
            counterpart = self.counterpart and self.counterpart(tensor)
            matches: list[_Match] = []
            is_copy = True
            if counterpart is not None:
                matches = list(_sharing_memory(counterpart, values))
            elif (own := marked.get(id(tensor))) is not None:
                matches = [
                    _Match(own, slice(0, tensor.numel()), 0 if own.numel() == tensor.numel() else None)
                ]
            elif _is_plain(tensor):
                matches = list(_sharing_memory(tensor, values))
                is_copy = not matches
                matches = matches or _by_values(tensor.reshape(-1), unpaired) or _by_rank(tensor, values)
                paired = {id(match.own) for match in matches}
                unpaired = [each for each in unpaired if id(each) not in paired]
            self._pieces[tensor] = [self._piece(owner[id(match.own)], match, is_copy) for match in matches]

    def _piece(self, parameter: Tensor, match: _Match, is_copy: bool) -> Piece:
        own, span, skipped = match
        box, count = frameworks.box(parameter), span.stop - span.start
        is_all = count == own.numel()
        if not is_all:
            box = (box or shards.whole(own.shape)).narrowed(skipped or 0, count)._replace(is_copy=False)
            box = box._replace(at=None) if skipped is None else box
        return Piece(self._names.of(parameter), span, tuple(own.shape) if is_all else (count,), is_copy, box)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and tensor.is_contiguous() and not tensor.is_meta
    return is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _sharing_memory(flat: Tensor, values: list[Tensor]) -> Iterator[_Match]:
    for own in filter(_is_plain, values):
        if (own.dtype, own.device) == (flat.dtype, flat.device):
            offset = (own.data_ptr() - flat.data_ptr()) // flat.element_size()
            start, stop = max(offset, 0), min(offset + own.numel(), flat.numel())
            if start < stop:
                yield _Match(own, slice(start, stop), start - offset)


def _is_close(master: Tensor, own: Tensor) -> bool:
    if not (master.is_floating_point() and own.is_floating_point()):
        return False
    # The first few values rule out nearly all, without a copy of the whole.
    parts = ((master[:count], own.reshape(-1)[:count]) for count in (16, master.numel()))
    return all(torch.allclose(a.to(b).float(), b.float(), _CLOSE, 1e-7) for a, b in parts)


def _by_values(flat: Tensor, candidates: list[Tensor]) -> list[_Match]:
    """A copy of one parameter, or of several one after another. Of equal ones, the next in order counts."""
    matches: list[_Match] = []
    start = 0
    while start < flat.numel():
        fitting = (
            index
            for index, own in enumerate(candidates)
            if 0 < own.numel() <= flat.numel() - start and _is_close(flat[start : start + own.numel()], own)
        )
        if (index := next(fitting, None)) is None:
            # What is left may be padding.
            return [] if flat[start:].any() else matches
        matches.append(_Match(candidates[index], slice(start, start := start + candidates[index].numel())))
        candidates = candidates[index + 1 :] + candidates[:index]
    return matches


def _by_rank(flat: Tensor, values: list[Tensor]) -> list[_Match]:
    """A copy of this rank's equal part of all parameters, one after another."""
    if not (
        dist.is_available() and dist.is_initialized() and flat.dim() == 1 and all(map(_is_plain, values))
    ):
        return []
    matches, offset = [], -dist.get_rank() * flat.numel()
    for own in values:
        start, stop = max(offset, 0), min(offset + own.numel(), flat.numel())
        if start < stop:
            if not _is_close(flat[start:stop], own.reshape(-1)[start - offset : stop - offset]):
                return []
            matches.append(_Match(own, slice(start, stop), start - offset))
        offset += own.numel()
    return matches

"""Pairs what a checkpointed function computes in the forward pass with what it computes again in backward."""

import weakref
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import torch_compat
from .._native import Observation, Recorder
from ..support import stack
from ..tensors.containers import walk
from ..tensors.reading import is_pretend

_Storage = weakref.ref[torch.UntypedStorage]
Firsts = dict[Hashable, dict[int, tuple[Observation, "_Storage | None"]]]
"""What the forward pass has computed in each call, with the memory that held it."""
_SAVED = "saved"
_MOST_EXTRA_CALLS = 4


class Pair(NamedTuple):
    first: Observation
    second: Observation
    other_firsts: list[Observation]
    """Those of the module's next calls. A call that only the forward pass makes shifts their order."""
    module: nn.Module | None
    line: tuple[str, int] | None
    device: torch.device
    shape: torch.Size
    has_gradient: bool

    def agrees(self) -> bool:
        return any(each.same_bits(self.second) for each in (self.first, *self.other_firsts))


class Run:
    """One run of a checkpointed function. All but the first have `pairs`, to which they add."""

    def __init__(self, recorder: Recorder, firsts: Firsts, pairs: list[Pair] | None) -> None:
        self._recorder, self._firsts, self.pairs = recorder, firsts, pairs
        self._counts: Counter[Hashable] = Counter()
        self._read: dict[Hashable, tuple[Observation | None, _Storage]] = {}
        self.modules: list[nn.Module] = []
        """Those that are running, the outermost first."""

    def output(self, module: nn.Module | None, output: object) -> None:
        """That of a module, or of the whole function."""
        for name, tensor in walk("", output):
            self._take((id(module), name), self._count((id(module), name)), tensor, module)

    def saved(self, tensor: Tensor) -> None:
        """Weights are not recomputed. What has no gradient may be a kernel's scratch memory."""
        number = self._count(_SAVED)
        if tensor.grad_fn is not None and (
            torch_compat.base(tensor) is None or torch_compat.base(tensor).grad_fn is not None
        ):
            self._take(_SAVED, number, tensor, self.modules[-1] if self.modules else None)

    def _count(self, key: Hashable) -> int:
        self._counts[key] += 1
        return self._counts[key]

    def _take(self, key: Hashable, number: int, tensor: Tensor, module: nn.Module | None) -> None:
        if is_pretend(tensor):
            return
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        storage = tensor.untyped_storage() if is_plain and not tensor.is_inference() else None
        calls = self._firsts.setdefault(key, {})
        if self.pairs is None:
            if seen := self._observe(tensor, storage):
                calls[number] = seen, None if storage is None else weakref.ref(storage)
        elif number in calls:
            first, held_in = calls[number]
            was_kept = storage is not None and held_in is not None and held_in() is storage
            if not was_kept and (seen := self._observe(tensor, storage)):
                later = range(number + 1, number + 1 + _MOST_EXTRA_CALLS) if key != _SAVED else ()
                others = [calls[each][0] for each in later if each in calls]
                facts = stack.users_line(), tensor.device, tensor.shape, tensor.requires_grad
                self.pairs.append(Pair(first, seen, others, module, *facts))

    def _observe(self, tensor: Tensor, storage: torch.UntypedStorage | None) -> Observation | None:
        """One module's output is usually what the next one saves, and is read once."""
        if storage is None or not tensor.is_contiguous():
            return self._recorder.observe(tensor)
        key = (
            torch_compat.address_of_storage(storage),
            tensor.storage_offset(),
            tensor.numel(),
            tensor.dtype,
            torch_compat.version(tensor),
        )
        if key not in self._read or self._read[key][1]() is not storage:
            self._read[key] = self._recorder.observe(tensor), weakref.ref(storage)
        return self._read[key][0]

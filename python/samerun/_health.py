"""What `samerun check` needs to know of a script, beyond its tensors."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler, RandomSampler

from ._native import Recorder
from ._numbers import Later, number_later

# A smaller rise raises no alarm, so it is not worth a search of the heap.
_NOTABLE_RISE = 1.25


def alive(*types: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), types)]


def is_data_shuffled() -> bool:
    return any(getattr(sampler, "shuffle", True) for sampler in alive(RandomSampler, DistributedSampler))


class Rates:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._previous: weakref.WeakKeyDictionary[Optimizer, list[Later]] = weakref.WeakKeyDictionary()
        self._schedulers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()

    def is_scheduled_rise(self, optimizer: Optimizer) -> Callable[[], bool]:
        """Whether the learning rate has just risen to what a scheduler set, as at a warm restart.

        Call the result once the step has arrived.
        """
        given = [0 if (rate := group.get("lr")) is None else rate for group in optimizer.param_groups]
        rates, is_new = self._later(given), optimizer not in self._previous
        previous, self._previous[optimizer] = self._previous.get(optimizer, rates), rates

        def has_risen() -> bool:
            return any(rate() > _NOTABLE_RISE * old() for rate, old in zip(rates, previous, strict=False))

        # A rate in a tensor is known too late to choose by, so its schedulers are looked for at the start.
        in_tensors = any(isinstance(rate, Tensor) for rate in given)
        if not in_tensors and not has_risen():
            return lambda: False
        if is_new or not in_tensors:
            self._schedulers.update(alive(LRScheduler))
        scheduled = [self._later(getattr(scheduler, "_last_lr", [])) for scheduler in self._schedulers]
        return lambda: has_risen() and _values(rates) in map(_values, scheduled)

    def _later(self, rates: list[Any]) -> list[Later]:
        return [number_later(self._recorder, rate) for rate in rates]


def _values(rates: list[Later]) -> list[float]:
    return [float(rate()) for rate in rates]

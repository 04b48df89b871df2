"""What `samerun check` needs to know of a script, beyond its tensors."""

from __future__ import annotations

import gc
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler, RandomSampler

# A smaller rise raises no alarm, so it is not worth a search of the heap.
_NOTABLE_RISE = 1.25


def _alive(*types: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), types)]


def is_data_shuffled() -> bool:
    return any(getattr(sampler, "shuffle", True) for sampler in _alive(RandomSampler, DistributedSampler))


class Rates:
    def __init__(self) -> None:
        self._previous: WeakKeyDictionary[Optimizer, list[float]] = WeakKeyDictionary()

    def is_scheduled_rise(self, optimizer: Optimizer) -> bool:
        """Whether the learning rate has just risen to what a scheduler set, as at a warm restart."""
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        previous, self._previous[optimizer] = self._previous.get(optimizer, rates), rates
        if all(rate <= _NOTABLE_RISE * before for rate, before in zip(rates, previous, strict=False)):
            return False
        return any(
            list(map(float, getattr(scheduler, "_last_lr", ()))) == rates for scheduler in _alive(LRScheduler)
        )

"""The circumstances of a step, such as its schedulers. They can explain a difference and never are one."""

import json
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler, RandomSampler

from .. import torch_compat
from .._native import Recorder
from ..support import flags, stack
from ..tensors import random_state
from ..tensors.numbers import Later, number_later

# A smaller rise raises no alarm, so it is not worth a search of the heap.
_NOTABLE_RISE = 1.25


def is_data_shuffled() -> bool:
    return any(
        getattr(sampler, "shuffle", True)
        for sampler in (*stack.alive(RandomSampler), *stack.alive(DistributedSampler))
    )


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
            self._schedulers.update(stack.alive(LRScheduler))
        scheduled = [
            self._later(getattr(scheduler, torch_compat.LAST_RATES, [])) for scheduler in self._schedulers
        ]
        return lambda: has_risen() and _values(rates) in map(_values, scheduled)

    def _later(self, rates: list[Any]) -> list[Later]:
        return [number_later(self._recorder, rate) for rate in rates]


def _values(rates: list[Later]) -> list[float]:
    return [float(rate()) for rate in rates]


class Context:
    def __init__(self) -> None:
        self._first_flags: dict[str, Any] = {}
        self._schedulers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()

    def begin(self, optimizers: Iterable[Optimizer]) -> None:
        """Takes the optimizers of the first step, at its end."""
        self._first_flags = flags.read()
        # A scheduler leaves this mark, and is then worth a search of the heap.
        scheduled = [own for own in optimizers if any("initial_lr" in group for group in own.param_groups)]
        for scheduler in stack.alive(LRScheduler) if scheduled else ():
            held = vars(scheduler).get("optimizer")
            # Accelerate gives a scheduler its wrapper of the optimizer.
            inner = getattr(held, "__dict__", {}).get("optimizer")
            if any(own is held or own is inner for own in scheduled):
                self._schedulers.add(scheduler)

    def to_json(self) -> str:
        counts = (vars(scheduler).get("last_epoch") for scheduler in self._schedulers)
        changed = {name: now for name, now in flags.read().items() if now != self._first_flags[name]}
        schedule = sorted(count for count in counts if type(count) is int and abs(count) < 2**63)
        return json.dumps({"generators": random_state.checksums(), "schedule": schedule, "flags": changed})

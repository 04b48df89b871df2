"""The circumstances of a step, which can explain a difference and never are one."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import _environment, _generators, _health


class Context:
    def __init__(self) -> None:
        self._first_flags: dict[str, Any] = {}
        self._schedulers: weakref.WeakSet[LRScheduler] = weakref.WeakSet()

    def begin(self, optimizers: Iterable[Optimizer]) -> None:
        """Takes the optimizers of the first step, at its end."""
        self._first_flags = _environment.flags()
        # A scheduler leaves this mark, and is then worth a search of the heap.
        scheduled = [own for own in optimizers if any("initial_lr" in group for group in own.param_groups)]
        for scheduler in _health.alive(LRScheduler) if scheduled else ():
            held = vars(scheduler).get("optimizer")
            # Accelerate gives a scheduler its wrapper of the optimizer.
            inner = getattr(held, "__dict__", {}).get("optimizer")
            if any(own is held or own is inner for own in scheduled):
                self._schedulers.add(scheduler)

    def to_json(self) -> str:
        counts = (vars(scheduler).get("last_epoch") for scheduler in self._schedulers)
        changed = {name: now for name, now in _environment.flags().items() if now != self._first_flags[name]}
        schedule = sorted(count for count in counts if type(count) is int and abs(count) < 2**63)
        return json.dumps({"generators": _generators.checksums(), "schedule": schedule, "flags": changed})

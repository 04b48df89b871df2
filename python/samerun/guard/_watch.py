"""One process's guard: when it audits, and what it makes of recomputations."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import nn

from .. import _source
from .._models import Models
from .._native import Recorder
from ._audit import Audit
from ._segments import Firsts, Pair, Run
from ._tally import Tally

# A pass without gradients may choose another kernel, which stays this near even in bfloat16.
_ROUNDING = 0.02

_Place = tuple[str | None, str | None]
"""A module, and a line of the source."""


class Watch:
    def __init__(self, audit_every: int, recorder: Recorder, models: Models) -> None:
        self._audit_every, self._recorder, self._models = audit_every, recorder, models
        self._audit: Audit | None = None
        self._unrepeatable: set[str] = set()
        self._unsteady: set[_Place] = set()
        self._steady: set[_Place] = set()
        """The places whose recomputation has had the same bits in an earlier step."""
        self._suspects: dict[_Place, str] = {}
        """Those whose first recomputation, in the step before, was slightly off, with their devices."""
        self._tally = Tally()
        self._runs: list[list[Pair]] = []

    def begin_step(self, number: int) -> None:
        if self._audit_every and number % self._audit_every == 0:
            self._audit = Audit(self._tally, self._unrepeatable, self._name_of)

    def enter(self, phase: str | None) -> None:
        """Takes the phase of the operators that follow outside backward. With `None` the step is over."""
        if self._audit is not None and phase is not None:
            self._audit.phase = phase
            self._audit.start()
        elif self._audit is not None:
            self._audit.stop()
            self._audit = None

    def begin_run(self, firsts: Firsts, is_first: bool) -> Run:
        if not is_first:
            self._runs.append([])
        return Run(self._recorder, firsts, None if is_first else self._runs[-1])

    def end_step(self) -> Callable[[], str | None]:
        """Call the result once the step has arrived."""
        self.enter(None)
        tally, runs, self._tally, self._runs = self._tally, self._runs, Tally(), []
        return functools.partial(self._conclude, tally, runs)

    def _conclude(self, tally: Tally, runs: list[list[Pair]]) -> str | None:
        agreed: set[_Place] = set()
        differed: dict[_Place, str] = {}
        for pairs in runs:
            for first, second, module, line, device in pairs:
                place = None if module is None else self._name_of(module), _source.describe(line)
                if first.same_bits(second):
                    tally.recomputed += 1
                    agreed.add(place)
                    continue
                if place in self._steady:
                    _report(tally, "recomputed", place, str(device))
                elif first.distance(second) > _ROUNDING:
                    _report(tally, "never-recomputed", place, str(device))
                elif place not in self._unsteady:
                    differed[place] = str(device)
                # All that follows in this function differs anyway.
                break
        self._settle_suspects(tally, agreed, differed)
        return tally.to_json()

    def _settle_suspects(self, tally: Tally, agreed: set[_Place], differed: dict[_Place, str]) -> None:
        """A place that differs twice in a row does so by its nature. One that now agrees had a fault."""
        for place, device in self._suspects.items():
            if differed.pop(place, None):
                self._unsteady.add(place)
                tally.unrepeatable.append(f"the recomputation of {place[0] or place[1]}")
            elif place in agreed:
                _report(tally, "recomputed", place, device, steps_ago=1)
        self._suspects = differed
        self._steady |= agreed - differed.keys() - self._unsteady

    def _name_of(self, module: nn.Module) -> str:
        found = self._models.find(module)
        return (found and found[0]) or type(module).__name__


def _report(tally: Tally, kind: str, place: _Place, device: str, steps_ago: int = 0) -> None:
    tally.report(steps_ago, kind=kind, phase="forward", module=place[0], source=place[1], device=device)

"""One process's guard: when it audits, and what it makes of recomputations."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from .._native import Recorder
from ..discovery.models import Models
from ..support import gaps, stack
from .audit import Audit
from .segments import Firsts, Pair, Run
from .tally import Tally

# A pass without gradients may choose another kernel, which stays this near even in bfloat16.
_ROUNDING = 0.02


class _Place(NamedTuple):
    module: str | None
    source: str | None
    has_gradient: bool

    def describe(self) -> str:
        return f"the recomputation of {self.module or self.source}"


class _Doubt(NamedTuple):
    """A recomputation that was off before its place had ever agreed."""

    step: int
    device: torch.device
    shape: torch.Size
    is_listed: bool = False


class Watch:
    def __init__(self, audit_every: int, recorder: Recorder, models: Models, note: gaps.Note) -> None:
        self._note = note
        self._audit_every, self._recorder, self._models = audit_every, recorder, models
        self.audit: Audit | None = None
        self._unrepeatable: set[str] = set()
        self._steady: set[_Place] = set()
        """The places whose recomputation has had the same bits in an earlier step."""
        self._doubts: dict[_Place, _Doubt] = {}
        self._steps = 0
        self._tally = Tally()
        self._runs: list[list[Pair]] = []

    def begin_step(self, number: int) -> None:
        if self._audit_every and number % self._audit_every == 0:
            self.audit = Audit(self._tally, self._unrepeatable, self._name_of, self._note)

    def enter(self, phase: str | None) -> None:
        """Takes the phase of the operators that follow outside backward. With `None` the step is over."""
        if self.audit is not None and phase is not None:
            self.audit.phase = phase
            self.audit.start()
        elif self.audit is not None:
            self.audit.stop()
            self.audit = None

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
        self._steps += 1
        agreed: dict[_Place, set[torch.Size]] = {}
        differed: dict[_Place, _Doubt] = {}
        for pairs in runs:
            for pair in pairs:
                module = None if pair.module is None else self._name_of(pair.module)
                place = _Place(module, stack.describe(pair.line), pair.has_gradient)
                if pair.agrees():
                    tally.recomputed += 1
                    agreed.setdefault(place, set()).add(pair.shape)
                    continue
                if place in self._steady:
                    _report(tally, "recomputed", place, pair.device)
                elif pair.has_gradient and pair.first.distance(pair.second) > _ROUNDING:
                    _report(tally, "never-recomputed", place, pair.device)
                else:
                    differed[place] = _Doubt(self._steps, pair.device, pair.shape)
                # All that follows in this function differs anyway, unless this was a statistic.
                if pair.has_gradient:
                    break
        self._settle_doubts(tally, agreed, differed)
        return tally.to_json()

    def _settle_doubts(
        self, tally: Tally, agreed: dict[_Place, set[torch.Size]], differed: dict[_Place, _Doubt]
    ) -> None:
        """A place that differs again may do so by its nature. One that comes to agree had a fault."""
        for place, doubt in list(self._doubts.items()):
            if place in differed and not doubt.is_listed:
                self._doubts[place] = doubt._replace(is_listed=True)
                tally.unrepeatable.append(place.describe())
            # Another shape may get another kernel, and a statistic may stand still for a step.
            is_telling = not doubt.is_listed or (place.has_gradient and doubt.shape in agreed.get(place, ()))
            if place in agreed and place not in differed and is_telling:
                del self._doubts[place]
                _report(tally, "recomputed", place, doubt.device, self._steps - doubt.step)
        self._doubts = differed | self._doubts
        self._steady |= agreed.keys() - self._doubts.keys()
        tally.undecided = [place.describe() for place, doubt in self._doubts.items() if not doubt.is_listed]

    def _name_of(self, module: nn.Module) -> str:
        found = self._models.find(module)
        return (found and found[0]) or type(module).__name__


def _report(tally: Tally, kind: str, place: _Place, device: torch.device, steps_ago: int = 0) -> None:
    facts = {"module": place.module, "source": place.source, "device": str(device)}
    tally.report(steps_ago, kind=kind, phase="forward", **facts)

"""Hands the recorder an optimizer's or a model's tensors as one list, whose names are worded only once."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._native import Observation, Places, Recorder
from ..discovery import optimizers
from ..discovery.cuts import Readable
from .depth import FULL

_MOST_PLANS = 256


class Result(NamedTuple):
    """What an update has left under one parameter's name."""

    name: str
    kinds: optimizers.Pieces
    state: Iterable[Readable]
    parameter: Readable | None


class _Plan(NamedTuple):
    phase: str
    names_and_roles: list[tuple[str, str]]
    distinct: frozenset[tuple[str, str]]
    places: Places


def _plan(phase: str, names_and_roles: Iterable[tuple[str, str]]) -> _Plan:
    listed = list(names_and_roles)
    return _Plan(phase, listed, frozenset(listed), Places(phase, listed))


@functools.lru_cache(_MOST_PLANS)
def _plan_of_role(phase: str, role: str, suffix: str, names: tuple[str, ...]) -> _Plan:
    return _plan(phase, ((name + suffix, role) for name in names))


@functools.lru_cache(_MOST_PLANS)
def _plan_of_update(parameters: tuple[tuple[str, optimizers.Pieces, bool], ...]) -> _Plan:
    names_and_roles = []
    for name, pieces, is_trained in parameters:
        names_and_roles += [(f"{name}.{piece}", f"state:{kind}") for kind, piece in pieces]
        if is_trained:
            names_and_roles.append((name, "parameter"))
    return _plan("optimizer", names_and_roles)


class Lists:
    """Those of one step."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.depth = FULL
        self._taken: set[tuple[str, str]] = set()
        self._early: list[tuple[Places, list[Observation | None]]] = []

    def received_gradients(self, named: Sequence[tuple[str, Readable]], is_early: bool) -> None:
        """Those that are read early, during backward, wait for `add_early`."""
        plan = _plan_of_role("optimizer", "received_gradient", ".grad", tuple(name for name, _ in named))
        places, gradients = self._distinct(plan), [each for _, each in named]
        if is_early:
            self._early.append((places, self._recorder.read(places, gradients)))
        else:
            self._recorder.record(places, gradients)

    def add_early(self) -> None:
        while self._early:
            self._recorder.add_read(*self._early.pop())

    def results(self, results: list[Result]) -> None:
        """Each parameter's state, and then the parameter."""
        if not self.depth.is_full:
            named = [(each.name, each.parameter) for each in results if each.parameter is not None]
            return self.of_role("optimizer", "parameter", named)
        tensors: list[Readable] = []
        for _, _, state, parameter in results:
            tensors += state
            if parameter is not None:
                tensors.append(parameter)
        outline = tuple((name, kinds, parameter is not None) for name, kinds, _, parameter in results)
        self._recorder.record(self._distinct(_plan_of_update(outline)), tensors)

    def of_role(self, phase: str, role: str, named: Sequence[tuple[str, Readable]]) -> None:
        if named and self.depth.reads(role):
            plan = _plan_of_role(phase, role, "", tuple(name for name, _ in named))
            self._recorder.record(self._distinct(plan), [each for _, each in named])

    def _distinct(self, plan: _Plan) -> Places:
        if len(plan.distinct) < len(plan.names_and_roles) or not plan.distinct.isdisjoint(self._taken):
            plan = _plan(plan.phase, map(self._made_distinct, plan.names_and_roles))
        self._taken |= plan.distinct
        return plan.places

    def _made_distinct(self, name_and_role: tuple[str, str]) -> tuple[str, str]:
        """Two optimizers may hold the same parameter, or give the same name to loose ones."""
        name, role = name_and_role
        while (name, role) in self._taken:
            name += "'"
        self._taken.add((name, role))
        return name, role

"""Hands the recorder an optimizer's or a model's tensors as one list, whose names are worded only once."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from . import _optimizers
from ._native import Places, Recorder

_MOST_PLANS = 64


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
def _plan_of_update(parameters: tuple[tuple[str, _optimizers.Pieces, bool], ...]) -> _Plan:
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
        self._taken: set[tuple[str, str]] = set()

    def received_gradients(self, names: Iterable[str], gradients: list[Tensor]) -> None:
        plan = _plan_of_role("optimizer", "received_gradient", ".grad", tuple(names))
        self._record(plan, gradients)

    def update(self, optimizer: Optimizer, names: Sequence[str], parameters: Sequence[Tensor]) -> None:
        """Each parameter's state, and then the parameter."""
        outline = []
        tensors: list[Tensor] = []
        for name, parameter in zip(names, parameters, strict=True):
            pieces, state = _optimizers.state(optimizer, parameter)
            tensors += state
            # A frozen parameter was recorded at step 0, and a change to it shows in the next forward pass.
            if is_trained := parameter.requires_grad or parameter.grad is not None:
                tensors.append(parameter)
            outline.append((name, pieces, is_trained))
        self._record(_plan_of_update(tuple(outline)), tensors)

    def buffers(self, named: Sequence[tuple[str, Tensor]]) -> None:
        plan = _plan_of_role("buffers", "buffer", "", tuple(name for name, _ in named))
        self._record(plan, [buffer for _, buffer in named])

    def _record(self, plan: _Plan, tensors: list[Tensor]) -> None:
        if len(plan.distinct) < len(tensors) or not plan.distinct.isdisjoint(self._taken):
            plan = _plan(plan.phase, map(self._made_distinct, plan.names_and_roles))
        self._taken |= plan.distinct
        self._recorder.record(plan.places, tensors)

    def _made_distinct(self, name_and_role: tuple[str, str]) -> tuple[str, str]:
        """Two optimizers may hold the same parameter, or give the same name to loose ones."""
        name, role = name_and_role
        while (name, role) in self._taken:
            name += "'"
        self._taken.add((name, role))
        return name, role

"""Finds the model that a module belongs to, when the script never calls that model itself."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .. import torch_compat
from ..support import stack
from ..torch_compat import children, own_parameters


def running_owner(module: nn.Module) -> nn.Module:
    """The outermost module that holds `module` and has a method running, as a `training_step` is."""
    for frame in stack.callers():
        if frame.f_code.co_argcount > 0 and frame.f_code.co_varnames[0] == "self":
            candidate = frame.f_locals.get("self")
            if any(inner is module for inner in _modules_of(candidate)):
                module = candidate  # type: ignore[assignment]
    return module


class Holders:
    """Knows which modules hold which. One search of all objects serves a step, since each is slow."""

    def __init__(self) -> None:
        self._of: dict[int, list[weakref.ref[nn.Module]]] = {}

    def smallest(self, module: nn.Module, trained: list[set[int]]) -> nn.Module:
        """For a script that calls `model.encoder` and `model.head` but never `model`."""
        own = set(map(id, parameters_of(module)))
        wanted = set().union(*(parameters for parameters in trained if parameters & own))
        if wanted <= own:
            return module

        def fit(holder: nn.Module) -> tuple[int, int]:
            covered = len(wanted.intersection(map(id, parameters_of(holder))))
            return -covered, sum(1 for _ in _modules_of(holder))

        if not any(holder is module for holder in self._holders_of(module)):
            self._search()
        return min(self._holders_of(module), key=fit, default=module)

    def outermost(self, parameter: Tensor) -> nn.Module | None:
        if not self._of:
            self._search()
        known = (held() for holders in self._of.values() for held in holders)
        modules = {id(each): each for each in known if each is not None}.values()
        owners = (each for each in modules if any(own is parameter for own in parameters_of(each)))
        return max(owners, key=lambda owner: sum(1 for _ in _modules_of(owner)), default=None)

    def _holders_of(self, module: nn.Module) -> Iterator[nn.Module]:
        """The module itself is among them."""
        return (holder for held in self._of.get(id(module), ()) if (holder := held()) is not None)

    def _search(self) -> None:
        self._of = {}
        for candidate in stack.alive(nn.Module):
            for inner in _modules_of(candidate):
                self._of.setdefault(id(inner), []).append(weakref.ref(candidate))


def parameters_of(module: nn.Module) -> Iterator[nn.Parameter]:
    return (
        each for inner in _modules_of(module) for each in own_parameters(inner).values() if each is not None
    )


def _modules_of(candidate: Any) -> Iterator[nn.Module]:
    """Nothing for a module whose `__init__` has not got far enough."""
    queue, seen = [candidate], {id(candidate)}
    for module in queue:
        if issubclass(type(module), nn.Module) and torch_compat.CHILDREN in vars(module):
            yield module
            queue += (child for child in children(module).values() if id(child) not in seen)
            seen.update(map(id, children(module).values()))

"""Averages of a model's weights that a script keeps as a dict or a list of bare tensors."""

import itertools
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..tensors.reading import is_pretend
from . import variables
from .models import Models
from .variables import Named


class Averages:
    """A container has no weak reference, so each is held until the script has let go of it."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._held: dict[str, Any] = {}
        self._shapes: list[variables.Shapes] = []

    def tensors(self) -> dict[str, Named]:
        named = ((name, variables.average(self._held[name], self._shapes)) for name in self._held)
        return {name: [(f"{name}.{key}", each) for key, each in own] for name, own in named}

    def has_orphans(self) -> bool:
        """This dict and the call count as two references."""
        return any(sys.getrefcount(self._held[name]) <= 2 for name in self._held)

    def release(self) -> None:
        self._held = {}

    def keep(self, found: list[tuple[str, Any]], others: Iterable[Tensor], takes_new: bool) -> None:
        """A container that shares memory with the `others`, as a state dict does, is no average."""
        known, self._held, self._shapes = set(self._held), {}, []
        containers = [(name, each) for name, each in found if not issubclass(type(each), nn.Module)]
        for model in self._models.named() if containers else ():
            parameters = list(model.named_parameters())
            self._shapes.append([(path, each.shape) for path, each in parameters])
            self._shapes.append([(path, each.shape) for path, each in parameters if each.requires_grad])
        taken = {_address(each) for each in others} - {None} if containers else set()
        for bare_name, container in containers:
            named = variables.average(container, self._shapes)
            names = (f"{bare_name}{'' if number == 1 else f'_{number}'}" for number in itertools.count(1))
            name = next(name for name in names if name not in self._held)
            is_own = not any(is_pretend(each) or _address(each) in taken for _, each in named)
            if named and is_own and (takes_new or name in known):
                self._held[name] = container


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.data_ptr() or None
    except RuntimeError:
        return None

"""Decides which outputs of modules are recorded, and under which model."""

from collections.abc import Callable

from torch import nn

from .._native import PlannedPass
from ..discovery.models import Models, is_compiled, wrapped
from ..support import gaps
from .passes import Pass, Passes


class Unread:
    """Stands in for the plan of a pass whose inner outputs are not wanted."""

    def take(self, module: nn.Module, output: object) -> bool:
        return True


class Outputs:
    def __init__(self, models: Models, passes: Passes, note: gaps.Note) -> None:
        self._models, self._passes, self._note = models, passes, note
        self.has_compiled = False

    def planned(self, current: Pass, fail: Callable[[Exception], None]) -> PlannedPass | Unread:
        if not self._passes.depth.is_full:
            return Unread()
        return PlannedPass(self._passes.tape, self._models.plan, current, fail)

    def take(self, current: Pass | None, module: nn.Module, output: object) -> None:
        """`current` is None for a module that backward recomputes."""
        if not self._passes.depth.is_full:
            return
        compiled = is_compiled(module)
        inner = wrapped(module)
        if compiled:
            self._note(gaps.COMPILED_ACTIVATIONS)
            self.has_compiled = True
        if (inner is None or compiled) and (
            found := self._models.find(module) or (inner and self._models.find(inner))
        ):
            if current is None:
                self._passes.recomputed(found[0], output)
            else:
                self._passes.output(current, *found, output)
                if inner is None and not compiled:
                    self._models.plan.add(module, found[0] or "output", found[1])

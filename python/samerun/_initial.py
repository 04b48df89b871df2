"""Step 0: each tensor as training first finds it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from . import _format_1, frameworks
from ._models import Model, innermost
from ._names import ParameterNames
from ._native import Observation, Recorder
from ._passes import Pass


class InitialState:
    def __init__(self, recorder: Recorder, names: ParameterNames) -> None:
        self._recorder, self._names = recorder, names
        self._recorded: set[str] = set()
        self._latest: dict[Model, tuple[Pass, set[int]]] = {}
        """The pass that last read each model, and the modules that have been called since."""
        self._added: dict[int, Pass] = {}

    def read_before(self, current: Pass, model: Model, module: nn.Module) -> None:
        """The pass keeps what is read, since only a gradient will show that its model is trained."""
        earlier, called = self._latest.get(model, (None, set()))
        # Under `model.forward(x)` each layer makes a pass, and to read the whole model for each is quadratic.
        is_next_layer = innermost(module) is not model.root() and (
            current.continues_graph or id(module) not in called
        )
        if earlier is not None and is_next_layer and not _format_1.is_imitated:
            called.add(id(module))
            current.initial = earlier.initial
            return
        self._latest[model] = current, {id(module)}
        for role, kind in (("parameter", "_parameters"), ("buffer", "_buffers")):
            # A lazy module's parameters are taken when the optimizer first sees them.
            named = [each for each in model.tensors(kind) if not torch.nn.parameter.is_lazy(each[1])]
            observations = self._recorder.observe_all(frameworks.values([tensor for _, tensor in named]))
            paths = (path for path, _ in named)
            current.initial += [
                (path, role, seen) for path, seen in zip(paths, observations, strict=True) if seen
            ]

    def add_trained(self, reached: Pass, model: Model) -> None:
        if self._added.setdefault(id(reached.initial), reached) is reached:
            for path, role, seen in reached.initial:
                self._add(model.name(path), role, seen)

    def add_parameters(self, parameters: list[Tensor]) -> None:
        new = [parameter for parameter in parameters if self._names.of(parameter) not in self._recorded]
        for parameter, seen in zip(new, self._recorder.observe_all(frameworks.values(new)), strict=True):
            self._add(self._names.of(parameter), "parameter", seen)

    def _add(self, name: str, role: str, observation: Observation | None) -> None:
        if name not in self._recorded and observation is not None:
            self._recorded.add(name)
            self._recorder.add(name, "init", role, observation)

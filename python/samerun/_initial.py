"""Step 0: each tensor as training first finds it."""

from __future__ import annotations

import torch
from torch import Tensor

from ._models import Model
from ._names import ParameterNames
from ._native import Observation, Recorder
from ._passes import Pass


class InitialState:
    def __init__(self, recorder: Recorder, names: ParameterNames) -> None:
        self._recorder, self._names = recorder, names
        self._recorded: set[str] = set()

    def read_before(self, current: Pass, model: Model) -> None:
        """The pass keeps what is read, since only a gradient will show that its model is trained."""
        for role, kind in (("parameter", "_parameters"), ("buffer", "_buffers")):
            # A lazy module's parameters are taken when the optimizer first sees them.
            named = [each for each in model.tensors(kind) if not torch.nn.parameter.is_lazy(each[1])]
            observations = self._recorder.observe_all([tensor for _, tensor in named])
            paths = (path for path, _ in named)
            current.initial += [
                (path, role, seen) for path, seen in zip(paths, observations, strict=True) if seen
            ]

    def add_trained(self, reached: Pass, model: Model) -> None:
        for path, role, seen in reached.initial:
            self._add(model.name(path), role, seen)

    def add_parameters(self, parameters: list[Tensor]) -> None:
        new = [parameter for parameter in parameters if self._names.of(parameter) not in self._recorded]
        for parameter, seen in zip(new, self._recorder.observe_all(new), strict=True):
            self._add(self._names.of(parameter), "parameter", seen)

    def _add(self, name: str, role: str, observation: Observation | None) -> None:
        if name not in self._recorded and observation is not None:
            self._recorded.add(name)
            self._recorder.add(name, "init", role, observation)

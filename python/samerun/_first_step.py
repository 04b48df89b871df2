"""What only the first step is watched for: the initial state, and all that the log's header says."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from . import _code, _environment, _graph, _health, _strict
from ._arithmetic import Arithmetic
from ._cuts import Cuts
from ._initial import InitialState
from ._models import Models
from ._names import ParameterNames
from ._native import Recorder, Sink
from ._optimizers import Optimizers
from ._passes import Pass
from ._twin import Twin
from ._updates import Update, Updates


class FirstStep:
    def __init__(
        self,
        config: dict[str, Any],
        recorder: Recorder,
        models: Models,
        optimizers: Optimizers,
        names: ParameterNames,
        cuts: Cuts,
    ) -> None:
        self._config, self._recorder, self._models, self._optimizers = config, recorder, models, optimizers
        self.initial = InitialState(recorder, names, cuts)
        self.arithmetic = Arithmetic()
        self.twin: Twin | None = None
        self._kernels: set[str] = set()
        """Those that the script has chosen for its optimizers. Each rounds in its own way."""
        self.traits = {"has_discrete_choices": False, "has_routers": False, "compiled": False}

    def begin_forward(self, current: Pass, module: nn.Module) -> None:
        if self._config["determinism"]:
            _strict.set_flags()
        if "widen" in self._config:
            _strict.use_full_precision()
        else:
            self.arithmetic.see_training_forward()
        if (model := current.model) is not None:
            if model.prefix is None:
                self.initial.read_before(current, model, module)
            if self.twin is not None:
                self.twin.perturb(each for _, each in model.tensors("_parameters"))

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        self.traits |= dict.fromkeys(_graph.traits(losses), True)
        self.arithmetic.see_backward(losses)

    def receive(self, update: Update) -> None:
        self.initial.add_parameters(update.parameters)
        self.initial.add_optimizer_state(update)
        groups = update.optimizer.param_groups
        self._kernels.update(
            kernel for kernel in ("foreach", "fused") for group in groups if group.get(kernel)
        )
        if self.twin is not None:
            self.twin.perturb(update.parameters)
        if self._config["health"]:
            self._recorder.remember(update.names, update.parameters)

    def end(
        self, updates: Updates, orphans: list[Tensor], groups: list[dict[str, Any]], sink: Sink
    ) -> dict[str, Any]:
        """Completes step 0, and describes the process."""
        stepped = orphans + [each for update in updates.done for each in update.parameters]
        # A model whose turn comes in step 2, as a GAN's generator's does, is still as it started.
        for parameters in self._optimizers.parameter_lists():
            owned = ((each, self._models.find(each)) for each in parameters)
            self.initial.add_parameters(
                [each for each, found in owned if found and found[1] in self._models.called]
            )
        stepped = stepped or [each for model in self._models.trained for each in model.parameters()]
        roots = [root for model in self._models.trained if (root := model.root()) is not None]
        described = _environment.describe(stepped, roots, sink, updates)
        process: dict[str, Any] = described | {
            "code": _code.describe(self._models.trained),
            "parameter_groups": groups,
            "optimizer_steps": self._optimizers.steps_before,
            "arithmetic": self.arithmetic.describe(stepped),
            "recurrent": self.arithmetic.is_recurrent,
            **self.traits,
        }
        if self._kernels:
            process["config"]["optimizer_kernel"] = ", ".join(sorted(self._kernels))
        if self._config["health"]:
            process["config"]["shuffled_data"] = _health.is_data_shuffled()
        return process

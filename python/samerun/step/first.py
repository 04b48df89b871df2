"""What only the first step is watched for: the initial state, and all that the log's header says."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._native import Recorder, Sink
from ..discovery import imported_code
from ..discovery.found import Found
from ..probes.twin import Twin
from ..recording import environment, schedules
from ..recording.arithmetic import Arithmetic
from ..recording.initial import InitialState
from ..recording.passes import Pass
from ..recording.updates import Update, Updates
from ..support import flags
from ..tensors import autograd_graph


class FirstStep:
    def __init__(self, config: dict[str, Any], recorder: Recorder, found: Found) -> None:
        self._config, self._recorder, self._models, self._optimizers = (
            config,
            recorder,
            found.models,
            found.optimizers,
        )
        self.initial = InitialState(recorder, found.names, found.cuts)
        self.arithmetic = Arithmetic()
        self.twin: Twin | None = None
        self._script: dict[str, str | None] = {}
        self.held: list[nn.Module] = []
        """The header describes these, and the script may drop them before their step ends."""
        self._kernels: set[str] = set()
        """Those that the script has chosen for its optimizers. Each rounds in its own way."""
        self.traits = {"has_discrete_choices": False, "has_routers": False, "compiled": False}

    def begin_forward(self, current: Pass, module: nn.Module) -> None:
        # Python forgets the script's file once that has ended, which the first step may outlast.
        self._script = self._script or environment.script()
        if (strict := self._config["determinism"]) and not strict.get("only_seeds"):
            flags.set_strict()
        if "widen" in self._config:
            flags.use_full_precision()
        else:
            self.arithmetic.see_training_forward()
        if (model := current.model) is not None:
            if model.prefix is None:
                self.initial.read_before(current, model, module)
            if self.twin is not None:
                self.twin.perturb(each for _, each in model.named_parameters())

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        self.traits |= dict.fromkeys(autograd_graph.traits(losses), True)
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
        self, updates: Updates, mastered: list[Tensor], groups: list[dict[str, Any]], sink: Sink
    ) -> dict[str, Any]:
        """Completes step 0, and describes the process."""
        stepped = mastered + [each for update in updates.done for each in update.parameters]
        # A model whose turn comes in step 2, as a GAN's generator's does, is still as it started.
        for parameters in self._optimizers.parameter_lists():
            owned = ((each, self._models.find(each)) for each in parameters)
            self.initial.add_parameters(
                [each for each, found in owned if found and found[1] in self._models.called]
            )
        stepped = stepped or [each for model in self._models.trained for each in model.parameters()]
        roots = [root for model in self._models.trained if (root := model.root()) is not None]
        described = environment.describe(stepped, roots, sink, updates)
        process: dict[str, Any] = described | {
            "config": self._script or environment.script(),
            "code": imported_code.describe(self._models.trained),
            "parameter_groups": groups,
            "optimizer_steps": self._optimizers.steps_before,
            "arithmetic": self.arithmetic.describe(stepped),
            "recurrent": self.arithmetic.is_recurrent,
            **self.traits,
        }
        if self._kernels:
            process["config"]["optimizer_kernel"] = ", ".join(sorted(self._kernels))
        if self._config["health"]:
            process["config"]["shuffled_data"] = schedules.is_data_shuffled()
        return process

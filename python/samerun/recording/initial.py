"""Step 0: each tensor as training first finds it."""

import torch
from torch import Tensor, nn

from .._native import Observation, Recorder
from ..discovery.cuts import Cuts
from ..discovery.models import Model, innermost
from ..discovery.names import ParameterNames
from .passes import Pass
from .updates import Update, results


class InitialState:
    def __init__(self, recorder: Recorder, names: ParameterNames, cuts: Cuts) -> None:
        self._recorder, self._names, self._cuts = recorder, names, cuts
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
        if earlier is not None and is_next_layer:
            called.add(id(module))
            current.initial = earlier.initial
            return
        self._latest[model] = current, {id(module)}
        for role, held in (("parameter", model.named_parameters()), ("buffer", model.all_buffers())):
            # A lazy module's parameters are taken when the optimizer first sees them.
            named = [each for each in held if not torch.nn.parameter.is_lazy(each[1])]
            if role == "parameter":
                self._cuts.learn(named)
            pieces = self._cuts.of_parameters(named)
            observations = self._recorder.observe_all([tensor for _, tensor in pieces])
            paths = (path for path, _ in pieces)
            current.initial += [
                (path, role, seen) for path, seen in zip(paths, observations, strict=True) if seen
            ]

    def add_trained(self, reached: Pass, model: Model) -> None:
        if self._added.setdefault(id(reached.initial), reached) is reached:
            for path, role, seen in reached.initial:
                self._add(model.name(path), role, seen)

    def add_parameters(self, parameters: list[Tensor]) -> None:
        pieces = self._cuts.of_parameters([(self._names.of(each), each) for each in parameters])
        new = [(name, each) for name, each in pieces if name not in self._recorded]
        for (name, _), seen in zip(new, self._recorder.observe_all([each for _, each in new]), strict=True):
            self._add(name, "parameter", seen)

    def add_optimizer_state(self, update: Update) -> None:
        """A fresh optimizer has none, and one that a resume has loaded does."""
        for name, kinds, state, _ in results([update], self._cuts) if update.optimizer.state else ():
            for (kind, piece), seen in zip(kinds, self._recorder.observe_all(list(state)), strict=True):
                self._add(f"{name}.{piece}", f"state:{kind}", seen)

    def _add(self, name: str, role: str, observation: Observation | None) -> None:
        if name not in self._recorded and observation is not None:
            self._recorded.add(name)
            self._recorder.add(name, "init", role, observation)

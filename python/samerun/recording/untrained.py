"""Records what no optimizer writes: frozen weights, companions, and every model as the script leaves it."""

import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from .._native import Observation, Recorder
from ..discovery.companions import Companions, own_tensors
from ..discovery.cuts import Cuts, Readable
from ..discovery.models import Model, Models
from ..tensors.reading import is_pretend
from .lists import Lists

_Named = Sequence[tuple[str, Readable]]
_Reading = list[tuple[str, str, Observation | None]]
"""The name, the role and the state of each tensor."""


class Untrained:
    def __init__(self, models: Models, recorder: Recorder, cuts: Cuts) -> None:
        self._models, self._recorder, self._cuts = models, recorder, cuts
        self.companions = Companions(models, recorder)
        self.updated: set[str] = set()
        """The names of the parameters that an optimizer has written. A GAN freezes them only for a while."""
        self.roots: dict[int, Model] = {}
        """The models whose final state is wanted, by the ids of their outermost modules."""
        self._freed: weakref.WeakKeyDictionary[Model, _Reading] = weakref.WeakKeyDictionary()
        self._of_averages: dict[str, _Reading] = {}
        self._trained: set[int] = set()

    def record(
        self, lists: Lists, optimized: list[Tensor], mastered: list[Tensor], is_first_step: bool
    ) -> None:
        """Once a step, after its first forward pass, when it is sure that this is no evaluation."""
        lists.of_role("state", "frozen", self._cuts.of_parameters(list(self._frozen(optimized, mastered))))
        self._trained, self._of_averages = self.companions.update(optimized), {}
        for role, named in self._of_companions():
            lists.of_role("state", role, named)
            # A teacher's buffers may have moved already.
            if is_first_step and not role.startswith("companion_buffers"):
                Lists(self._recorder).of_role("init", role, named)

    def watch(self) -> None:
        models = (*self._models.named(), *self.companions.members())
        self.roots = {id(root): model for model in models if (root := model.root()) is not None}

    def _frozen(self, optimized: list[Tensor], mastered: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        held, seen = {*map(id, optimized), *map(id, mastered)}, set()
        for model in self._models.trained:
            if all(id(each) in held and each.requires_grad for each in model.parameters()):
                continue
            for path, each in model.named_parameters():
                is_trained = id(each) in held and (each.requires_grad or model.name(path) in self.updated)
                if not (
                    is_trained or id(each) in seen or torch.nn.parameter.is_lazy(each) or is_pretend(each)
                ):
                    seen.add(id(each))
                    yield model.name(path), each

    def _of_companions(self) -> Iterator[tuple[str, _Named]]:
        for model in self.companions.members():
            yield from self._of_companion(model)
        for name, named in self.companions.averages.tensors().items():
            yield f"companion:{name}", named

    def _of_companion(self, model: Model) -> Iterator[tuple[str, _Named]]:
        parameters, buffers = own_tensors(model, self._trained)
        yield f"companion:{model.prefix}", self._cuts.of_parameters(parameters)
        yield f"companion_buffers:{model.prefix}", buffers

    def read_freed(self, root: nn.Module) -> None:
        """The collector has already cleared the weak references to a model that was part of a cycle."""
        model = self.roots.pop(id(root), None)
        if model is not None and model.root() in (None, root):
            self._freed[model] = self._read(Model(weakref.ref(root), prefix=model.prefix), model)

    def let_go(self) -> None:
        """After its last step, a script may drop an average to make room for an evaluation."""
        if self.companions.averages.has_orphans():
            self._read_averages()
            self.companions.averages.release()
            self.companions.may_have_grown = True

    def _read_averages(self) -> None:
        for name, named in self.companions.averages.tensors().items():
            self._of_averages[name] = self._observe(f"companion:{name}", named)

    def record_final(self) -> bool:
        """Returns whether there was anything."""
        self._read_averages()
        self.companions.update_at_end(self._trained)
        self._read_averages()
        readings = [
            self._freed.get(model, []) if model.root() is None else self._read(model, model)
            for model in (*self._models.named(), *self.companions.members())
        ]
        readings += self._of_averages.values()
        distinct = {(name, role): seen for reading in readings for name, role, seen in reading if seen}
        for (name, role), seen in distinct.items():
            self._recorder.add(name, "final", role, seen)
        return bool(distinct)

    def _read(self, alive: Model, model: Model) -> _Reading:
        if model in self._models.named():
            parameters, buffers = own_tensors(alive, set())
            roles: list[tuple[str, _Named]] = [
                ("parameter", self._cuts.of_parameters(parameters)),
                ("buffer", buffers),
            ]
        else:
            roles = list(self._of_companion(alive))
        return [each for role, named in roles for each in self._observe(role, named)]

    def _observe(self, role: str, named: _Named) -> _Reading:
        observations = self._recorder.observe_all([each for _, each in named])
        return [(name, role, seen) for (name, _), seen in zip(named, observations, strict=True)]

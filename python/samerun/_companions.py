"""The models that no gradient reaches but that belong to the training, such as EMA copies and teachers.

Those that are there from the start belong. A later one may be a temporary copy, so it must show that it
lasts: by changing in place, or by being called in two steps.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from . import _variables, frameworks
from ._models import Model, Models, innermost
from ._native import Observation, Recorder
from ._tensors import is_pretend
from ._variables import Named


@dataclass(eq=False)
class Companion:
    model: Model
    """Its prefix is the script's name for it."""
    belongs: bool
    steps_called: int = 0
    age: int = 0
    first_reading: list[Observation | None] = field(default_factory=list)


def own_tensors(model: Model, trained: set[int]) -> tuple[Named, Named]:
    """Its parameters and its buffers, less those that it shares with what is trained."""
    parameters, buffers = (
        [
            (model.name(path), each)
            for path, each in named
            if id(each) not in trained and not is_pretend(each) and not torch.nn.parameter.is_lazy(each)
        ]
        for named in (model.tensors("_parameters"), model.buffers())
    )
    return parameters, buffers if parameters else []


class Companions:
    def __init__(self, models: Models, recorder: Recorder) -> None:
        self._models, self._recorder = models, recorder
        self.older: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """The modules from before a `record` block, which may be left over from another run."""
        self.may_have_grown = False
        self._known: list[Companion] = []
        self._averages: dict[str, list[tuple[str, weakref.ref[Tensor]]]] = {}
        self._called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._steps = 0

    def see_call(self, module: nn.Module) -> None:
        self._called[id(module)] = module

    def members(self) -> list[Model]:
        return [each.model for each in self._known if each.belongs]

    def averages(self) -> dict[str, Named]:
        """Those that are kept as bare tensors."""
        alive = (
            (name, [(f"{name}.{key}", held()) for key, held in own]) for name, own in self._averages.items()
        )
        return {name: [(key, each) for key, each in own if each is not None] for name, own in alive}

    def forget(self, tensor: Tensor) -> None:
        self._averages = {
            name: own for name, own in self._averages.items() if all(held() is not tensor for _, held in own)
        }

    def update(self, optimized: Iterable[Tensor]) -> set[int]:
        """Must be called once a step. Returns the ids of the trained tensors, if there is any companion."""
        self._steps += 1
        called = [innermost(each) for each in self._called.values() if not self._is_trained(each)]
        self._called.clear()
        # Nothing announces bare tensors, so they are looked for ever more rarely.
        is_due = self.may_have_grown or self._steps.bit_count() == 1 or self._has_lost_tensors()
        if not (is_due or called or self._known):
            return set()
        trained = set(map(id, optimized))
        for model in self._models.trained:
            trained.update(
                id(each) for kind in ("_parameters", "_buffers") for _, each in model.tensors(kind)
            )
        strangers = self._strangers(called, trained)
        if is_due or strangers:
            self._search(trained, strangers)
        self._known = [each for each in self._known if each.model.root() is not None]
        ids_called = set(map(id, called))
        for each in self._known:
            if ids_called and each.steps_called < 2:
                each.steps_called += not ids_called.isdisjoint(map(id, each.model.modules_without_paths()))
            if not each.belongs:
                each.belongs = each.steps_called >= min(self._steps, 2) or self._has_changed(each, trained)
        return trained

    def find_averages_again(self, trained: set[int]) -> None:
        if self._has_lost_tensors():
            self._keep_averages(list(_variables.search(self._parameter_names())), trained)

    def _has_lost_tensors(self) -> bool:
        """An average may get new tensors in each step."""
        return any(held() is None for own in self._averages.values() for _, held in own)

    def _is_trained(self, module: nn.Module) -> bool:
        found = self._models.find(module)
        return found is not None and found[1] in self._models.trained

    def _strangers(self, called: list[nn.Module], trained: set[int]) -> list[nn.Module]:
        known = (
            {id(module) for each in self._known for module in each.model.modules_without_paths()}
            if called
            else ()
        )
        return [
            each
            for each in called
            if id(each) not in known and own_tensors(Model(weakref.ref(each)), trained)[0]
        ]

    def _parameter_names(self) -> list[str]:
        first = next((model for model in self._models.named() if model.prefix == ""), None)
        return [] if first is None else [path for path, _ in first.tensors("_parameters")]

    def _search(self, trained: set[int], strangers: list[nn.Module]) -> None:
        self.may_have_grown = False
        found = list(_variables.search(self._parameter_names()))
        self._keep_averages(found, trained)
        named = [
            (name, each) for name, each in found if isinstance(each, nn.Module) and "_modules" in vars(each)
        ]
        reachable = {id(innermost(each)) for _, each in named}
        named += [(type(each).__name__, each) for each in strangers]
        models = [Model(weakref.ref(innermost(each)), prefix=name) for name, each in named]
        claimed = trained | {id(own) for each in self._known for own in each.model.parameters()}
        # A variable may hold a part of a model, which must not take that part from the whole.
        for model in sorted(models, key=lambda each: -len(each.parameters())):
            if own_tensors(model, claimed)[0]:
                claimed.update(map(id, model.parameters()))
                self._add(model, reachable)

    def _add(self, model: Model, reachable: set[int]) -> None:
        belongs = self._steps == 1 and id(model.root()) not in self.older
        for old in self._known:
            # A target network may be made anew every so often.
            if (
                old.model.prefix == model.prefix
                and id(old.model.root()) not in reachable
                and id(model.root()) in reachable
            ):
                belongs = old.belongs and old.steps_called >= 2
                self._known.remove(old)
                break
        taken = {each.model.prefix for each in self._known}
        names = (f"{model.prefix}{'' if number == 1 else f'_{number}'}" for number in itertools.count(1))
        model.prefix = next(name for name in names if name not in taken)
        self._known.append(Companion(model, belongs))

    def _keep_averages(self, found: list[tuple[str, nn.Module | Named]], trained: set[int]) -> None:
        self._averages = {}
        for name, named in found:
            if isinstance(named, list) and not any(
                id(each) in trained or is_pretend(each) for _, each in named
            ):
                self._averages.setdefault(name, [(key, weakref.ref(each)) for key, each in named])

    def _has_changed(self, companion: Companion, trained: set[int]) -> bool:
        """To look makes the host wait for a GPU, so a copy that lies idle is looked at ever more rarely."""
        companion.age += 1
        if companion.age > 1 and (companion.age - 1).bit_count() != 1:
            return False
        parameters, _ = own_tensors(companion.model, trained)
        reading = self._recorder.observe_all(frameworks.values([each for _, each in parameters]))
        if companion.age == 1:
            companion.first_reading = reading
            return False
        self._recorder.catch_up()
        return any(
            old and new and not old.same_bits(new)
            for old, new in zip(companion.first_reading, reading, strict=False)
        )

"""The models that no gradient reaches but that belong to the training, such as EMA copies and teachers.

Those that are there from the start belong. A later one may be a temporary copy, so it must show that it
lasts: by changing in place, or by being called in two steps.
"""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .. import frameworks, torch_compat
from .._native import Observation, Recorder
from ..tensors.reading import is_pretend
from . import variables
from .averages import Averages
from .models import Model, Models, innermost
from .variables import Named


@dataclass(eq=False)
class Companion:
    model: Model
    """Its prefix is the script's name for it."""
    belongs: bool
    steps_called: int = 0
    age: int = 0
    versions: int = 0
    first_reading: list[Observation | None] = field(default_factory=list)


def own_tensors(model: Model, trained: set[int]) -> tuple[Named, Named]:
    """Its parameters and its buffers, less those that it shares with what is trained."""
    parameters, buffers = (
        [
            (model.name(path), each)
            for path, each in named
            if id(each) not in trained and not is_pretend(each) and not torch.nn.parameter.is_lazy(each)
        ]
        for named in (model.named_parameters(), model.buffers())
    )
    return parameters, buffers if parameters or variables.says_average(model.prefix or "") else []


class Companions:
    def __init__(self, models: Models, recorder: Recorder) -> None:
        self._models, self._recorder = models, recorder
        self.older: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """The modules from before a `record` block, which may be left over from another run."""
        self.may_have_grown = False
        self.averages = Averages(models)
        self._known: list[Companion] = []
        self._called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._steps = 0

    def see_call(self, module: nn.Module) -> None:
        self._called[id(module)] = module

    def members(self) -> list[Model]:
        return [each.model for each in self._known if each.belongs]

    def update(self, optimized: Iterable[Tensor]) -> set[int]:
        """Must be called once a step. Returns the ids of the trained tensors, if there is any companion."""
        self._steps += 1
        called = [innermost(each) for each in self._called.values() if not self._is_trained(each)]
        self._called.clear()
        # Nothing announces bare tensors, so they are looked for ever more rarely.
        is_due = self.may_have_grown or self._steps.bit_count() == 1 or self.averages.has_orphans()
        if not (is_due or called or self._known):
            return set()
        trained = set(map(id, optimized))
        for model in self._models.trained:
            trained.update(map(id, model.tensors()))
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

    def update_at_end(self, trained: set[int]) -> None:
        """An average may have been made, or first changed, after the last step."""
        if self.may_have_grown or self.averages.has_orphans():
            self._search(trained, [])
        for each in self._known:
            if not each.belongs and each.age > 0 and each.model.root() is not None:
                each.belongs = self._has_changed(each, trained, must_look=True)

    def _is_trained(self, module: nn.Module) -> bool:
        found = self._models.find(module)
        return found is not None and found[1] in self._models.trained

    def _strangers(self, called: list[nn.Module], trained: set[int]) -> list[nn.Module]:
        known = {
            id(module) for each in self._known if called for module in each.model.modules_without_paths()
        }
        return [
            each
            for each in called
            if id(each) not in known and own_tensors(Model(weakref.ref(each)), trained)[0]
        ]

    def _search(self, trained: set[int], strangers: list[nn.Module]) -> None:
        self.may_have_grown = False
        found = variables.search()
        named = [
            (name, each)
            for name, each in found
            if issubclass(type(each), nn.Module) and torch_compat.CHILDREN in vars(each)
        ]
        reachable = {id(innermost(each)) for _, each in named}
        named += [(type(each).__name__, each) for each in strangers]
        models = [Model(weakref.ref(innermost(each)), prefix=name) for name, each in named]
        claimed = trained | {id(own) for each in self._known for own in each.model.tensors()}
        # A variable may hold a part of a model, which must not take that part from the whole.
        for model in sorted(models, key=lambda each: -len(each.parameters())):
            if any(own_tensors(model, claimed)):
                claimed.update(map(id, model.tensors()))
                self._add(model, reachable)
        # Beside an average that is a module, a late dict is a copy for a checkpoint.
        takes_new = self._steps == 1 or not self._has_average()
        self.averages.keep(found, (own for model in models for own in model.tensors()), takes_new)

    def _has_average(self) -> bool:
        return any(variables.says_average(model.prefix or "") for model in self.members())

    def _add(self, model: Model, reachable: set[int]) -> None:
        root = model.root()
        belongs = self._steps == 1 and id(root) not in self.older
        for old in self._known:
            # A target network may be made anew every so often.
            if (
                old.model.prefix == model.prefix
                and id(old.model.root()) not in reachable
                and id(root) in reachable
            ):
                belongs = old.belongs and old.steps_called >= 2
                self._known.remove(old)
                break
        is_average = isinstance(root, AveragedModel) or (
            variables.says_average(model.prefix or "") and not self._has_average()
        )
        taken = {each.model.prefix for each in self._known}
        names = (f"{model.prefix}{'' if number == 1 else f'_{number}'}" for number in itertools.count(1))
        model.prefix = next(name for name in names if name not in taken)
        self._known.append(Companion(model, belongs or (is_average and id(root) not in self.older)))

    def _has_changed(self, companion: Companion, trained: set[int], must_look: bool = False) -> bool:
        """To look makes the host wait for a GPU, so a copy that lies idle is looked at ever more rarely."""
        companion.age += 1
        parameters = [each for _, each in own_tensors(companion.model, trained)[0]]
        versions = sum(torch_compat.version(each) for each in parameters if not each.is_inference())
        # A write through `.data` leaves the version as it was.
        is_due = must_look or versions != companion.versions or (companion.age - 1).bit_count() <= 1
        companion.versions = versions
        if not is_due:
            return False
        reading = self._recorder.observe_all(frameworks.values(parameters))
        if companion.age == 1:
            companion.first_reading = reading
            return False
        self._recorder.catch_up()
        pairs = zip(companion.first_reading, reading, strict=False)
        return any(old and new and not old.same_bits(new) for old, new in pairs)

"""Gives modules, parameters and buffers their names, without holding on to them."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .. import frameworks, torch_compat
from .._native import Plan
from ..support.patches import Function
from ..torch_compat import children, own_buffers, own_parameters, transient_buffers
from .holders import Holders, parameters_of, running_owner

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_GROUP_OF_TYPE = (
    ((nn.Embedding, nn.EmbeddingBag), "embed"),
    ((nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, torch_compat.BatchNorm), "norm"),
    ((torch_compat.Convolution,), "conv"),
    ((nn.RNNBase, nn.RNNCellBase), "rnn"),
)


def wrapped(module: nn.Module) -> nn.Module | None:
    """What a wrapper holds. A wrapper adds nothing to a name."""
    held: dict[str, nn.Module] = children(module)
    if "module" in held and (isinstance(module, _PARALLEL) or frameworks.is_wrapper(module)):
        return held["module"]
    return (
        next((held[key] for key in torch_compat.WRAPPED_MODULES if key in held), None)
        if len(held) == 1
        else None
    )


def innermost(module: nn.Module) -> nn.Module:
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


def has_parameters(module: nn.Module) -> bool:
    return next(parameters_of(module), None) is not None


def is_compiled(module: nn.Module) -> bool:
    is_marked = torch_compat.COMPILED_MODULE in children(module) or torch_compat.compiled_call(module)
    return bool(is_marked) and not torch_compat.is_compiler_off


def _tree(module: nn.Module, path: str, found: dict[int, tuple[str, nn.Module]]) -> None:
    found[id(module)] = path, module
    if held := children(module):
        inner = wrapped(module)
        for key, child in held.items():
            if child is not None and id(child) not in found:
                _tree(child, path if child is inner else _join(path, key), found)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


@dataclass(eq=False)
class Model:
    root: weakref.ref[nn.Module]
    signature: tuple[object, ...] = ()
    """Equal for a model and the one that a resume builds in its place."""
    prefix: str | None = None
    """Given only once a gradient reaches it, so that a copy which is merely evaluated takes no name."""

    def name(self, path: str) -> str:
        return _join(self.prefix or "", path)

    def modules(self) -> Iterable[tuple[str, nn.Module]]:
        found: dict[int, tuple[str, nn.Module]] = {}
        if (root := self.root()) is not None:
            _tree(root, "", found)
        return found.values()

    def modules_without_paths(self) -> list[nn.Module]:
        root = self.root()
        modules, seen = [] if root is None else [root], {id(None), id(root)}
        for module in modules:
            for child in children(module).values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        return modules

    def parameters(self) -> list[Tensor]:
        """In no fixed order, and a tied one more than once."""
        held = (each for module in self.modules_without_paths() for each in own_parameters(module).values())
        return [each for each in held if each is not None]

    def buffers(self) -> Iterable[tuple[str, Tensor]]:
        """The persistent ones, which most transformers have none of."""
        has_any = any(
            own_buffers(module) and own_buffers(module).keys() - transient_buffers(module)
            for module in self.modules_without_paths()
        )
        return self._named(own_buffers, transient_buffers) if has_any else ()

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return self._named(own_parameters)

    def all_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self._named(own_buffers)

    def tensors(self) -> list[Tensor]:
        return [each for _, each in (*self.named_parameters(), *self.all_buffers())]

    def _named(self, held: Function, left_out: Function = lambda _: ()) -> Iterator[tuple[str, Tensor]]:
        """A tied tensor comes once, under its first path."""
        seen = set()
        for path, module in self.modules():
            for key, tensor in held(module).items():
                if tensor is not None and key not in left_out(module) and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield _join(path, key), tensor


class Models:
    """The models of a script. The first has plain paths, and the others start with their class's name."""

    def __init__(self, suggest_group: Callable[[str, str], None]) -> None:
        self._suggest_group = suggest_group
        self._known: list[Model] = []
        self._owners: dict[int, tuple[weakref.ref[Any], str, Model]] = {}
        self.plan = Plan()
        """What `find` has said of ordinary modules, for the native hooks."""
        self._has_stepped = False
        self._holders = Holders()
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        """Counts the further models of each class."""
        self._prune_at = 0
        self.called: list[Model] = []
        self.trained: list[Model] = []
        """Like `called`, in this step."""

    def find(self, part: nn.Module | Tensor) -> tuple[str, Model] | None:
        """The path and the model of a module or a parameter."""
        entry = self._owners.get(id(part))
        return entry[1:] if entry is not None and entry[0]() is part else None

    def forget(self, parameter: Tensor) -> None:
        self._owners.pop(id(parameter), None)

    def parameter_name(self, parameter: Tensor) -> str | None:
        found = self.find(parameter)
        if found is None:
            for model in self._known:
                self._refresh(model)
            found = self.find(parameter)
        if found is None:
            return None
        if found[1].prefix is None:
            self.train(found[1])
        return found[1].name(found[0])

    def call(self, module: nn.Module, optimized: Callable[[], list[set[int]]]) -> Model | None:
        """Notes a call of an outermost module, and returns its model unless it has no parameters."""
        found = self.find(module) or self.find(innermost(module))
        model = found[1] if found else self._adopt(module, optimized())
        if model is not None and model not in self.called:
            self.called.append(model)
            self._refresh(model)
        return model

    def adopt_owner(self, parameter: Tensor) -> Model | None:
        """For a model that is called only where no hook sees it."""
        root = self._holders.outermost(parameter)
        model = None if root is None else self._add(innermost(root))
        if model is not None:
            self._refresh(model)
        return model

    def named(self) -> list[Model]:
        return [model for model in self._known if model.prefix is not None]

    def train(self, model: Model) -> None:
        """Notes that a gradient has reached the model."""
        if model not in self.trained:
            self.trained.append(model)
        if model.prefix is not None:
            return
        model.prefix = self._choose_prefix(model)
        for path, module in model.modules():
            group = next((group for types, group in _GROUP_OF_TYPE if isinstance(module, types)), None)
            if group is not None and model.name(path):
                self._suggest_group(model.name(path), group)

    def end_step(self) -> None:
        self._has_stepped, self._holders = True, Holders()
        self.called, self.trained = [], []

    def _choose_prefix(self, model: Model) -> str:
        for old in self._known if self._has_stepped else ():
            is_replaced = old.signature == model.signature or old.root() is None
            if old.prefix is not None and is_replaced and old not in self.called:
                prefix, old.prefix = old.prefix, None
                return prefix
        first = next((old for old in self._known if old.prefix == ""), None)
        if first is None:
            return ""
        taken = {path.partition(".")[0] for path, _ in first.modules()}
        kind = str(model.signature[0])
        names = (f"{kind}{'' if n == 1 else f'_{n}'}" for n in self._numbers[kind])
        return next(name for name in names if name not in taken)

    def _refresh(self, model: Model) -> None:
        """Scripts swap layers and parameters as they go."""
        if self._owns_all(model):
            return
        parts: list[tuple[str, nn.Module | Tensor]] = [*model.modules(), *model.named_parameters()]
        for path, part in parts:
            found = self.find(part)
            # What two models share belongs to the one that trains.
            if found is None or (found[1].prefix is None and found[1] not in self.called):
                self._owners[id(part)] = (weakref.ref(part), path, model)
                self.plan.clear()

    def _owns_all(self, model: Model) -> bool:
        """The usual case, which needs no paths."""
        owners = self._owners
        for module in model.modules_without_paths():
            for part in (module, *own_parameters(module).values()):
                entry = owners.get(id(part))
                if part is not None and (entry is None or entry[0]() is not part or entry[2] is not model):
                    return False
        return True

    def _adopt(self, module: nn.Module, optimized: list[set[int]]) -> Model | None:
        root = running_owner(module)
        if not has_parameters(root):
            return None
        return self._add(innermost(self._holders.smallest(root, optimized)))

    def _add(self, root: nn.Module) -> Model:
        model = Model(weakref.ref(root))
        model.signature = (type(root).__name__, *(name for name, _ in model.named_parameters()))
        self._known.append(model)
        # To look for the dead only once the table has doubled keeps the cost linear.
        if len(self._owners) >= self._prune_at:
            self._known = [old for old in self._known if old.root() is not None or old.prefix is not None]
            self._owners = {key: entry for key, entry in self._owners.items() if entry[0]() is not None}
            self._prune_at = 2 * len(self._owners)
        return model

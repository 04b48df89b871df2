"""Gives modules, parameters and buffers their names, without holding on to them."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor, nn

# Wrappers, by the attribute that holds what they wrap. They add nothing to a name.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_GROUP_OF_TYPE = (
    ((nn.Embedding, nn.EmbeddingBag), "embed"),
    ((nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase), "norm"),
    ((nn.modules.conv._ConvNd,), "conv"),
    ((nn.RNNBase, nn.RNNCellBase), "rnn"),
)


def wrapped(module: nn.Module) -> nn.Module | None:
    children = module._modules
    if isinstance(module, _PARALLEL):
        return children["module"]
    return next((children[key] for key in _WRAPPED if key in children), None) if len(children) == 1 else None


def innermost(module: nn.Module) -> nn.Module:
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _tree(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield path, module
    inner = wrapped(module)
    for key, child in module._modules.items():
        if child is not None and id(child) not in seen:
            yield from _tree(child, path if child is inner else _join(path, key), seen)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@dataclass
class Model:
    root: weakref.ref[nn.Module]
    prefix: str
    signature: tuple[object, ...]
    """Equal for a model and the one that a resume builds in its place."""

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        root = self.root()
        return iter(()) if root is None else _tree(root, self.prefix, set())

    def tensors(self, kind: str, persistent_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The `_parameters` or the `_buffers`. A tied one comes once, under its first name."""
        seen = set()
        for path, module in self.modules():
            for key, tensor in getattr(module, kind).items():
                is_wanted = not (persistent_only and key in module._non_persistent_buffers_set)
                if tensor is not None and is_wanted and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield _join(path, key), tensor


@dataclass
class Models:
    """The models of a script. The first has plain paths, and the others start with their class's name."""

    suggest_group: Callable[[str, str], None]
    known: list[Model] = field(default_factory=list)
    in_step: list[Model] = field(default_factory=list)
    _paths: dict[int, tuple[weakref.ref[nn.Module], str, Model]] = field(default_factory=dict)
    _parameter_names: dict[int, tuple[weakref.ref[Tensor], str]] = field(default_factory=dict)

    def find(self, module: nn.Module) -> tuple[str, Model] | None:
        entry = self._paths.get(id(module))
        return entry[1:] if entry is not None and entry[0]() is module else None

    def parameter_name(self, parameter: Tensor) -> str | None:
        entry = self._parameter_names.get(id(parameter))
        return entry[1] if entry is not None and entry[0]() is parameter else None

    def use(
        self, module: nn.Module, trained: Callable[[], list[set[int]]], may_replace: bool
    ) -> Model | None:
        """Notes that the step uses `module`, and returns its model if this is news."""
        found = self.find(module) or self.find(innermost(module))
        model = found[1] if found else self._adopt(module, trained(), may_replace)
        if model is None or any(model is used for used in self.in_step):
            return None
        self.in_step.append(model)
        self.refresh(model)
        return model

    def refresh(self, model: Model) -> None:
        """Scripts swap layers and parameters as they go."""
        for path, module in model.modules():
            if self.find(module) is None:
                group = next((group for types, group in _GROUP_OF_TYPE if isinstance(module, types)), None)
                if group is not None and path:
                    self.suggest_group(path, group)
                self._paths[id(module)] = (weakref.ref(module), path, model)
        for name, parameter in model.tensors("_parameters"):
            if self.parameter_name(parameter) is None:
                self._parameter_names[id(parameter)] = (weakref.ref(parameter), name)

    def end_step(self) -> None:
        self.in_step.clear()

    def _adopt(self, module: nn.Module, trained: list[set[int]], may_replace: bool) -> Model | None:
        root = _running_owner(module)
        if next(root.parameters(), None) is None:
            return None
        root = innermost(_smallest_holder(root, trained))
        model = Model(weakref.ref(root), "", ())
        model.signature = (type(root).__name__, *(name for name, _ in model.tensors("_parameters")))

        idle = [old for old in self.known if all(old is not used for used in self.in_step)]
        held = {id(inner) for inner in root.modules()}
        replaced = next((old for old in idle if id(old.root()) in held), None) or next(
            (old for old in idle if may_replace and (old.signature == model.signature or old.root() is None)),
            None,
        )
        if replaced is not None:
            self._forget(replaced)
            model.prefix = replaced.prefix
        elif self.known:
            taken = {name.partition(".")[0] for old in self.known for name, _ in old.modules()}
            names = (f"{type(root).__name__}{'' if n == 1 else f'_{n}'}" for n in range(1, len(taken) + 3))
            model.prefix = next(name for name in names if name not in taken)
        self.known.append(model)
        return model

    def _forget(self, model: Model) -> None:
        self.known = [old for old in self.known if old is not model]
        self._paths = {key: entry for key, entry in self._paths.items() if entry[2] is not model}
        stale = {id(parameter) for _, parameter in model.tensors("_parameters")}
        names = self._parameter_names.items()
        self._parameter_names = {
            key: entry for key, entry in names if entry[0]() is not None and key not in stale
        }


def _running_owner(module: nn.Module) -> nn.Module:
    """The outermost module that holds `module` and has a method running, as a `training_step` is."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_argcount > 0 and frame.f_code.co_varnames[0] == "self":
            candidate = frame.f_locals.get("self")
            if issubclass(type(candidate), nn.Module) and any(
                inner is module for inner in _modules_of(candidate)
            ):
                module = candidate  # type: ignore[assignment]
        frame = frame.f_back
    return module


def _smallest_holder(module: nn.Module, trained: list[set[int]]) -> nn.Module:
    """For a script that calls `model.encoder` and `model.head` but never `model`."""
    own = {id(parameter) for parameter in module.parameters()}
    wanted = set().union(*(parameters for parameters in trained if parameters & own))
    if wanted <= own:
        return module
    holders = []
    for candidate in gc.get_objects():
        if issubclass(type(candidate), nn.Module) and any(
            inner is module for inner in _modules_of(candidate)
        ):
            covered = len(wanted & {id(parameter) for parameter in candidate.parameters()})
            holders.append(((-covered, sum(1 for _ in candidate.modules())), candidate))
    best: nn.Module = min(holders, key=lambda holder: holder[0], default=(None, module))[1]
    return best


def _modules_of(candidate: object) -> Iterator[nn.Module]:
    """Nothing for a module whose `__init__` has not got far enough."""
    is_ready = isinstance(candidate, nn.Module) and "_modules" in vars(candidate)
    return candidate.modules() if is_ready else iter(())  # type: ignore[attr-defined]

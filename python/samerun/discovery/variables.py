"""Finds the models that the running script can reach, by the names that it has for them.

None of the script's code runs. What no variable leads to is garbage, whether or not it has been collected.
"""

import gc
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_compat
from ..support import stack

_DEEPEST = 5
_MOST_OBJECTS = 20_000
# A longer list or dict holds data.
_MOST_ITEMS = 64
_FEW_ITEMS = 8
_DEAD_ENDS = (Tensor, type, ModuleType, str, bytes, int, float, type(None))
_SEQUENCES = (list, tuple, deque)
# These say nothing by themselves, so they keep the name of what holds them.
_VAGUE = frozenset(("module", "model", "net", "network", "params", "shadow", "shadow_params", "state"))
_AVERAGE = re.compile(r"(?i)(^|[^a-z])(ema|shadow|swa|polyak|averaged?)($|[^a-z])")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")

Named = list[tuple[str, Tensor]]
Shapes = list[tuple[str, torch.Size]]


def says_average(name: str) -> bool:
    return _AVERAGE.search(name) is not None


def search() -> list[tuple[str, Any]]:
    """Modules, and the containers whose names say that they are averages. The nearest come first."""
    queue = deque((name, value, 1) for name, value in _variables())
    seen: dict[int, object] = {}
    found: dict[int, tuple[str, Any]] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, value, depth = queue.popleft()
        kind = type(value)
        if issubclass(kind, _DEAD_ENDS):
            continue
        if says_average(name) and issubclass(kind, (nn.Module, dict, *_SEQUENCES)):
            # A loop's variable may still hold the average, and is no name for it.
            if id(value) not in found or not says_average(found[id(value)][0]):
                found[id(value)] = name, value
        elif issubclass(kind, nn.Module):
            found.setdefault(id(value), (name, value))
        if depth < _DEEPEST and id(value) not in seen:
            seen[id(value)] = value
            queue += ((inner, item, depth + 1) for inner, item in _items(name, value))
    return list(found.values())


def _variables() -> list[tuple[str, Any]]:
    """The outermost frame's come first, since they have the names that the script chose."""
    frames = [each for each in stack.callers() if not each.f_code.co_filename.startswith(stack.OWN_FOLDER)][
        ::-1
    ]
    found = []
    for frame in frames:
        held = frame.f_locals
        found += list(held.items())
        # Before Python 3.13 this is a copy, which would keep the function's tensors alive.
        # The frame, `held` and the call are three references, and a fourth is the script's own `locals()`.
        is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(held) is dict
        if is_copy and frame.f_trace is None and sys.getrefcount(held) <= 3:
            held.clear()
    for held in {id(frame.f_globals): frame.f_globals for frame in frames}.values():
        found += list(held.items())
    # A notebook keeps its earlier results under `_`, `_3` and `Out`.
    return [(name, value) for name, value in found if re.fullmatch(r"(?!Out$|_oh$)_?[^\W\d_]\w*", str(name))]


def _items(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, _SEQUENCES):
        base: Any = next(each for each in _SEQUENCES if issubclass(kind, each))
        listed = list(base.__iter__(value)) if base.__len__(value) <= _MOST_ITEMS else []
        is_data = len(listed) > _FEW_ITEMS and type(listed[0]) in (dict, *_SEQUENCES)
        return () if is_data else [(f"{name}[{index}]", item) for index, item in enumerate(listed)]
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= _MOST_ITEMS else []
    elif kind is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        items = [(key, held) for key, cell in cells for held in gc.get_referents(cell)]
    else:
        items = _attributes(value)
    return [
        (_name_of_item(name, key), item)
        for key, item in items
        if type(key) in (str, int, float) and key != torch_compat.CHILDREN
    ]


def _name_of_item(holder: str, key: str | float) -> str:
    if not (isinstance(key, str) and key.isidentifier()):
        return f"{holder}[{key}]"
    return f"{holder}.{key}" if key in _VAGUE and holder != "self" else key


def _attributes(value: object) -> list[tuple[Any, Any]]:
    """A proxy may compute its `__dict__`."""
    bases = [vars(base) for base in type(value).__mro__]
    held: Any = next((base["__dict__"] for base in bases if "__dict__" in base), None)
    is_stored = type(held) in (GetSetDescriptorType, MemberDescriptorType)
    items = list(held.__get__(value).items()) if is_stored else []
    for key, slot in (each for base in bases if "__slots__" in base for each in base.items()):
        if type(slot) is MemberDescriptorType:
            with suppress(AttributeError):
                items.append((key, slot.__get__(value)))
    return items


def average(container: Any, models: list[Shapes]) -> Named:
    """Its tensors, if it is a dict of one model's under their names, or a list of them in their order."""
    for parameters in filter(None, models):
        shapes = dict(parameters)
        items: list[tuple[Any, Any]] = []
        if issubclass(type(container), dict):
            items = [
                (_WRAPPERS.sub("", key), each)
                for key, each in list(dict.items(container))
                if type(key) is str
            ]
        elif type(container) in _SEQUENCES and len(container) == len(parameters):
            items = list(zip(shapes, container, strict=True))
        named = [(key, each) for key, each in items if issubclass(type(each), Tensor)]
        fitting = [each.shape == shapes[key] for key, each in named if key in shapes]
        if fitting and all(fitting):
            return named
    return []

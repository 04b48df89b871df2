"""Finds the models that the running script can reach, by the names that it has for them.

None of the script's code runs. What no variable leads to is garbage, whether or not it has been collected.
"""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_DEEPEST = 5
_MOST_OBJECTS = 20_000
# A longer list or dict holds data.
_MOST_ITEMS = 64
_OWN_FILES = os.path.dirname(__file__) + os.sep
_DEAD_ENDS = (Tensor, Optimizer, type, ModuleType, FunctionType, str, bytes, int, float, type(None))
# These say nothing by themselves, so they keep the name of what holds them.
_VAGUE = frozenset(("module", "model", "net", "network", "params", "shadow", "shadow_params", "state"))
_AVERAGE = re.compile(r"(?i)(^|[^a-z])(ema|shadow|swa|polyak|averaged?)($|[^a-z])")

Named = list[tuple[str, Tensor]]


def search(parameter_names: list[str]) -> Iterator[tuple[str, nn.Module | Named]]:
    """Modules, and the bare tensors of an average of these parameters. The nearest come first."""
    queue = deque((name, value, 1) for name, value in _variables())
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, value, depth = queue.popleft()
        if id(value) in seen or issubclass(type(value), _DEAD_ENDS):
            continue
        seen[id(value)] = value
        if issubclass(type(value), nn.Module):
            yield name, value
        elif _AVERAGE.search(name) and (tensors := _average(value, parameter_names)):
            yield name, tensors
        if depth < _DEEPEST:
            queue += ((inner, item, depth + 1) for inner, item in _items(name, value))


def _variables() -> list[tuple[str, Any]]:
    """The outermost frame's come first, since they have the names that the script chose."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OWN_FILES):
            frames.insert(0, frame)
        frame = frame.f_back
    found = []
    for frame in frames:
        held = frame.f_locals
        found += list(held.items())
        # Before Python 3.13 this is a copy, which would keep the function's tensors alive.
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(held) is dict and frame.f_trace is None:
            held.clear()
    for held in {id(frame.f_globals): frame.f_globals for frame in frames}.values():
        found += list(held.items())
    # A notebook keeps its earlier results under `_`, `_3` and `Out`.
    return [(name, value) for name, value in found if re.fullmatch(r"(?!Out$|_oh$)_?[^\W\d_]\w*", str(name))]


def _items(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if kind is list or kind is tuple:
        return (
            [(f"{name}[{index}]", item) for index, item in enumerate(value)]
            if len(value) <= _MOST_ITEMS
            else ()
        )
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= _MOST_ITEMS else []
    else:
        items = (
            list(object.__getattribute__(value, "__dict__").items()) if _has_plain_attributes(kind) else []
        )
    return [
        (f"{name}.{key}" if key in _VAGUE and name != "self" else key, item)
        for key, item in items
        if type(key) is str and key.isidentifier() and key != "_modules"
    ]


def _has_plain_attributes(kind: type) -> bool:
    """A proxy may compute its `__dict__`."""
    found = (vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base))
    return type(next(found, None)) in (GetSetDescriptorType, MemberDescriptorType)


def _average(value: Any, parameter_names: list[str]) -> Named:
    """A dict of tensors under their names, or a list of them in the parameters' order."""
    kind, count = type(value), len(parameter_names)
    items: list[tuple[Any, Any]] = []
    if issubclass(kind, dict) and any(dict.__contains__(value, name) for name in parameter_names):
        items = list(dict.items(value))
    elif (kind is list or kind is tuple) and len(value) == count:
        items = list(zip(parameter_names, value, strict=True))
    return [(key, each) for key, each in items if type(key) is str and issubclass(type(each), Tensor)]

"""Finds the tensors in nested values, without running any code of theirs.

A batch may load or augment its items when they are looked up, and a graph may hold itself.
"""

import dataclasses
import enum
import gc
import inspect
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType, MemberDescriptorType
from typing import Any

from torch import Tensor, nn

from ..support import gaps
from ..support.gaps import Note

DEEPEST_NESTING = 8
_LEAVES = frozenset((int, float, str, bool, bytes, type(None)))


def walk(name: str, value: Any, note: Note | None = None) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in `value`, named like `batch.image` or `states[0]`."""
    return _walk(name, value, 0, {}, note)


def _walk(
    name: str, value: Any, depth: int, seen: dict[int, object], note: Note | None
) -> Iterator[tuple[str, Tensor]]:
    # `isinstance` would ask the value for its `__class__`, which wakes a lazy proxy.
    kind = type(value)
    if issubclass(kind, Tensor):
        yield name, value
        return
    if depth == DEEPEST_NESTING or id(value) in seen:
        return
    seen[id(value)] = value
    has_any = False
    for inner_name, item in _items(name, value):
        if type(item) not in _LEAVES:
            for found in _walk(inner_name, item, depth + 1, seen, note):
                has_any = True
                yield found
    if (
        note is not None
        and not has_any
        and issubclass(kind, Mapping)
        and not issubclass(kind, dict | UserDict)
    ):
        note(gaps.Gap("opaque-container", kind.__name__))


def _items(name: str, value: Any) -> Iterable[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, tuple | list):
        base: Any = tuple if issubclass(kind, tuple) else list
        items = enumerate(base.__iter__(value))
        return [(f"{name}[{index}]", item) for index, item in items if type(item) not in _LEAVES]
    if issubclass(kind, Mapping):
        entries = list(dict.items(_stored(value)))
    elif dataclasses.is_dataclass(kind) and not issubclass(kind, nn.Module):
        entries = [(field.name, _field(value, field.name)) for field in dataclasses.fields(kind)]
    else:
        return ()
    keys = (_key(key, index) for index, (key, _) in enumerate(entries))
    return [(f"{name}.{key}" if name else key, item) for key, (_, item) in zip(keys, entries, strict=True)]


def _stored(mapping: Any) -> dict[Any, Any]:
    """The dict that a mapping is, or keeps its items in."""
    kind = type(mapping)
    if issubclass(kind, dict):
        return mapping  # type: ignore[no-any-return]
    if issubclass(kind, UserDict):
        held = [_field(mapping, "data")]
    elif kind is MappingProxyType:
        held = gc.get_referents(mapping)
    else:
        held = list(object.__getattribute__(mapping, "__dict__").values()) if kind.__dictoffset__ else []
    dicts = [each for each in held if issubclass(type(each), dict) and dict.__len__(each)]
    return dicts[0] if len(dicts) == 1 else {}


def _field(value: object, name: str) -> Any:
    found = inspect.getattr_static(value, name, None)
    if type(found) is not MemberDescriptorType:
        return found
    try:
        return found.__get__(value)
    except AttributeError:
        return None


def _key(key: object, index: int) -> str:
    text = _text(key)
    return f"#{index}" if text is None else text.encode(errors="backslashreplace").decode()


def _text(key: Any) -> str | None:
    """The text of any other key comes from the script's code, and may hold an address that varies."""
    kind = type(key)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{_field(key, '_name_')}"
    if issubclass(kind, str):
        return str.__str__(key)
    if kind is tuple and all(type(each) in _LEAVES for each in key):
        return repr(key)
    return repr(key) if kind in _LEAVES else None

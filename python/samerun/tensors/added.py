"""Turns what a script gives to `samerun.add` into named tensors."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .containers import DEEPEST_NESTING, walk


def split(name: str, value: object) -> list[tuple[str, Tensor | None]]:
    """Every tensor, array and number in `value`. A part that is none of those comes with None."""
    parts = list(_parts(name, value, 0))
    if all(tensor is None for _, tensor in parts):
        raise TypeError(f"cannot add {name}: a {type(value).__name__} is no tensor, array or number")
    return parts


def _parts(name: str, value: object, depth: int) -> Iterator[tuple[str, Tensor | None]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Tensor):
        yield name, value
    elif depth == DEEPEST_NESTING:
        yield name, None
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _parts(f"{name}.{key}" if name else str(key), item, depth + 1)
    elif value is None:
        return
    # A list of plain numbers is one tensor, so that a changed element can be named.
    elif not any(walk(name, value)) and (whole := _as_tensor(value)) is not None:
        yield name, whole
        # torch makes float32 of a list, which is what older logs hold, and which would hide a small change.
        if isinstance(value, tuple | list) and whole.dtype is torch.float32:
            yield f"{name}#float64", torch.as_tensor(value, dtype=torch.float64, device="cpu")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _parts(f"{name}[{index}]", item, depth + 1)
    else:
        yield name, None


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        value = bytearray(value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    try:
        # torch takes no NumPy array with negative strides or another byte order.
        if type(value).__module__ == "numpy" and value.ndim > 0:
            value = value.astype(value.dtype.newbyteorder("="), order="C")
        return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        return None

"""Reads an optimizer: its parameters, hyperparameters and state."""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Number

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._tensors import walk

# These choose an implementation, or are a scheduler's notes. The values that they lead to are compared.
_NOT_HYPERPARAMETERS = frozenset(
    (
        *("params", "param_names", "foreach", "fused", "capturable", "differentiable"),
        *("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"),
    )
)


def parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in getattr(optimizer, "param_groups", ()):
        yield from group["params"]


def hyperparameters(optimizer: Optimizer) -> Iterator[tuple[str, str]]:
    """`lr` for the first parameter group, `lr[1]` for the second."""
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            # Newer versions of torch add options, and leave them off or imply them by the class.
            is_implied = key == "decoupled_weight_decay" and isinstance(optimizer, torch.optim.AdamW)
            if (
                key not in _NOT_HYPERPARAMETERS
                and value is not False
                and not is_implied
                and (text := _text(value))
            ):
                yield f"{key}[{index}]" if index else str(key), text


def _text(value: object) -> str | None:
    """Nothing for a string, which is usually a label."""
    if isinstance(value, Tensor):
        return _text(value.item()) if value.numel() == 1 else None
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, Number) and hasattr(value, "__float__"):
        return repr(float(value))
    if isinstance(value, tuple | list):
        return f"({', '.join(_text(item) or '?' for item in value)})"
    return None


def state(optimizer: Optimizer, parameter: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    """The kind, the name and the value of each piece of a parameter's state."""
    pieces = optimizer.state.get(parameter, {})
    for kind, value in pieces.items() if isinstance(pieces, dict) else [("state", pieces)]:
        if type(value) is Tensor:
            yield str(kind), str(kind), value
            continue
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        for name, tensor in walk(str(kind), value):
            yield str(kind), name, tensor


def steps_taken(optimizer: Optimizer) -> int | None:
    """0 for a fresh optimizer, and None for one that has state but does not count its steps."""
    states = [pieces for pieces in optimizer.state.values() if isinstance(pieces, dict) and pieces]
    counts = [holder["step"] for holder in (*states, *optimizer.param_groups) if "step" in holder]
    if counts:
        return max(int(count) for count in counts)
    return None if states else 0

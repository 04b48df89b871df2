"""Reads an optimizer: its parameters, hyperparameters and state."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from numbers import Number, Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._native import Recorder
from ..tensors.containers import walk
from ..tensors.numbers import read_later
from ..tensors.reading import Unreadable, plain

# These choose an implementation, or are a scheduler's notes. The values that they lead to are compared.
_NOT_HYPERPARAMETERS = frozenset(
    (
        *("params", "param_names", "foreach", "fused", "capturable", "differentiable"),
        *("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"),
    )
)

# A longer integer overflows a float.
_FLOAT_BITS = 1023

Pieces = tuple[tuple[str, str], ...]
"""The kind and the name of each tensor in a parameter's state."""
LateTexts = Callable[[], dict[str, str]]
"""It may be called once the step has arrived."""
_LateText = Callable[[], str | None]


class Optimizers:
    """The script's optimizers, which are not kept alive."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._has_stepped = self.has_warmed_up = False
        self.steps_before: int | None = 0
        """How many steps the first optimizer to step had taken before, or None if it does not count them."""

    def add(self, *optimizers: Optimizer) -> None:
        self._known.update((id(each), each) for each in optimizers)

    def add_stepping(self, optimizer: Optimizer) -> None:
        self.add(optimizer)
        if not self._has_stepped and not wraps_others(optimizer):
            self._has_stepped, self.steps_before = True, steps_taken(optimizer)
            if self.has_warmed_up and self.steps_before in (1, None):
                self.steps_before = 0

    def in_order(self) -> list[int]:
        """Their ids, the oldest first."""
        return list(self._known)

    def each_parameter_list(self) -> Iterator[list[Tensor]]:
        return map(parameters, self._known.values())

    def parameter_lists(self) -> list[list[Tensor]]:
        return list(self.each_parameter_list())

    def parameter_ids(self) -> list[set[int]]:
        return [set(map(id, listed)) for listed in self.each_parameter_list()]


class ByHand(Optimizer):
    """Stands for a loop that updates its weights itself. No hook hears of it."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.param_groups, self.state = [{"params": weights}], defaultdict(dict)


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def wraps_others(optimizer: Optimizer) -> bool:
    """Whether it holds optimizers, whose own steps then tell more than it does."""
    for held in vars(optimizer).values():
        if type(held) in (list, tuple, dict):
            held = next(iter(held.values() if type(held) is dict else held), None)
        if issubclass(type(held), Optimizer) and held is not optimizer:
            return True
    return False


def gradient(parameter: Tensor) -> Tensor | None:
    """Megatron's optimizers may take it from an attribute of their own."""
    if (own := parameter.grad) is not None:
        return own
    marks = vars(parameter)
    return next((marks[key] for key in ("decoupled_grad", "main_grad") if marks.get(key) is not None), None)


def hyperparameters(optimizer: Optimizer, group: dict[Any, Any], recorder: Recorder) -> LateTexts:
    texts = []
    for key, value in group.items():
        # Newer versions of torch add options, and leave them off or imply them by the class.
        is_implied = key == "decoupled_weight_decay" and isinstance(optimizer, torch.optim.AdamW)
        if key not in _NOT_HYPERPARAMETERS and value is not False and not is_implied:
            texts.append((str(key), _late_text(value, recorder)))
    return lambda: {name: text for name, late in texts if (text := late())}


def _late_text(value: object, recorder: Recorder) -> _LateText:
    if isinstance(value, tuple | list):
        items = [_late_text(item, recorder) for item in value]
        return lambda: f"({', '.join(item() or '?' for item in items)})"
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        number = read_later(recorder, value)
        return lambda: None if number is None else _text(number())
    return functools.partial(_text, value)


def _text(value: object) -> str | None:
    """A string gives None, since it is usually a label."""
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, int) and value.bit_length() > _FLOAT_BITS:
        return hex(value)
    if isinstance(value, Number) and hasattr(value, "__float__") and not isinstance(value, complex):
        return repr(float(value))
    return None


def state(optimizer: Optimizer, parameter: Tensor) -> tuple[Pieces, Iterable[Tensor]]:
    held = optimizer.state.get(parameter, {})
    if not isinstance(held, dict):
        held = {"state": held}
    if set(map(type, held.values())) == {Tensor}:
        return _named_by_kind(tuple(held)), held.values()
    pieces, tensors = [], []
    for kind, value in held.items():
        if isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= _FLOAT_BITS):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        for name, tensor in walk(str(kind), value):
            pieces.append((str(kind), name))
            tensors.append(tensor)
    return tuple(pieces), tensors


@functools.lru_cache(maxsize=64)
def _named_by_kind(kinds: tuple[object, ...]) -> Pieces:
    return tuple((str(kind), str(kind)) for kind in kinds)


def steps_taken(optimizer: Optimizer) -> int | None:
    """0 for a fresh optimizer, and None for one that has state but does not count its steps."""
    states = [pieces for pieces in optimizer.state.values() if isinstance(pieces, dict) and pieces]
    counts = [_count(holder.get("step")) for holder in (*states, *optimizer.param_groups)]
    return max((count for count in counts if count is not None), default=None if states else 0)


def _count(value: Any) -> int | None:
    if isinstance(value, Tensor):
        try:
            value = plain(value).item()
        except (Unreadable, RuntimeError):
            return None
    return int(float(value)) if isinstance(value, Real) and value < 2**63 and not value < 0 else None

"""Single numbers in tensors, such as a loss. To ask a GPU for one would make the host wait for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._native import Recorder
from .reading import Unreadable, plain, unseen

Later = Callable[[], float]
"""Gives a number as it was when it was read. It must not be called before that step has arrived."""


def read_later(recorder: Recorder, tensor: Tensor) -> Later | None:
    """The real part of the tensor's one element. None if it has no bytes."""
    try:
        with unseen():
            tensor = plain(tensor).real
            # A subclass may keep several tensors for its one element.
            if tensor.numel() > 1:
                tensor = tensor.flatten()[0]
            if seen := recorder.try_read(tensor):
                return (lambda: bool(seen.number())) if tensor.dtype is torch.bool else seen.number
            value = tensor.item()
    except Unreadable:
        return None
    return lambda: value


def number_later(recorder: Recorder, value: Tensor | float) -> Later:
    """The same for what may be a plain number, with 0 for a tensor that has no bytes."""
    if isinstance(value, Tensor):
        return read_later(recorder, value) or (lambda: 0.0)
    return lambda: value

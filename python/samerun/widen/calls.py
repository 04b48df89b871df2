"""Calls a function of torch with the wide dtype for a narrow one, and marks what it returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..torch_compat import DisableTorchFunction
from . import promotion
from .dtypes import Dtypes, is_float, storage_of, tensors_in
from .memory import Memory

Function = Callable[..., Any]
# What these return is no result of their arguments, and backward runs the script's own code.
_NOT_COMPUTING = ("__get__", "__set__", "backward", "grad")


@contextmanager
def plainly() -> Iterator[None]:
    """Inside, tensors are what they are stored as, and operators are not widened."""
    with DisableTorchFunction(), torch_compat.DisableDispatchModes():
        yield


def asked_dtype(args: Sequence[object], kwargs: dict[str, object]) -> torch.dtype | None:
    values = (torch.float64 if each is float else each for each in (*args, *kwargs.values()))
    return next(filter(is_float, values), None)


class Calls:
    def __init__(self, dtypes: Dtypes, memory: Memory) -> None:
        self.dtypes, self.memory = dtypes, memory

    def nominal(self, tensor: Tensor) -> torch.dtype:
        with DisableTorchFunction():
            return self.dtypes.nominal(tensor)

    def adopt(self, values: Sequence[object]) -> None:
        with DisableTorchFunction():
            narrow = [each for each in tensors_in(values) if self.dtypes.is_narrow(each.dtype)]
        for tensor in narrow:
            with plainly():
                self.memory.adopt(tensor)

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        dtypes, name = self.dtypes, getattr(function, "__name__", "")
        if name in _NOT_COMPUTING:
            return function(*args, **kwargs)
        if nominal := asked_dtype(args, kwargs):
            args = tuple(map(dtypes.widened, args))
            kwargs = {key: dtypes.widened(value) for key, value in kwargs.items()}
        else:
            with DisableTorchFunction():
                nominal = promotion.result_dtype(dtypes, name, list(tensors_in((*args, *kwargs.values()))))
        call = dtypes.call
        outer, (call.name, call.nominal) = (call.name, call.nominal), (name, nominal.to_real())
        try:
            result = function(*args, **kwargs)
        finally:
            call.name, call.nominal = outer
        self.adopt((result,))
        self._mark(result, nominal)
        return result

    def call_for_bytes(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """For code that is told the stored dtype. When it asks for that, it means "as the original"."""
        result, asked = function(*args, **kwargs), asked_dtype(args, kwargs)
        with DisableTorchFunction():
            original = storage_of(args[0]) if args and isinstance(args[0], Tensor) else None
        if nominal := asked if asked and self.dtypes.is_narrow(asked) else getattr(original, "nominal", None):
            self._mark(result, nominal)
        return result

    def _mark(self, result: object, nominal: torch.dtype) -> None:
        with DisableTorchFunction():
            for tensor in tensors_in((result,)):
                self.dtypes.mark(tensor, nominal)

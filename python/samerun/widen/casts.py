"""Tells the script the dtypes of its real run, and has a cast copy exactly where it really would."""

from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..torch_compat import TensorBase
from .calls import Calls, Function, asked_dtype, plainly

_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
LEGACY_TYPES = {
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
}


def legacy_type(kind: Any) -> tuple[torch.dtype | None, str]:
    """The dtype and the device of `torch.cuda.HalfTensor`, or of that name."""
    home, _, name = (kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}").rpartition(".")
    return LEGACY_TYPES.get(name), "cuda" if home == "torch.cuda" else "cpu"


class Casts:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        tensor: Any = TensorBase
        self.handlers: dict[Function, Function] = {
            tensor.dtype.__get__: lambda _, tensor: calls.nominal(tensor),
            tensor.to: lambda _, *args, **kwargs: self.to(*args, **kwargs),
            tensor.type: self._type,
            tensor.type_as: lambda _, tensor, other: self.to(tensor, other),
            torch.result_type: self._result_type,
            torch.promote_types: lambda function, *dtypes: function(*dtypes),
            torch_compat.parse_to: self._parse_to,
            **{getattr(tensor, name): self._cast for name in _CASTS},
        }

    def to(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        args = self._spelt_out(args, kwargs)
        result: Tensor = self._calls.call(TensorBase.to, tensor, *args, **kwargs)
        asked = asked_dtype(args, kwargs)
        if result is tensor and asked not in (None, self._calls.nominal(tensor)):
            # Master weights would else share the memory of their parameters.
            result = self._calls.call(TensorBase.to, tensor, asked, copy=True)
        return result

    def _parse_to(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """`Module.to` asks torch what its arguments mean, and then casts each weight."""
        return function(*self._spelt_out(args, kwargs), **kwargs)

    def _spelt_out(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """A tensor among the arguments of `to` stands for its device and its nominal dtype."""
        args = (kwargs.pop("tensor"),) if "tensor" in kwargs else args
        is_tensor = args and isinstance(args[0], Tensor)
        return (args[0].device, self._calls.nominal(args[0]), *args[1:]) if is_tensor else args

    def _cast(self, function: Function, tensor: Tensor, **kwargs: Any) -> Tensor:
        return self.to(tensor, _CASTS[function.__name__], **kwargs)

    def _type(self, function: Function, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            home, _, stored = function(tensor).rpartition(".")
            names = {dtype: name for name, dtype in LEGACY_TYPES.items()}
            return f"{home}.{names.get(self._calls.nominal(tensor), stored)}"
        if isinstance(dtype, torch.dtype):
            return self.to(tensor, dtype)
        asked, device = (self._calls.dtypes.default, "cpu") if dtype is Tensor else legacy_type(dtype)
        return function(tensor, dtype, *args, **kwargs) if asked is None else self.to(tensor, device, asked)

    def _result_type(self, function: Function, *operands: Any) -> Any:
        def as_real(each: Any) -> Any:
            is_tensor = isinstance(each, Tensor)
            return torch.empty([1] * each.dim(), dtype=self._calls.nominal(each)) if is_tensor else each

        with plainly():
            return function(*map(as_real, operands))

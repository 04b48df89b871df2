"""The wide dtype in which floats are stored, and the nominal one that each has in the real run."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .. import torch_compat

NoteNarrow = Callable[[str, torch.dtype], None]
"""Takes what has stayed narrow, and in which dtype."""

# Two of its values share a byte, so it has no wide form.
_PACKED = getattr(torch, "float4_e2m1fn_x2", None)


class _Call(threading.local):
    """The function of torch that the script is calling, which its operators cannot tell by themselves."""

    name = ""
    nominal: torch.dtype | None = None


class Dtypes:
    def __init__(self, wide: torch.dtype) -> None:
        self.wide = wide
        self.default = torch.get_default_dtype()
        """The default dtype as the script has set it."""
        self.call = _Call()
        self._widened = {
            dtype: wide.to_complex() if dtype.is_complex else wide
            for dtype in vars(torch).values()
            if is_float(dtype) and dtype.to_real().itemsize < wide.itemsize
        }

    def is_narrow(self, dtype: torch.dtype) -> bool:
        return dtype in self._widened

    def widened(self, value: Any) -> Any:
        """A narrow dtype becomes the wide one, and anything else stays."""
        return self._widened.get(value, value) if isinstance(value, torch.dtype) else value

    def nominal(self, tensor: Tensor) -> torch.dtype:
        """What backward and other C++ code have made carries no mark, and counts as of the default dtype."""
        stored = tensor.dtype
        if stored.to_real() is not self.wide:
            return stored
        real: torch.dtype = getattr(storage_of(tensor), "nominal", self.call.nominal or self.default)
        return torch.promote_types(real, torch.complex64) if stored.is_complex else real

    def mark(self, tensor: Tensor, nominal: torch.dtype, overwrites: bool = False) -> None:
        """The mark is on the storage, so that every view has it."""
        storage = storage_of(tensor) if tensor.dtype.to_real() is self.wide else None
        if storage is not None and (overwrites or not hasattr(storage, "nominal")):
            storage.nominal = nominal.to_real()


def is_float(value: object) -> TypeGuard[torch.dtype]:
    return (
        isinstance(value, torch.dtype)
        and value is not _PACKED
        and (value.is_floating_point or value.is_complex)
    )


def is_wrapper(kind: type) -> bool:
    """Such a tensor, as a DTensor is, computes by means of the plain ones inside it."""
    return getattr(kind, "__torch_dispatch__", None) is not Tensor.__torch_dispatch__


def storage_of(tensor: Any) -> Any:
    """None for a sparse tensor, and for others whose values lie in no single storage."""
    if hasattr(tensor, "__tensor_flatten__"):
        return storage_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    return (
        tensor.untyped_storage()
        if torch_compat.has_storage(tensor) and not torch_compat.is_transformed(tensor)
        else None
    )


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    """An operator's arguments and results are tensors, or lists of them."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            yield from tensors_in(value)

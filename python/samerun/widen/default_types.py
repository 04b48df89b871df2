"""Widens the default dtype and types like `FloatTensor`, which round numbers before any mode sees them."""

import functools
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..support.patches import Patch, Patches
from .calls import Calls
from .casts import LEGACY_TYPES, legacy_type


def install(patches: Patches, calls: Calls) -> None:
    _hide_default_dtype(patches, calls)
    _stand_in_for_legacy_types(patches, calls)


def _hide_default_dtype(patches: Patches, calls: Calls) -> None:
    dtypes, set_stored = calls.dtypes, torch.set_default_dtype

    def set_dtype(dtype: torch.dtype) -> None:
        set_stored(dtypes.widened(dtype))
        dtypes.default = dtype

    def set_type(kind: Any) -> None:
        dtype, device = legacy_type(kind)
        set_dtype(dtype or dtypes.default)
        torch.set_default_device(None if device == "cpu" else device)

    set_dtype(dtypes.default)
    patches.callback(lambda: set_stored(dtypes.default))
    patches.apply(
        [
            Patch("widening the default dtype", "torch:set_default_dtype", lambda _: set_dtype),
            Patch("widening the default type", "torch:set_default_tensor_type", lambda _: set_type),
            Patch(
                "showing the real default dtype", "torch:get_default_dtype", lambda _: lambda: dtypes.default
            ),
        ]
    )


def _stand_in_for_legacy_types(patches: Patches, calls: Calls) -> None:
    class Legacy(type):
        dtype: torch.dtype
        is_cuda: bool

        def __call__(cls, *args: Any, size: Any = None, device: Any = None) -> Tensor:
            device = device or ("cuda" if cls.is_cuda else "cpu")
            args = args if size is None else (torch.Size(size),)
            if len(args) == 1 and not isinstance(args[0], Integral | torch.Size):
                return torch.as_tensor(args[0], dtype=cls.dtype, device=device)
            shape = args[0] if args and isinstance(args[0], torch.Size) else args or (0,)
            return torch.empty(shape, dtype=cls.dtype, device=device)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, Tensor) and (calls.nominal(value), value.is_cuda) == (
                cls.dtype,
                cls.is_cuda,
            )

    for home in (torch, torch.cuda):
        for name, dtype in LEGACY_TYPES.items():
            members = {"dtype": dtype, "is_cuda": home is torch.cuda, "__module__": home.__name__}
            stand_in = functools.partial(lambda made, _: made, Legacy(name, (), members))
            patches.apply([Patch("widening legacy types", f"{home.__name__}:{name}", stand_in)])

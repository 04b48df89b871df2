"""The ways by which values leave torch or enter it: arrays, buffers, views of bytes, and addresses."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..support import stack
from ..torch_compat import TensorBase
from .calls import Calls, Function, asked_dtype, plainly
from .casts import Casts
from .dtypes import NoteNarrow, is_wrapper
from .memory import mirror_of

_COMPUTING = ("forward", "backward", "step")
_BYTES = "a view of a float's bytes"


def _computing_frame() -> FrameType | None:
    """Elsewhere, an array is taken for logging, or is data."""
    return next((frame for frame in stack.frames() if frame.f_code.co_name in _COMPUTING), None)


class Outside:
    def __init__(self, calls: Calls, casts: Casts, note_narrow: NoteNarrow) -> None:
        self._calls, self._casts, self._note_narrow = calls, casts, note_narrow
        self._dtypes, self._memory = calls.dtypes, calls.memory
        self._has_lent_bytes = False
        self._gave_array: tuple[int, object] | None = None
        """The call of `forward` or its like that has last turned a tensor into an array."""
        self.handlers: dict[Function, Function] = {
            TensorBase.view: self._view,
            TensorBase.data_ptr: self._address,
            torch.frombuffer: self._of_buffer,
            **dict.fromkeys((TensorBase.numpy, Tensor.__array__), self._to_array),
            **dict.fromkeys((TensorBase.tolist, TensorBase.item), self._to_numbers),
            **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), self._of_data),
        }

    def of_array(self, shared: Tensor) -> Tensor:
        """Takes a tensor that shares the memory of an array."""
        with plainly():
            frame = self._gave_array and self._dtypes.is_narrow(shared.dtype) and _computing_frame()
            if frame and self._gave_array == (id(frame), frame.f_code):
                self._note_narrow("an array of NumPy", shared.dtype)
            return self._memory.over(shared)

    def _of_data(self, function: Function, data: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if data is None:
            data = kwargs.pop("data" if "data" in kwargs else "obj")
        if type(data).__module__.startswith("numpy") and data.dtype.kind in "fc":
            with plainly():
                shared = torch.as_tensor(data, device="cpu")
            data = self.of_array(shared)
            if function is torch.tensor:
                function, kwargs = torch.asarray, kwargs | {"copy": True}
        if isinstance(data, Tensor) and (asked := asked_dtype(args, kwargs)):
            data = self._casts.to(data, asked)
        return self._calls.call(function, data, *args, **kwargs)

    def _of_buffer(self, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        with plainly():
            return self._memory.over(function(*args, **kwargs))

    def _to_numbers(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with plainly():
            self._memory.before_reading(tensor)
        return function(tensor, *args, **kwargs)

    def _to_array(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if frame := _computing_frame():
            self._gave_array = id(frame), frame.f_code
        with plainly():
            # What is written to the array must reach everything that shares the tensor's memory.
            if (mirror := mirror_of(tensor)) is not None:
                return function(mirror, *args, **kwargs)
        return function(tensor, *args, **kwargs)

    def _view(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        asked = kwargs.get("dtype", args[0] if args else None)
        if (
            not isinstance(asked, torch.dtype)
            or asked is self._calls.nominal(tensor)
            or is_wrapper(type(tensor))
        ):
            return self._calls.call(function, tensor, *args, **kwargs)
        with plainly():
            owner = tensor if torch_compat.base(tensor) is None else torch_compat.base(tensor)
            if self._dtypes.is_narrow(self._dtypes.nominal(tensor)):
                self._has_lent_bytes = True
                tensor = owner = self._memory.lend(tensor, _BYTES)
            # Bytes that come from a file are data. Those that may have been a float's are a rounding.
            if self._has_lent_bytes and self._dtypes.is_narrow(asked):
                self._note_narrow(_BYTES, asked)
            return self._memory.over(tensor.view(asked), owner)

    def _address(self, function: Function, tensor: Tensor) -> Any:
        """A kernel that is given an address reads it as the nominal dtype, as in the real run."""
        with plainly():
            if self._dtypes.nominal(tensor) is not tensor.dtype and not is_wrapper(type(tensor)):
                tensor = self._memory.lend(tensor, "a kernel outside torch")
            return function(tensor)

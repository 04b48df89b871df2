"""Has every operator compute in the wide dtype, in backward too."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..torch_compat import FakeTensor
from . import blaming, kernels, zeros
from .draws import Draws
from .dtypes import Dtypes, NoteNarrow, is_wrapper, tensors_in
from .kernels import Operator
from .memory import Memory

# Their operators only move data, and one that has failed must not be tried again.
_TRANSPORT = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "profiler")
_TORCHS_OWN = ("aten", "prims", *_TRANSPORT)


class Operators(torch_compat.DispatchMode):
    def __init__(self, dtypes: Dtypes, memory: Memory, draws: Draws, note_narrow: NoteNarrow) -> None:
        super().__init__()
        self._dtypes, self._memory, self._note_narrow = dtypes, memory, note_narrow
        self._forms = draws.forms | kernels.WIDE_FORMS

    def __torch_dispatch__(
        self, operator: Operator, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(is_wrapper(kind) and kind is not FakeTensor for kind in types):
            # The wrapper then calls the operator on its plain tensors, which comes here again.
            return NotImplemented
        kwargs = kwargs or {}
        if isinstance(operator, torch_compat.HigherOrderOperator):
            with self:
                return kernels.run_in_parts(operator, *args, **kwargs)
        with torch_compat.DisableTorchFunction():
            if operator is torch.ops.aten.lift_fresh.default and self._has_skipped_conversion(args[0]):
                return args[0].clone()
            if operator.is_view or operator is torch.ops.aten.promote_types.default:
                return operator(*args, **kwargs)
            try:
                return self._compute(operator, args, kwargs)
            except Exception as error:
                blaming.note_operator(error, operator.name())
                raise

    def _has_skipped_conversion(self, tensor: Tensor) -> bool:
        """`torch.Tensor(array)` shares the memory of a wide array, which the real run converts."""
        dtypes = self._dtypes
        is_of_array = tensor.dtype is dtypes.wide and not tensor.untyped_storage().resizable()
        return is_of_array and dtypes.is_narrow(dtypes.default)

    def _compute(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        memory, widened = self._memory, self._dtypes.widened
        for tensor in tensors_in((*args, *kwargs.values())):
            memory.adopt(tensor)
            if memory.has_mirrors:
                memory.before_reading(tensor)
        args, kwargs = (
            [widened(each) for each in args],
            {name: widened(each) for name, each in kwargs.items()},
        )
        try:
            result = self._run_wide(operator, args, kwargs)
        except Exception as refusal:
            result = self._run_narrow(operator, args, kwargs, refusal)
        for tensor in tensors_in((result,)):
            if self._dtypes.is_narrow(tensor.dtype) and tensor.numel() > 0:
                self._see_narrow_result(operator, tensor)
        if memory.has_mirrors:
            for tensor in kernels.written(operator, args, kwargs):
                memory.after_writing(tensor)
        return result

    def _run_wide(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        tensors = list(tensors_in(args))
        if any(tensor.is_meta or type(tensor) is FakeTensor for tensor in tensors):
            return operator(*args, **kwargs)
        if operator.namespace not in _TORCHS_OWN:
            return self._run_custom(operator, tensors, args, kwargs)
        if form := self._forms.get(name):
            return form(operator, *args, **kwargs)
        result = operator(*args, **kwargs)
        if clear_cancelled := zeros.SUMS.get(name):
            clear_cancelled(operator, args, kwargs, result)
        return result

    def _run_custom(
        self, operator: Operator, tensors: list[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """A custom operator may be made of torch's own, which would else round inside it unseen."""
        if not tensors:
            return operator(*args, **kwargs)
        backend = torch_compat.dispatch_key_for_device(tensors[0].device.type)
        with self:
            return operator.redispatch(
                torch.DispatchKeySet(getattr(torch.DispatchKey, backend)), *args, **kwargs
            )

    def _run_narrow(self, operator: Operator, args: Any, kwargs: dict[str, Any], refusal: Exception) -> Any:
        """If no dtype will do, the error is the script's own."""
        if operator.namespace in _TRANSPORT or isinstance(refusal, torch.OutOfMemoryError):
            raise refusal
        floats = [
            tensor for tensor in tensors_in((*args, *kwargs.values())) if tensor.dtype is self._dtypes.wide
        ]
        as_in_script = {id(tensor): self._dtypes.nominal(tensor) for tensor in floats}
        for dtypes in (
            dict.fromkeys(as_in_script, torch.float32),
            as_in_script,
            # What backward has computed does not tell its nominal dtype.
            dict.fromkeys(as_in_script, torch.bfloat16),
            dict.fromkeys(as_in_script, torch.float16),
        ):
            narrowest = min(dtypes.values(), key=lambda dtype: dtype.itemsize, default=self._dtypes.wide)
            with suppress(Exception):
                if narrowest is not self._dtypes.wide:
                    result = kernels.run_narrow(self._dtypes, operator, args, kwargs, dtypes)
                    self._note_narrow(f"the operator {operator.name()}", narrowest)
                    return result
        raise refusal

    def _see_narrow_result(self, operator: Operator, tensor: Tensor) -> None:
        self._note_narrow(f"the operator {operator.name()}", tensor.dtype)
        self._memory.adopt(tensor)

"""Stands between the script and torch's functions, so that the script sees the dtypes of its real run.

It then takes the same branches, reads the same `finfo`, and gets a copy from a cast exactly where it really would.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .. import _source
from . import _blame, _promotion
from ._dtypes import Dtypes, NoteNarrow, is_float, is_wrapper, storage_of, tensors_in
from ._memory import Memory

Function = Callable[..., Any]

# These modules describe a tensor's bytes, to save, send, check or wrap them. A nominal dtype would corrupt those.
_HANDLE_BYTES = (
    *("samerun._", "samerun.frameworks", "safetensors", "torch._tensor", "torch._utils", "torch.storage"),
    *("torch.serialization", "torch.multiprocessing", "torch.utils.checkpoint", "torch._subclasses"),
    *("torch._prims", "torch._refs", "torch._meta_registrations", "torch.distributed.tensor"),
    *("torch.distributed.checkpoint", "torch.distributed._functional_collectives"),
)
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
LEGACY_TYPES = {
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
}
_COMPUTING = ("forward", "backward", "step")


@contextmanager
def plainly() -> Iterator[None]:
    """Inside, tensors are what they are stored as, and operators are not widened."""
    with DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _computing_frame() -> FrameType | None:
    """Elsewhere, an array or an address is taken for logging, loading or telling tensors apart."""
    return next((frame for frame in _source.frames() if frame.f_code.co_name in _COMPUTING), None)


class Calls(TorchFunctionMode):
    def __init__(self, dtypes: Dtypes, memory: Memory, note_narrow: NoteNarrow) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtypes, self._memory, self._note_narrow = dtypes, memory, note_narrow
        self._has_lent_bytes = False
        self._gave_numpy: tuple[int, object] | None = None
        """The call of `forward` or its like that has last turned a tensor into an array."""
        self._special: dict[Function, Callable[..., Any]] = {
            Tensor.dtype.__get__: self._dtype,  # type: ignore[attr-defined]
            Tensor.grad.__get__: self._gradient,  # type: ignore[union-attr]
            Tensor.to: self._to,
            Tensor.type: self._type,
            Tensor.type_as: lambda _, tensor, other: self._to(Tensor.to, tensor, other),
            Tensor.view: self._view,
            Tensor.data_ptr: self._address,
            torch.result_type: self._result_type,
            torch.promote_types: lambda function, *dtypes: function(*dtypes),
            **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item), self._export),
            **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), self._of_data),
            **dict.fromkeys((torch.rms_norm, torch.nn.functional.rms_norm), self._rms_norm),
            **dict.fromkeys((torch.nan_to_num, Tensor.nan_to_num, Tensor.nan_to_num_), self._nan_to_num),
            **{getattr(Tensor, name): self._cast for name in _CASTS},
            torch.frombuffer: self._of_buffer,
            torch.nn.functional.scaled_dot_product_attention: self._attend,
        }
        if (gradient_dtype := getattr(Tensor, "grad_dtype", None)) is not None:
            self._special[gradient_dtype.__get__] = self._gradient_dtype
            self._special[gradient_dtype.__set__] = self._set_gradient_dtype

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            caller = _module_of(sys._getframe(1))
            if caller.startswith(_HANDLE_BYTES):
                return self._for_bytes(function, *args, **kwargs)
            self._adopt((*args, *kwargs.values()))
            if caller.startswith("torch.") and function in (Tensor.view, Tensor.data_ptr):
                # FSDP sends tensors of mixed dtypes as bytes, and those must be the wide ones.
                return self._call(function, *args, **kwargs)
            return self._special.get(function, self._call)(function, *args, **kwargs)
        except Exception as error:
            _blame.note_operator(error, getattr(function, "__name__", ""))
            raise

    def _adopt(self, values: Sequence[object]) -> None:
        with DisableTorchFunction():
            narrow = [each for each in tensors_in(values) if self._dtypes.is_narrow(each.dtype)]
        for tensor in narrow:
            with plainly():
                self._memory.adopt(tensor)

    def _nominal(self, tensor: Tensor) -> torch.dtype:
        with DisableTorchFunction():
            return self._dtypes.nominal(tensor)

    def _call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Any function: it gets the wide dtype for a narrow one, and its results get their nominal dtype."""
        dtypes, name, values = self._dtypes, getattr(function, "__name__", ""), (*args, *kwargs.values())
        if name in ("__get__", "__set__", "backward", "grad"):
            return function(*map(dtypes.widened, args), **kwargs)
        asked = next(filter(is_float, values), None)
        with DisableTorchFunction():
            nominal = asked or _promotion.result_dtype(dtypes, name, list(tensors_in(values)))
        if asked is not None:
            args = tuple(map(dtypes.widened, args))
            kwargs = {key: dtypes.widened(value) for key, value in kwargs.items()}
        call = dtypes.call
        outer, (call.name, call.nominal) = (call.name, call.nominal), (name, nominal.to_real())
        try:
            result = function(*args, **kwargs)
        finally:
            call.name, call.nominal = outer
        self._adopt((result,))
        with DisableTorchFunction():
            for tensor in tensors_in((result,)):
                dtypes.mark(tensor, nominal)
        return result

    def _for_bytes(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with DisableTorchFunction():
            source = storage_of(args[0]) if args and isinstance(args[0], Tensor) else None
            asked = next((each for each in (*args, *kwargs.values()) if is_float(each)), self._dtypes.wide)
            nominal = asked if self._dtypes.is_narrow(asked) else getattr(source, "nominal", None)
            for tensor in tensors_in((result,)) if nominal else ():
                self._dtypes.mark(tensor, nominal)  # type: ignore[arg-type]
        return result

    # What the script asks about a tensor

    def _dtype(self, _: Function, tensor: Tensor) -> torch.dtype:
        return self._nominal(tensor)

    def _result_type(self, function: Function, *operands: Any) -> torch.dtype:
        def as_real(each: Any) -> Any:
            is_tensor = isinstance(each, Tensor)
            return torch.empty([1] * each.dim(), dtype=self._nominal(each)) if is_tensor else each

        with plainly():
            return function(*map(as_real, operands))  # type: ignore[no-any-return]

    def _gradient(self, function: Function, tensor: Tensor) -> Tensor | None:
        gradient: Tensor | None = function(tensor)
        if gradient is not None:
            with DisableTorchFunction():
                self._dtypes.mark(gradient, self._nominal_of_gradient(tensor), overwrites=True)
        return gradient

    def _nominal_of_gradient(self, tensor: Tensor) -> torch.dtype:
        with DisableTorchFunction():
            return getattr(storage_of(tensor), "nominal_of_gradient", None) or self._dtypes.nominal(tensor)

    def _gradient_dtype(self, function: Function, tensor: Tensor) -> torch.dtype | None:
        return function(tensor) and self._nominal_of_gradient(tensor)

    def _set_gradient_dtype(self, function: Function, tensor: Tensor, dtype: torch.dtype | None) -> None:
        function(tensor, self._dtypes.widened(dtype))
        with DisableTorchFunction():
            if (storage := storage_of(tensor)) is not None:
                storage.nominal_of_gradient = dtype

    # Casts

    def _cast(self, function: Function, tensor: Tensor, **kwargs: Any) -> Tensor:
        return self._to(Tensor.to, tensor, _CASTS[function.__name__], **kwargs)

    def _to(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, self._nominal(args[0]), *args[1:])
        result: Tensor = self._call(function, tensor, *args, **kwargs)
        asked = next(filter(is_float, (*args, *kwargs.values())), None)
        if result is tensor and asked not in (None, self._nominal(tensor)):
            # Master weights would else share the memory of their parameters.
            result = self._call(function, tensor, asked, copy=True)
        return result

    def _type(self, function: Function, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            home, _, name = function(tensor).rpartition(".")
            names = {dtype: name for name, dtype in LEGACY_TYPES.items()}
            return f"{home}.{names.get(self._nominal(tensor), name)}"
        if isinstance(dtype, torch.dtype):
            return self._to(Tensor.to, tensor, dtype)
        home, _, name = (
            dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        ).rpartition(".")
        if name not in LEGACY_TYPES:
            return function(tensor, dtype, *args, **kwargs)
        return self._to(Tensor.to, tensor, "cuda" if home == "torch.cuda" else "cpu", LEGACY_TYPES[name])

    # Memory that others can reach

    def of_outside(self, narrow: Tensor) -> Tensor:
        """Takes a tensor that shares the memory of an array."""
        with plainly():
            is_rounded = self._dtypes.is_narrow(narrow.dtype) and self._gave_numpy is not None
            if is_rounded and (frame := _computing_frame()) and self._gave_numpy == (id(frame), frame.f_code):
                self._note_narrow("an array of NumPy", narrow.dtype)
            return self._memory.over(narrow)

    def _of_data(self, function: Function, data: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if data is None:
            data = kwargs.pop("data" if "data" in kwargs else "obj")
        asked = next(filter(is_float, (*args, *kwargs.values())), None)
        if type(data).__module__.startswith("numpy") and data.dtype.kind in "fc":
            with plainly():
                shared = torch.as_tensor(data, device="cpu")
            data = self.of_outside(shared)
            if function is torch.tensor:
                function, kwargs = torch.asarray, kwargs | {"copy": True}
        if isinstance(data, Tensor) and asked is not None:
            data = self._to(Tensor.to, data, asked)
        return self._call(function, data, *args, **kwargs)

    def _of_buffer(self, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        with plainly():
            return self._memory.over(function(*args, **kwargs))

    def _export(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with plainly():
            self._memory.before_reading(tensor)
        if function in (Tensor.numpy, Tensor.__array__) and (frame := _computing_frame()):
            self._gave_numpy = id(frame), frame.f_code
        return function(tensor, *args, **kwargs)

    def _view(self, function: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        asked = kwargs.get("dtype", args[0] if args else None)
        if not isinstance(asked, torch.dtype) or asked is self._nominal(tensor) or is_wrapper(type(tensor)):
            return self._call(function, tensor, *args, **kwargs)  # type: ignore[no-any-return]
        with plainly():
            owner = tensor if tensor._base is None else tensor._base
            if self._dtypes.is_narrow(self._nominal(tensor)):
                self._has_lent_bytes = True
                tensor = owner = self._memory.lend(tensor, "a view of a float's bytes")
            if self._has_lent_bytes and self._dtypes.is_narrow(asked):
                self._note_narrow("a view of a float's bytes", asked)
            return self._memory.over(tensor.view(asked), owner)

    def _address(self, function: Function, tensor: Tensor) -> int:
        """A kernel that is given an address reads it as the nominal dtype, as in the real run."""
        with plainly():
            is_widened = self._dtypes.nominal(tensor) is not tensor.dtype and not is_wrapper(type(tensor))
            if is_widened and _computing_frame():
                tensor = self._memory.lend(tensor, "a kernel outside torch")
            return function(tensor)  # type: ignore[no-any-return]

    # Functions whose defaults depend on the dtype

    def _rms_norm(
        self, function: Function, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Any:
        eps = _default_rms_epsilon(self._nominal(input)) if eps is None else eps
        return self._call(function, input, normalized_shape, weight, eps)

    def _nan_to_num(
        self,
        function: Function,
        input: Tensor,
        nan: Any = 0.0,
        posinf: Any = None,
        neginf: Any = None,
        **kwargs: Any,
    ) -> Any:
        if is_float(nominal := self._nominal(input)):
            posinf = torch.finfo(nominal).max if posinf is None else posinf
            neginf = torch.finfo(nominal).min if neginf is None else neginf
        return self._call(function, input, nan, posinf, neginf, **kwargs)

    def _attend(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The script may have allowed only kernels that take no float64."""
        backends = [SDPBackend.MATH]
        key = args[1] if len(args) > 1 else kwargs["key"]
        # With one key, the fused kernel leaves rounding where the queries' gradient is zero.
        if key.is_cpu and key.shape[-2] > 1:
            backends.append(SDPBackend.FLASH_ATTENTION)
        with sdpa_kernel(backends):
            return self._call(function, *args, **kwargs)


def _default_rms_epsilon(dtype: torch.dtype) -> float:
    """Versions of torch differ in whether that of a 16-bit input is its own or that of float32."""
    with plainly():
        value = 2.0**-10
        normed = torch.rms_norm(torch.full([1], value, dtype=dtype), [1]).item()
    return torch.finfo(dtype if normed < 0.5 else torch.promote_types(dtype, torch.float32)).eps

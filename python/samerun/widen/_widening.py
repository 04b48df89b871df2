"""Puts the two modes on every thread of a script, and mends what they cannot see."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .. import _compiled, _gaps
from .._patches import Function, Patches
from . import _blame
from ._calls import LEGACY_TYPES, Calls, plainly
from ._draws import Draws
from ._dtypes import Dtypes, storage_of
from ._memory import Memory
from ._operators import Operators


class Widening(Patches):
    """It begins when it is made, and ends when it is closed. `note` is told what a report must list."""

    def __init__(self, config: dict[str, Any], note: Callable[[_gaps.Gap], None], is_temporary: bool) -> None:
        super().__init__()
        self._note = note
        self._dtypes = dtypes = Dtypes(getattr(torch, config["widen"]))
        self._memory = Memory(dtypes, self._note_narrow)
        draws = Draws(dtypes, config.get("fixed_dropout", False), lambda: note(_gaps.FIXED_DROPOUT))
        self._calls = Calls(dtypes, self._memory, self._note_narrow)
        self._operators = Operators(dtypes, self._memory, draws, self._note_narrow)
        if is_temporary:
            self._memory.originals = []
            self.callback(plainly()(self._memory.restore))
        self._hide_default_dtype()
        self._stand_in_for_legacy_types()
        self._turn_compiler_off()
        self.wrap(torch, "from_numpy", self._wrap_from_numpy)
        self.wrap(torch, "load", plainly())
        self.wrap(torch._utils, "_rebuild_tensor", plainly())
        for caller in (torch.autograd, torch.autograd.graph):
            self.wrap(caller, "_engine_run_backward", self._wrap_backward)
        self._send_nominal_dtypes()
        self.wrap(threading.Thread, "_bootstrap_inner", self._modes())
        self.enter_context(self._modes())

    def before_reading(self, tensor: Tensor) -> None:
        """Brings a tensor up to date for the recorder, which reads memory without an operator."""
        with plainly():
            self._memory.adopt(tensor)
            self._memory.before_reading(tensor)

    @contextmanager
    def _modes(self) -> Iterator[None]:
        """torch keeps its modes for each thread."""
        torch._C._push_on_torch_dispatch_stack(self._operators)
        try:
            with self._calls:
                yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _note_narrow(self, what: str, dtype: torch.dtype) -> None:
        self._note(_gaps.stayed_narrow(_blame.here(what), dtype.to_real().itemsize))

    def _wrap_backward(self, original: Function) -> Function:
        """A function mode is off while it handles `backward`, but hooks and recomputation are the script's code.

        The engine hands this thread's modes on to those of its GPUs.
        """

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if self._calls in torch.overrides._get_current_function_mode_stack():  # type: ignore[no-untyped-call]
                return original(*args, **kwargs)
            with self._calls:
                return original(*args, **kwargs)

        return run_backward

    def _wrap_from_numpy(self, original: Function) -> Function:
        def from_numpy(array: Any) -> Tensor:
            with plainly():
                shared = original(array)
            return self._calls.of_outside(shared)

        return from_numpy

    def _send_nominal_dtypes(self) -> None:
        """A loader's workers hand over their batches by pickling them."""
        reduce_tensor = torch.multiprocessing.reductions.reduce_tensor

        def reduce(tensor: Tensor) -> tuple[Function, tuple[Any, ...]]:
            with plainly():
                return _received, (getattr(storage_of(tensor), "nominal", None), *reduce_tensor(tensor))

        ForkingPickler.register(Tensor, reduce)
        self.callback(ForkingPickler.register, Tensor, reduce_tensor)

    def _hide_default_dtype(self) -> None:
        """Python's numbers become tensors of the default dtype before any mode sees them."""
        dtypes, set_default = self._dtypes, torch.set_default_dtype

        def set_nominal(dtype: torch.dtype) -> None:
            dtypes.default = dtype
            set_default(dtypes.widened(dtype))

        def set_type(kind: Any) -> None:
            home, _, name = (
                kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
            ).rpartition(".")
            set_nominal(LEGACY_TYPES[name])
            torch.set_default_device("cuda" if home == "torch.cuda" else None)

        set_nominal(dtypes.default)
        self.callback(lambda: set_default(dtypes.default))
        self.wrap(torch, "set_default_dtype", lambda _: set_nominal)
        self.wrap(torch, "set_default_tensor_type", lambda _: set_type)
        self.wrap(torch, "get_default_dtype", lambda _: lambda: dtypes.default)

    def _stand_in_for_legacy_types(self) -> None:
        """`torch.FloatTensor(data)` rounds its data where no mode sees it."""
        dtypes = self._dtypes

        class Legacy(type):
            dtype: torch.dtype
            is_cuda: bool

            def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
                if len(args) == 1 and not isinstance(args[0], int | torch.Size):
                    return torch.asarray(args[0], dtype=cls.dtype, device=cls.device(), **kwargs)
                size = args[0] if len(args) == 1 else args or 0
                return torch.empty(size, dtype=cls.dtype, **{"device": cls.device()} | kwargs)

            def __instancecheck__(cls, value: object) -> bool:
                with plainly():
                    return isinstance(value, Tensor) and (dtypes.nominal(value), value.is_cuda) == (
                        cls.dtype,
                        cls.is_cuda,
                    )

            def device(cls) -> str:
                return "cuda" if cls.is_cuda else "cpu"

        for home in (torch, torch.cuda):
            for name, dtype in LEGACY_TYPES.items():
                members = {"dtype": dtype, "is_cuda": home is torch.cuda, "__module__": home.__name__}
                self.put(home, name, Legacy(name, (), members))

    def _turn_compiler_off(self) -> None:
        """Compiled code would round as it was traced. Its wrappers stay, since names and checkpoints show them."""
        stances: list[Any] = []

        def run_eagerly() -> None:
            if not stances:
                stances.append(torch.compiler.set_stance("force_eager"))

        def wrap_compile(original: Function) -> Function:
            def compile(*args: Any, **kwargs: Any) -> Any:
                run_eagerly()
                return original(*args, **kwargs)

            return compile

        # To set the stance imports the compiler, which takes seconds.
        if "torch._dynamo" in sys.modules:
            run_eagerly()
        self.wrap(torch, "compile", wrap_compile)
        self.put(_compiled, "is_off", True)
        self.callback(lambda: [stance.__exit__(None, None, None) for stance in stances])


def _received(nominal: torch.dtype | None, rebuild: Function, arguments: tuple[Any, ...]) -> Any:
    with plainly():
        tensor = rebuild(*arguments)
        if nominal is not None:
            storage_of(tensor).nominal = nominal
    return tensor

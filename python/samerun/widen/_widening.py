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
from . import _blame, _default_types
from ._calls import Calls, plainly
from ._casts import Casts
from ._defaults import Defaults
from ._draws import Draws
from ._dtypes import Dtypes, storage_of
from ._functions import Functions
from ._gradients import Gradients
from ._memory import Memory
from ._operators import Operators
from ._outside import Outside


class Widening(Patches):
    """It begins when it is made, and ends when it is closed. `note` is told what a report must list."""

    def __init__(self, config: dict[str, Any], note: Callable[[_gaps.Gap], None], is_temporary: bool) -> None:
        super().__init__()
        self._note = note
        dtypes = Dtypes(getattr(torch, config["widen"]))
        self._memory = Memory(dtypes, self._note_narrow)
        draws = Draws(dtypes, config.get("fixed_dropout", False), lambda: note(_gaps.FIXED_DROPOUT))
        calls = Calls(dtypes, self._memory)
        casts = Casts(calls)
        self._outside = Outside(calls, casts, self._note_narrow)
        handlers = casts.handlers | self._outside.handlers | Defaults(calls).handlers
        self._functions = Functions(calls, handlers | Gradients(calls, self).handlers)
        self._operators = Operators(dtypes, self._memory, draws, self._note_narrow)
        if is_temporary:
            self._memory.originals = []
            self.callback(plainly()(self._memory.restore))
        _default_types.install(self, calls)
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
            with self._functions:
                yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _note_narrow(self, what: str, dtype: torch.dtype) -> None:
        self._note(_gaps.stayed_narrow(_blame.here(what), dtype.to_real().itemsize))

    def _wrap_backward(self, original: Function) -> Function:
        """A function mode is off while it handles `backward`, but hooks and recomputation need it.

        The engine hands this thread's modes on to those of its GPUs.
        """

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if self._functions in torch.overrides._get_current_function_mode_stack():
                return original(*args, **kwargs)
            with self._functions:
                return original(*args, **kwargs)

        return run_backward

    def _wrap_from_numpy(self, original: Function) -> Function:
        def from_numpy(array: Any) -> Tensor:
            with plainly():
                shared = original(array)
            return self._outside.of_array(shared)

        return from_numpy

    def _send_nominal_dtypes(self) -> None:
        """A loader's workers hand over their batches by pickling them."""
        reduce_tensor = torch.multiprocessing.reductions.reduce_tensor

        def reduce(tensor: Tensor) -> tuple[Function, tuple[Any, ...]]:
            with plainly():
                return _received, (getattr(storage_of(tensor), "nominal", None), *reduce_tensor(tensor))

        ForkingPickler.register(Tensor, reduce)
        self.callback(ForkingPickler.register, Tensor, reduce_tensor)

    def _turn_compiler_off(self) -> None:
        """Compiled code would round as it was traced. Its wrappers stay, since checkpoints name them."""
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

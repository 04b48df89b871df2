"""Puts the two modes on every thread of a script, and mends what they cannot see."""

from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..support import gaps
from ..support.patches import Function, Patch, Patches
from . import blaming, default_types
from .calls import Calls, plainly
from .casts import Casts
from .defaults import Defaults
from .draws import Draws
from .dtypes import Dtypes, storage_of
from .functions import Functions
from .gradients import Gradients
from .memory import Memory
from .operators import Operators
from .outside import Outside


class Widening(Patches):
    """It begins when it is made, and ends when it is closed. `note` is told what a report must list."""

    def __init__(self, config: dict[str, Any], note: gaps.Note, is_temporary: bool) -> None:
        super().__init__()
        self._note = note
        dtypes = Dtypes(getattr(torch, config["widen"]))
        self._memory = Memory(dtypes, self._note_narrow)
        draws = Draws(dtypes, config.get("fixed_dropout", False), lambda: note(gaps.FIXED_DROPOUT))
        calls = Calls(dtypes, self._memory)
        casts = Casts(calls)
        self._outside = Outside(calls, casts, self._note_narrow)
        handlers = casts.handlers | self._outside.handlers | Defaults(calls).handlers
        gradients = Gradients(calls)
        self._functions = Functions(calls, handlers | gradients.handlers)
        self._operators = Operators(dtypes, self._memory, draws, self._note_narrow)
        if is_temporary:
            self._memory.originals = []
            self.callback(plainly()(self._memory.restore))
        default_types.install(self, calls)
        self._turn_compiler_off()
        engines = (f"torch.autograd{caller}:{torch_compat.RUN_BACKWARD}" for caller in ("", ".graph"))
        self.apply(
            [
                Patch("widening arrays", "torch:from_numpy", self._wrap_from_numpy),
                Patch("loading narrow checkpoints", "torch:load", plainly()),
                Patch("unpickling narrow tensors", torch_compat.REBUILD_TENSOR, plainly()),
                *(Patch("widening hooks and recomputation", each, self._wrap_backward) for each in engines),
                Patch("widening other threads", "threading:Thread._bootstrap_inner", self._modes()),
                *gradients.patches(),
            ]
        )
        self._send_nominal_dtypes()
        self.enter_context(self._modes())

    def before_reading(self, tensor: Tensor) -> None:
        """Brings a tensor up to date for the recorder, which reads memory without an operator."""
        with plainly():
            self._memory.adopt(tensor)
            self._memory.before_reading(tensor)

    @contextmanager
    def _modes(self) -> Iterator[None]:
        """torch keeps its modes for each thread."""
        torch_compat.push_mode(self._operators)
        try:
            with self._functions:
                yield
        finally:
            torch_compat.pop_mode()

    def _note_narrow(self, what: str, dtype: torch.dtype) -> None:
        bits = 32 if dtype.to_real().itemsize >= 4 else 16
        self._note(gaps.Gap(f"stayed-in-{bits}-bits", blaming.here(what)))

    def _wrap_backward(self, original: Function) -> Function:
        """A function mode is off while it handles `backward`, but hooks and recomputation need it.

        The engine hands this thread's modes on to those of its GPUs.
        """

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if self._functions in torch_compat.function_modes():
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
        if torch_compat.is_compiler_imported():
            run_eagerly()
        self.apply([Patch("running compiled code eagerly", "torch:compile", wrap_compile)])
        torch_compat.is_compiler_off = True
        self.callback(setattr, torch_compat, "is_compiler_off", False)
        self.callback(lambda: [stance.__exit__(None, None, None) for stance in stances])


def _received(nominal: torch.dtype | None, rebuild: Function, arguments: tuple[Any, ...]) -> Any:
    with plainly():
        tensor = rebuild(*arguments)
        if nominal is not None:
            storage_of(tensor).nominal = nominal
    return tensor

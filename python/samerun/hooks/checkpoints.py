"""Sees both kinds of `torch.utils.checkpoint` run a function, and run it again."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import torch_compat
from ..guard.segments import Firsts, Run
from ..step import ongoing
from ..support.patches import Function, Patch
from ..tensors import cuda_graphs


class _Thread(threading.local):
    runs: tuple[Run, ...] = ()
    """Checkpoints may be nested, and the outermost comes first."""


_thread = _Thread()


@torch_compat.run_eagerly
def _guarded(action: Callable[..., Any], *arguments: object) -> Any:
    if (
        (active := ongoing.tracker) is None
        or active.watch is None
        or torch_compat.is_tracing()
        or cuda_graphs.is_capturing()
    ):
        return None
    return active.safely(action, *arguments)


@contextmanager
def _running(firsts: Firsts, is_first: bool) -> Iterator[Run | None]:
    watch = None if ongoing.tracker is None else ongoing.tracker.watch
    run, outer = None if watch is None else watch.begin_run(firsts, is_first), _thread.runs
    # Backward may recompute one function in the middle of another, of which it is no part.
    _thread.runs = (outer if is_first else ()) + (() if run is None else (run,))
    try:
        yield run
    finally:
        _thread.runs = outer


def _wrap_call(original: Function) -> Function:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (runs := _thread.runs) or torch_compat.frame_callback():
            return original(module, *args, **kwargs)
        runs[-1].modules.append(module)
        try:
            output = original(module, *args, **kwargs)
        finally:
            runs[-1].modules.pop()
        for run in runs:
            _guarded(run.output, module, output)
        return output

    return call


def _wrap_reentrant(original: Function) -> Function:
    def forward(context: Any, function: Function, *args: Any) -> Any:
        if is_dynamo_compiling() or not any(context.needs_input_grad):
            return original(context, function, *args)
        firsts: Firsts = {}

        @torch_compat.never_compile
        def watched(*inputs: Any) -> Any:
            with _running(firsts, is_first=not torch.is_grad_enabled()) as run:
                output = function(*inputs)
            if run is not None:
                _guarded(run.output, None, output)
            return output

        return original(context, watched, *args)

    return forward


def _watching(hooks: Any, is_first: bool) -> type:
    """Without reentry, these hooks are given each tensor that autograd saves."""

    class Watching(hooks):  # type: ignore[misc]
        def __init__(self, frame: Any, *more: Any) -> None:
            super().__init__(frame, *more)
            firsts = vars(frame if is_first else frame()).setdefault("_samerun_firsts", {})
            self._running = _running(firsts, is_first)
            self._runs: list[Run] = []
            pack, runs = self.pack_hook, self._runs

            @functools.wraps(pack)
            def pack_hook(tensor: Tensor) -> Any:
                for run in runs:
                    _guarded(run.saved, tensor)
                return pack(tensor)

            self.pack_hook: Function = torch_compat.never_compile(pack_hook)

        def __enter__(self) -> Any:
            entered = super().__enter__()
            self._runs.extend(filter(None, [self._running.__enter__()]))
            return entered

        def __exit__(self, *raised: Any) -> Any:
            self._runs.clear()
            self._running.__exit__(None, None, None)
            return super().__exit__(*raised)

    return Watching


_FIRST, _AGAIN = torch_compat.CHECKPOINT_HOOKS
PATCHES = [
    Patch("the outputs of checkpointed modules", "torch.nn:Module.__call__", _wrap_call),
    Patch("reentrant checkpoints", "torch.utils.checkpoint:CheckpointFunction.forward", _wrap_reentrant),
    Patch("what a checkpoint saves", _FIRST, functools.partial(_watching, is_first=True)),
    Patch("what a checkpoint recomputes", _AGAIN, functools.partial(_watching, is_first=False)),
]

"""Keeps samerun's hooks out of what `torch.compile` and other tracers see."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

is_off = False
"""Whether what the script has compiled runs eagerly all the same, as it does when widened."""

# The C side of the compiler, which unlike `torch._dynamo` costs nothing to import.
_frames: Any = torch._C._dynamo.eval_frame
_TRACING_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


def never_compile(function: Function) -> Function:
    """The compiler may inline `function`, but does not take its frame for one to compile."""
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        _frames.set_code_exec_strategy(
            function.__code__, _frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
        )
    else:
        _frames.skip_code(function.__code__)
    return function


@never_compile
def frame_callback() -> object:
    """True between the graph breaks of a compiled function.

    `get_eval_frame_callback` would do, but in torch 2.6 and 2.7 it frees what it returns.
    """
    callback = _frames.set_eval_frame(None)
    _frames.set_eval_frame(callback)
    return callback


def run_eagerly(function: Function) -> Function:
    """As `torch.compiler.disable`. Only for places where the compiler breaks its graph anyway."""

    @functools.wraps(function)
    def eager(*args: Any) -> Any:
        callback = _frames.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            _frames.set_eval_frame(callback)

    eager._torchdynamo_disable = True  # type: ignore[attr-defined]
    return cast(Function, never_compile(eager))


def is_tracing() -> bool:
    """Under a tracer, a fake mode or a `torch.func` transform, tensors are not what they seem."""
    if torch._C._get_tracing_state() or torch._C._functorch.peek_interpreter_stack() is not None:
        return True
    if torch._C._is_torch_function_mode_enabled() and torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return True
    has_mode = torch._C._len_torch_dispatch_stack() > 0
    return has_mode and any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def has_compiled() -> bool:
    """Whether `torch.compile` has made a graph in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))

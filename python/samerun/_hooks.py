"""Where samerun enters torch. Nothing is put on a model, so it still pickles and deep-copies.

Module calls and `backward` are wrapped, since torch's global hooks see neither keyword inputs nor backward.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info

from . import _added, _compiled, _cuda_graphs, _format_1, _gaps, _optimizers
from ._native import PlannedPass
from ._numbers import read_later
from ._passes import Pass
from ._tensors import is_pretend
from ._tracker import Tracker

tracker: Tracker | None = None
_installed: ExitStack | None = None
_STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__


class _Thread(threading.local):
    in_module = False
    current: Pass | None = None
    """It is None during evaluation."""
    planned: PlannedPass | None = None
    optimizer_steps = 0


_thread = _Thread()
_parents: list[Tracker | None] = []
"""A forked child keeps its parent's trackers, since to free them would touch the parent's GPU."""


def _leave_parent() -> None:
    global tracker, _thread
    _parents.append(tracker)
    tracker, _thread = None, _Thread()


os.register_at_fork(after_in_child=_leave_parent)


def install() -> None:
    global _installed
    _installed = ExitStack()
    for owner, name, wrap in (
        (nn.Module, "__call__", _wrap_call),
        (torch.autograd, "backward", _wrap_backward),
        (torch.utils, "swap_tensors", _wrap_swap),
        (Optimizer, "__init__", _wrap_optimizer_init),
        (torch.amp.GradScaler, "scale", _wrap_scale),
        (torch.amp.GradScaler, "step", _wrap_scaler_step),
        (torch.cuda.CUDAGraph, "capture_end", _wrap_capture_end),
        (torch.cuda.CUDAGraph, "replay", _wrap_replay),
    ):
        original = getattr(owner, name)
        setattr(owner, name, _compiled.never_compile(functools.wraps(original)(wrap(original))))
        _installed.callback(setattr, owner, name, original)
    _installed.enter_context(register_optimizer_step_pre_hook(_compiled.run_eagerly(_before_step)))
    _installed.enter_context(register_optimizer_step_post_hook(_compiled.run_eagerly(_after_step)))


@contextmanager
def tracking(inner: Tracker, is_format_1: bool) -> Iterator[None]:
    """Sends everything to `inner` for a while, and then leaves torch as it was."""
    global tracker, _installed
    outer, was_installed, was_format_1, pid = (
        tracker,
        _installed is not None,
        _format_1.is_imitated,
        os.getpid(),
    )
    if outer is not None:
        outer.gaps.note(_gaps.NESTED_RECORDING)
    if not was_installed:
        install()
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer):
            inner.optimizers.add(each)
    tracker, _format_1.is_imitated = inner, is_format_1
    try:
        yield
    finally:
        if os.getpid() == pid:
            tracker, _format_1.is_imitated = outer, was_format_1
            inner.release()
        if not was_installed and _installed is not None:
            _installed.close()
            _installed = None


def has_this_thread_stepped() -> bool:
    return _thread.optimizer_steps > 0


def add(name: str, value: object) -> None:
    is_evaluating = _thread.in_module and _thread.current is None
    if tracker is not None and not is_evaluating:
        tracker.guard(tracker.add, _added.split(name, value), _thread.current)


def _wrap_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (planned := _thread.planned) is not None:
            output = original(module, *args, **kwargs)
            if not planned.take(module, output):
                _unplanned_output(module, output)
            return output
        if torch.compiler.is_compiling() or _compiled.frame_callback() or tracker is None:
            return original(module, *args, **kwargs)
        return _call(tracker, original, module, args, kwargs)

    return call


def _unplanned_output(module: nn.Module, output: object) -> None:
    is_real = not (torch.compiler.is_compiling() or _compiled.is_tracing() or is_pretend(output))
    if tracker is not None and is_real and "_is_replica" not in module.__dict__:
        tracker.guard(tracker.output, _thread.current, module, output)


def _call(active: Tracker, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    if _compiled.is_tracing() or "_is_replica" in module.__dict__:
        return original(module, *args, **kwargs)
    if _thread.in_module or active.passes.is_within_backward():
        current = _thread.current
        output = _run(active, original, module, args, kwargs)
        if current is not None or active.passes.is_within_backward():
            active.guard(active.output, current, module, output)
        return output
    if get_worker_info() is not None or _are_pretend((*args, *kwargs.values())) or _is_captured(active):
        return original(module, *args, **kwargs)

    current = active.guard(active.begin_forward, module, args, kwargs) if _may_be_training() else None
    _thread.in_module, _thread.current, _thread.planned = True, current, active.planned(current)
    try:
        output = _run(active, original, module, args, kwargs)
    except BaseException:
        # A script that has run out of memory must get this pass's graph back.
        active.passes.tape.attach_hooks()
        raise
    finally:
        _thread.in_module, _thread.current, _thread.planned = False, None, None
    active.guard(active.end_call, current, module, (args, kwargs), output)
    return output


def _are_pretend(values: Iterable[object]) -> bool:
    """Whether there are tensors among these, and none has data."""
    pretended = (is_pretend(each) for each in values if issubclass(type(each), Tensor))
    return next(pretended, False) and all(pretended)


def _run(active: Tracker, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    if active.arithmetic is not None:
        active.guard(active.arithmetic.see_call, module)
    if active.probes is None:
        return original(module, *args, **kwargs)
    found = active.models.find(module)
    active.probes.enter_module(found[0] if found else type(module).__name__, _thread.current)
    try:
        return original(module, *args, **kwargs)
    finally:
        active.probes.leave_module(_thread.current)


def _is_captured(active: Tracker) -> bool:
    """Whatever samerun did during a capture would become part of the graph, or spoil it."""
    is_capturing = _cuda_graphs.is_capturing()
    if is_capturing:
        active.gaps.note(_gaps.CUDA_GRAPH)
    return is_capturing


def _may_be_training() -> bool:
    """Reentrant checkpointing turns off forward-mode gradients too, which `no_grad` does not."""
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def _wrap_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or tracker is None:
            return original(tensors, *args, **kwargs)
        if tracker.passes.is_within_backward():
            return _inner_backward(tracker, lambda: original(tensors, *args, **kwargs))
        # An iterator can be read only once.
        tensors = tuple(tensors) if issubclass(type(tensors), Iterator) else tensors
        tracker.passes.creates_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
        return _backward(tracker, lambda: original(tensors, *args, **kwargs), tensors)

    return backward


def _inner_backward(active: Tracker, run: Callable[[], Any]) -> Any:
    """Reentrant checkpointing calls `backward` from within itself."""
    active.passes.inner_backwards += 1
    try:
        return run()
    finally:
        active.passes.inner_backwards -= 1


@_compiled.run_eagerly
def _backward(active: Tracker, run: Callable[[], Any], tensors: Any) -> Any:
    given = tensors if isinstance(tensors, tuple | list) else [tensors]
    losses = [each for each in given if isinstance(each, Tensor)]
    if _compiled.is_tracing() or _are_pretend(losses) or _is_captured(active):
        return run()
    active.guard(active.begin_backward, losses)
    try:
        result = run()
    except BaseException:
        active.guard(active.abandon_backward)
        raise
    active.guard(active.end_backward, losses)
    return result


def _wrap_swap(original: Callable[..., Any]) -> Callable[..., Any]:
    def swap_tensors(*args: Any, **kwargs: Any) -> Any:
        if tracker is not None:
            with torch._C.DisableTorchFunction():
                tracker.forget([each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)])
        return original(*args, **kwargs)

    return swap_tensors


def _wrap_optimizer_init(original: Callable[..., Any]) -> Callable[..., Any]:
    def init(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if tracker is not None:
            tracker.optimizers.add(optimizer)

    return init


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    active = tracker
    if active is None:
        return None
    active.stop_again_if_stopped()
    if not _is_own_step(optimizer):
        return None
    _thread.optimizer_steps += 1
    if _is_captured(active):
        active.captured_steps.add(optimizer)
        return None
    active.guard(active.before_step, optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        active.guard(active.receive, optimizer)
        return None

    def closure_then_receive() -> Any:
        loss = closure()
        active.guard(active.receive, optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_receive, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_then_receive}


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if tracker is not None and _is_own_step(optimizer) and not _is_captured(tracker):
        tracker.guard(tracker.after_step, optimizer)


def _is_own_step(optimizer: Optimizer) -> bool:
    is_pretended = _compiled.is_tracing() or _are_pretend(_optimizers.parameters(optimizer))
    return not is_pretended and not _is_inside_another_step()


def _is_inside_another_step() -> bool:
    """True under `super().step()` or a wrapping optimizer. A counter would miss a step that raised."""
    frame: FrameType | None = sys._getframe()
    steps = 0
    while frame is not None:
        steps += frame.f_code is _STEP_WRAPPER
        frame = frame.f_back
    return steps > 1


def _wrap_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if not torch.compiler.is_compiling() and tracker is not None and scaler.is_enabled():
            _see_loss_scale(tracker, scaler)
        return scaled

    return scale


@_compiled.run_eagerly
def _see_loss_scale(active: Tracker, scaler: torch.amp.GradScaler) -> None:
    """`get_scale` would wait for the GPU."""
    scale = scaler._get_scale_async()
    active.loss_scale = None if scale is None else active.guard(read_later, active.recorder, scale)


def _wrap_scaler_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = _thread.optimizer_steps
        result = original(scaler, optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling() and tracker is not None and _thread.optimizer_steps == before:
            _skipped_step(tracker, optimizer)
        return result

    return step


@_compiled.run_eagerly
def _skipped_step(active: Tracker, optimizer: Optimizer) -> None:
    """It counts as a step, so that step numbers stay those of the training loop."""
    active.guard(active.before_step, optimizer)
    active.guard(active.receive, optimizer, True)
    active.guard(active.after_step, optimizer)


def _wrap_capture_end(original: Callable[..., Any]) -> Callable[..., Any]:
    def capture_end(graph: torch.cuda.CUDAGraph) -> Any:
        if tracker is not None:
            tracker.captured_steps.end_capture(graph)
        return original(graph)

    return capture_end


def _wrap_replay(original: Callable[..., Any]) -> Callable[..., Any]:
    def replay(graph: torch.cuda.CUDAGraph) -> Any:
        result = original(graph)
        if not torch.compiler.is_compiling() and tracker is not None:
            _replayed(tracker, graph)
        return result

    return replay


@_compiled.run_eagerly
def _replayed(active: Tracker, graph: torch.cuda.CUDAGraph) -> None:
    if (steps := active.captured_steps.of(graph)) and not _is_captured(active):
        active.stop_again_if_stopped()
        active.guard(active.replayed, steps)

"""Sees optimizers step: by torch's global hooks, under a loss scaler or a framework, and in a CUDA graph."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import _active, _compiled, _optimizers, frameworks
from ._active import is_captured, thread
from ._numbers import read_later
from ._patches import Function, Patches
from ._tensors import are_pretend
from ._tracker import Tracker
from .frameworks._framework import Framework

_STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__


def install(patches: Patches) -> None:
    patches.wrap(Optimizer, "__init__", _wrap_init)
    patches.wrap(torch.amp.GradScaler, "scale", wrap_scale)
    patches.wrap(torch.amp.GradScaler, "step", _wrap_scaler_step)
    patches.wrap_if_imported("torch.nn.utils.clip_grad:_get_total_norm", _wrap_total_norm)
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", _wrap_capture_end)
    patches.wrap(torch.cuda.CUDAGraph, "replay", _wrap_replay)
    patches.enter_context(register_optimizer_step_pre_hook(_compiled.run_eagerly(_before_step)))
    patches.enter_context(register_optimizer_step_post_hook(_compiled.run_eagerly(_after_step)))


def _tracker() -> Tracker | None:
    active = _active.tracker
    return active if active is not None and active.step_on == "optimizer" else None


def _wrap_init(original: Function) -> Function:
    def init(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if active := _tracker():
            active.optimizers.add(optimizer)

    return init


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if (active := _tracker()) is None:
        return None
    active.stop_again_if_stopped()
    if _is_warm_up(active):
        active.optimizers.has_warmed_up = True
        return None
    outer = _outer_steps()
    thread.stepping = (*outer, id(optimizer))
    if not _is_own_step(optimizer, outer):
        return None
    thread.steps += 1
    if is_captured(active):
        if not _optimizers.wraps_others(optimizer):
            active.captured_steps.add(optimizer)
        return None
    active.guard(active.before_step, optimizer, bool(outer) or thread.in_framework_step)
    if _optimizers.wraps_others(optimizer):
        return None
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
    if (active := _tracker()) is None or _is_warm_up(active):
        return
    if _is_own_step(optimizer, outer := _outer_steps()) and not is_captured(active):
        active.guard(active.after_step, optimizer, bool(outer) or thread.in_framework_step)


def _is_warm_up(active: Tracker) -> bool:
    return active.passes.count == 0 and frameworks.is_warming_up()


def _is_own_step(optimizer: Optimizer, outer: tuple[int, ...]) -> bool:
    """That of `super().step()` is not."""
    if id(optimizer) in outer:
        return False
    return not (_compiled.is_tracing() or are_pretend(_optimizers.parameters(optimizer)))


def _outer_steps() -> tuple[int, ...]:
    """The ids of the optimizers within whose steps this one runs. A counter would miss a step that raised."""
    frame: FrameType | None = sys._getframe()
    steps = 0
    while frame is not None:
        steps += frame.f_code is _STEP_WRAPPER
        frame = frame.f_back
    return thread.stepping[: max(steps - 1, 0)]


def wrap_framework_step(framework: Framework, original: Function) -> Function:
    def step(owner: object, *args: Any, **kwargs: Any) -> Any:
        active = None if torch.compiler.is_compiling() else _tracker()
        if active is None or thread.in_framework_step or is_captured(active):
            return original(owner, *args, **kwargs)
        active.stop_again_if_stopped()
        active.guard(active.begin_framework_step, framework, owner)
        thread.in_framework_step = True
        try:
            result = original(owner, *args, **kwargs)
        finally:
            thread.in_framework_step = False
        active.guard(active.end_framework_step, framework, owner, result)
        return result

    return step


def _wrap_total_norm(original: Function) -> Function:
    """`clip_grad_norm_` calls this, however the script has imported it."""

    def total_norm(*args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and _active.tracker is not None:
            _see_clipping(_active.tracker, norm)
        return norm

    return total_norm


@_compiled.run_eagerly
def _see_clipping(active: Tracker, norm: torch.Tensor) -> None:
    if not (_compiled.is_tracing() or are_pretend([norm]) or is_captured(active)):
        active.guard(_note_clipping, active, norm)


def _note_clipping(active: Tracker, norm: torch.Tensor) -> None:
    """Of several calls in a step, the largest counts."""
    if active.passes.depth.reads("gradient") and (later := read_later(active.recorder, norm)):
        earlier = active.facts.metrics.get("grad_norm_before_clipping", later)
        active.facts.metrics["grad_norm_before_clipping"] = lambda: max(earlier(), later())


def wrap_scale(original: Function) -> Function:
    def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if not torch.compiler.is_compiling() and _active.tracker is not None and scaler.is_enabled():
            _see_loss_scale(_active.tracker, scaler)
        return scaled

    return scale


@_compiled.run_eagerly
def _see_loss_scale(active: Tracker, scaler: torch.amp.GradScaler) -> None:
    """`get_scale` would wait for the GPU."""
    scale = scaler._get_scale_async()
    active.loss_scale = None if scale is None else active.guard(read_later, active.recorder, scale)


def _wrap_scaler_step(original: Function) -> Function:
    def step(scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = thread.steps
        result = original(scaler, optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling() and (active := _tracker()) and thread.steps == before:
            _skipped_step(active, optimizer)
        return result

    return step


@_compiled.run_eagerly
def _skipped_step(active: Tracker, optimizer: Optimizer) -> None:
    """It counts as a step, so that step numbers stay those of the training loop."""
    active.guard(active.before_step, optimizer, False)
    active.guard(active.receive, optimizer, True)
    active.guard(active.after_step, optimizer, False)


def _wrap_capture_end(original: Function) -> Function:
    def capture_end(graph: torch.cuda.CUDAGraph) -> Any:
        if _active.tracker is not None:
            _active.tracker.captured_steps.end_capture(graph)
        return original(graph)

    return capture_end


def _wrap_replay(original: Function) -> Function:
    def replay(graph: torch.cuda.CUDAGraph) -> Any:
        result = original(graph)
        if not torch.compiler.is_compiling() and _active.tracker is not None:
            _replayed(_active.tracker, graph)
        return result

    return replay


@_compiled.run_eagerly
def _replayed(active: Tracker, graph: torch.cuda.CUDAGraph) -> None:
    if (steps := active.captured_steps.of(graph)) and not is_captured(active):
        active.stop_again_if_stopped()
        active.guard(active.replayed, steps)

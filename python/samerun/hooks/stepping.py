"""Sees optimizers step: by torch's global hooks, under a loss scaler or a framework, and in a CUDA graph."""

from typing import Any

import torch
from torch.optim import Optimizer

from .. import frameworks, torch_compat
from ..discovery import optimizers
from ..frameworks.framework import Framework
from ..step import ongoing
from ..step.ongoing import is_captured, thread
from ..step.tracker import Tracker
from ..support import stack
from ..support.patches import Function, Patch
from ..tensors.numbers import read_later
from ..tensors.reading import are_pretend

_STEP_WRAPPER = Optimizer.profile_hook_step(print).__code__


def _tracker() -> Tracker | None:
    active = ongoing.tracker
    return active if active is not None and active.step_on == "optimizer" else None


def _wrap_init(original: Function) -> Function:
    def init(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if active := _tracker():
            active.found.optimizers.add(optimizer)

    return init


def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if (active := _tracker()) is None:
        return None
    active.stop_again_if_stopped()
    if _is_warm_up(active):
        active.found.optimizers.has_warmed_up = True
        return None
    outer = _outer_steps()
    thread.stepping = (*outer, id(optimizer))
    if not _is_own_step(optimizer, outer):
        return None
    thread.steps += 1
    if is_captured(active):
        if not optimizers.wraps_others(optimizer):
            active.captured_steps.add(optimizer)
        return None
    active.safely(active.before_step, optimizer, bool(outer) or thread.in_framework_step)
    if optimizers.wraps_others(optimizer):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        active.safely(active.receive, optimizer)
        return None

    def closure_then_receive() -> Any:
        loss = closure()
        active.safely(active.receive, optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_receive, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_then_receive}


def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if (active := _tracker()) is None or _is_warm_up(active):
        return
    if _is_own_step(optimizer, outer := _outer_steps()) and not is_captured(active):
        active.safely(active.after_step, optimizer, bool(outer) or thread.in_framework_step)


def _is_warm_up(active: Tracker) -> bool:
    return active.passes.count == 0 and frameworks.is_warming_up()


def _is_own_step(optimizer: Optimizer, outer: tuple[int, ...]) -> bool:
    """That of `super().step()` is not."""
    if id(optimizer) in outer:
        return False
    return not (torch_compat.is_tracing() or are_pretend(optimizers.parameters(optimizer)))


def _outer_steps() -> tuple[int, ...]:
    """The ids of the optimizers within whose steps this one runs. A counter would miss a step that raised."""
    steps = sum(frame.f_code is _STEP_WRAPPER for frame in stack.callers())
    return thread.stepping[: max(steps - 1, 0)]


def wrap_framework_step(framework: Framework, original: Function) -> Function:
    def step(owner: object, *args: Any, **kwargs: Any) -> Any:
        active = None if torch.compiler.is_compiling() else _tracker()
        if active is None or thread.in_framework_step or is_captured(active):
            return original(owner, *args, **kwargs)
        active.stop_again_if_stopped()
        active.safely(active.begin_framework_step, framework, owner)
        thread.in_framework_step = True
        try:
            result = original(owner, *args, **kwargs)
        finally:
            thread.in_framework_step = False
        active.safely(active.end_framework_step, framework, owner, result)
        return result

    return step


def _wrap_total_norm(original: Function) -> Function:
    """`clip_grad_norm_` calls this, however the script has imported it."""

    def total_norm(*args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and ongoing.tracker is not None:
            _see_clipping(ongoing.tracker, norm)
        return norm

    return total_norm


@torch_compat.run_eagerly
def _see_clipping(active: Tracker, norm: torch.Tensor) -> None:
    if not (torch_compat.is_tracing() or are_pretend([norm]) or is_captured(active)):
        active.safely(_note_clipping, active, norm)


def _note_clipping(active: Tracker, norm: torch.Tensor) -> None:
    """Of several calls in a step, the largest counts."""
    if active.passes.depth.reads("gradient") and (later := read_later(active.recorder, norm)):
        earlier = active.step.facts.metrics.get("grad_norm_before_clipping", later)
        active.step.facts.metrics["grad_norm_before_clipping"] = lambda: max(earlier(), later())


def wrap_scale(original: Function) -> Function:
    def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if not torch.compiler.is_compiling() and ongoing.tracker is not None and scaler.is_enabled():
            _see_loss_scale(ongoing.tracker, scaler)
        return scaled

    return scale


@torch_compat.run_eagerly
def _see_loss_scale(active: Tracker, scaler: torch.amp.GradScaler) -> None:
    scale = torch_compat.scale_without_waiting(scaler)
    active.loss_scale = None if scale is None else active.safely(read_later, active.recorder, scale)


def _wrap_scaler_step(original: Function) -> Function:
    def step(scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = thread.steps
        result = original(scaler, optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling() and (active := _tracker()) and thread.steps == before:
            _skipped_step(active, optimizer)
        return result

    return step


@torch_compat.run_eagerly
def _skipped_step(active: Tracker, optimizer: Optimizer) -> None:
    """It counts as a step, so that step numbers stay those of the training loop."""
    active.safely(active.before_step, optimizer, False)
    active.safely(active.receive, optimizer, True)
    active.safely(active.after_step, optimizer, False)


def _wrap_capture_end(original: Function) -> Function:
    def capture_end(graph: torch.cuda.CUDAGraph) -> Any:
        if ongoing.tracker is not None:
            ongoing.tracker.captured_steps.end_capture(graph)
        return original(graph)

    return capture_end


def _wrap_replay(original: Function) -> Function:
    def replay(graph: torch.cuda.CUDAGraph) -> Any:
        result = original(graph)
        if not torch.compiler.is_compiling() and ongoing.tracker is not None:
            _replayed(ongoing.tracker, graph)
        return result

    return replay


@torch_compat.run_eagerly
def _replayed(active: Tracker, graph: torch.cuda.CUDAGraph) -> None:
    if (steps := active.captured_steps.of(graph)) and not is_captured(active):
        active.stop_again_if_stopped()
        active.safely(active.replayed, steps)


PATCHES = [
    Patch("optimizers that have not stepped yet", "torch.optim:Optimizer.__init__", _wrap_init),
    Patch("the loss scale", "torch.amp:GradScaler.scale", wrap_scale),
    Patch("steps that a loss scaler skips", "torch.amp:GradScaler.step", _wrap_scaler_step),
    Patch("the norm before clipping", torch_compat.TOTAL_NORM, _wrap_total_norm),
    Patch("steps that a CUDA graph captures", "torch.cuda:CUDAGraph.capture_end", _wrap_capture_end),
    Patch("steps that a CUDA graph replays", "torch.cuda:CUDAGraph.replay", _wrap_replay),
]

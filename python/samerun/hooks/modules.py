"""Sees modules being called, made and freed. torch's global hooks would miss their keyword inputs."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from .. import torch_compat
from ..step import ongoing
from ..step.ongoing import is_captured, thread
from ..step.tracker import Tracker
from ..support import gaps
from ..support.patches import Function, Patch
from ..tensors import cuda_graphs
from ..tensors.reading import are_pretend, is_pretend


def _wrap_call(original: Function) -> Function:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (planned := thread.planned) is not None:
            output = original(module, *args, **kwargs)
            if not planned.take(module, output):
                _unplanned_output(module, output)
            return output
        if torch.compiler.is_compiling() or torch_compat.frame_callback() or ongoing.tracker is None:
            return original(module, *args, **kwargs)
        if not thread.in_module:
            ongoing.before_pass()
        return _call(ongoing.tracker, original, module, args, kwargs)

    return call


def _unplanned_output(module: nn.Module, output: object) -> None:
    is_real = not (torch.compiler.is_compiling() or torch_compat.is_tracing() or is_pretend(output))
    if (active := ongoing.tracker) is not None and is_real:
        if torch_compat.IS_REPLICA in module.__dict__:
            active.gaps.note(gaps.REPLICA_ACTIVATIONS)
        else:
            active.safely(active.outputs.take, thread.current, module, output)


def _call(active: Tracker, original: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch_compat.is_tracing():
        return original(module, *args, **kwargs)
    if torch_compat.IS_REPLICA in module.__dict__:
        return _call_replica(active, original, module, args, kwargs)
    if thread.in_module or active.passes.is_within_backward():
        current = thread.current
        output = _run(active, original, module, args, kwargs)
        if current is not None or active.passes.is_within_backward():
            active.safely(active.outputs.take, current, module, output)
        return output
    if get_worker_info() is not None or are_pretend((*args, *kwargs.values())) or is_captured(active):
        return original(module, *args, **kwargs)

    if is_step := active.step_on == "forward":
        active.stop_again_if_stopped()
        thread.steps += 1
    current = (
        active.safely(active.begin_forward, module, args, kwargs) if is_step or _may_be_training() else None
    )
    thread.in_module, thread.current, thread.planned = True, current, active.planned(current)
    try:
        output = _run(active, original, module, args, kwargs)
    except BaseException:
        # A script that has run out of memory must get this pass's graph back.
        active.passes.tape.attach_hooks()
        raise
    finally:
        thread.in_module, thread.current, thread.planned = False, None, None
    active.safely(active.end_call, current, module, (args, kwargs), output)
    return output


def _call_replica(active: Tracker, original: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Those of `nn.DataParallel` run in threads of their own, in no fixed order."""
    if torch.is_grad_enabled() or active.step_on == "forward":
        active.gaps.note(gaps.REPLICA_ACTIVATIONS)
    was_in_module, thread.in_module = thread.in_module, True
    try:
        return original(module, *args, **kwargs)
    finally:
        thread.in_module = was_in_module


def _run(active: Tracker, original: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if active.first is not None:
        active.safely(active.first.arithmetic.see_call, module)
    if active.probes is None:
        return original(module, *args, **kwargs)
    found = active.found.models.find(module)
    active.probes.enter_module(found[0] if found else type(module).__name__, thread.current, (args, kwargs))
    output = None
    try:
        output = original(module, *args, **kwargs)
        return output
    finally:
        active.probes.leave_module(thread.current, output)


def _may_be_training() -> bool:
    """Reentrant checkpointing turns off forward-mode gradients too, which `no_grad` does not."""
    return torch.is_grad_enabled() or not (
        torch_compat.has_forward_gradients() or torch.is_inference_mode_enabled()
    )


def _wrap_swap(original: Function) -> Function:
    def swap_tensors(*args: Any, **kwargs: Any) -> Any:
        if ongoing.tracker is not None:
            with torch_compat.DisableTorchFunction():
                ongoing.tracker.forget(
                    [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
                )
        return original(*args, **kwargs)

    return swap_tensors


def _wrap_new(original: Function) -> Function:
    """A model that is built, copied or unpickled comes this way."""

    def new(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and ongoing.tracker is not None:
            ongoing.tracker.untrained.companions.may_have_grown = True
        return original(*args, **kwargs)

    return new


def _before_freeing(module: nn.Module, active: ModuleType = ongoing) -> None:
    """A model in a function is gone before its script ends. The default outlasts this file's globals."""
    if (tracker := active.tracker) is not None and id(module) in tracker.untrained.roots:
        _read_freed(tracker, module)


@torch_compat.run_eagerly
def _read_freed(active: Tracker, module: nn.Module) -> None:
    if not cuda_graphs.is_capturing():
        active.safely(active.untrained.read_freed, module)


PATCHES = [
    Patch("the inputs and outputs of modules", "torch.nn:Module.__call__", _wrap_call),
    Patch("letting torch swap parameters", "torch.utils:swap_tensors", _wrap_swap),
    Patch("models that are made later", "torch.nn:Parameter.__new__", _wrap_new),
    Patch(
        "models that are freed before the end",
        "torch.nn:Module.__del__",
        lambda _: _before_freeing,
        is_new=True,
    ),
]

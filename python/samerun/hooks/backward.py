"""Sees backward passes, which torch has no global hook for."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..step import ongoing
from ..step.ongoing import is_captured, thread
from ..step.tracker import Tracker
from ..support.patches import Function, Patch
from ..tensors.reading import are_pretend

_ENGINE_ARGUMENTS = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")


def _tracker() -> Tracker | None:
    active = None if torch.compiler.is_compiling() else ongoing.tracker
    return active if active is not None and active.step_on != "forward" else None


def _wrap_backward(original: Function) -> Function:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (active := _tracker()) is None:
            return original(tensors, *args, **kwargs)
        if active.passes.is_within_backward():
            return _inner_backward(active, lambda: original(tensors, *args, **kwargs))
        # An iterator can be read only once.
        tensors = tuple(tensors) if issubclass(type(tensors), Iterator) else tensors
        active.passes.creates_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
        ongoing.before_pass()
        return _backward(active, lambda: original(tensors, *args, **kwargs), tensors)

    return backward


class _Engine(torch_compat.Engine):  # type: ignore[misc]
    """Megatron calls the engine itself. It has no state, so this one does what torch's own would."""

    @torch_compat.never_compile
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(super().run_backward, *args, **kwargs)
        active = _tracker()
        if active is None or active.passes.in_backward:
            return run()
        given = dict(zip(_ENGINE_ARGUMENTS, args, strict=False)) | kwargs
        active.passes.creates_graph = bool(given.get("create_graph"))
        if given.get("accumulate_grad"):
            return _backward(active, run, given["tensors"])
        # This is `autograd.grad`, from which a loop without an optimizer may take its gradients.
        if active.step_on == "backward" and not active.passes.creates_graph:
            weights = list(given.get("inputs", ()))
            if any(map(active.found.weights.may_hold, weights)):
                return _backward(active, run, given["tensors"], weights)
        return run()


def wrap_input_backward(original: Function) -> Function:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, tensors, *args, **kwargs)
        if (active := _tracker()) is None:
            return run()
        active.passes.creates_graph = False
        result = _backward(active, run, tensors)
        active.gradients.expect_all(active.found.optimizers.each_parameter_list())
        return result

    return backward


def _inner_backward(active: Tracker, run: Callable[[], Any]) -> Any:
    """Reentrant checkpointing calls `backward` from within itself."""
    active.passes.inner_backwards += 1
    try:
        return run()
    finally:
        active.passes.inner_backwards -= 1


@torch_compat.run_eagerly
def _backward(active: Tracker, run: Callable[[], Any], tensors: Any, weights: list[Any] | None = None) -> Any:
    """With `weights`, `run` returns their gradients."""
    given = tensors if isinstance(tensors, tuple | list) else [tensors]
    losses = [each for each in given if isinstance(each, Tensor)]
    if torch_compat.is_tracing() or are_pretend(losses) or is_captured(active):
        return run()
    if active.step_on == "backward":
        active.stop_again_if_stopped()
        thread.steps += 1
    active.safely(active.begin_backward, losses)
    try:
        result = run()
    except BaseException:
        active.safely(active.abandon_backward)
        raise
    active.safely(active.end_backward, losses, weights and list(zip(weights, result, strict=False)))
    return result


PATCHES = [
    Patch("backward passes", "torch.autograd:backward", _wrap_backward),
    Patch("backward passes that go straight to the engine", torch_compat.ENGINE, lambda _: _Engine()),
]

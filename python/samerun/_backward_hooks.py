"""Sees backward passes, which torch has no global hook for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from . import _active, _compiled
from ._active import is_captured, thread
from ._patches import Function, Patches
from ._tensors import are_pretend
from ._tracker import Tracker

_ENGINE_ARGUMENTS = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")


def install(patches: Patches, before_pass: Callable[[], None]) -> None:
    patches.wrap(torch.autograd, "backward", functools.partial(_wrap_backward, before_pass))
    patches.put(Variable, "_execution_engine", _Engine())


def _tracker() -> Tracker | None:
    active = None if torch.compiler.is_compiling() else _active.tracker
    return active if active is not None and active.step_on != "forward" else None


def _wrap_backward(before_pass: Callable[[], None], original: Function) -> Function:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (active := _tracker()) is None:
            return original(tensors, *args, **kwargs)
        if active.passes.is_within_backward():
            return _inner_backward(active, lambda: original(tensors, *args, **kwargs))
        # An iterator can be read only once.
        tensors = tuple(tensors) if issubclass(type(tensors), Iterator) else tensors
        active.passes.creates_graph = bool(args[2] if len(args) > 2 else kwargs.get("create_graph"))
        before_pass()
        return _backward(active, lambda: original(tensors, *args, **kwargs), tensors)

    return backward


class _Engine(torch._C._ImperativeEngine):
    """Megatron calls the engine itself. It has no state, so this one does what torch's own would."""

    @_compiled.never_compile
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
            if any(map(active.weights.may_hold, weights)):
                return _backward(active, run, given["tensors"], weights)
        return run()


def wrap_input_backward(original: Function) -> Function:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, tensors, *args, **kwargs)
        if (active := _tracker()) is None:
            return run()
        active.passes.creates_graph = False
        result = _backward(active, run, tensors)
        active.gradients.expect_all(active.optimizers.each_parameter_list())
        return result

    return backward


def _inner_backward(active: Tracker, run: Callable[[], Any]) -> Any:
    """Reentrant checkpointing calls `backward` from within itself."""
    active.passes.inner_backwards += 1
    try:
        return run()
    finally:
        active.passes.inner_backwards -= 1


@_compiled.run_eagerly
def _backward(active: Tracker, run: Callable[[], Any], tensors: Any, weights: list[Any] | None = None) -> Any:
    """With `weights`, `run` returns their gradients."""
    given = tensors if isinstance(tensors, tuple | list) else [tensors]
    losses = [each for each in given if isinstance(each, Tensor)]
    if _compiled.is_tracing() or are_pretend(losses) or is_captured(active):
        return run()
    if active.step_on == "backward":
        active.stop_again_if_stopped()
        thread.steps += 1
    active.guard(active.begin_backward, losses)
    try:
        result = run()
    except BaseException:
        active.guard(active.abandon_backward)
        raise
    active.guard(active.end_backward, losses, weights and list(zip(weights, result, strict=False)))
    return result

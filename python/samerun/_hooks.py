"""Where samerun enters torch. Nothing is put on a model, so it still pickles and deep-copies."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from . import (
    _active,
    _added,
    _backward_hooks,
    _compiled,
    _gaps,
    _module_hooks,
    _optimizer_hooks,
    frameworks,
)
from ._active import thread
from ._patches import Patches
from ._tracker import Tracker
from .guard import _checkpoint_hooks

_installed: Patches | None = None


def install(is_guarded: bool) -> None:
    global _installed
    _installed = Patches()
    _module_hooks.install(_installed, _wrap_frameworks)
    _backward_hooks.install(_installed, _wrap_frameworks)
    _optimizer_hooks.install(_installed)
    if is_guarded:
        _checkpoint_hooks.install(_installed)


@_compiled.run_eagerly
def _wrap_frameworks() -> None:
    """They are imported after torch, so this is tried before each pass."""
    if _installed is None:
        return
    for framework in frameworks.in_use():
        for targets, wrap in (
            (framework.steps, functools.partial(_optimizer_hooks.wrap_framework_step, framework)),
            (framework.scalings, _optimizer_hooks.wrap_scale),
            (framework.input_backwards, _backward_hooks.wrap_input_backward),
        ):
            for target in targets:
                _installed.wrap_if_imported(target, wrap)


@contextmanager
def tracking(inner: Tracker) -> Iterator[None]:
    """Sends everything to `inner` for a while, and then leaves torch as it was."""
    global _installed
    outer, was_installed = _active.tracker, _installed is not None
    pid = os.getpid()
    if outer is not None:
        outer.gaps.note(_gaps.NESTED_RECORDING)
    if not was_installed:
        install(inner.watch is not None)
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer) and inner.step_on == "optimizer":
            inner.optimizers.add(each)
        elif issubclass(type(each), nn.Module):
            inner.untrained.companions.older[id(each)] = each
    _active.tracker = inner
    try:
        yield
    finally:
        if os.getpid() == pid:
            _active.tracker = outer
            inner.release()
        if not was_installed and _installed is not None:
            _installed.close()
            _installed = None


def add(name: str, value: object) -> None:
    is_evaluating = thread.in_module and thread.current is None
    if (active := _active.tracker) is not None and not is_evaluating:
        active.guard(active.add, _added.split(name, value), thread.current)

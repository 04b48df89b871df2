"""Applies the patches, and undoes them."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import frameworks, torch_compat
from ..probes.observer import Observer
from ..step import ongoing
from ..step.ongoing import thread
from ..step.tracker import Tracker
from ..support import gaps, stack
from ..support.patches import Function, Patch, Patches, is_imported
from ..tensors import added
from . import backward, checkpoints, modules, stepping, tokens

_installed: Patches | None = None
_patched_frameworks: set[str] = set()


def install(config: dict[str, Any]) -> None:
    global _installed
    patches = Patches()
    patches.apply(tokens.PATCHES if "by_token" in config or "check_sampler" in config else ())
    patches.apply([*modules.PATCHES, *backward.PATCHES, *stepping.PATCHES])
    patches.apply(checkpoints.PATCHES if "guard" in config else ())
    if not torch_compat.COMPILES_UNDER_MODES:
        patches.apply([Patch("keeping compiled code compiled", "torch:compile", _wrap_compile)])
    patches.enter_context(register_optimizer_step_pre_hook(torch_compat.run_eagerly(stepping.before_step)))
    patches.enter_context(register_optimizer_step_post_hook(torch_compat.run_eagerly(stepping.after_step)))
    patches.callback(_patched_frameworks.clear)
    _installed, ongoing.before_pass = patches, _patch_frameworks


@torch_compat.run_eagerly
def _patch_frameworks() -> None:
    """They are imported after torch, so this is tried before each pass. No version has all targets."""
    for framework in frameworks.in_use():
        for name, targets, wrap in (
            ("steps", framework.steps, functools.partial(stepping.wrap_framework_step, framework)),
            ("loss scales", framework.scalings, stepping.wrap_scale),
            ("backward passes", framework.input_backwards, backward.wrap_input_backward),
        ):
            for target in targets:
                if _installed is not None and target not in _patched_frameworks and is_imported(target):
                    _patched_frameworks.add(target)
                    _installed.apply([Patch(name, target, wrap)])


def _wrap_compile(original: Function) -> Function:
    def compile(*args: object, **kwargs: object) -> object:
        for mode in torch_compat.dispatch_modes():
            if isinstance(mode, Observer):
                mode.give_way_to_compiler()
        return original(*args, **kwargs)

    return compile


@contextmanager
def tracking(inner: Tracker) -> Iterator[None]:
    """Sends everything to `inner` for a while, and then leaves torch as it was."""
    global _installed
    outer, was_installed, pid = ongoing.tracker, _installed is not None, os.getpid()
    if outer is not None:
        outer.gaps.note(gaps.NESTED_RECORDING)
    if not was_installed:
        install(inner.config)
    if inner.step_on == "optimizer":
        inner.found.optimizers.add(*stack.alive(Optimizer))
    inner.untrained.companions.older.update((id(each), each) for each in stack.alive(nn.Module))
    ongoing.tracker = inner
    try:
        yield
    finally:
        if os.getpid() == pid:
            ongoing.tracker = outer
            inner.release()
        if not was_installed and _installed is not None:
            _installed.close()
            _installed = None


def add(name: str, value: object) -> None:
    is_evaluating = thread.in_module and thread.current is None
    if (active := ongoing.tracker) is not None and not is_evaluating:
        active.safely(active.add, added.split(name, value), thread.current)

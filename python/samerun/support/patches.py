"""The one place that replaces what torch or a framework has, and puts it back."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from .. import torch_compat
from .._native import Error

Function = Callable[..., Any]


class Patch(NamedTuple):
    name: str
    """What it is for, as an error or a report says it."""
    target: str
    """Like `package.module:Class.method`."""
    replace: Callable[[Any], Any]
    """It is given the original."""
    is_new: bool = False
    """Whether the target is one that torch does not have."""


class Patches(ExitStack):
    def apply(self, patches: Iterable[Patch]) -> None:
        """A target that is missing is an error, since less would be recorded without it."""
        for patch in patches:
            module, _, path = patch.target.partition(":")
            holder, _, name = path.rpartition(".")
            try:
                owner = pkgutil.resolve_name(f"{module}:{holder}")
                original = None if patch.is_new else getattr(owner, name)
            except (AttributeError, ImportError):
                self.close()
                lack = (
                    f"torch {torch.__version__} has no {patch.target}, which samerun needs for {patch.name}"
                )
                raise Error(f"{lack}; upgrade samerun, or use an earlier torch") from None
            stored, new = vars(owner).get(name), patch.replace(original)
            if inspect.isfunction(new):
                new = torch_compat.never_compile(functools.wraps(original)(new) if original else new)
            undo = (setattr, owner, name, stored) if name in vars(owner) else (delattr, owner, name)
            self.callback(*undo)
            setattr(owner, name, staticmethod(new) if isinstance(stored, staticmethod) else new)


def is_imported(target: str) -> bool:
    module, _, path = target.partition(":")
    return bool(
        functools.reduce(lambda each, key: getattr(each, key, None), path.split("."), sys.modules.get(module))
    )

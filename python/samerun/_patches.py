"""Wraps functions of torch and of frameworks, and puts them back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from . import _compiled

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


class Patches(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._found: set[str] = set()

    def put(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrap: Wrap) -> None:
        original = getattr(owner, name)
        self.put(owner, name, _compiled.never_compile(functools.wraps(original)(wrap(original))))

    def wrap_if_imported(self, target: str, wrap: Wrap) -> None:
        """`target` is like `package.module:Class.method`. A version that lacks it is left as it is."""
        module, _, path = target.partition(":")
        *owners, name = path.split(".")
        owner = functools.reduce(lambda each, key: getattr(each, key, None), owners, sys.modules.get(module))
        if target not in self._found and hasattr(owner, name):
            self._found.add(target)
            self.wrap(owner, name, wrap)

"""Operators that take another formula, with other bits, under any dispatch mode. They run without ours.

`benches/operators.py` looks for them among all of torch's operators.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat

# These choose before a mode sees them, so a kernel of ours has to come first.
_IN_FORWARD = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals")
_IN_BACKWARD = ("prod", "cumprod")


class Shy:
    """`on_unseen` is told of each such operator that `mode` has missed."""

    def __init__(self, mode: torch_compat.DispatchMode, on_unseen: Callable[[], None]) -> None:
        self._mode, self._on_unseen = mode, on_unseen
        self._result: Tensor | None = None
        """It gets its gradient node only after its operator has returned."""
        self._library: torch.library.Library | None = None

    def begin(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for name in _IN_FORWARD:
            kernel = functools.partial(self._run_unseen, getattr(torch.ops.aten, name).default)
            for key in ("AutogradCPU", "AutogradCUDA"):
                self._library.impl(name, kernel, key)

    def end(self) -> None:
        if self._library is not None:
            torch_compat.destroy_library(self._library)
        self._library = self._result = None

    def before_operator(self) -> None:
        result, self._result = self._result, None
        if result is not None and result.grad_fn is not None:
            # Autograd puts the modes back before it runs its next node.
            result.grad_fn.register_prehook(self._before_backward)

    def after_operator(self, operator: Any, result: Any) -> None:
        if operator.namespace == "aten" and operator.overloadpacket.__name__ in _IN_BACKWARD:
            self._result = result

    def _before_backward(self, _: object) -> None:
        self._leave()

    def _leave(self) -> bool:
        is_on = torch_compat.dispatch_modes()[-1:] == [self._mode]
        if is_on:
            self._on_unseen()
            torch_compat.pop_mode()
        return is_on

    def _run_unseen(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        has_left = self._leave()
        try:
            return torch_compat.run_composite(operator, *args, **kwargs)
        finally:
            if has_left:
                torch_compat.push_mode(self._mode)

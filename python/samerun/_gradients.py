"""Sees each parameter's gradient as autograd leaves it, and knows which ones no optimizer has taken yet."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ._native import ParameterHook, Tape


class ParameterGradients:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._hook = tape, ParameterHook(tape)
        self._handles: dict[int, tuple[weakref.ref[Tensor], RemovableHandle]] = {}
        self._watched: list[Tensor] = []
        self._waiting: dict[int, Tensor] = {}

    def begin_backward(self, parameters: Iterable[Tensor]) -> None:
        self._watched = [each for each in parameters if not torch.nn.parameter.is_lazy(each)]
        for parameter in self._watched:
            known = self._handles.get(id(parameter))
            if (
                (known is None or known[0]() is not parameter)
                and parameter.requires_grad
                and parameter.is_leaf
            ):
                handle = parameter.register_post_accumulate_grad_hook(self._hook)
                self._handles[id(parameter)] = (weakref.ref(parameter), handle)

    def abandon_backward(self) -> None:
        self._waiting |= self._tape.parameters(only_read=False)
        self._watched = []

    def end_backward(self) -> None:
        """FSDP sets gradients itself, and an earlier microbatch's gradient still counts in this one."""
        watched, read = self._watched, self._tape.parameters(only_read=True)
        self.abandon_backward()
        if unread := [
            each
            for each in reversed(watched)
            if id(each) not in read and (id(each) in self._waiting or hasattr(type(each), "device_mesh"))
        ]:
            self._tape.parameter_gradients(unread)
            self._waiting |= self._tape.parameters(only_read=False)

    def mark_taken(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._waiting.pop(id(parameter), None)

    def waits_for_any(self, parameter_lists: Iterable[list[Tensor]]) -> bool:
        """Whether a gradient of this step belongs to one of these lists, and has not been taken."""
        waiting = self._waiting.keys()
        return bool(waiting) and not all(waiting.isdisjoint(map(id, each)) for each in parameter_lists)

    def end_step(self) -> None:
        self._waiting = {}

    def forget(self, parameter: Tensor) -> None:
        """Leaves the parameter as it was before it was hooked."""
        if known := self._handles.pop(id(parameter), None):
            known[1].remove()
            if not parameter._post_accumulate_grad_hooks:
                parameter._post_accumulate_grad_hooks = None  # type: ignore[assignment]

    def release(self) -> None:
        for parameter in [reference() for reference, _ in self._handles.values()]:
            if parameter is not None:
                self.forget(parameter)

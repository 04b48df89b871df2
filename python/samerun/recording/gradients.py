"""Sees each parameter's gradient as autograd leaves it, and knows which ones no optimizer has taken yet."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import torch_compat
from .._native import ParameterHook, Tape
from ..discovery.flat_shards import is_flat


class ParameterGradients:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._hook = tape, ParameterHook(tape)
        self._handles: dict[int, tuple[weakref.ref[Tensor], list[RemovableHandle]]] = {}
        self._watched: list[Tensor] = []
        self.waiting: dict[int, Tensor] = {}
        self._expected: set[int] = set()

    def begin_backward(self, parameters: Iterable[Tensor]) -> None:
        self._watched = [each for each in parameters if not torch.nn.parameter.is_lazy(each)]
        for parameter in self._watched:
            known = self._handles.get(id(parameter))
            if (
                (known is None or known[0]() is not parameter)
                and parameter.requires_grad
                and parameter.is_leaf
                and not _is_offloaded(parameter)
            ):
                self._handles[id(parameter)] = (weakref.ref(parameter), self._attach(parameter))

    def _attach(self, parameter: Tensor) -> list[RemovableHandle]:
        hook = self._unless_fused if "main_grad" in vars(parameter) else self._hook
        hooks = getattr(parameter, torch_compat.GRADIENT_HOOKS) or {}
        earlier = dict(hooks)
        handles = [parameter.register_post_accumulate_grad_hook(hook)]
        if earlier:
            # The script's hooks may take the gradient away, so one goes first. The later reading counts.
            for key in earlier:
                hooks[key] = hooks.pop(key)
            handles.append(parameter.register_post_accumulate_grad_hook(hook))
        return handles

    def _unless_fused(self, parameter: Tensor) -> None:
        """A Megatron layer that adds to `main_grad` itself hands autograd uninitialised memory."""
        if not vars(parameter).get("grad_added_to_main_grad"):
            self._hook(parameter)

    def abandon_backward(self) -> None:
        self.waiting |= self._tape.parameters(only_read=False)
        self._watched = []

    def end_backward(self) -> None:
        """FSDP sets gradients itself, and an earlier microbatch's gradient still counts in this one."""
        watched, read = self._watched, self._tape.parameters(only_read=True)
        self.abandon_backward()
        unread = [
            each
            for each in reversed(watched)
            if id(each) not in read
            and (id(each) in self.waiting or hasattr(type(each), "device_mesh") or is_flat(each))
        ]
        self.add([(each, each.grad) for each in unread])

    def add(self, gradients: list[tuple[Tensor, Tensor | None]]) -> None:
        if held := [(parameter, each) for parameter, each in gradients if each is not None]:
            self._tape.parameter_gradients([parameter for parameter, _ in held], [each for _, each in held])
            self.waiting |= self._tape.parameters(only_read=False)

    def expect_all(self, parameter_lists: Iterable[list[Tensor]]) -> None:
        """Their gradients will come later, where no hook sees them."""
        self._expected |= {id(each) for listed in parameter_lists for each in listed if each.requires_grad}

    def mark_taken(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self.waiting.pop(id(parameter), None)
            self._expected.discard(id(parameter))

    def waits_for_any(self, parameter_lists: Iterable[list[Tensor]]) -> bool:
        """Whether a gradient of this step belongs to one of these lists, and has not been taken."""
        waiting = self.waiting.keys()
        is_waiting = bool(waiting) and not all(waiting.isdisjoint(map(id, each)) for each in parameter_lists)
        return is_waiting or bool(self._expected)

    def end_step(self) -> None:
        self.waiting, self._expected = {}, set()

    def forget(self, parameter: Tensor) -> None:
        """Leaves the parameter as it was before it was hooked."""
        if known := self._handles.pop(id(parameter), None):
            for handle in known[1]:
                handle.remove()
            if not getattr(parameter, torch_compat.GRADIENT_HOOKS):
                setattr(parameter, torch_compat.GRADIENT_HOOKS, None)

    def release(self) -> None:
        for parameter in [reference() for reference, _ in self._handles.values()]:
            if parameter is not None:
                self.forget(parameter)


def _is_offloaded(parameter: Tensor) -> bool:
    """FSDP2 copies its gradient to the host. A hook would read that too early, or make the copy block."""
    mesh = parameter.device_mesh if hasattr(type(parameter), "device_mesh") else None  # type: ignore[attr-defined]
    return mesh is not None and parameter.device.type != mesh.device_type

"""Gives a gradient the nominal dtype of its tensor, wherever the script can get hold of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..support.patches import Patch
from ..torch_compat import DisableTorchFunction, TensorBase
from .calls import Calls, Function
from .dtypes import storage_of


class Gradients:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        tensor: Any = TensorBase
        self.handlers: dict[Function, Function] = {
            tensor.grad.__get__: self._attribute,
            Tensor.register_hook: self._register_hook,
            torch.autograd.grad: self._computed,
        }
        if hasattr(tensor, "grad_dtype"):
            self.handlers[tensor.grad_dtype.__get__] = self._gradient_dtype
            self.handlers[tensor.grad_dtype.__set__] = self._set_gradient_dtype

    def _nominal(self, tensor: object) -> torch.dtype | None:
        if not isinstance(tensor, Tensor):
            return None
        with DisableTorchFunction():
            return getattr(storage_of(tensor), "nominal_of_gradient", None) or self._calls.nominal(tensor)

    def _mark(self, gradients: Iterable[object], nominals: Iterable[torch.dtype | None]) -> None:
        with DisableTorchFunction():
            for gradient, nominal in zip(gradients, nominals, strict=False):
                if isinstance(gradient, Tensor) and nominal is not None:
                    self._calls.dtypes.mark(gradient, nominal, overwrites=True)

    def _attribute(self, function: Function, tensor: Tensor) -> Any:
        if (gradient := function(tensor)) is not None:
            self._mark([gradient], [self._nominal(tensor)])
        return gradient

    def _register_hook(self, function: Function, tensor: Tensor, hook: Function) -> Any:
        nominal = self._nominal(tensor)

        def call_hook(gradient: Tensor) -> Any:
            self._mark([gradient], [nominal])
            return hook(gradient)

        return function(tensor, call_hook)

    def _computed(self, function: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = function(outputs, inputs, *args, **kwargs)
        self._mark(gradients, map(self._nominal, inputs))
        return gradients

    def patches(self) -> list[Patch]:
        apply = vars(torch.autograd.Function)["apply"]

        def forward(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            result = apply.__get__(None, kind)(*args, **kwargs)
            outputs = result if isinstance(result, tuple) else (result,)
            for output in outputs:
                if isinstance(node := getattr(output, "grad_fn", None), BackwardCFunction):
                    vars(node).setdefault("nominal_dtypes", [self._nominal(each) for each in outputs])
            return result

        def wrap_backward(original: Function) -> Function:
            def backward(node: BackwardCFunction, *gradients: Any) -> Any:
                self._mark(gradients, vars(node).get("nominal_dtypes", ()))
                return original(node, *gradients)

            return backward

        return [
            Patch(
                "the dtypes of custom functions",
                "torch.autograd:Function.apply",
                lambda _: classmethod(forward),
            ),
            Patch(
                "the dtypes of their gradients",
                "torch.autograd.function:BackwardCFunction.apply",
                wrap_backward,
            ),
        ]

    def _gradient_dtype(self, function: Function, tensor: Tensor) -> torch.dtype | None:
        return None if function(tensor) is None else self._nominal(tensor)

    def _set_gradient_dtype(self, function: Function, tensor: Tensor, dtype: torch.dtype | None) -> None:
        function(tensor, self._calls.dtypes.widened(dtype))
        with DisableTorchFunction():
            if (storage := storage_of(tensor)) is not None:
                storage.nominal_of_gradient = dtype

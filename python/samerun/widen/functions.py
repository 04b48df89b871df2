"""Stands between the script and torch's functions, so that it takes the branches of its real run."""

import sys
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torch_compat import TensorBase
from . import blaming
from .calls import Calls, Function

# These modules describe a tensor's bytes, to save, send, check or wrap them, so they need its stored dtype.
_HANDLE_BYTES = (
    *(
        f"samerun.{folder}"
        for folder in ("tensors", "frameworks", "discovery", "recording", "probes", "guard", "step", "hooks")
    ),
    *("safetensors", "torch._tensor", "torch._utils", "torch.storage"),
    *("torch.serialization", "torch.multiprocessing", "torch.utils.checkpoint", "torch._subclasses"),
    *("torch._prims", "torch._refs", "torch._meta_registrations", "torch.distributed.tensor"),
    *("torch.distributed.checkpoint", "torch.distributed._functional_collectives"),
)
# These take an address to tell tensors apart. Any other code may hand it to a kernel.
_COMPARE_ADDRESSES = (
    *("torch.", "transformers.", "accelerate.", "peft.", "huggingface_hub."),
    *("lightning", "pytorch_lightning.", "deepspeed.", "megatron.", "torchtitan."),
)


class Functions(TorchFunctionMode):
    """`handlers` take the functions that need more than `Calls.call` does."""

    def __init__(self, calls: Calls, handlers: dict[Function, Function]) -> None:
        super().__init__()
        self._calls, self._handlers = calls, handlers
        self._methods = [
            name for name, each in vars(TensorBase).items() if callable(each) and each in handlers
        ]

    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, caller = kwargs or {}, sys._getframe(1).f_globals.get("__name__") or ""
        if isinstance(function, FunctionType):
            # A script may have wrapped a method. torch then names the wrapper, though that has already run.
            wrapped = (
                getattr(TensorBase, name) for name in self._methods if vars(Tensor).get(name) is function
            )
            function = next(wrapped, function)
        try:
            if caller.startswith(_HANDLE_BYTES):
                return self._calls.call_for_bytes(function, *args, **kwargs)
            self._calls.adopt((*args, *kwargs.values()))
            # FSDP sends tensors of mixed dtypes as bytes, and those must be the wide ones.
            is_transport = function is TensorBase.view and caller.startswith("torch.")
            is_identity = function is TensorBase.data_ptr and caller.startswith(_COMPARE_ADDRESSES)
            handle = None if is_transport or is_identity else self._handlers.get(function)
            return (handle or self._calls.call)(function, *args, **kwargs)
        except Exception as error:
            blaming.note_operator(error, getattr(function, "__name__", ""))
            raise

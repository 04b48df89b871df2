"""Shows every call of a module to `tokens/`, also where no gradient flows."""

from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import torch_compat
from ..step import ongoing
from ..step.ongoing import thread
from ..support.patches import Function, Patch
from ..tokens.batches import ModuleCall


def _wrap_call(original: Function) -> Function:
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or torch.compiler.is_compiling() or torch_compat.frame_callback():
            return original(module, *args, **kwargs)
        active = ongoing.tracker
        # The other patch has decided whether this is a real pass, and has left recomputation out.
        if (
            active is None
            or (watch := active.tokens) is None
            or not thread.in_module
            or not watch.wants(thread.current)
        ):
            return original(module, *args, **kwargs)
        if torch_compat.is_tracing() or active.passes.is_within_backward():
            return original(module, *args, **kwargs)
        calls = watch.thread.calls
        calls.append(ModuleCall(module, args, kwargs))
        try:
            if len(calls) == 1:
                active.safely(watch.begin_call, calls[0])
            output = original(module, *args, **kwargs)
            active.safely(watch.see, thread.current, output)
            return output
        finally:
            calls.pop()

    return call


PATCHES = [Patch("the rows of tokens", "torch.nn:Module.__call__", _wrap_call)]
"""They go on first, and so run inside those of `modules`."""

"""Watches the first step for what decides its precision. `record/precision.rs` draws the conclusion."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_compat
from ..discovery.models import is_compiled
from ..tensors import autograd_graph

# Each operator with the modules and the autograd nodes that show it. A frozen module has no node, and a
# function has no module.
_OPERATORS = {
    "conv": (torch_compat.Convolution, re.compile("Convolution")),
    "rnn": (nn.RNNBase, re.compile("Rnn")),
}
# Such a product casts inside, as those of torchao do, so only its module or its node shows its dtype.
_FLOAT8_PRODUCT = re.compile("float8|fp8|ScaledMm", re.IGNORECASE)


class Arithmetic:
    def __init__(self) -> None:
        self._dtypes: set[torch.dtype] = set()
        self._operators: set[str] = set()
        self.is_recurrent = False

    def see_training_forward(self) -> None:
        self._dtypes.update(map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, ("cpu", "cuda"))))

    def see_call(self, module: nn.Module) -> None:
        """The calls inside a compiled module are hidden, so all its parts count."""
        for part in module.modules() if is_compiled(module) else (module,):
            self._operators.update(name for name, (kind, _) in _OPERATORS.items() if isinstance(part, kind))
            if _FLOAT8_PRODUCT.search(type(part).__name__):
                self._dtypes.add(torch.float8_e4m3fn)
            self.is_recurrent |= isinstance(part, nn.RNNBase | nn.RNNCellBase)

    def see_backward(self, losses: Sequence[Tensor]) -> None:
        nodes = " ".join({node.name() for node in autograd_graph.nodes(losses)})
        if _FLOAT8_PRODUCT.search(nodes):
            self._dtypes.add(torch.float8_e4m3fn)
        self._operators.update(name for name, (_, node) in _OPERATORS.items() if node.search(nodes))

    def describe(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        dtypes = {*self._dtypes, *(parameter.dtype for parameter in parameters)}
        floats = [dtype for dtype in dtypes if dtype.is_floating_point] or [torch.float32]
        lowest = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        gpu = parameters[0].device if parameters and parameters[0].is_cuda else None
        return {
            "lowest_dtype": str(lowest).removeprefix("torch."),
            "operators": sorted(self._operators),
            "gpu_generation": gpu and torch.cuda.get_device_capability(gpu)[0],
        }

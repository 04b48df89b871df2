"""Functions that choose a constant or a kernel by the dtype, and would choose otherwise for the wide one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..torch_compat import TensorBase
from .calls import Calls, Function, plainly
from .dtypes import is_float


class Defaults:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.handlers: dict[Function, Function] = {
            **dict.fromkeys((torch.rms_norm, F.rms_norm), self._rms_norm),
            **dict.fromkeys(
                (torch.nan_to_num, TensorBase.nan_to_num, TensorBase.nan_to_num_), self._nan_to_num
            ),
        }
        self.handlers[F.scaled_dot_product_attention] = self._attend
        self.handlers[F.multi_head_attention_forward] = self._attend

    def _rms_norm(
        self, function: Function, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Any:
        eps = _default_rms_epsilon(self._calls.nominal(input)) if eps is None else eps
        return self._calls.call(function, input, normalized_shape, weight, eps)

    def _nan_to_num(
        self,
        function: Function,
        input: Tensor,
        nan: Any = 0.0,
        posinf: Any = None,
        neginf: Any = None,
        **kwargs: Any,
    ) -> Any:
        if is_float(nominal := self._calls.nominal(input)):
            posinf = torch.finfo(nominal).max if posinf is None else posinf
            neginf = torch.finfo(nominal).min if neginf is None else neginf
        return self._calls.call(function, input, nan, posinf, neginf, **kwargs)

    def _attend(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The script may have allowed only kernels that take no float64. A CPU's fused one takes it."""
        key = args[1] if len(args) > 1 else kwargs["key"]
        # With one key, the fused kernel leaves rounding where the gradient of the queries is zero.
        is_plain = function is F.scaled_dot_product_attention and key.is_cpu and not key.is_nested
        may_fuse = is_plain and key.shape[-2] > 1
        with sdpa_kernel([SDPBackend.MATH, *([SDPBackend.FLASH_ATTENTION] if may_fuse else [])]):
            return self._calls.call(function, *args, **kwargs)


def _default_rms_epsilon(dtype: torch.dtype) -> float:
    """A 16-bit input has its own or that of float32, by the version of torch, so torch is asked."""
    with plainly():
        is_swamped = torch.rms_norm(torch.full([1], 2.0**-10, dtype=dtype), [1]).item() < 0.5
        return torch.finfo(dtype if is_swamped else torch.promote_types(dtype, torch.float32)).eps

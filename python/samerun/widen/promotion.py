"""Works out the dtype that a function's result has in the real run."""

import functools
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import torch_compat
from .dtypes import Dtypes, is_float

# Autocast runs these in its own dtype. Its other operators run in float32, or promote as ever.
_LOWERED = re.compile(
    r"conv\w*|linear|matmul|__r?matmul__|(add|badd|addb|b)?mm|(add)?mv|addr|einsum|prelu|\w+_cell"
    r"|scaled_dot_product_attention|multi_head_attention_forward"
)
_PROMOTED = re.compile(
    r"cat|stack|index_copy|index_put|scatter_add|addc(div|mul)|atan2|bilinear|cross|v?dot|tensordot"
)
# Their weights and statistics may be wider than their input, whose dtype they keep.
_LIKE_INPUT = re.compile(r"(layer|group|batch|instance|rms)_norm|\w+_like|new_\w+|\w+_as|to")


def result_dtype(dtypes: Dtypes, name: str, tensors: Sequence[Tensor]) -> torch.dtype:
    floats = [tensor for tensor in tensors if is_float(tensor.dtype)]
    if not floats:
        return dtypes.default
    deciding = floats[:1] if _keeps_dtype(name) else [each for each in floats if each.dim() > 0] or floats
    promoted = functools.reduce(_promote, {dtypes.nominal(each).to_real() for each in deciding})
    device = floats[0].device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if not is_cast or promoted is torch.float64:
        return promoted
    if _LOWERED.fullmatch(name):
        return torch.get_autocast_dtype(device)
    return torch.float32 if name in _raised_by_autocast(device) else promoted


@functools.cache
def _keeps_dtype(name: str) -> bool:
    return bool(_LIKE_INPUT.fullmatch(name))


def _promote(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    """torch refuses to promote 8-bit floats, though some functions take them beside wider ones."""
    if min(one.itemsize, other.itemsize) == 1:
        return max(one, other, key=lambda dtype: dtype.itemsize)
    return torch.promote_types(one, other)


@functools.cache
def _raised_by_autocast(device: str) -> frozenset[str]:
    registered = torch_compat.operators_with_kernel(f"Autocast{device.upper()}")
    names = {re.split(r"::|\.", operator)[1] for operator in registered}
    # Python's names for some of them differ from the operators'.
    names |= {"cross_entropy", *(f"__{name}__" for name in names)}
    return frozenset(name for name in names if not _PROMOTED.fullmatch(name))

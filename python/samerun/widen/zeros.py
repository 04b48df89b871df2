"""Makes a sum that cancels exactly zero.

The gradient of a bias before BatchNorm is zero in mathematics, and 1e-17 in float64. Two healthy runs
disagree wholly about such a number, and Adam or Lion turn it into a real update. Each sum is held to the size
of its own terms, so a tensor that is merely small stays as it is, and ranks need not agree on a size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from .kernels import Operator

# Rounding leaves about 1e-16 of the terms. To drop a real sum of this size is far below the verdict's limit.
_CANCELLED = 1e-12
_MOSTLY_CANCELLED = 1e-4


def _clear(total: Tensor | None, terms: Tensor) -> None:
    """`terms` has the sum of the magnitudes that each element of `total` was added up from."""
    if (
        total is None
        or total.dtype is not torch.float64
        or total.layout is not torch.strided
        or not total.numel()
    ):
        return
    terms = terms.reshape(total.shape)
    rounding = _CANCELLED * terms
    if torch_compat.is_in_backward():
        # Small terms may be left of large ones, as behind a saturated softmax, and have their rounding.
        rounding = torch.minimum(_MOSTLY_CANCELLED * terms, rounding.max())
    total.masked_fill_(total.abs() < rounding, 0)


def _of_reduction(operator: Operator, args: Any, kwargs: Any, result: Tensor) -> None:
    if args[0].dtype is torch.float64 and "out" not in kwargs and args[0].layout is torch.strided:
        _clear(result, operator(args[0].abs(), *args[1:], **kwargs))


def _of_vector_product(operator: Operator, args: Any, kwargs: Any, result: Tensor) -> None:
    if result.dtype is torch.float64 and not kwargs and args[0].layout is torch.strided:
        _clear(result, operator(args[0].abs(), args[1].abs()))


def _of_channel_bias(gradient_at: int) -> Callable[..., None]:
    def clear(_: Operator, args: Any, __: Any, result: tuple[Tensor | None, ...]) -> None:
        if result[2] is not None and result[2].numel() > 0:
            gradient = args[gradient_at]
            _clear(result[2], torch.linalg.vector_norm(gradient, 1, [0, *range(2, gradient.dim())]))

    return clear


def _of_embedding(operator: Operator, args: Any, kwargs: Any, result: Tensor) -> None:
    """Only a table with few rows can cancel in a whole row, and a vocabulary is costly to sum twice."""
    if len(result) <= args[1].numel():
        _of_reduction(operator, args, kwargs, result)


def _of_layer_norm(_: Operator, args: Any, __: Any, result: tuple[Tensor | None, ...]) -> None:
    if (bias := result[2]) is not None and bias.numel() > 0:
        _clear(bias, torch.linalg.vector_norm(args[0].reshape(-1, bias.numel()), 1, 0))


def _of_product(_: Operator, args: Any, __: Any, result: Tensor) -> None:
    """An input that is the same for all samples acts as a bias, and has a column of the weight's gradient."""
    is_dense = args[0].layout is args[1].layout is torch.strided
    if not torch_compat.is_in_backward() or not is_dense or result.dtype is not torch.float64:
        return
    left, right = args[:2]
    if left.numel() == 0 or right.numel() == 0:
        return
    # A few rows tell whether the whole is worth a look.
    peaks = _some_rows(result).abs().amax(0)
    size = _some_rows(left).abs().amax() * _some_rows(right).abs().amax()
    if ((peaks > 0) & (peaks < _CANCELLED * len(right) * size)).any():
        norm = torch.linalg.vector_norm
        result.masked_fill_(norm(result, dim=0) < _CANCELLED * norm(left) * norm(right, dim=0), 0)


def _some_rows(matrix: Tensor) -> Tensor:
    return matrix[:: max(len(matrix) // 8, 1)]


SUMS: dict[str, Callable[[Operator, Any, Any, Any], None]] = {
    "sum": _of_reduction,
    "mean": _of_reduction,
    "embedding_dense_backward": _of_embedding,
    "dot": _of_vector_product,
    "mv": _of_vector_product,
    "mm": _of_product,
    "convolution_backward": _of_channel_bias(0),
    "native_batch_norm_backward": _of_channel_bias(0),
    "native_group_norm_backward": _of_channel_bias(0),
    "cudnn_batch_norm_backward": _of_channel_bias(1),
    "native_layer_norm_backward": _of_layer_norm,
}

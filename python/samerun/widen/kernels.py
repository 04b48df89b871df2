"""Wide forms of torch's few operators that insist on a narrow dtype, and a way to run any other narrow."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..torch_compat import tree_map, tree_map_only
from .dtypes import Dtypes, tensors_in

Operator = Any
# Fused optimizers read these as float32 whatever they are. Counts and flags lose nothing by that.
_COUNTERS = ("state_steps", "found_inf")


@functools.cache
def _written_arguments(operator: Operator) -> list[tuple[int, str]]:
    arguments = enumerate(torch_compat.schema(operator).arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


def written(operator: Operator, args: Any, kwargs: Any) -> Iterator[Tensor]:
    places = _written_arguments(operator)
    return tensors_in(args[index] if index < len(args) else kwargs.get(name) for index, name in places)


def run_narrow(
    dtypes: Dtypes, operator: Operator, args: Any, kwargs: Any, narrow_dtypes: dict[int, torch.dtype]
) -> Any:
    """Runs the operator on rounded copies, and widens what it writes and returns.

    `narrow_dtypes` has a dtype for the id of each argument that is to be rounded.
    """
    copies: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def narrow(tensor: Tensor) -> Tensor:
        if id(tensor) in narrow_dtypes and id(tensor) not in copies:
            copies[id(tensor)] = tensor.to(narrow_dtypes[id(tensor)])
            originals[id(copies[id(tensor)])] = tensor
        return copies.get(id(tensor), tensor)

    def widen(tensor: Tensor) -> Tensor:
        return originals[id(tensor)] if id(tensor) in originals else tensor.to(dtypes.widened(tensor.dtype))

    narrow_args, narrow_kwargs = tree_map_only(Tensor, narrow, (args, kwargs))
    first = next(iter(copies.values()), torch.empty(0, dtype=torch.float32))
    narrow_args, narrow_kwargs = tree_map(
        lambda each: first.dtype if each is dtypes.wide else each, (narrow_args, narrow_kwargs)
    )
    result = operator(*narrow_args, **narrow_kwargs)
    for tensor in written(operator, args, kwargs):
        tensor.copy_(copies.get(id(tensor), tensor))
    return tree_map_only(Tensor, widen, result)


def run_in_parts(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """An operator that takes functions, as `flex_attention` does, has a form that is made of plain ones."""
    if operator.name() == "cond":
        # That form of it refuses to run under a mode.
        condition, if_true, if_false, operands = args
        return (if_true if condition else if_false)(*operands)
    return operator.py_kernels[torch.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


def _fused_step(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """A scale or a rate in a tensor need not fit into float32, so those are applied here."""
    given = (
        dict(zip((each.name for each in torch_compat.schema(operator).arguments), args, strict=False))
        | kwargs
    )
    if (scale := given.pop("grad_scale", None)) is not None:
        torch._foreach_div_(given["grads"], scale.item())
    if isinstance(given["lr"], Tensor):
        operator, given["lr"] = operator.overloadpacket.default, given["lr"].item()
    counters = {name: tree_map_only(Tensor, Tensor.float, given[name]) for name in _COUNTERS if name in given}
    return operator(given.pop("self"), **given | counters)


def _unscale(_: Operator, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.reshape(()))


def _update_scale(
    operator: Operator, scale: Tensor, tracker: Tensor, found_inf: Tensor, *rules: Any
) -> Tensor:
    """The scale cancels out, so its value may be rounded."""
    return scale.copy_(operator(scale.float(), tracker, found_inf.float(), *rules))


def _scaled_product(
    _: Operator,
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Any = None,
    *rest: Any,
) -> Tensor:
    product = (left * left_scale) @ (right * right_scale)
    return product if bias is None else product + bias


def _grouped_product(operator: Operator, left: Tensor, right: Tensor, ends: Any = None, *rest: Any) -> Tensor:
    """The experts of a mixture. `ends` cuts whichever operand has no dimension for the groups."""
    if ends is None:
        return left @ right
    edges = [0, *ends.tolist()]
    cuts = [slice(start, end) for start, end in itertools.pairwise(edges)]
    if left.dim() == right.dim():
        return torch.stack([left[:, cut] @ right[cut] for cut in cuts])
    result = left.new_zeros(left.shape[-2], right.shape[-1])
    for group, cut in enumerate(cuts):
        if left.dim() == 2:
            result[cut] = left[cut] @ right[group]
        else:
            result[:, cut] = left[group] @ right[:, cut]
    return result


WIDE_FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"), _fused_step),
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_amp_update_scale_": _update_scale,
    "_scaled_mm": _scaled_product,
    "_grouped_mm": _grouped_product,
}

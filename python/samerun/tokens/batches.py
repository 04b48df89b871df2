"""Finds a model's ids, and the mask and the positions that it was given with them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import torch_compat
from ..recording.passes import argument_names
from ..tensors.reading import plain

_OF_OTHER_NUMBERS = re.compile(r"pos|wpe|type|segment|bias|time", re.IGNORECASE)
_POSITIONS = ("position_ids", "positions", "position", "pos", "input_pos", "cache_position")
_MASKS_OF_PADDING = ("key_padding_mask", "src_key_padding_mask")


class ModuleCall(NamedTuple):
    module: nn.Module
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def first_tensor(self) -> Tensor | None:
        return next((each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor)), None)

    def arguments(self) -> dict[str, object]:
        names = argument_names(getattr(type(self.module), "forward", None))
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)


class Batch(NamedTuple):
    """Each list has one entry for each place, row after row."""

    ids: list[int]
    length: int
    mask: list[bool] | None
    positions: list[int] | None
    padding: int | None


def embedded_ids(name: str, call: ModuleCall, output: object) -> Tensor | None:
    """The ids, if this call has looked up tokens in a table. Positions and segments have tables too."""
    module, ids = call.module, call.first_tensor()
    if ids is None or ids.dtype not in (torch.int64, torch.int32) or torch_compat.children(module):
        return None
    is_table = isinstance(module, nn.Embedding) or "weight" in torch_compat.own_parameters(module)
    if not is_table or not isinstance(output, Tensor) or _OF_OTHER_NUMBERS.search(name.rpartition(".")[2]):
        return None
    ids = plain(ids)
    return ids if ids.dim() > 0 and ids.numel() > 0 and plain(output).shape[:-1] == ids.shape else None


def are_positions(ids: Tensor) -> bool:
    return ids.size(-1) > 1 and bool((ids == torch.arange(ids.size(-1), device=ids.device)).all())


def read_batch(ids: Tensor, calls: Sequence[ModuleCall]) -> Batch:
    """`calls` lead to the embedding, the outermost first. The nearest that names a mask decides."""
    given: dict[str, object] = {}
    for call in calls[:-1]:
        given |= call.arguments()
    length = ids.size(-1)
    mask = _mask(given, ids)
    fitting = (_spread(given.get(name), ids) for name in _POSITIONS)
    positions = next((each for each in fitting if each is not None), None)
    if positions is None and mask is not None:
        positions = (mask.cumsum(-1) - 1)[..., -length:]
    return Batch(
        ids.flatten().tolist(),
        length,
        None if mask is None else mask[..., -length:].flatten().tolist(),
        None if positions is None else positions.flatten().tolist(),
        _padding_id(calls),
    )


def _mask(given: Mapping[str, object], ids: Tensor) -> Tensor | None:
    """True for a real token. Under a cache it also covers the tokens before these."""
    for name in ("attention_mask", *_MASKS_OF_PADDING):
        mask = given.get(name)
        if type(mask) is Tensor and mask.shape[:-1] == ids.shape[:-1] and mask.size(-1) >= ids.size(-1):
            is_additive = mask.is_floating_point() and bool((mask < 0).any())
            return (mask == 0) if name in _MASKS_OF_PADDING or is_additive else (mask != 0)
    return None


def _spread(positions: object, ids: Tensor) -> Tensor | None:
    if type(positions) is not Tensor or positions.dtype not in (torch.int64, torch.int32):
        return None
    fits = positions.shape in (ids.shape, ids.shape[-1:], (1,) * (ids.dim() - 1) + ids.shape[-1:])
    return positions.expand(ids.shape) if fits else None


def _padding_id(calls: Sequence[ModuleCall]) -> int | None:
    named: list[Any] = [vars(calls[-1].module).get("padding_idx")]
    for call in calls:
        for config in (vars(call.module).get(name) for name in ("generation_config", "config")):
            named += [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
    return next((each for each in named if type(each) is int and each >= 0), None)

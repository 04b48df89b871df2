"""Runs one operator again, on the same inputs and without a trace."""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_compat
from ..probes.operators import UNINITIALISED
from ..torch_compat import tree_leaves, tree_map_only

# These talk to other processes, or to a profiler.
_WITH_EFFECTS = (
    "c10d",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "c10d_functional",
    "_dtensor",
    "fsdp",
    "symm_mem",
    "profiler",
)
# These compute nothing. Those that say so in their schema need not be listed.
_IDLE = (
    *UNINITIALISED,
    "resize_as_",
    "set_",
    "_unsafe_view",
    "_local_scalar_dense",
    "_pin_memory",
    "record_stream",
)
# BatchNorm's schemas do not say that it writes these.
_WRITTEN_IN_SECRET = ("running_mean", "running_var")
# A library may choose its kernel by an address's remainder of this many bytes.
_ALIGNMENT = 256


class Kind(NamedTuple):
    """What an operator's schema tells."""

    computes: bool
    has_effects: bool
    may_draw: bool
    written: tuple[tuple[int, str], ...]
    """The position and the name of each argument that it writes."""
    is_custom: bool


@functools.cache
def kind_of(operator: Any) -> Kind:
    schema, is_custom = torch_compat.schema(operator), operator.namespace not in ("aten", "prims")
    written = tuple(
        (position, each.name)
        for position, each in enumerate(schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name in _WRITTEN_IN_SECRET
    )
    has_result = bool(written) or any("Tensor" in str(each.type) for each in schema.returns)
    is_idle = (
        operator.is_view
        or torch.Tag.inplace_view in operator.tags
        or operator.overloadpacket.__name__ in _IDLE
    )
    return Kind(
        computes=has_result and not is_idle and operator.namespace != "profiler",
        has_effects=operator.namespace in _WITH_EFFECTS or (is_custom and torch_compat.has_effects(operator)),
        may_draw=is_custom or torch.Tag.nondeterministic_seeded in operator.tags,
        written=written,
        is_custom=is_custom,
    )


def is_plain(leaf: object) -> bool:
    """Whether such an argument can be copied and given again."""
    if not isinstance(leaf, Tensor):
        return not isinstance(leaf, torch.ScriptObject)
    is_unusual = leaf.is_nested or leaf.is_quantized or leaf.is_meta or leaf.is_conj() or leaf.is_neg()
    return leaf.layout is torch.strided and not is_unusual and not torch_compat.is_zero_tensor(leaf)


class Call:
    """It must be made before the operator's real run."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._operator, self._kind, self._given = operator, kind_of(operator), (args, kwargs)
        leaves = tree_leaves(self._given)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        # A custom operator may write more than its schema says.
        written = tensors if self._kind.is_custom else self._written(args, kwargs)
        storages = {torch_compat.address_of_storage(each.untyped_storage()) for each in written}
        self._saved = {
            id(each): _copy(each)
            for each in tensors
            if storages and torch_compat.address_of_storage(each.untyped_storage()) in storages
        }
        self.name: str = operator.overloadpacket.__name__
        self.is_custom = self._kind.is_custom
        self._generators = _generators(leaves, self.is_custom) if self._kind.may_draw else []
        self._states = [each.get_state() for each in self._generators]

    def results(self, returned: object) -> list[Tensor]:
        """Of the real run."""
        return self._results(returned, *self._given)

    def again(self) -> list[Tensor]:
        copies = {key: _copy(each) for key, each in self._saved.items()}
        args, kwargs = (
            tree_map_only(Tensor, lambda each: copies.get(id(each), each), self._given)
            if copies
            else self._given
        )
        after = [each.get_state() for each in self._generators]
        try:
            self._set_states(self._states)
            return self._results(self._operator(*args, **kwargs), args, kwargs)
        finally:
            self._set_states(after)

    def _set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def _written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        held = [
            args[position] if position < len(args) else kwargs.get(name)
            for position, name in self._kind.written
        ]
        return [each for each in tree_leaves(held) if isinstance(each, Tensor)]

    def _results(self, returned: object, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        tensors = [each for each in tree_leaves(returned) if isinstance(each, Tensor)]
        return tensors + [
            each for each in self._written(args, kwargs) if not any(each is own for own in tensors)
        ]


def have_same_bits(own: list[Tensor], others: list[Tensor]) -> bool:
    return len(own) == len(others) and all(
        (one.shape, one.dtype) == (other.shape, other.dtype) and _bits(one).equal(_bits(other))
        for one, other in zip(own, others, strict=True)
    )


def _bits(tensor: Tensor) -> Tensor:
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    if torch_compat.is_zero_tensor(tensor):
        # It has no memory, and to read it would crash the job.
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(words[tensor.element_size()])


def _copy(tensor: Tensor) -> Tensor:
    """It keeps the strides and the alignment."""
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    if tensor.numel() == 0:
        return tensor.clone()
    offset = int(tensor.storage_offset()) % max(_ALIGNMENT // tensor.element_size(), 1)
    memory = tensor.as_strided((offset + span,), (1,), int(tensor.storage_offset()) - offset).clone()
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


class _PythonGenerator(NamedTuple):
    get_state: Callable[[], Any] = random.getstate
    set_state: Callable[[Any], None] = random.setstate


def _generators(leaves: list[object], is_custom: bool) -> list[Any]:
    found: list[Any] = [each for each in leaves if isinstance(each, torch.Generator)]
    found.append(torch.default_generator)
    if is_custom:
        found += filter(None, [_PythonGenerator(), sys.modules.get("numpy.random")])
    devices = {
        each.device if isinstance(each, Tensor) else each
        for each in leaves
        if isinstance(each, Tensor | torch.device)
    }
    for device in devices:
        if device.type == "cuda":
            torch.cuda.init()
            found.append(
                torch.cuda.default_generators[
                    torch.cuda.current_device() if device.index is None else device.index
                ]
            )
        elif device.type != "cpu":
            raise NotImplementedError(f"the generator of {device} cannot be put back")
    return found

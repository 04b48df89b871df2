"""The frameworks that do something otherwise than plain PyTorch. None of them is imported here."""

import sys

from torch import Tensor, nn

from ..support import stack
from ..tensors.shards import Box
from .deepspeed import DeepSpeed
from .framework import Framework
from .lightning import Lightning
from .megatron import Megatron
from .torch_distributed import Checkpointing, Pipelining, ShardedScaler
from .torchtitan import Torchtitan

_ALL = (Checkpointing(), DeepSpeed(), Lightning(), Megatron(), Pipelining(), ShardedScaler(), Torchtitan())
_WRAPPERS = frozenset(name for framework in _ALL for name in framework.wrappers)


def in_use() -> list[Framework]:
    return [each for each in _ALL if each.module in sys.modules]


def is_wrapper(module: nn.Module) -> bool:
    return any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__)


def has_boxes() -> bool:
    return any(type(framework).box is not Framework.box for framework in in_use())


def box(parameter: Tensor) -> Box | None:
    return next(filter(None, (framework.box(parameter) for framework in in_use())), None)


def is_warming_up() -> bool:
    names = {name for framework in in_use() for name in framework.warm_ups}
    return bool(names) and any(frame.f_code.co_name in names for frame in stack.callers())


def values(tensors: list[Tensor]) -> list[Tensor]:
    """What this rank holds of each."""
    for framework in in_use():
        if type(framework).values is not Framework.values:
            tensors = list(map(framework.values, tensors))
    return tensors

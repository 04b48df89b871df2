"""Gives a widened run the real run's random numbers. In float64, a seed would give other ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .dtypes import Dtypes, tensors_in
from .kernels import Operator, run_narrow

# torch turns uniform numbers into normal ones in blocks of this many, on a CPU.
_BLOCK = 16
# What they return is data to the script, as the real run draws it.
_IN_FLOAT32 = (
    *("bernoulli", "multinomial", "poisson", "binomial", "random_", "geometric_"),
    *("exponential_", "cauchy_", "log_normal_", "_standard_gamma", "_sample_dirichlet"),
)
_OF_CHANNELS = ("dropout1d", "dropout2d", "dropout3d", "feature_dropout", "feature_alpha_dropout")
_FACTORIES = {
    "rand": (torch.ops.aten.empty.memory_format, "uniform_"),
    "randn": (torch.ops.aten.empty.memory_format, "normal_"),
    "rand_like": (torch.ops.aten.empty_like.default, "uniform_"),
    "randn_like": (torch.ops.aten.empty_like.default, "normal_"),
}


class Draws:
    def __init__(self, dtypes: Dtypes, fixes_dropout: bool, note_fixed: Callable[[], None]) -> None:
        self._dtypes, self._fixes_dropout, self._note_fixed = dtypes, fixes_dropout, note_fixed
        self.forms: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_IN_FLOAT32, self._in_float32),
            **dict.fromkeys(_FACTORIES, self._make),
            "uniform_": self._uniform,
            "normal_": self._normal,
            "normal": self._normal_of_tensors,
            "bernoulli_": self._mask,
            "native_dropout": self._fused_dropout,
            "native_dropout_backward": self._fused_dropout_backward,
        }

    def _nominal(self, tensor: Tensor) -> torch.dtype:
        return self._dtypes.nominal(tensor)

    def _in_float32(self, operator: Operator, *args: Any, **kwargs: Any) -> Any:
        """torch draws these in float32 for the 16-bit dtypes too."""
        tensors = tensors_in((*args, *kwargs.values()))
        narrow = {id(each): torch.float32 for each in tensors if self._dtypes.is_narrow(self._nominal(each))}
        return (
            run_narrow(self._dtypes, operator, args, kwargs, narrow) if narrow else operator(*args, **kwargs)
        )

    def _make(self, operator: Operator, *args: Any, generator: Any = None, **kwargs: Any) -> Tensor:
        empty, fill = _FACTORIES[operator.overloadpacket.__name__]
        kwargs.pop("names", None)
        tensor = kwargs["out"].resize_(args[0]) if "out" in kwargs else empty(*args, **kwargs)
        return self.forms[fill](None, tensor, generator=generator)  # type: ignore[no-any-return]

    def _uniform(
        self, _: Operator, tensor: Tensor, low: float = 0, high: float = 1, generator: Any = None
    ) -> Tensor:
        real = torch.empty_like(tensor, dtype=self._nominal(tensor))
        if real.dtype is not torch.float32:
            return tensor.copy_(real.uniform_(low, high, generator=generator))
        return tensor.copy_(real.uniform_(generator=generator)).mul_(high - low).add_(low)

    def _normal(
        self, _: Operator, tensor: Tensor, mean: Any = 0, std: Any = 1, generator: Any = None
    ) -> Tensor:
        real = torch.empty_like(tensor, dtype=self._nominal(tensor))
        is_in_blocks = real.is_cpu and real.numel() >= _BLOCK and real.is_contiguous()
        if is_in_blocks and real.dtype is torch.float32 and tensor.dtype is torch.float64:
            standard = _normal_on_any_cpu(real, generator or torch.default_generator)
        else:
            standard = real.normal_(generator=generator)
        return tensor.copy_(standard).mul_(std).add_(mean)

    def _normal_of_tensors(self, _: Operator, mean: Any, std: Any = 1, *size: Any, **kwargs: Any) -> Tensor:
        generator, out = kwargs.pop("generator", None), kwargs.pop("out", None)
        tensor = torch.ops.aten.empty(*size, **kwargs) if size else torch.empty_like(mean + std).contiguous()
        self._normal(None, tensor, mean, std, generator)
        return tensor if out is None else out.resize_as_(tensor).copy_(tensor)

    def _mask(self, operator: Operator, tensor: Tensor, keep: Any = 0.5, **kwargs: Any) -> Any:
        """Dropout, attention and recurrent layers draw their masks this way, and then divide by `keep`."""
        if self._fixes_dropout and self._dtypes.call.name != "bernoulli_" and isinstance(keep, float):
            self._note_fixed()
            drops_channels = self._dtypes.call.name in _OF_CHANNELS
            return tensor.fill_(keep * _fixed_factor(keep, drops_channels))
        return self._in_float32(operator, tensor, keep, **kwargs)

    def _fused_dropout(
        self, operator: Operator, tensor: Tensor, rate: float, is_training: bool | None
    ) -> Any:
        """A GPU's dropout. Which element gets which number depends on the dtype."""
        if is_training is False or rate in (0, 1):
            return operator(tensor, rate, is_training)
        if self._fixes_dropout:
            self._note_fixed()
            return tensor * _fixed_factor(1 - rate), torch.ones_like(tensor, dtype=torch.bool)
        _, mask = operator(tensor.to(self._nominal(tensor)), rate, is_training)
        return tensor * mask / (1 - rate), mask

    def _fused_dropout_backward(self, _: Operator, gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
        return gradient * mask * (_fixed_factor(1 / scale) if self._fixes_dropout and scale else scale)


def _fixed_factor(keep: float, drops_channels: bool = False) -> float:
    """It tells the rates and the kinds of dropout apart, and no script multiplies by it for other reasons."""
    return math.pow(keep, 1.25 if drops_channels else 0.75)


def _normal_on_any_cpu(real: Tensor, generator: torch.Generator) -> Tensor:
    """The last place of torch's normal numbers depends on the processor, unlike that of its uniform ones.

    So they are made again from those, in float64. If torch makes them in another way, its own are kept.
    """
    again = generator.clone_state()
    real.normal_(generator=generator)
    count = real.numel()
    normal = torch.empty(count, dtype=torch.float64)
    uniform = torch.empty(count, dtype=torch.float32).uniform_(generator=again)
    normal[: count - count % _BLOCK] = _box_muller(uniform[: count - count % _BLOCK])
    if count % _BLOCK:
        normal[-_BLOCK:] = _box_muller(uniform[:_BLOCK].uniform_(generator=again))
    normal = normal.view_as(real)
    return normal if torch.allclose(normal.float(), real, rtol=0, atol=1e-4) else real


def _box_muller(uniform: Tensor) -> Tensor:
    first, second = uniform.double().view(-1, 2, _BLOCK // 2).unbind(1)
    radius, angle = (1 - first).log_().mul_(-2).sqrt_(), second * (2 * math.pi)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1).view(-1)

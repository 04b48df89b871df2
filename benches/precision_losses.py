"""Losses of precision of kinds that people report. Each keeps the mathematics, and has a sound version."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, LENGTH = 32, 512
Layer = Callable[[Tensor, bool], Tensor]


def narrow(tensor: Tensor, is_lossy: bool) -> Tensor:
    return tensor.bfloat16() if is_lossy else tensor.float()


def rotary(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions.float()[:, None] * frequencies.float()
    return x * angles.cos() + x.flip(-1) * angles.sin()


def frequencies() -> Tensor:
    return torch.pow(10_000.0, -torch.arange(WIDTH) / WIDTH)


def running_sum(x: Tensor, is_lossy: bool) -> Tensor:
    sums = [narrow(x[0], is_lossy).abs()]
    for row in narrow(x[1:], is_lossy).abs():
        sums.append(sums[-1] + row)
    return torch.stack(sums).float() / torch.arange(1, len(x) + 1)[:, None]


def softmax(x: Tensor, is_lossy: bool) -> Tensor:
    powers = (x.float() / 4).exp()
    return powers / running_sum(powers, is_lossy)[-1]


def variance(x: Tensor, is_lossy: bool) -> Tensor:
    x = x.float() + 100
    mean = x.mean(-1, True)
    spread = x.square().mean(-1, True) - mean.square() if is_lossy else (x - mean).square().mean(-1, True)
    return (x - mean) / spread.sqrt()


def small_logarithm(x: Tensor, is_lossy: bool) -> Tensor:
    small = x.float().square() * 1e-5
    return 1e5 * ((1 + small).log() if is_lossy else small.log1p())


def timestep(x: Tensor, is_lossy: bool) -> Tensor:
    steps = narrow(torch.linspace(0, 999, len(x)), is_lossy)
    return x + (steps.float()[:, None] * frequencies()).sin()


# Each is the module `suspect`, with whether the model around it runs under autocast.
LAYERS: dict[str, tuple[Layer, bool]] = {
    "a softmax's sum": (softmax, True),
    "a running mean": (running_sum, True),
    "rotary frequencies": (
        lambda x, lossy: rotary(x, torch.arange(len(x)), narrow(frequencies(), lossy)),
        True,
    ),
    "rotary positions": (
        lambda x, lossy: rotary(x, narrow(torch.arange(len(x)), lossy), frequencies()),
        True,
    ),
    "a diffusion timestep": (timestep, True),
    "an embedding's scale": (lambda x, lossy: x * narrow(torch.tensor(3072**0.5), lossy).float() / 50, False),
    "a variance from squares": (variance, False),
    "log(1 + x)": (small_logarithm, False),
}
# The other kinds, with the tensor at which each must be named.
TRAININGS = {
    "Adam's moments": "exp_avg",
    "no master weights": "weight",
    "an average of weights": "ema.",
    "accumulated gradients": ".grad",
}
CASES = dict.fromkeys(LAYERS, "suspect") | TRAININGS


class Suspect(nn.Module):
    def __init__(self, layer: Layer, is_lossy: bool) -> None:
        super().__init__()
        self.layer, self.is_lossy = layer, is_lossy

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, self.is_lossy)


def train(case: str, is_lossy: bool) -> None:
    torch.manual_seed(0)
    layer, is_cast = LAYERS.get(case, (lambda x, _: x.tanh(), False))
    layers = {
        "first": nn.Linear(WIDTH, WIDTH),
        "suspect": Suspect(layer, is_lossy),
        "last": nn.Linear(WIDTH, WIDTH),
    }
    model = nn.Sequential(OrderedDict(layers))
    is_narrow = case in ("no master weights", "accumulated gradients")
    weights = list(model.to(torch.bfloat16 if is_narrow else torch.float32).parameters())
    masters: list[torch.Tensor] = [*weights]
    if is_narrow and not (is_lossy and case == "no master weights"):
        masters = [each.detach().float().requires_grad_() for each in weights]
    ema = copy.deepcopy(model).requires_grad_(False) if case == "an average of weights" else nn.Identity()
    ema.to(torch.bfloat16 if is_lossy else torch.float32)
    optimizer = torch.optim.Adam(masters, 2e-5 if case == "no master weights" else 1e-3)
    for batch in torch.randn(3, LENGTH, WIDTH).to(weights[0].dtype):
        sums = [
            torch.zeros_like(narrow(each, is_lossy and case == "accumulated gradients")) for each in weights
        ]
        for x in batch.chunk(LENGTH // 2 if case == "accumulated gradients" else 1):
            with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
                F.mse_loss(model(x).float(), x.float() + 1).backward()
            for total, weight in zip(sums, weights, strict=True):
                total.add_(weight.grad)  # type: ignore[arg-type]
            model.zero_grad()
        for master, total in zip(masters, sums, strict=True):
            master.grad = total.to(master.dtype)
        optimizer.step()
        optimizer.zero_grad()
        for master, weight in zip(masters, weights, strict=True):
            weight.data.copy_(master)
            for state in optimizer.state[master].values() if case == "Adam's moments" else ():
                state.copy_(narrow(state, is_lossy))
        for average, weight in zip(ema.parameters(), weights, strict=False):
            average.lerp_(weight.detach().to(average.dtype), 0.01)

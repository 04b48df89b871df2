"""Ways to use PyTorch that recording must neither break, change nor misjudge."""

import dataclasses
import threading
from collections import UserDict
from collections.abc import Mapping

import pytest
import samerun
import torch
from conftest import IDENTICAL, where
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))

    def forward(self, values, extra=None):
        return super().forward(values)

    def named_parameters(self, *arguments, **options):
        torch.rand(1)
        return super().named_parameters(*arguments, **options)


class Augmenting(Mapping):
    """It draws random numbers whenever it is looked into, as a lazy batch does."""

    def __getitem__(self, key):
        return torch.rand(1)

    def __iter__(self):
        return iter(["image"])

    def __len__(self):
        return 1


class LazyProxy:
    """As wrapt's and Django's, it wakes when it is asked for its class."""

    @property
    def __class__(self):
        torch.rand(1)
        return dict


class AugmentingDict(UserDict):
    def __getitem__(self, key):
        return torch.rand(1)


@dataclasses.dataclass
class Node:
    value: torch.Tensor
    edges: list


def ring():
    nodes = [Node(torch.ones(1), []) for _ in range(40)]
    for node in nodes:
        node.edges += nodes
    return nodes[0]


class Drawing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        torch.rand(1)
        return super().__torch_function__(function, types, args, kwargs)


class DrawingFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        torch.rand(1)
        return function(*args, **(kwargs or {}))


class DrawingOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        torch.rand(1)
        return operator(*args, **(kwargs or {}))


def under(mode):
    def forward(model, values):
        with mode():
            return model(values.t().contiguous().t())

    return forward


def after(aside):
    return lambda model, values: (aside(model, values), model(values))[1]


def in_thread(model, values):
    thread = threading.Thread(target=model, args=[values * 2])
    thread.start()
    thread.join()


def fake_step(model, values):
    with FakeTensorMode():
        other = Model()
        other(torch.ones(2, 3)).sum().backward()
        torch.optim.SGD(other.parameters()).step()


def meta_step(model, values):
    with torch.device("meta"), FlopCounterMode(display=False):
        Model()(torch.ones(2, 3)).sum().backward()


def with_spectral_norm(model, values):
    if not hasattr(model[0], "parametrizations"):
        parametrizations.spectral_norm(model[0])
    return model(values)


PATTERNS = {
    "lazy mapping": lambda model, values: model(values, Augmenting()),
    "lazy dict": lambda model, values: model(values, AugmentingDict(image=torch.ones(1))),
    "lazy proxy": lambda model, values: model(values, LazyProxy()),
    "cycle": lambda model, values: model(values, ring()),
    "objects as keys": lambda model, values: model(
        values, {object(): values, (object(), 1): values, "\udcff": values}
    ),
    "subclass": lambda model, values: model(values.as_subclass(Drawing)),
    "function mode": under(DrawingFunctions),
    "dispatch mode": under(DrawingOperators),
    "vmap": lambda model, values: torch.vmap(model)(values),
    "functional call": lambda model, values: torch.func.functional_call(
        model, dict(model.named_parameters()), values
    ),
    "spectral norm": with_spectral_norm,
    "forward by name": lambda model, values: model.forward(values),
    "fx trace": after(lambda model, values: torch.fx.symbolic_trace(model)),
    "jit trace": after(torch.jit.trace),
    "jacobian": after(lambda model, values: torch.func.jacrev(model)(values)),
    "other thread": after(in_thread),
    "fake step": after(fake_step),
    "meta step": after(meta_step),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("forward", PATTERNS.values(), ids=PATTERNS)
def test_recording_changes_no_bit_and_finds_a_change(twice, forward):
    def train(shift=0.0):
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 4):
            forward(model, torch.randn(2, 3) + shift * (step == 2)).square().sum().backward()
            optimizer.step()
        return [each.tolist() for each in (*model.parameters(), torch.get_rng_state())]

    torch.manual_seed(0)
    assert train() == twice.record("reference", train)
    for shift, expected in [(0.0, IDENTICAL[:2]), (0.5, ("diverged", 2))]:
        twice.record("run", lambda shift=shift: train(shift))
        assert where(samerun.compare(twice.folder / "reference", twice.folder / "run"))[:2] == expected

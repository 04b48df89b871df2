"""CUDA graphs. While one is captured nothing is computed, and when it is replayed no Python runs."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class CapturedStep(NamedTuple):
    optimizer: Optimizer
    gradients: list[Tensor | None]
    """Those that the graph writes. A later capture gives the parameters other ones."""


class CapturedSteps:
    """Remembers which optimizers step in each graph, so that a replay counts as their step."""

    def __init__(self) -> None:
        self._in_open_capture: list[CapturedStep] = []
        self._of_graph: WeakKeyDictionary[object, list[CapturedStep]] = WeakKeyDictionary()

    def add(self, optimizer: Optimizer) -> None:
        if all(optimizer is not known.optimizer for known in self._in_open_capture):
            gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
            self._in_open_capture.append(CapturedStep(optimizer, gradients))

    def end_capture(self, graph: object) -> None:
        self._of_graph[graph], self._in_open_capture = self._in_open_capture, []

    def of(self, graph: object) -> list[CapturedStep]:
        return self._of_graph.get(graph, [])

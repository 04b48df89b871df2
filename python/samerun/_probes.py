"""What only `samerun bisect` needs to see, since it is too slow or too bulky for every run."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from . import _generators, _graph
from ._native import Entry
from ._operators import Tracer, observe
from ._passes import Pass

_MEAN, _SUM = 1, 2
# A loss sits near the root of its graph.
_MOST_NODES = 64


class Probes:
    def __init__(self, request: dict[str, Any]) -> None:
        self._watches_splits: bool = request["splits"]
        self._trace: tuple[int, str] | None = request["trace"]
        self._modules: list[str] = []
        self._generators: _generators.States = {}
        self.tracer: Tracer | None = None
        self.loss: dict[str, Any] = {}
        """The tokens, loss tokens and weight of the cross-entropy in this backward pass, if it has one."""

    def enter_module(self, path: str, current: Pass | None) -> None:
        self._note_draws(current)
        self._modules.append(path)

    def leave_module(self, current: Pass | None) -> None:
        self._note_draws(current)
        self._modules.pop()

    def _note_draws(self, current: Pass | None) -> None:
        """Blames the innermost running module for what was drawn since the last one began or ended."""
        if not self._watches_splits or current is None:
            return
        if (
            self._modules
            and (drawn := next(_generators.drawn_from(self._generators), None))
            and (seen := observe(drawn[1]))
        ):
            current.entries.append(Entry(self._modules[-1] or "the model", "rng", "custom", seen))
        self._generators = _generators.snapshot()

    def recorded(self, tensor: Tensor) -> None:
        if self.tracer is not None:
            self.tracer.recorded(tensor)

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        self.loss = {}
        if self._watches_splits:
            near = (node for node, _ in zip(_graph.nodes(losses), range(_MOST_NODES), strict=False))
            found = [node for node in near if node.name().startswith("NllLoss")]
            if len(found) == 1:
                node = found[0]
                # A checkpointed loss has not kept its target. The ignored index comes back unsigned.
                with suppress(RuntimeError):
                    counts = node._saved_target != ctypes.c_int64(node._saved_ignore_index).value
                    node.register_prehook(functools.partial(self._weigh, counts, node._saved_reduction))

    def _weigh(self, counts: Tensor, reduction: int, gradients: Sequence[Tensor]) -> None:
        """The weight of the mean loss is the sum of the weights of its tokens."""
        gradient, count = gradients[0].double(), int(counts.sum())
        weight = (
            gradient
            if reduction == _MEAN
            else gradient * count
            if reduction == _SUM
            else gradient[counts].sum()
        )
        self.loss = {"tokens": counts.numel(), "loss_tokens": count, "weight": float(weight)}

    def begin_step(self, number: int | None) -> None:
        """`None` is the first step, whose number is not known until it ends."""
        if self._trace is not None and self.tracer is None and (number is None or number == self._trace[0]):
            self.tracer = Tracer(lambda: next((path for path in reversed(self._modules) if path), None))
            self.tracer.__enter__()

    def end_step(self, number: int) -> None:
        if self._trace is not None and self.tracer is not None:
            tracer, self.tracer = self.tracer, None
            tracer.__exit__(None, None, None)
            if number == self._trace[0]:
                is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
                tracer.write(self._trace[1], torch.distributed.get_rank() if is_distributed else 0)

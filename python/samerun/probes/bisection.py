"""Watches what `samerun bisect` has asked for."""

import ctypes
import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from .._native import Entry
from ..recording.passes import Pass
from ..support import gaps
from ..tensors import autograd_graph, random_state
from .draws import Draws
from .operators import Tracer, observe
from .rows import Rows

_MEAN, _SUM = 1, 2
# A loss sits near the root of its graph.
_MOST_NODES = 64


class Probes:
    def __init__(self, request: dict[str, Any], note: gaps.Note) -> None:
        self._note = note
        self._watches_splits: bool = request["splits"]
        self._trace: tuple[str, int, str] | None = request["trace"]
        self._modules: list[str] = []
        self._generators: random_state.States = {}
        self.tracer: Tracer | Draws | Rows | None = None
        self._is_evaluating = False
        self.loss: dict[str, Any] = {}
        """The tokens, loss tokens and weight of the cross-entropy in this backward pass, if it has one."""

    def enter_module(self, path: str, current: Pass | None, inputs: object) -> None:
        self._note_draws(current)
        if not self._modules:
            self._is_evaluating = current is None and not torch.is_grad_enabled()
            if isinstance(self.tracer, Rows):
                self.tracer.begin_pass(inputs if current is not None and current.model is not None else None)
        self._modules.append(path)

    def leave_module(self, current: Pass | None, output: object) -> None:
        self._note_draws(current)
        path = self._modules.pop()
        self._is_evaluating &= bool(self._modules)
        if isinstance(self.tracer, Rows):
            self.tracer.output(path or "output", output)

    def _note_draws(self, current: Pass | None) -> None:
        """Blames the innermost running module for what was drawn since the last one began or ended."""
        if not self._watches_splits or current is None:
            return
        if (
            self._modules
            and (drawn := next(random_state.drawn_from(self._generators), None))
            and (seen := observe(drawn[1]))
        ):
            current.entries.append(Entry(self._modules[-1] or "the model", "rng", "custom", seen))
        self._generators = random_state.snapshot()

    def recorded(self, tensor: Tensor) -> None:
        if isinstance(self.tracer, Tracer):
            self.tracer.recorded(tensor)

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        self.loss = {}
        if self._watches_splits:
            near = (node for node, _ in zip(autograd_graph.nodes(losses), range(_MOST_NODES), strict=False))
            found = [node for node in near if node.name().startswith("NllLoss")]
            if len(found) == 1:
                node = found[0]
                # A checkpointed loss has not kept its target. The ignored index comes back unsigned.
                with suppress(RuntimeError):
                    target, ignored, reduction = torch_compat.saved_by_nll_loss(node)
                    counts = target != ctypes.c_int64(ignored).value
                    node.register_prehook(functools.partial(self._weigh, counts, reduction))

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
        if self._trace is None or self.tracer is not None or number not in (None, self._trace[1]):
            return
        if self._trace[0] == "rows":
            self.tracer = Rows()
            return
        if self._trace[0] == "operators":
            self.tracer = Tracer(self._innermost_module, lambda: self._is_evaluating, self._note)
        else:
            # Before the first step, libraries run far too many lines to follow, as they are imported.
            self.tracer = Draws(follows_libraries=lambda: number is not None and not self._modules)
        self.tracer.start()

    def _innermost_module(self) -> str | None:
        return next((path for path in reversed(self._modules) if path), None)

    def end_step(self, number: int) -> None:
        if self._trace is None or self.tracer is None:
            return
        if not isinstance(self.tracer, Rows):
            self.tracer.stop()
        lines, self.tracer = self.tracer.lines, None
        if number == self._trace[1]:
            is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            file, rank = Path(self._trace[2]), torch.distributed.get_rank() if is_distributed else 0
            file = file.with_suffix(f".rank{rank}{file.suffix}") if rank else file
            file.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")

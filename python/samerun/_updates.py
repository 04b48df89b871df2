"""Records the optimizers of one step: what each starts from, and what it leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from . import _optimizers
from ._lists import Lists
from ._names import ParameterNames
from ._native import Recorder
from ._numbers import Later, number_later


@dataclass
class Update:
    """One optimizer's part in the step. Its parameters are listed and named once, for both ends."""

    optimizer: Optimizer
    parameters: list[Tensor]
    names: list[str]
    is_received: bool = False


class Updates:
    def __init__(self, recorder: Recorder, names: ParameterNames, lists: Lists) -> None:
        self._recorder, self._names, self._lists = recorder, names, lists
        self._updates: dict[int, Update] = {}
        self.received = 0
        self.done: list[Update] = []

    def of(self, optimizer: Optimizer) -> Update:
        if id(optimizer) not in self._updates:
            parameters = _optimizers.parameters(optimizer)
            self._updates[id(optimizer)] = Update(
                optimizer, parameters, list(map(self._names.of, parameters))
            )
        return self._updates[id(optimizer)]

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return any(update.optimizer is optimizer for update in self.done)

    def settings(
        self, update: Update, loss_scale: Later | None, is_skipped: bool
    ) -> Callable[[], dict[str, str]]:
        """Reads the hyperparameters now. Call the result once the step has arrived."""
        prefix = f"optimizer{self.received + 1}." if self.received else ""
        hyperparameters = _optimizers.hyperparameters(update.optimizer, self._recorder)
        # A fused optimizer is told of an overflow, and skips the step itself.
        overflow = number_later(self._recorder, is_skipped or getattr(update.optimizer, "found_inf", False))

        def settings() -> dict[str, str]:
            scaler = {"loss_scale": loss_scale and loss_scale(), "skipped_for_overflow": bool(overflow())}
            texts = {name: str(value) for name, value in scaler.items() if value} | hyperparameters()
            return {prefix + name: text for name, text in texts.items()}

        return settings

    def record_gradients(self, update: Update, gradients: list[Tensor | None] | None) -> None:
        """`gradients` stand in for those that the parameters hold, as a CUDA graph's do."""
        update.is_received = True
        self.received += 1
        held = gradients or [parameter.grad for parameter in update.parameters]
        named = [(name, each) for name, each in zip(update.names, held, strict=False) if each is not None]
        self._lists.received_gradients([name for name, _ in named], [each for _, each in named])

    def record_result(self, update: Update) -> None:
        self._lists.update(update.optimizer, update.names, update.parameters)
        self.done.append(update)

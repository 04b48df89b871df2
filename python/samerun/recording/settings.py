"""The hyperparameters of one step, named alike however its optimizers are wrapped or split."""

from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from .._native import Recorder
from ..discovery import optimizers
from ..tensors.numbers import Later, number_later


@dataclass
class _OfOptimizer:
    loss_scale: Later | None
    overflow: Later
    is_in_backward: bool = False
    is_wrapper: bool = False
    groups: dict[int, tuple[dict[Any, Any], optimizers.LateTexts]] = field(default_factory=dict)
    """By their ids, since a framework may show the optimizer one group at a time."""

    def scaler(self) -> dict[str, str]:
        held = {
            "loss_scale": self.loss_scale and self.loss_scale(),
            "skipped_for_overflow": bool(self.overflow()),
        }
        return {name: str(value) for name, value in held.items() if value}

    def texts(self) -> list[dict[str, str]]:
        return [texts() for _, texts in self.groups.values()]


class Settings:
    def __init__(self, recorder: Recorder, keeps_members: bool) -> None:
        self.members: dict[int, list[int]] | None = {} if keeps_members else None
        """The ids of each group's tensors, by its own."""
        self._recorder = recorder
        self._of: dict[int, _OfOptimizer] = {}
        self._scale_of_framework: Later = lambda: 1.0

    def read(
        self, optimizer: Optimizer, loss_scale: Later | None, is_skipped: bool, is_in_backward: bool
    ) -> None:
        if id(optimizer) not in self._of:
            # A fused optimizer is told of an overflow, and skips the step itself.
            overflow = number_later(self._recorder, is_skipped or getattr(optimizer, "found_inf", False))
            self._of[id(optimizer)] = _OfOptimizer(loss_scale, overflow, is_in_backward)
        groups = self._of[id(optimizer)].groups
        for group in optimizer.param_groups:
            if self.members is not None:
                self.members.setdefault(id(group), []).extend(map(id, group["params"]))
            if id(group) not in groups:
                groups[id(group)] = group, optimizers.hyperparameters(optimizer, group, self._recorder)

    def see_framework(self, loss_scale: Later) -> None:
        self._scale_of_framework = loss_scale

    def scale_of_framework(self) -> float:
        """A framework tells it only when it steps, after the losses that it has scaled."""
        return float(self._scale_of_framework())

    def skip(self) -> None:
        """A framework has met an overflow, and stepped no optimizer."""
        self._of.setdefault(0, _OfOptimizer(None, lambda: True))

    def mark_wrapper(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._of:
            self._of[id(optimizer)].is_wrapper = True

    def sort(self, oldest_first: list[int]) -> None:
        """Backward steps its optimizers last layer first, while groups are numbered as they were made."""
        early = {
            key: self._of[key] for key in oldest_first if key in self._of and self._of[key].is_in_backward
        }
        self._of = early | self._of

    def groups(self, names: dict[int, list[str]]) -> list[dict[str, Any]]:
        """For the log's header: the parameters that each form of name governs."""
        stepped = [each for each in self._of.values() if not each.is_wrapper]
        if self.members is None or any(each.is_in_backward for each in stepped):
            return []
        return [
            {
                "settings": f"{_prefix(number)}*{_suffix(index)}",
                "parameters": sorted({name for each in self.members[group] for name in names.get(each, ())}),
            }
            for number, own in enumerate(stepped, start=1)
            for index, group in enumerate(own.groups)
        ]

    def resolve(self) -> dict[str, str]:
        """`lr`, `lr[1]` for a second group, and `optimizer2.lr` for a second optimizer."""
        stepped = [each for each in self._of.values() if not each.is_wrapper]
        listed = [(each.scaler(), each.texts()) for each in stepped if not each.is_in_backward]
        if early := [each for each in stepped if each.is_in_backward]:
            distinct = {tuple(texts.items()): texts for each in early for texts in each.texts()}
            listed.insert(0, (early[0].scaler(), list(distinct.values())))
        named = {} if (scale := self.scale_of_framework()) == 1 else {"loss_scale": str(scale)}
        for number, (scaler, groups) in enumerate(listed, start=1):
            named |= {_prefix(number) + name: text for name, text in (scaler | _numbered(groups)).items()}
        inner = {name for _, groups in listed for texts in groups for name in texts}
        for wrapper in (each for each in self._of.values() if each.is_wrapper):
            own = [
                {name: text for name, text in texts.items() if name not in inner} for texts in wrapper.texts()
            ]
            named |= {f"wrapper.{name}": text for name, text in _numbered(own).items()}
        return named


def _numbered(groups: list[dict[str, str]]) -> dict[str, str]:
    return {name + _suffix(index): text for index, texts in enumerate(groups) for name, text in texts.items()}


def _prefix(number: int) -> str:
    return f"optimizer{number}." if number > 1 else ""


def _suffix(index: int) -> str:
    return f"[{index}]" if index else ""

"""What the recorder could not see. The codes are those of the log, and the report has the words for them."""

from __future__ import annotations

from typing import NamedTuple


class Gap(NamedTuple):
    code: str
    subject: str | None = None


COMPILED_ACTIVATIONS = Gap("compiled-activations")
CUDA_GRAPH = Gap("cuda-graph")
REPLICA_ACTIVATIONS = Gap("replica-activations")
META_TENSOR = Gap("meta-tensor")
FREED_STORAGE = Gap("freed-storage")
STEP_WITHOUT_BACKWARD = Gap("step-without-backward")
STEP_WITHOUT_MODULE = Gap("step-without-module")
BACKWARD_AFTER_LAST_STEP = Gap("backward-after-last-step")
NESTED_RECORDING = Gap("nested-recording")
FIXED_DROPOUT = Gap("fixed-dropout")


def stayed_narrow(what: str, bytes_per_value: int) -> Gap:
    return Gap("stayed-in-32-bits" if bytes_per_value >= 4 else "stayed-in-16-bits", what)


def tensor_subclass(subclass: type) -> Gap:
    return Gap("tensor-subclass", subclass.__name__)


def opaque_container(container: type) -> Gap:
    return Gap("opaque-container", container.__name__)


def unreadable_tensor(error: type) -> Gap:
    return Gap("unreadable-tensor", error.__name__)


def unknown_stand_in(name: str) -> Gap:
    return Gap("unknown-stand-in", name)


def added_non_number(name: str) -> Gap:
    return Gap("added-non-number", name)


def added_outside_step(name: str) -> Gap:
    return Gap("added-outside-step", name)


class Gaps:
    """Keeps each gap until it can be sent, and sends it once."""

    def __init__(self) -> None:
        self._is_sent: dict[Gap, bool] = {}

    def note(self, gap: Gap) -> None:
        self._is_sent.setdefault(gap, False)

    def take_new(self) -> list[Gap]:
        new = [gap for gap, is_sent in list(self._is_sent.items()) if not is_sent]
        self._is_sent.update(dict.fromkeys(new, True))
        return new

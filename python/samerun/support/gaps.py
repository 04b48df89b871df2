"""What the recorder could not see. The codes are those of the log, and the report has the words for them."""

from collections.abc import Callable
from typing import NamedTuple


class Gap(NamedTuple):
    code: str
    subject: str | None = None


Note = Callable[[Gap], None]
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
OPERATORS_BESIDE_COMPILER = Gap("operators-beside-compiler")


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

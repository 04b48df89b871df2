"""Holds ended steps until their results have come from the GPU, and then hands them to the sink in order."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._native import EndedStep, Recorder, Sink

# How often a thread looks for results while the script does other things, such as saving a checkpoint.
_PATROL_SECONDS = 0.01


class Microbatch(NamedTuple):
    loss: float | None
    samples: int | None = None
    tokens: int | None = None
    loss_tokens: int | None = None
    weight: float | None = None
    inputs: Sequence[tuple[str, Sequence[int], int]] = ()
    """The name, the shape and the sum over the samples of each input."""


class Facts(NamedTuple):
    """What a step holds beside its tensors."""

    settings: list[tuple[str, str]]
    microbatches: list[Microbatch]
    metrics: list[tuple[str, float]]
    guarded: str | None
    """What a guard has computed twice. It is JSON, as the rest are."""
    tokens: str | None
    sampler: str | None
    context: str | None


@dataclass
class LateFacts:
    """The same, as functions that may be called once the step has arrived."""

    settings: Callable[[], Mapping[str, str]] = dict
    microbatches: list[Callable[[], Microbatch]] = field(default_factory=list)
    metrics: dict[str, Callable[[], float]] = field(default_factory=dict)
    guarded: Callable[[], str | None] | None = None
    tokens: str | None = None
    sampler: str | None = None
    context: str | None = None

    def resolve(self) -> Facts:
        return Facts(
            list(self.settings().items()),
            [microbatch() for microbatch in self.microbatches],
            [(name, metric()) for name, metric in self.metrics.items()],
            None if self.guarded is None else self.guarded(),
            self.tokens,
            self.sampler,
            self.context,
        )


class Outbox:
    def __init__(self, recorder: Recorder, sink: Sink) -> None:
        self._recorder, self._sink = recorder, sink
        self._waiting: deque[tuple[EndedStep, LateFacts, float | None]] = deque()
        # A signal handler that ends the script may interrupt a delivery and begin another.
        self._lock = threading.RLock()
        self._goes_on = True
        self._is_patrolled = False
        self._error: BaseException | None = None

    def put(self, number: int, facts: LateFacts, milliseconds: float | None = None) -> None:
        self._waiting.append((self._recorder.end_step(number), facts, milliseconds))

    def deliver(self, must_wait: bool) -> bool:
        """Hands over what has arrived, or everything if it `must_wait`. Returns whether the run may go on."""
        with self._lock:
            if self._error is not None:
                raise self._error
            if must_wait and self._waiting:
                self._recorder.has_arrived(self._waiting[-1][0], must_wait=True)
            self._push_arrived()
            if self._waiting and not self._is_patrolled:
                self._is_patrolled = True
                threading.Thread(target=self._patrol, name="samerun", daemon=True).start()
            return self._goes_on

    def discard(self) -> None:
        with self._lock:
            self._waiting.clear()

    def _push_arrived(self) -> None:
        while self._waiting and self._recorder.has_arrived(self._waiting[0][0], must_wait=False):
            step, facts, milliseconds = self._waiting.popleft()
            if self._goes_on:
                self._goes_on = self._sink.push(self._recorder, step, facts.resolve(), milliseconds)

    def _patrol(self) -> None:
        """Without it, a job that hangs or is killed after a step would take that step with it."""
        while True:
            time.sleep(_PATROL_SECONDS)
            with self._lock:
                try:
                    self._push_arrived()
                except BaseException as error:
                    self._error = error
                    self._waiting.clear()
                if not self._waiting:
                    self._is_patrolled = False
                    return

"""Numbers the steps that have ended, and hands them to the sink."""

from __future__ import annotations

import json
import sys
from typing import Any

from . import _gaps
from ._gaps import Gaps
from ._native import Recorder, Sink
from ._outbox import LateFacts, Outbox


class Delivery:
    def __init__(self, sink: Sink, recorder: Recorder, gaps: Gaps) -> None:
        self._sink, self._recorder, self._gaps = sink, recorder, gaps
        self._outbox = Outbox(recorder, sink)
        self._steps_that_cannot_stop = 0
        self.number = 0
        """The number of the step in progress, or 0 until the first has ended."""

    def start(self, process: dict[str, Any], config: dict[str, Any], optimizer_steps: int | None) -> None:
        """Opens the sink. `optimizer_steps` is how many steps the optimizer had taken, if it counts them."""
        taken_earlier, self._steps_that_cannot_stop = self._sink.start(
            json.dumps(process), json.dumps(config)
        )
        if config["first_step"] and not taken_earlier:
            self.number = int(config["first_step"])
        else:
            self.number = (optimizer_steps or taken_earlier) + 1
            if optimizer_steps is None and not taken_earlier:
                self._gaps.note(_gaps.UNKNOWN_RESUME_STEP)
        # A resume has no step 0.
        if self.number == 1:
            self._outbox.put(0, LateFacts())

    def put(self, facts: LateFacts, milliseconds: float | None = None) -> None:
        """Ends the step in the recorder."""
        self.number += 1
        self._steps_that_cannot_stop -= 1
        self._outbox.put(self.number - 1, facts, milliseconds)

    def send(self, must_wait: bool = False) -> bool:
        """Returns whether the run may go on. One that is to stop must do so before it can save this step."""
        for gap in self._gaps.take_new():
            self._sink.gap(*gap)
        for warning in self._recorder.take_warnings():
            print(f"samerun: warning: {warning}", file=sys.stderr)
        return self._outbox.deliver(must_wait or self._steps_that_cannot_stop < 0)

    def discard(self) -> None:
        self._outbox.discard()

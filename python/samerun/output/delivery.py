"""Counts the steps that have ended, and hands them to the sink."""

import json
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._native import Recorder, Sink
from ..support.gaps import Gaps
from .outbox import LateFacts, Outbox
from .relay import Relay


class Delivery:
    def __init__(self, sink: Sink, recorder: Recorder, gaps: Gaps) -> None:
        self._sink, self._recorder, self._gaps = sink, recorder, gaps
        self._outbox = Outbox(recorder, sink)
        self._resumed_from: int | None = None
        self.relay_folder: Path | None = None
        """It is there if the nodes of a job are to share their verdict."""
        self.relay: Relay | None = None
        self.count = 0
        """Which step of this process is in progress, or 0 until the first has ended."""

    def start(self, process: dict[str, Any], config: dict[str, Any]) -> None:
        """Ends step 0, by whose weights the sink tells which step this process resumes from."""
        if self.relay_folder is not None and process["run"] and dist.is_available() and dist.is_initialized():
            self.relay = Relay(self.relay_folder, process["run"])
            process["relay"] = self.relay.name
        self._sink.start(json.dumps(process), json.dumps(config))
        self.put(LateFacts())

    def number(self) -> int:
        """The number in the log of the step in progress. The first call waits for step 0."""
        if self._resumed_from is None:
            self._outbox.deliver(must_wait=True)
            self._resumed_from = self._sink.resumed_from()
        return self._resumed_from + self.count

    def put(self, facts: LateFacts, milliseconds: float | None = None) -> None:
        """Ends the step in the recorder."""
        self.count += 1
        self._outbox.put(self.count - 1, facts, milliseconds)

    def put_final(self) -> None:
        """Ends the state after the last step. A pool's worker may take another, so its number stays free."""
        self._outbox.put(self.count, LateFacts())

    def send(self, must_wait: bool = False) -> bool:
        """Returns whether the run may go on. One that is to stop must do so before it can save this step."""
        for gap in self._gaps.take_new():
            self._sink.gap(*gap)
        for warning in self._recorder.take_warnings():
            print(f"samerun: warning: {warning}", file=sys.stderr)
        return self._outbox.deliver(must_wait or self._sink.may_stop_at(self.count - 1))

    def discard(self) -> None:
        self._outbox.discard()

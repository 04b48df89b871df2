"""Pairs a module's call under reentrant checkpointing with the one in backward that repeats it."""

from collections import defaultdict, deque
from typing import Any, NamedTuple

from torch import Tensor

from .. import torch_compat
from .._native import Entry, Recorder

# Bounds what evaluation under reentrant checkpointing, which no graph holds, can leave behind.
_MOST_CALLS = 1024


class Call(NamedTuple):
    forward_pass: Any
    entry: Entry
    next_node: int
    """The number that autograd would have given its next node. That of the call's checkpoint is lower."""


class CallsWithoutGraph:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: dict[str, deque[Call]] = defaultdict(lambda: deque(maxlen=_MOST_CALLS))

    def add(self, name: str, forward_pass: Any, entry: Entry) -> None:
        self._calls[name].append(Call(forward_pass, entry, torch_compat.next_node_number()))

    def clear(self) -> None:
        self._calls.clear()

    def take(self, name: str, recomputed: Tensor, is_nested: bool) -> Call | None:
        """The call whose output this is. `is_nested` says that its checkpoint was itself recomputed."""
        calls = self._calls.get(name)
        if not calls or recomputed.grad_fn is None:
            return None
        call = calls[-1]
        if len(calls) > 1:
            # The bits of a tensor on a GPU are not known yet, and to ask for them would wait for it.
            goes_by_order = not is_nested and not call.entry.observation.has_arrived()
            call = (
                (goes_by_order and _next_in_checkpoint(calls)) or self._with_bits(calls, recomputed) or call
            )
        calls.remove(call)
        return call

    def _with_bits(self, calls: deque[Call], recomputed: Tensor) -> Call | None:
        seen = self._recorder.observe(recomputed)
        if seen is None:
            return None
        self._recorder.catch_up()
        return next((call for call in reversed(calls) if call.entry.observation.same_bits(seen)), None)


def _next_in_checkpoint(calls: deque[Call]) -> Call | None:
    """A checkpoint's node is made just before its calls, and recomputes them in their order."""
    checkpoint = torch_compat.running_node()
    if checkpoint is None:
        return None
    return next((call for call in calls if call.next_node > torch_compat.node_number(checkpoint)), None)

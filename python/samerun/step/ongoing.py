"""The recording that the hooks report to, and where each thread is in it."""

import os
import threading
from collections.abc import Callable

from .._native import PlannedPass
from ..recording.outputs import Unread
from ..recording.passes import Pass
from ..support import gaps
from ..tensors import cuda_graphs
from .tracker import Tracker

tracker: Tracker | None = None
before_pass: Callable[[], None] = lambda: None  # noqa: E731
"""It patches the frameworks that have been imported since the last pass."""


class _Thread(threading.local):
    in_module = False
    current: Pass | None = None
    """It is None during evaluation."""
    planned: PlannedPass | Unread | None = None
    steps = 0
    stepping: tuple[int, ...] = ()
    """The ids of the optimizers whose `step` is running, the outermost first. One that raised may linger."""
    in_framework_step = False


thread = _Thread()
_parents: list[Tracker | None] = []
"""A forked child keeps its parent's trackers, since to free them would touch the parent's GPU."""


def _leave_parent() -> None:
    global tracker
    _parents.append(tracker)
    tracker = None
    vars(thread).clear()


os.register_at_fork(after_in_child=_leave_parent)


def is_captured(active: Tracker) -> bool:
    """Whatever samerun did during a capture would become part of the graph, or spoil it."""
    is_capturing = cuda_graphs.is_capturing()
    if is_capturing:
        active.gaps.note(gaps.CUDA_GRAPH)
    return is_capturing

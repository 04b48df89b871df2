"""The recording that the hooks report to, and where each thread is in it."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

from . import _cuda_graphs, _gaps

if TYPE_CHECKING:
    from ._native import PlannedPass
    from ._outputs import Unread
    from ._passes import Pass
    from ._tracker import Tracker

tracker: Tracker | None = None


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
    is_capturing = _cuda_graphs.is_capturing()
    if is_capturing:
        active.gaps.note(_gaps.CUDA_GRAPH)
    return is_capturing

"""Writes down each line of one step that moves a global generator, for `samerun bisect`."""

import linecache
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .. import torch_compat
from ..discovery import imported_code
from ..support import stack
from ..tensors import random_state

_MOST_FUNCTIONS = 4


class Draws:
    """Python's and NumPy's draws are no operators, so it looks at the generators after each line."""

    def __init__(self, follows_libraries: Callable[[], bool]) -> None:
        self._follows_libraries = follows_libraries
        self._states = random_state.checksums()
        self.lines: list[dict[str, Any]] = [
            {"generator": name, "state": state} for name, state in self._states.items()
        ]
        self._running: tuple[FrameType, int] | None = None
        self._has_loader = False
        self._earlier = sys.gettrace()

    def start(self) -> None:
        frames = list(self._followed(sys._getframe()))
        for frame in frames:
            frame.f_trace = self._see_line
        self._running = next(((frame, frame.f_lineno) for frame in frames), None)
        sys.settrace(self._see_call)

    def stop(self) -> None:
        sys.settrace(self._earlier)
        self._look()
        self._running = None
        for frame in self._followed(sys._getframe()):
            frame.f_trace = None

    def _is_followed(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if imported_code.is_of_project(file):
            return not file.endswith("sitecustomize.py")
        is_library = "-packages" in file and "/numpy/" not in file and stack.is_users(file)
        return is_library and self._follows_libraries()

    def _followed(self, frame: FrameType | None) -> Iterator[FrameType]:
        return filter(self._is_followed, stack.callers(frame) if frame else ())

    @torch_compat.never_compile
    def _see_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._has_loader |= frame.f_code is torch_compat.LOADER_START
        return self._see_line if self._is_followed(frame) else None

    @torch_compat.never_compile
    def _see_line(self, frame: FrameType, event: str, argument: object) -> Any:
        self._look()
        running = next(self._followed(frame.f_back), None) if event == "return" else frame
        self._running = None if running is None else (running, running.f_lineno)
        return self._see_line

    @torch_compat.run_eagerly
    def _look(self) -> None:
        before, self._states = self._states, random_state.checksums()
        for name, state in self._states.items():
            if state != before.get(name):
                self.lines.append({"generator": name, "state": state, **self._place()})
                self._has_loader &= name != "torch.cpu"

    def _place(self) -> dict[str, Any]:
        if self._running is None:
            return {}
        frame, number = self._running
        source, code = _line(frame, number)
        outer = list(self._followed(frame.f_back))
        own = (each for each in (frame, *outer) if imported_code.is_of_project(each.f_code.co_filename))
        caller = next(own, frame)
        # The project's own functions are left out, since two versions may name them otherwise.
        inside = [] if caller is frame else [frame, *outer[: outer.index(caller)]]
        return {
            "source": source,
            "code": code,
            "caller": None if caller is frame else _line(caller, caller.f_lineno),
            "functions": [each.f_code.co_name for each in inside[:_MOST_FUNCTIONS]],
            "is_loader": self._has_loader,
        }


def _line(frame: FrameType, number: int) -> tuple[str, str]:
    file = frame.f_code.co_filename
    return f"{file}:{number}", linecache.getline(file, number).strip()

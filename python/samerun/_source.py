"""Finds the user's line on the stack."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<frozen")


def frames() -> Iterator[FrameType]:
    """From the innermost on. Those that merely called `backward` are left out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        yield frame
        frame = frame.f_back


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def users_line() -> tuple[str, int] | None:
    own = (frame for frame in frames() if is_users(frame.f_code.co_filename))
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in own), None)


def describe(line: tuple[str, int] | None) -> str | None:
    return None if line is None else "{}:{}".format(*line)

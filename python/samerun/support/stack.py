"""Walks the stack and the heap, for what nothing in torch announces."""

import gc
import itertools
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .. import torch_compat

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, OWN_FOLDER, "<frozen")


def alive(kind: type) -> list[Any]:
    """`isinstance` would wake a lazy proxy, and an abstract class would run code for each type."""
    return [each for each in gc.get_objects() if type.__subclasscheck__(kind, type(each))]


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From this frame on, or from the innermost."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def frames() -> Iterator[FrameType]:
    """The same without those that merely called `backward`."""
    return itertools.takewhile(lambda frame: frame.f_code.co_name != torch_compat.RUN_BACKWARD, callers())


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def users_line() -> tuple[str, int] | None:
    own = (frame for frame in frames() if is_users(frame.f_code.co_filename))
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in own), None)


def describe(line: tuple[str, int] | None) -> str | None:
    return None if line is None else "{}:{}".format(*line)

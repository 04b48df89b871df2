"""Tells samerun's own errors from the script's, which a signal handler can raise anywhere."""

import itertools
import sys
import traceback

from .._native import Error, scrub


def is_own(error: BaseException) -> bool:
    if type(error).__name__ == "PanicException":
        return True
    return isinstance(error, Exception) and not _is_from_signal_handler(error)


def _is_from_signal_handler(error: BaseException) -> bool:
    """A handler is the only function that is given the frame which it has interrupted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        for value in list(frame.f_locals.values()):
            if any(each is interrupted for each in (value if type(value) is tuple else (value,))):
                return True
    return False


def describe(error: BaseException) -> str:
    """For an error that `is_own`."""
    return str(error) if isinstance(error, Error) else f"internal error, please report it: {quote(error)}"


def quote(error: BaseException | None) -> str:
    """An exception may repeat a secret from the command line, and its text goes into the log."""
    return scrub(printable(repr(error)), [printable(argument) for argument in sys.argv[1:]])


def printable(text: object) -> str:
    return str(text).encode(errors="replace").decode()

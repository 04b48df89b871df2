"""Says where a widened script has failed, or where something has stayed narrow."""

from __future__ import annotations

import os
import traceback
from contextlib import suppress

from .. import _source


def note_operator(error: BaseException, operator: str) -> None:
    """The script may catch the error, so it must stay the same error. The innermost operator counts."""
    with suppress(AttributeError):
        vars(error).setdefault("_samerun_operator", operator)


def where_raised(error: BaseException) -> str:
    """The operator, if it was one that failed, and the user's line."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    line = next((line for line in reversed(lines) if _source.is_users(line[0])), None)
    operator = getattr(error, "_samerun_operator", None)
    return (f" in {operator}" if operator else "") + _at(line)


def here(what: str) -> str:
    return what + _at(_source.users_line())


def _at(line: tuple[str, int] | None) -> str:
    """A log is shared, so it names no folder."""
    return "" if line is None else f" at {os.path.basename(line[0])}:{line[1]}"

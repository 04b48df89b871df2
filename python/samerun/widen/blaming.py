"""Says where a widened script has failed, or where something has stayed narrow."""

import os
import traceback
from contextlib import suppress
from typing import Any

from ..support import failures, stack


def note_operator(error: BaseException, operator: str) -> None:
    """The script may catch the error, so it must stay the same error. The innermost operator counts."""
    with suppress(AttributeError):
        vars(error).setdefault("_samerun_operator", operator)


def blame(error: BaseException, config: dict[str, Any]) -> str:
    """What follows the quote of an error. A widened script may fail where the real one would not."""
    if "widen" not in config:
        return ""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    line = next((line for line in reversed(lines) if stack.is_users(line[0])), None)
    operator = getattr(error, "_samerun_operator", None)
    where = failures.printable((f" in {operator}" if operator else "") + _at(line))
    return f" while widened,{where}; if it runs without --widen, compare real runs instead"


def here(what: str) -> str:
    return what + _at(stack.users_line())


def _at(line: tuple[str, int] | None) -> str:
    """A log is shared, so it names no folder."""
    return "" if line is None else f" at {os.path.basename(line[0])}:{line[1]}"

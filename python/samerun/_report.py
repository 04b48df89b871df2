"""The result of a comparison or a recording."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Report:
    """What the command line would have said. It is true only for a pass, and prints as its text."""

    exit_code: int
    """0 for a pass, 1 for a difference, 2 for no verdict."""
    data: dict[str, Any] = field(repr=False)
    """The whole JSON report."""
    text: str

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def verdict(self) -> str | None:
        """Such as `identical`, `diverged` or `healthy`. It is None for a run that was only recorded."""
        verdict: str | None = self.data["verdict"]
        return verdict

    @property
    def first(self) -> dict[str, Any] | None:
        """Where the runs first differed: `step`, `phase`, `tensor` and more."""
        first: dict[str, Any] | None = self.data["first"]
        return first

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.text


class CheckFailed(AssertionError):
    """A recorded run differed from its reference, or gave no verdict."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def parse(rendered: tuple[int, str, str]) -> Report:
    exit_code, data, text = rendered
    return Report(exit_code, json.loads(data), text.rstrip("\n"))

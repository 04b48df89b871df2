"""The result of a comparison or a recording."""

import html
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Report:
    """What the command line would have said. It is true only for a pass, and prints as its text."""

    exit_code: int
    """0 for a pass, 1 for a difference, 2 for no verdict."""
    data: dict[str, Any] = field(repr=False)
    """The whole JSON report."""
    text: str
    details: str = field(default="", repr=False)
    """The text with all that a pass leaves out."""
    html: str = field(default="", repr=False)
    """The page of `--html`."""

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The page's table: each tensor of the step that differs, or under `verify` each output's error."""
        return list(self.data["rows"])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles from a notebook's own."""
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" width="100%" height="600"></iframe>'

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


def parse(rendered: tuple[int, str, str, str, str]) -> Report:
    exit_code, data, text, details, page = rendered
    return Report(exit_code, json.loads(data), text.rstrip("\n"), details.rstrip("\n"), page)

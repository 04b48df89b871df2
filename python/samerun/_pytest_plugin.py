"""The `samerun_golden` fixture."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pytest

from ._api import Recording, record

_OF_COMPARISON = {"allow_rounding", "allow_drift", "steps", "ignore", "keep_going", "rename"}
_UPDATE = "samerun_update"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--samerun-update",
        action="store_true",
        help="write the golden logs of the samerun_golden fixture instead of checking against them",
    )


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    properties = (pair for report in reports for pair in getattr(report, "user_properties", ()))
    # Each phase of a test repeats its properties.
    if updates := dict.fromkeys(text for name, text in properties if name == _UPDATE):
        terminalreporter.section("samerun golden logs")
        for text in updates:
            terminalreporter.line(text)


@contextmanager
def _update(request: pytest.FixtureRequest, log: Path, options: dict[str, Any]) -> Iterator[Recording]:
    with record(log, force=True, **options) as recording:
        yield recording
    # A property reaches the summary even from a worker of pytest-xdist.
    request.node.user_properties.append((_UPDATE, str(recording.report)))


@pytest.fixture
def samerun_golden(request: pytest.FixtureRequest) -> Callable[..., AbstractContextManager[Recording]]:
    """`with samerun_golden(): train()` checks the training against golden/MODULE/TEST.jsonl.

    It takes another path, and the keyword arguments of `samerun.record`.
    """
    test = re.sub(r"[^\w.=-]", lambda match: f"%{ord(match[0]):02x}", request.node.nodeid.partition("::")[2])
    default = request.path.parent / "golden" / request.path.stem / f"{test}.jsonl"
    used: set[Path] = set()

    def golden(path: str | Path = default, **options: Any) -> AbstractContextManager[Recording]:
        log = request.path.parent / path
        if request.config.getoption("--samerun-update") and log not in used:
            used.add(log)
            log.parent.mkdir(parents=True, exist_ok=True)
            return _update(request, log, {name: options[name] for name in options.keys() - _OF_COMPARISON})
        if not log.exists():
            pytest.fail(
                f"there is no golden log {log}; write it with: pytest --samerun-update", pytrace=False
            )
        return record(compare_log=log, **options)

    return golden

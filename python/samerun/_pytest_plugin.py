"""The `samerun_golden` fixture."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pytest

from ._api import Recording, record

_OF_COMPARISON = {"allow_rounding", "allow_drift", "steps", "ignore", "keep_going", "rename"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--samerun-update",
        action="store_true",
        help="write the golden logs of the samerun_golden fixture instead of checking against them",
    )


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
            return record(
                log, force=True, **{name: options[name] for name in options.keys() - _OF_COMPARISON}
            )
        if not log.exists():
            pytest.fail(
                f"there is no golden log {log}; write it with: pytest --samerun-update", pytrace=False
            )
        return record(compare_log=log, **options)

    return golden

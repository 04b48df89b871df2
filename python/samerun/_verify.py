"""`samerun.verify`."""

import json
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

from ._api import Path, StepOn
from ._report import Report


def verify(
    *commands: str,
    commit: str | None = None,
    num_steps: int | None = None,
    fixed_dropout: bool = False,
    allow_rounding: bool = False,
    step_on: StepOn | None = None,
    ignore: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    logs: Path | None = None,
    generate_log: Path | None = None,
) -> Report:
    """Verifies an old and a new command, or one command, as `samerun verify` does."""
    values = {"commit": commit, "num-steps": num_steps, "step-on": step_on, "logs": logs}
    values |= {"generate-log": generate_log, "allow": "rounding" if allow_rounding else None}
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += [f"--ignore={pattern}" for pattern in ([ignore] if isinstance(ignore, str) else ignore)]
    flags += [f"--rename={old}={new}" for old, new in (rename or {}).items()] + [
        "--fixed-dropout"
    ] * fixed_dropout
    # The command takes over its process's signals, so it gets a process of its own.
    with tempfile.TemporaryDirectory() as folder:
        page = pathlib.Path(folder, "page.html")
        words = [
            sys.executable,
            "-m",
            "samerun",
            "verify",
            "--format=json",
            f"--html={page}",
            *flags,
            "--",
            *commands,
        ]
        done = subprocess.run(words, stdout=subprocess.PIPE, check=False)
        html = page.read_text(encoding="utf-8") if page.exists() else ""
    data = json.loads(done.stdout)
    said = data["verify"] or dict.fromkeys(("text", "details"), data["error"])
    return Report(done.returncode, data, said["text"].rstrip("\n"), said["details"].rstrip("\n"), html)

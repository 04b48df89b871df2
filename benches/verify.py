"""The figures of docs/verify.md: verify.py [losses|healthy|time]... [--seed N]"""

from __future__ import annotations

import argparse
import functools
import itertools
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path

import precision_losses
import samerun
from rounding_workloads import PRECISIONS, Run, train
from samerun import _api, _native, _report
from widen import HEALTHY, OPTIMIZERS

# Nothing was tuned on this seed or a later one.
FIRST_SEED = 800
STEPS = 5


def verify(
    old: Callable[[], object] | None, *news: Callable[[], object], allow_rounding: bool = False
) -> list[samerun.Report]:
    """As the command does, but in this process, which saves the time that each run takes to import torch."""
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):

        def record(number: int, training: Callable[[], object]) -> list[Path]:
            sys.argv, logs = ["train.py", str(number)], [Path(folder, f"{number}-{way}") for way in "rw"]
            for log, is_wide in zip(logs, (False, True), strict=True):
                with samerun.record(log, check_frequency=1, widen=is_wide):
                    training()
            return logs

        of_old, options = (
            None if old is None else record(0, old),
            _api._comparing(allow_rounding, None, (), False),
        )
        return [
            _report.parse(_native.verify_logs(of_old, record(*new), options)) for new in enumerate(news, 1)
        ]


def losses(_: int) -> None:
    for case, tensor in precision_losses.CASES.items():
        sound, lossy = (functools.partial(precision_losses.train, case, each) for each in (False, True))
        for way, old in (("against the sound one", sound), ("alone", None)):
            (report,) = verify(old, lossy)
            is_placed = report.exit_code == 1 and tensor in ((report.first or {})["tensor"] or "")
            print(f"{case}, {way}: {'found' if is_placed else 'NOT FOUND'}.", *report.text.split("\n")[:2])


def healthy_pairs(reference: Run) -> list[tuple[str, samerun.Report]]:
    """The last report is that of the reference alone."""
    has_fused = reference.optimizer in ("adam", "sgd")
    changes = [each for each in HEALTHY[reference.model] if has_fused or "fused" not in each]
    old, *news = (functools.partial(train, replace(reference, change=each)) for each in ("", *changes))
    return list(zip([*changes, "alone"], [*verify(old, *news), *verify(None, old)], strict=True))


def healthy(seed: int) -> None:
    """Each model meets every precision, and the optimizers take turns."""
    settings = zip(itertools.product(HEALTHY, PRECISIONS), itertools.cycle(OPTIMIZERS))
    references = [Run(*own, optimizer, seed, STEPS) for own, optimizer in settings]
    counts = Counter[tuple[bool, int]]()
    with ProcessPoolExecutor() as pool:
        for reference, reports in zip(references, pool.map(healthy_pairs, references), strict=True):
            for change, report in reports:
                counts[change == "alone", report.exit_code] += 1
                if not report.passed:
                    print(
                        *list(vars(reference).values())[:3], change, *report.text.split("\n")[:5], flush=True
                    )
    for is_alone in (False, True):
        print(
            "Alone:" if is_alone else "Pairs:",
            *(f"{counts[is_alone, code]} with exit {code}" for code in range(3)),
        )


def wall_time(_: int) -> None:
    """Against the six runs that a pass needs: each command twice as it is, and once widened."""

    def seconds(*words: str) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "samerun", *words], check=True, capture_output=True)
        return time.perf_counter() - started

    old = [sys.executable, str(Path(__file__).parents[1] / "examples/gpt.py")]
    commands, ratios = [old, [*old, "--fused-attention"]], []
    for _round in range(3):
        runs = itertools.product([[], [], ["--widen"]], commands)
        needed = sum(seconds("record", f"--num-steps={STEPS}", *flags, "--", *own) for flags, own in runs)
        ratios.append(seconds("verify", *map(shlex.join, commands)) / needed)
    print(f"Wall time against the runs that it needs: {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    parts = {"losses": losses, "healthy": healthy, "time": wall_time}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        parts[part](arguments.seed)

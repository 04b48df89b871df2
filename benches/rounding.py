"""The figures of docs/rounding.md: rounding.py [healthy|faults]... [--seed N] [--logs DIR]"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import astuple, replace
from io import StringIO
from pathlib import Path
from typing import Any

import samerun
from rounding_workloads import CHANGES, PRECISIONS, Now, Run, build, train

# The limits were set on seeds below this.
FIRST_SEED = 300
OPTIMIZERS = ("adam", "sgd")
# Each kind of fault, with the sizes that are tried.
FAULTS = {"gradient": (1e-5, 1.0), "received": (1e-5, 1.0), "scale": (1e-4, 1.0), "update": (1e-2, 3.0)}
TRIALS, LAST_ONSET, STEPS_AFTER_ONSET = 12, 10, 2

folder = Path()


def log_of(run: Run, is_calibrated: bool = False) -> Path:
    path = folder / "-".join(map(str, (*astuple(run), is_calibrated))).replace(" ", "+")
    if not path.exists():
        # As on a command line, the header shows that a change was made, and never a fault.
        sys.argv = ["train.py", *run.change.split()]
        if is_calibrated:
            with redirect_stderr(StringIO()):
                samerun.calibrate(lambda: train(run), path)
        else:
            with samerun.record(path):
                train(run)
    return path


def judge(reference: Run, is_calibrated: bool, **changes: Any) -> samerun.Report:
    run = replace(reference, **changes)
    logs = log_of(reference, is_calibrated), log_of(run)
    return samerun.compare(*logs, allow_rounding=True, steps=f"..{run.steps}")


def healthy_pairs(reference: Run) -> list[tuple[str, bool, samerun.Report]]:
    cases = itertools.product(CHANGES[reference.model], (False, True))
    return [
        (change, is_calibrated, judge(reference, is_calibrated, change=change))
        for change, is_calibrated in cases
    ]


def healthy(pool: ProcessPoolExecutor, seed: int) -> None:
    settings = list(itertools.product(PRECISIONS, OPTIMIZERS))
    small = [Run(model, *each, own) for model in CHANGES for each in settings for own in (seed, seed + 1)]
    references = [run for run in small if run.model != "pretrained"]
    references += [Run("pretrained", *each, seed, steps=8) for each in settings]
    counts: Counter[tuple[str, bool, str | None]] = Counter()
    for reference, reports in zip(references, pool.map(healthy_pairs, references), strict=True):
        for change, is_calibrated, report in reports:
            counts.update((model, is_calibrated, report.verdict) for model in (reference.model, "all"))
            if report.verdict == "diverged" or (reference.model == "gpt" and not report.passed):
                print(
                    f"Not passed: {astuple(reference)[:4]}, {change}, {is_calibrated=}:",
                    *report.text.split("\n")[:3],
                )
    for model, is_calibrated in itertools.product((*CHANGES, "all"), (False, True)):
        verdicts = ("identical", "rounding", "incomplete", "diverged")
        print(
            f"{model}, {is_calibrated=}:",
            *(f"{counts[model, is_calibrated, each]} {each}" for each in verdicts),
        )


def fault_trials(reference: Run) -> Counter[tuple[str, str]]:
    """Each strikes a random parameter beside another attention kernel, and every other one from step 1."""
    dice, found = random.Random(str(reference)), Counter[tuple[str, str]]()
    names = [name for name, _ in build(Now(reference)).named_parameters()]
    for trial, (fault, (least, most)) in itertools.product(range(TRIALS), FAULTS.items()):
        size, onset = least * (most / least) ** dice.random(), dice.randint(2, LAST_ONSET) if trial % 2 else 1
        changes = {"fault": fault, "onset": onset, "size": size, "tensor": dice.choice(names)}
        report = judge(reference, trial % 4 > 1, change="kernel", **changes)
        verdict = str(report.verdict)
        # Only a gradient's fault changes a tensor by its own size.
        if report.passed and fault in ("gradient", "received"):
            is_covered = size <= report.data["drift"]["smallest_fault"]["gradient"]
            verdict += "" if is_covered else ", though larger than the pass says"
        found[fault, verdict] += 1
    return found


def faults(pool: ProcessPoolExecutor, seed: int) -> None:
    for precision in PRECISIONS:
        references = [
            Run("gpt", precision, each, seed, LAST_ONSET + STEPS_AFTER_ONSET) for each in OPTIMIZERS
        ]
        found = sum(pool.map(fault_trials, references), Counter[tuple[str, str]]())
        print(f"{precision}:", dict(sorted(found.items())), flush=True)


def start_worker(logs: Path) -> None:
    global folder
    folder = logs
    warnings.simplefilter("ignore")


if __name__ == "__main__":
    parts = {"healthy": healthy, "faults": faults}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    parser.add_argument("--logs", type=Path, help="keep the logs here, and use those that are there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs = arguments.logs or Path(scratch)
        with ProcessPoolExecutor(initializer=start_worker, initargs=(logs,)) as pool:
            for part in arguments.parts:
                parts[part](pool, arguments.seed)

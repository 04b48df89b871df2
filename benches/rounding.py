"""The figures of docs/rounding.md: rounding.py [healthy|gradients|smallest]... [--seed N] [--logs DIR]"""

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

# The limits were tuned on seeds below this.
FIRST_SEED = 200
OPTIMIZERS = ("adam", "sgd")
# A small fault may take a few steps to prove, and is then dated back.
STEPS_AFTER_ONSET = 5
# Precision, size, whether calibrated, and the last step at which the fault begins.
GRADIENT_FAULTS = (
    ("autocast", 0.1, False, 40),
    ("bfloat16", 0.1, False, 40),
    ("autocast", 0.1, True, 300),
    ("bfloat16", 0.1, True, 300),
    ("autocast", 0.01, True, 20),
    ("bfloat16", 0.01, True, 20),
    ("float32", 1e-4, True, 20),
)
SHARES = (1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0)
# Each fault with the sizes to try, and the tensor that it strikes.
LADDERS = {
    "mask": ((1.0,), ""),
    "scale": (SHARES, ""),
    "epsilon": ((0.01, 0.1, 1.0, 9.0, 99.0), ""),
    "labels": ((1.0, 2.0, 4.0, 16.0), ""),
    "update": (SHARES[2:], "blocks.0.mlp.0.weight"),
    "decay": ((1e-3, 0.01, 0.1, 1.0), "blocks.0.norm1.weight"),
}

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
            if report.verdict == "diverged":
                print(
                    f"False alarm: {astuple(reference)[:4]}, {change}, {is_calibrated=}:",
                    *report.text.split("\n")[:3],
                )
    for model, is_calibrated in itertools.product((*CHANGES, "all"), (False, True)):
        verdicts = ("identical", "rounding", "incomplete", "diverged")
        print(
            f"{model}, {is_calibrated=}:",
            *(f"{counts[model, is_calibrated, each]} {each}" for each in verdicts),
        )


def gradient_trials(job: tuple[Run, float, bool, int]) -> Counter[str]:
    """The fault strikes a random parameter, in backward or after it, beside another attention kernel."""
    reference, size, is_calibrated, last = job
    dice, found = random.Random(str(job)), Counter[str]()
    names = [name for name, _ in build(Now(reference)).named_parameters()]
    for _, fault in itertools.product(range(5 if last > 40 else 12), ("gradient", "received")):
        onset, tensor = dice.randint(1, last), dice.choice(names)
        changes = {"fault": fault, "onset": onset, "size": size, "tensor": tensor}
        report = judge(reference, is_calibrated, change="kernel", steps=onset + STEPS_AFTER_ONSET, **changes)
        first = report.first or {}
        is_found = report.verdict == "diverged"
        found[f"{fault} trials"] += 1
        found[f"{fault} found"] += is_found
        found[f"{fault} placed"] += is_found and (first["step"], first["tensor"]) == (onset, f"{tensor}.grad")
    return found


def gradients(pool: ProcessPoolExecutor, seed: int) -> None:
    for precision, size, is_calibrated, last in GRADIENT_FAULTS:
        references = [
            Run("gpt", precision, each, seed + own, last + STEPS_AFTER_ONSET)
            for each in OPTIMIZERS
            for own in (0, 1)
        ]
        found = sum(
            pool.map(gradient_trials, [(run, size, is_calibrated, last) for run in references]),
            Counter[str](),
        )
        print(f"{size:.2%} too large, {precision}, {is_calibrated=}, steps 1 to {last}:")
        for fault, when in (("gradient", "in backward"), ("received", "after backward")):
            placed, anywhere, trials = (found[f"{fault} {each}"] for each in ("placed", "found", "trials"))
            print(f"  {when}: {placed} of {trials} at the step and the tensor, {anywhere} found", flush=True)


def smallest_found(job: tuple[str, str, int]) -> list[float | None]:
    """The size from which on the fault is found within two steps of step 10, in both of two seeds."""
    fault, precision, seed = job
    sizes, tensor = LADDERS[fault]

    def is_found(size: float, is_calibrated: bool, seed: int) -> bool:
        changes = {"fault": fault, "onset": 10, "size": size, "tensor": tensor}
        reference = Run("gpt", precision, "adam", seed, 10 + STEPS_AFTER_ONSET)
        report = judge(reference, is_calibrated, change="kernel", **changes)
        return report.verdict == "diverged" and (report.first or {})["step"] in (10, 11, 12)

    def smallest(is_calibrated: bool) -> float | None:
        found = itertools.takewhile(
            lambda size: all(is_found(size, is_calibrated, seed + own) for own in (0, 1)), reversed(sizes)
        )
        return min(found, default=None)

    return [smallest(False), smallest(True)]


def smallest(pool: ProcessPoolExecutor, seed: int) -> None:
    # Each precision has references of its own, so no two processes write the same one.
    for fault in LADDERS:
        sizes = pool.map(smallest_found, [(fault, precision, seed) for precision in PRECISIONS])
        print(
            f"{fault}, without and with calibration:", dict(zip(PRECISIONS, sizes, strict=True)), flush=True
        )


def start_worker(logs: Path) -> None:
    global folder
    folder = logs
    warnings.simplefilter("ignore")


if __name__ == "__main__":
    parts = {"healthy": healthy, "gradients": gradients, "smallest": smallest}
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

"""How well `samerun check` dates faults, beside the loss alone, and how often it raises a false alarm.

health.py faults|clean|script [SAMERUN]
"""

from __future__ import annotations

import csv
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SAMERUN = sys.argv[2] if len(sys.argv) > 2 else str(HERE.parent / "target/release/samerun")
FAULTS = ("bit-flip", "lr-spike", "lr-drift", "overflow", "data-poison")
MODELS = ("gpt2-nano", "bert-nano", "llama-nano", "mixtral-nano", "lstm-nano", "resnet-nano", "lenet")
SEEDS = range(1000, 1010)
# No rule was tuned on these. After a change to a rule, move on to new ones.
CLEAN_SEEDS = range(3000, 3040)
# Every rule looks only backwards, so a run need not go on long after its fault.
AFTERMATH = 16


def samerun(*arguments: object) -> str:
    return subprocess.run([SAMERUN, *map(str, arguments)], capture_output=True, text=True, check=False).stdout


def checked(command: str, *arguments: object) -> tuple[dict[str, Any], list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        samerun(command, "--generate-log", log, *arguments)
        rows = csv.DictReader(samerun("show", log, "--format", "csv").splitlines())
        return json.loads(samerun("check", log, "--format", "json")), [float(row["loss"]) for row in rows]


def loss_alarm(losses: list[float], fault_step: int) -> int | None:
    """The first step from the fault on whose loss is not finite, or four deviations above the last 32."""
    for step in range(fault_step, len(losses) + 1):
        before, loss = losses[step - 33 : step - 1], losses[step - 1]
        if not math.isfinite(loss) or loss > statistics.fmean(before) + 4 * statistics.stdev(before):
            return step
    return None


def row(setting: str, fault: str, trials: list[tuple[int, list[object]]]) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda trial: checked(*trial[1]), trials))
    steps = [step for step, _ in trials]
    errors = [
        abs(report["first"]["step"] - step)
        for step, (report, _) in zip(steps, results, strict=True)
        if report["first"]
    ]
    alarms = [(loss_alarm(losses, step), step) for step, (_, losses) in zip(steps, results, strict=True)]
    delays = [alarm - step for alarm, step in alarms if alarm is not None]
    by_loss = f"{len(delays)} seen, {delays.count(0)} exact"
    print(
        f"| {setting} | {fault} | {errors.count(0)} | {sum(error <= 2 for error in errors)} | {by_loss} |",
        flush=True,
    )


def faults(in_script: bool) -> None:
    print("| Run | Fault | Exact, of 10 | Within 2 steps | The loss alone |\n|---|---|---|---|---|")
    workloads: dict[str, list[object]] = {
        "built-in data": [],
        "text": ["--data", HERE.parent / "docs/record.md"],
    }
    for workload, flags in {"script": []}.items() if in_script else workloads.items():
        for when in ("step 372", "steps 60 to 141"):
            for fault in FAULTS:
                trials = []
                for index, seed in enumerate(SEEDS):
                    step = 372 if when == "step 372" else 60 + 9 * index
                    run = [
                        "train",
                        "--seed",
                        seed,
                        "--inject",
                        f"{fault}@{step}",
                        "--num-steps",
                        step + AFTERMATH,
                        *flags,
                    ]
                    trials.append((step, script(seed, step + AFTERMATH, fault, step) if in_script else run))
                row(f"{workload}, {when}", fault, trials)


def script(seed: int, steps: int, fault: str = "none", step: int = 0) -> list[object]:
    return ["record", "--health", "--", sys.executable, HERE / "health_script.py", seed, steps, fault, step]


def clean(in_script: bool) -> None:
    schedule = ["--num-steps", 600, "--lr-warmup-steps", 50, "--lr-schedule", "cosine"]
    built_in = [
        ["train", "--model", MODELS[seed % len(MODELS)], "--seed", seed, *schedule] for seed in CLEAN_SEEDS
    ]
    runs = [script(seed, 600) for seed in CLEAN_SEEDS] if in_script else built_in
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = [report for report, _ in pool.map(lambda run: checked(*run), runs)]
    alarms = [
        (run, report["first"] or report["error"])
        for run, report in zip(runs, reports, strict=True)
        if not report["passed"]
    ]
    warned = sum(bool(report["warnings"]) for report in reports)
    print(f"{len(alarms)} false alarms in {len(runs)} clean runs; {warned} with a warning", *alarms, sep="\n")


if __name__ == "__main__":
    part = sys.argv[1]
    if part in ("faults", "script"):
        faults(part == "script")
    if part in ("clean", "script"):
        clean(part == "script")

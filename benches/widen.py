"""The figures of docs/widen.md: widen.py [healthy|faults|cost]... [--seed N]"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path

import samerun
from rounding_workloads import CHANGES, PRECISIONS, Now, Run, build, train

# Nothing was tuned on this seed or a later one.
FIRST_SEED = 600
STEPS = 10
SIZE = 1e-3
# The decay that a fault makes 0.1% larger.
DECAY = 0.01
OPTIMIZERS = ("adam", "sgd", "lion", "muon")
HEALTHY = CHANGES | {"resnet": ("kernel", "threads", "kernel fused")}


def record(log: Path, run: Run) -> Path:
    with redirect_stderr(StringIO()), samerun.record(log, widen=True):
        train(run)
    return log


def judge(job: tuple[Run, list[Run]]) -> list[samerun.Report]:
    with tempfile.TemporaryDirectory() as folder:
        logs = [record(Path(folder, str(index)), run) for index, run in enumerate((job[0], *job[1]))]
        return [samerun.compare(logs[0], log) for log in logs[1:]]


def healthy_jobs(seed: int) -> list[tuple[Run, list[Run]]]:
    """Each change also moves the script to the next precision, so that no pair shares one."""
    jobs = []
    for model, optimizer in itertools.product(HEALTHY, OPTIMIZERS):
        has_fused = optimizer in ("adam", "sgd")
        changes = [each for each in HEALTHY[model] if has_fused or "fused" not in each]
        for index in range(1 if model in ("pretrained", "resnet") else 4):
            reference = Run(model, PRECISIONS[index % 3], optimizer, seed + index, STEPS)
            runs = [
                replace(reference, change=each, precision=PRECISIONS[(index + 1) % 3]) for each in changes
            ]
            jobs.append((reference, runs))
    return jobs


def healthy(seed: int) -> None:
    jobs, verdicts, largest = healthy_jobs(seed), Counter[str | None](), dict.fromkeys(HEALTHY, 0.0)
    with ProcessPoolExecutor() as pool:
        for (_, runs), reports in zip(jobs, pool.map(judge, jobs), strict=True):
            for run, report in zip(runs, reports, strict=True):
                verdicts[report.verdict] += 1
                largest[run.model] = max(largest[run.model], report.data["agreement"]["largest"])
                if not report.passed:
                    print(f"No pass for {run}:", *report.text.split("\n")[:2], flush=True)
    print(f"Healthy pairs of {STEPS} steps:", dict(verdicts))
    print("The largest distance:", *(f"{model} {distance:.0e}" for model, distance in largest.items()))


def planted(reference: Run) -> list[tuple[Run, str]]:
    """Each fault beside another kernel, with the tensor at which it must be named in step 1."""
    dice, model = random.Random(str(reference)), build(Now(reference))
    weights = [
        name for name, each in model.named_parameters() if reference.optimizer != "muon" or each.dim() == 2
    ]
    faults = [("scale", SIZE, "", "blocks.0.attention.out"), ("epsilon", SIZE, "", "blocks.0.norm1")]
    faults = faults if reference.model in ("gpt", "experts") else []
    for fault, size, suffix in (
        ("decay", SIZE * DECAY, ""),
        ("gradient", SIZE, ".grad"),
        ("update", SIZE, ""),
    ):
        faults.append((fault, size, tensor := dice.choice(weights), tensor + suffix))
    changed = replace(reference, change="kernel")
    return [
        (replace(changed, fault=fault, size=size, tensor=own), named) for fault, size, own, named in faults
    ]


def faults(seed: int) -> None:
    settings = itertools.product(
        ("gpt", "experts", "lstm", "cnn"), PRECISIONS[1:], OPTIMIZERS, (seed, seed + 1)
    )
    trials = {run: planted(run) for run in (replace(Run(*own), steps=3) for own in settings)}
    jobs = [(reference, [run for run, _ in own]) for reference, own in trials.items()]
    counts, placed = Counter[str](), Counter[str]()
    with ProcessPoolExecutor() as pool:
        for own, reports in zip(trials.values(), pool.map(judge, jobs), strict=True):
            for (run, tensor), report in zip(own, reports, strict=True):
                first = report.first or {}
                is_placed = (report.verdict, first.get("step"), first.get("tensor")) == (
                    "diverged",
                    1,
                    tensor,
                )
                counts[run.fault] += 1
                placed[run.fault] += is_placed
                if not is_placed:
                    print(f"Not placed, {run}:", *report.text.split("\n")[:2], flush=True)
    print(f"At step 1 and the tensor: {placed.total()} of {counts.total()};")
    print(*(f"{fault} {placed[fault]} of {count}" for fault, count in counts.items()), sep=", ")


def cost(_: int) -> None:
    """Each run has a process of its own, for its peak memory."""
    script = [sys.executable, str(Path(__file__).with_name("widen_worker.py"))]
    with tempfile.TemporaryDirectory() as folder:
        recording = [
            sys.executable,
            "-m",
            "samerun",
            "record",
            "--widen",
            "--generate-log",
            f"{folder}/log",
            "--",
        ]
        results = []
        for prefix in ([], recording):
            subprocess.run([*prefix, *script, f"{folder}/result"], check=True, capture_output=True)
            result = json.loads(Path(folder, "result").read_text())
            results.append((statistics.median(result["seconds"]), result["peak_kib"] / 2**20))
    (seconds, memory), (wide_seconds, wide_memory) = results
    print(f"distilgpt2, float32: {seconds:.2f} s a step, {memory:.2f} GiB")
    print(f"Widened and recorded: time {wide_seconds / seconds:.2f}x, memory {wide_memory / memory:.2f}x")


if __name__ == "__main__":
    parts = {"healthy": healthy, "faults": faults, "cost": cost}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        parts[part](arguments.seed)

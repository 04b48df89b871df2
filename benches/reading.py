"""How fast logs are read, and how their cost grows: reading.py [speed|console|growth|runs]"""

from __future__ import annotations

import base64
import contextlib
import gzip
import hashlib
import json
import os
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

SAMERUN = Path(__file__).resolve().parent.parent / "target/release/samerun"
SCRIPT = Path(__file__).resolve().with_name("health_script.py")
STORE = Path(__file__).resolve().parent.parent / "tests/data/trackers/mlflow.db.gz"
REAL_STEPS = 100
# A process inherits its parent's peak of memory, so a small one starts the command.
LAUNCHER = """
import os, sys, time
started = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - started, usage.ru_maxrss / 1e3)
sys.exit(status != 0)
"""


def run(command: str) -> tuple[float, float]:
    """Its seconds and megabytes."""
    arguments = [sys.executable, "-S", "-c", LAUNCHER, str(SAMERUN), *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"samerun {command} did not pass\n{done.stderr}")
    seconds, megabytes = done.stdout.split()
    return float(seconds), float(megabytes)


def stretched(steps: int) -> Iterator[bytes]:
    """The lines of a real log of gpt2-nano without their seals, with its steps repeated."""
    *lines, end = (line.rpartition(b',"seal"')[0] for line in Path("real").read_bytes().splitlines())
    start = next(index for index, line in enumerate(lines) if line.startswith(b'{"type":"step","step":1,'))
    yield from lines[:start]
    for offset in range(0, steps, REAL_STEPS):
        for line in lines[start:]:
            kind, step, rest = line.split(b",", 2)
            number = offset + int(step.partition(b":")[2])
            if b"detail" not in kind or number <= 2 or number % 100 == 0:
                yield b'%s,"step":%d,%s' % (kind, number, rest)
    yield end


def write_log(name: str, steps: int) -> None:
    previous = bytes(32)
    with open(name, "wb") as log:
        for body in stretched(steps):
            previous = hashlib.sha256(previous + body).digest()
            log.write(b'%s,"seal":"%s"}\n' % (body, base64.b64encode(previous).rstrip(b"=")))


def json_loads(*names: str) -> float:
    started = time.perf_counter()
    for name in names:
        with open(name, encoding="utf-8") as log:
            for line in log:
                json.loads(line)
    return time.perf_counter() - started


def speed() -> None:
    run(f"train --num-steps {REAL_STEPS} --generate-log real --force")
    for name in "ab":
        write_log(name, 100_000)
    print(f"compare of two logs of 100,000 steps and {Path('a').stat().st_size / 1e6:.0f} MB each:")
    cores = os.sched_getaffinity(0)
    for allowed in ({min(cores)}, cores):
        os.sched_setaffinity(0, allowed)
        turns = [(json_loads("a", "b"), *run("compare a b")) for _ in range(7)]
        ratio = statistics.median(python / own for python, own, _ in turns)
        memory = max(memory for *_, memory in turns)
        print(
            f"  on {len(allowed)} of the cores: {ratio:.2f} times as fast as json.loads, in {memory:.0f} MB"
        )


def console() -> None:
    line = (
        "[rank0]: 2026-01-02 03:04:05,678 - INFO - iteration {0:8}/ 9000000 | consumed samples: {1:10} | "
        "elapsed time per iteration (ms): 752.4 | learning rate: 2.4E-07 | lm loss: {2:.6E} | "
        "grad norm: 1.250 | samples per second: 27.215 | TFLOPs: 149.10 |\n"
        "[rank0]: 2026-01-02 03:04:05,679 - INFO - Read shard {0} of the data\n"
    )
    with open("console", "w") as log:
        log.writelines(line.format(step, 8 * step, 2 + 1 / step) for step in range(1, 3_000_001))
    started = time.perf_counter()
    with open("console") as log:
        for text in log:
            re.findall(r"(\w+): +([-\d.E+]+)", text)
    python = time.perf_counter() - started
    seconds, memory = run("check console")
    print(f"check of {Path('console').stat().st_size / 1e6:.0f} MB of console output, with 3 million steps:")
    print(f"  {python / seconds:.2f} times as fast as one regular expression in Python")
    print(f"  {seconds:.0f} s, in {memory:.0f} MB")


def write_table(name: str, rows: int) -> None:
    Path(name).write_text("step,loss,acc\n" + "".join(f"{row},{1 / (row + 1)},0.5\n" for row in range(rows)))


def write_store(name: str, steps: int) -> None:
    """MLflow's database, with one run of three metrics."""
    Path(name).write_bytes(gzip.decompress(STORE.read_bytes()))
    with contextlib.closing(sqlite3.connect(name)) as store, store:
        [run] = store.execute("SELECT run_uuid FROM runs WHERE status = 'FINISHED'").fetchone()
        store.execute("DELETE FROM runs WHERE run_uuid != ?", [run])
        store.execute("DELETE FROM metrics")
        rows = ((key, 1 / (step + 1), run, step) for step in range(steps) for key in ("loss", "acc", "lr"))
        columns = "key, value, run_uuid, step, timestamp, is_nan"
        store.executemany(f"INSERT INTO metrics ({columns}) VALUES (?, ?, ?, ?, 0, 0)", rows)


def write_fleet(name: str, nodes: int) -> None:
    Path(name).mkdir()
    for node in range(nodes):
        os.link("real", f"{name}/{node}")


def write_weights(name: str, tensors: int) -> None:
    size = 1 << 16
    places = ([size * index, size * (index + 1)] for index in range(tensors))
    header = json.dumps({f"w{at[0]}": {"dtype": "U8", "shape": [size], "data_offsets": at} for at in places})
    with open(name, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + size * tensors)


def print_growth(case: str, usual: str, tenfold: str, turns: int) -> None:
    """The two commands take turns, since a shared machine's speed drifts."""
    pairs = [(run(usual), run(tenfold)) for _ in range(turns)]
    seconds, memory = (statistics.median(more[of] / less[of] for less, more in pairs) for of in (0, 1))
    print(f"  {case}: {seconds:.1f} times the time, {memory:.2f} times the memory")


def growth() -> None:
    # A run that learns nothing stays healthy when its steps repeat.
    run(f"train --num-steps {REAL_STEPS} --generate-log real --force --lr 0")
    shared = [
        "compare {0} {0}",
        "compare {0} {0} --html page",
        "check {0}",
        "show {0}",
        "show {0} --format csv",
    ]
    cases: list[tuple[str, Callable[[str, int], None], int, list[str]]] = [
        ("steps", write_log, 5000, [*shared, "check {0} --range fp16"]),
        ("rows of CSV", write_table, 50_000, shared),
        ("steps in MLflow's database", write_store, 100_000, shared),
        ("logs", write_fleet, 100, ["vote {0}"]),
        ("tensors", write_weights, 500, ["check {0}", "compare {0} {0}"]),
    ]
    print("With ten times the input:")
    for unit, write, count, commands in cases:
        names = [f"{write.__name__}{factor}" for factor in (1, 10)]
        write(names[0], count)
        write(names[1], 10 * count)
        for command in commands:
            usual, tenfold = (command.format(name) for name in names)
            print_growth(f"{command.format('FILE')}, from {count} {unit}", usual, tenfold, turns=5)


def growth_of_runs() -> None:
    Path("script.py").symlink_to(SCRIPT)
    script = "python script.py 0 {0} none 0"
    commands = [
        "train --num-steps {0} --generate-log trained{0}",
        "train --compare-log trained{0}",
        f"record --generate-log recorded{{0}} -- {script}",
        f"record --compare-log recorded{{0}} -- {script}",
        "bisect --logs . --num-steps {0} --microbatch-sizes 8,4",
        f"bisect --logs . -- {script}",
    ]
    # The script's learning rate reaches zero at step 700.
    print("With 700 steps against 70:")
    for command in commands:
        print_growth(command.format("N"), command.format(70), command.format(700), turns=1)


if __name__ == "__main__":
    parts = {"speed": speed, "console": console, "growth": growth, "runs": growth_of_runs}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in sys.argv[1:] or parts:
            parts[part]()

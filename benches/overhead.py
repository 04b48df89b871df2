"""What recording adds to a step: overhead.py [record|lora|guard|train]

The contestants are processes that take turns, so a change in the machine's speed meets them all alike.
"""

from __future__ import annotations

import json
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from samerun._native import AUDIT_EVERY

HERE = Path(__file__).resolve().parent
SAMERUN = HERE.parent / "target/release/samerun"
WARM_UP = 3
ROUNDS = 5
"""Each has new processes: two that do the same can differ by 3%, by the luck of their heaps."""
SLICE = 0.05
Times = dict[str, list[float]]
Timer = Callable[[], float]
"""Does one turn, and returns the seconds of a step."""


@contextmanager
def script(watcher: str, shape: tuple[int, ...], flags: str = "--generate-log {}/log") -> Iterator[Timer]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        listener.settimeout(300)
        command = [sys.executable, HERE / "overhead_worker.py", f"{folder}/socket", watcher, *shape]
        recorder = [SAMERUN, "record", *flags.format(folder).split(), "--"] if "samerun" in watcher else []
        words = list(map(str, recorder + command))
        with subprocess.Popen(words, stdout=subprocess.DEVNULL), listener.accept()[0] as connection:

            def step() -> float:
                connection.sendall(b"1")
                return float(struct.unpack("d", connection.recv(8, socket.MSG_WAITALL))[0])

            for _ in range(WARM_UP):
                step()
            yield step


def train_in_slices(model: str, steps: int, ways: list[bool]) -> list[float]:
    """The seconds of a step, recorded or not. The processes run one slice at a time, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--model {model} --num-steps {WARM_UP + steps} --num-warmup {WARM_UP} --format json"
        keep = {True: ["--generate-log", f"{folder}/log"], False: ["--unrecorded"]}
        commands = ([str(SAMERUN), "train", *flags.split(), *keep[is_recorded]] for is_recorded in ways)
        processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        try:
            while any(process.poll() is None for process in processes):
                for process in processes:
                    process.send_signal(signal.SIGCONT)
                    time.sleep(SLICE)
                    process.send_signal(signal.SIGSTOP)
        finally:
            for process in processes:
                process.kill()
        reports = (json.loads(process.communicate()[0]) for process in processes)
        return [report["run"]["step_ms"] / 1e3 / len(ways) for report in reports]


def race(timers: dict[str, Timer], turns: int, times: Times) -> None:
    for turn in range(turns):
        for name in reversed(timers) if turn % 2 else timers:
            times.setdefault(name, []).append(timers[name]())


def report(title: str, times: Times) -> None:
    """Prints the median ratio of each contestant's time to the first one's in the same turn."""
    (base_name, base), *others = times.items()
    print(f"{title}: {1e3 * statistics.median(base):.1f} ms a step {base_name}")
    for name, own in others:
        low, median, high = statistics.quantiles(map(float.__truediv__, own, base), n=4)
        print(f"  {name}: {median:.3f} times that (quartiles {low:.3f} and {high:.3f})", flush=True)


def record() -> None:
    own = {"unwatched": "none", "samerun record": "samerun"}
    peers = {"hash_tensor and statistics hooks": "statistics", "SHA-256 hooks": "sha256"}
    for shape, turns in [((6, 384, 128), 8), ((4, 128, 64), 40)]:
        times: Times = {}
        for round_ in range(ROUNDS):
            # So slow that one round tells.
            watchers = own | peers | ({"DebugMode hashes": "debug"} if round_ == 0 else {})
            with ExitStack() as stack:
                race(
                    {name: stack.enter_context(script(each, shape)) for name, each in watchers.items()},
                    turns,
                    times,
                )
        report("GPT-2 of {} layers, width {}, batch 8 by {}".format(*shape), times)


def lora() -> None:
    watchers = {
        "unwatched": "none",
        "samerun record": "samerun",
        "the same without frozen weights": "samerun-without-frozen",
    }
    times: Times = {}
    for _ in range(ROUNDS):
        with ExitStack() as stack:
            race(
                {
                    name: stack.enter_context(script(each, (6, 384, 128, 8)))
                    for name, each in watchers.items()
                },
                8,
                times,
            )
    report("LoRA of rank 8 on a GPT-2 of 6 layers, width 384, batch 8 by 128", times)


def guard() -> None:
    """A median would miss the rare steps that cost more, so those are timed apart and then weighed in."""
    shape = (6, 384, 128)
    flags = {
        "guarded": "--guard --audit-every 0",
        "audited": "--guard --audit-every 1",
        "--light": "--light --generate-log {}/log",
        "left out": "--every 1000 --generate-log {}/log",
        "recorded": "--generate-log {}/log",
    }
    times: Times = {}
    for _ in range(3):
        with ExitStack() as stack:
            timers = {"unwatched": stack.enter_context(script("none", shape))}
            timers |= {
                name: stack.enter_context(script("samerun", shape, own)) for name, own in flags.items()
            }
            race(timers, 7, times)
    report("GPT-2 of 6 layers, width 384, batch 8 by 128", times)
    ratios = {
        name: statistics.median(map(float.__truediv__, own, times["unwatched"]))
        for name, own in times.items()
    }
    for name, usual, rare, every in [
        ("--guard", "guarded", "audited", AUDIT_EVERY),
        ("--every 100", "left out", "recorded", 100),
    ]:
        print(f"  {name}: {ratios[usual] + (ratios[rare] - ratios[usual]) / every:.3f} times that")


def built_in() -> None:
    for model, steps in [("gpt2-nano", 300), ("gpt2-mini", 10)]:
        off, on = zip(*(train_in_slices(model, steps, [False, True]) for _ in range(ROUNDS)), strict=True)
        report(f"train {model}", {"with recording off": list(off), "recorded": list(on)})
    times: Times = {}
    with script("strict", (6, 384, 128)) as python:
        timers = {
            "in strict Python, unrecorded": lambda: statistics.mean(python() for _ in range(4)),
            "train, recorded": lambda: train_in_slices("gpt2-mini", 4, [True])[0],
        }
        race(timers, 7, times)
    report("gpt2-mini", times)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["record", "lora", "guard", "train"]:
        {"record": record, "lora": lora, "guard": guard, "train": built_in}[part]()

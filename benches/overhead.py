"""What recording adds to a step: overhead.py [record|train]

The contestants are processes that take turns, so a change in the machine's speed meets them all alike.
"""

from __future__ import annotations

import json
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
SAMERUN = HERE.parent / "target/release/samerun"
WARM_UP = 3
Timer = Callable[[], float]
"""Does one turn, and returns the seconds of a step."""


@contextmanager
def script(watcher: str, shape: tuple[int, int, int]) -> Iterator[Timer]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        listener.settimeout(300)
        command = [sys.executable, HERE / "overhead_worker.py", f"{folder}/socket", watcher, *shape]
        recorder = (
            [SAMERUN, "record", "--generate-log", f"{folder}/log", "--"] if watcher == "samerun" else []
        )
        words = list(map(str, recorder + command))
        with subprocess.Popen(words, stdout=subprocess.DEVNULL), listener.accept()[0] as connection:

            def step() -> float:
                connection.sendall(b"1")
                return float(struct.unpack("d", connection.recv(8, socket.MSG_WAITALL))[0])

            for _ in range(WARM_UP):
                step()
            yield step


def train(model: str, steps: int, is_recorded: bool) -> Timer:
    def run() -> float:
        with tempfile.TemporaryDirectory() as folder:
            flags = f"--model {model} --num-steps {WARM_UP + steps} --num-warmup {WARM_UP} --format json"
            keep = ["--generate-log", f"{folder}/log"] if is_recorded else ["--unrecorded"]
            report = json.loads(subprocess.check_output([SAMERUN, "train", *flags.split(), *keep]))
        return float(report["run"]["step_ms"]) / 1e3

    return run


def race(title: str, timers: dict[str, Timer], turns: int) -> None:
    """Prints the median ratio of each contestant's time to the first one's in the same turn."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(turns):
        for name in reversed(timers) if turn % 2 else timers:
            times[name].append(timers[name]())
    (base_name, base), *others = times.items()
    print(f"{title}: {1e3 * statistics.median(base):.1f} ms a step {base_name}")
    for name, own in others:
        low, median, high = statistics.quantiles(map(float.__truediv__, own, base), n=4)
        print(f"  {name}: {median:.3f} times that (quartiles {low:.3f} and {high:.3f})", flush=True)


def record() -> None:
    watchers = {
        "unwatched": "none",
        "samerun record": "samerun",
        "hash_tensor and statistics hooks": "statistics",
        "SHA-256 hooks": "sha256",
        "DebugMode hashes": "debug",
    }
    for shape, turns in [((6, 384, 128), 16), ((4, 128, 64), 80)]:
        with ExitStack() as stack:
            timers = {name: stack.enter_context(script(watcher, shape)) for name, watcher in watchers.items()}
            race("GPT-2 of {} layers, width {}, batch 8 by {}".format(*shape), timers, turns)


def built_in() -> None:
    nano = {"with recording off": train("gpt2-nano", 30, False), "recorded": train("gpt2-nano", 30, True)}
    race("train gpt2-nano", nano, 15)
    recorded = train("gpt2-mini", 2, True)
    race("train gpt2-mini", {"with recording off": train("gpt2-mini", 2, False), "recorded": recorded}, 9)
    with script("strict", (6, 384, 128)) as python:
        race("gpt2-mini", {"in strict Python, unrecorded": python, "train, recorded": recorded}, 5)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["record", "train"]:
        {"record": record, "train": built_in}[part]()

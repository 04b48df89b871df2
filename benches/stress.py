"""Trials too long for the tests: stress.py [kills|pairs|faults]. Exits 1 if any goes wrong."""

from __future__ import annotations

import functools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SAMERUN = Path(__file__).resolve().parent.parent / "target/release/samerun"
MODELS = ("gpt2-nano", "bert-nano", "llama-nano", "mixtral-nano", "lstm-nano", "resnet-nano", "lenet")
STRUCK_ROLES = ("activation", "activation_gradient", "gradient", "parameter")
STEPS = 6


def samerun(command: str) -> dict[str, Any]:
    done = subprocess.run([SAMERUN, *command.split(), "--format", "json"], capture_output=True, check=False)
    return dict(json.loads(done.stdout), exit=done.returncode)


def kill(seed: int) -> str | None:
    """Kills a run that is replacing a reference, or writing a new log, and a checkpoint on every step."""
    dice, log, saved = random.Random(seed), Path(f"killed{seed}"), Path(f"saved{seed}")
    reference = Path("long").read_bytes()
    if replaces := seed % 2:
        log.write_bytes(reference)
    flags = f"--generate-log {log} --force --save-checkpoint {saved} --checkpoint-every 1"
    command = f"train --model lenet --num-steps 100000 {flags}"
    written = Path(f"{log}.partial") if replaces else log
    with subprocess.Popen([SAMERUN, *command.split()], stdout=subprocess.DEVNULL) as process:
        # One in ten is killed while it starts.
        while seed % 10 and not written.exists() and process.poll() is None:
            time.sleep(0.001)
        time.sleep(dice.uniform(0, 0.3 if seed % 10 else 1))
        process.kill()
    if replaces and log.read_bytes() != reference:
        return "the reference was harmed"
    if (
        samerun(f"compare long {written}")["exit"] != 2
        or samerun(f"compare {written} {written}")["exit"] != 2
    ):
        return "a killed run got a verdict"
    if not saved.exists():
        return None
    # A step is logged before its checkpoint is saved, and a resume to step 1 says how far that is.
    resumed = samerun(f"train --resume {saved} --compare-log long --num-steps 1")
    finished = int(resumed["error"].partition("has taken ")[2].split()[0])
    return None if samerun(f"compare long {written} --steps ..{finished}")["passed"] else "a step was lost"


def pair(seed: int) -> str | None:
    """The same threads must give the same bits, and other threads no more than rounding."""
    dice = random.Random(seed)
    threads, other = dice.sample(range(1, 5), 2)
    precision = dice.choice(["float32", "float32", "bfloat16"])
    flags = f"--model {MODELS[seed % len(MODELS)]} --seed {seed} --precision {precision} --threads {threads}"
    samerun(f"train {flags} --num-steps 12 --generate-log pair{seed}")
    replay = f"train --compare-log pair{seed}" + (f" --threads {other} --allow rounding" if seed % 2 else "")
    report = samerun(replay)
    return None if report["passed"] else f"{flags}, {replay}: {report['first'] or report['error']}"


def fault(seed: int) -> str | None:
    dice, model = random.Random(seed), MODELS[seed % len(MODELS)]
    step = dice.randint(0, STEPS)
    tensors = tensors_of(model, step)
    role = dice.choice([role for role in STRUCK_ROLES if any(each["role"] == role for each in tensors)])
    tensor = dice.choice([each for each in tensors if each["role"] == role and each["dtype"] == "float32"])
    element, bit = dice.randrange(math.prod(tensor["shape"])), dice.randrange(32)
    flip = f"bit-flip@{step},tensor={tensor['name']},element={element},bit={bit}"
    report = samerun(f"train --compare-log {model} --inject {flip}")
    first = report["first"] or {}
    index = sum(
        at * math.prod(tensor["shape"][axis + 1 :]) for axis, at in enumerate(first.get("element") or [])
    )
    place = (report["exit"], first.get("step"), first.get("phase"), first.get("tensor"))
    # A flip in an activation spreads through its role, so only a check step can name its element.
    may_be_unnamed = role.startswith("activation") and 2 < step < STEPS and first.get("element") is None
    is_right = may_be_unnamed or (index, first.get("bit")) == (element, bit)
    return (
        None
        if is_right and place == (1, step, tensor["phase"], tensor["name"])
        else f"{model} {flip}: {first}"
    )


@functools.cache
def tensors_of(model: str, step: int) -> list[dict[str, Any]]:
    return list(samerun(f"show {model} --step {step}")["tensors"])


def trials(title: str, trial: Callable[[int], str | None], count: int, load: int = 1) -> bool:
    with ThreadPoolExecutor(load * (os.cpu_count() or 1)) as pool:
        wrong = [f"  {seed}: {said}" for seed, said in enumerate(pool.map(trial, range(count))) if said]
    print(f"{title}: {count - len(wrong)} of {count} right", *wrong, sep="\n", flush=True)
    return not wrong


def kills() -> bool:
    samerun("train --model lenet --num-steps 300 --generate-log long")
    return trials("kill -9", kill, 100)


def faults() -> bool:
    for model in MODELS:
        samerun(f"train --model {model} --num-steps {STEPS} --generate-log {model}")
    return trials("Bit flips", fault, 1000)


def pairs() -> bool:
    return trials("Healthy pairs, on an overloaded machine", pair, 200, load=2)


def run_parts(**parts: Callable[[], bool]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        passed = [parts[part]() for part in sys.argv[1:] or parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    run_parts(kills=kills, pairs=pairs, faults=faults)

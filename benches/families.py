"""Counts the false alarms of `--allow rounding` on the built-in models, over held-out seeds."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

SAMERUN = Path(__file__).resolve().parents[1] / "target/release/samerun"
MODELS = ("gpt2-nano", "bert-nano", "llama-nano", "mixtral-nano", "lstm-nano", "resnet-nano", "lenet")
SEEDS = range(200, 210)
CHANGES = ("--threads 2", "--portable")


def exit_codes(model: str, seed: int) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:

        def train(flags: str) -> int:
            command = [str(SAMERUN), "train", *flags.split()]
            return subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL).returncode

        assert train(f"--model {model} --seed {seed} --num-steps 50 --generate-log reference") == 0
        return [train(f"--compare-log reference --allow rounding {change}") for change in CHANGES]


if __name__ == "__main__":
    # Idle threads would otherwise spin on the cores that the other runs need.
    os.environ["OMP_WAIT_POLICY"] = "passive"
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for model in MODELS:
            counts = Counter(code for codes in pool.map(partial(exit_codes, model), SEEDS) for code in codes)
            print(f"{model}: {counts[0]} pass, {counts[2]} without a verdict, {counts[1]} false alarms")

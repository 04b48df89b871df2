"""What the CUDA path costs, counted without a GPU. The last line is one JSON object.

A step of GPT-2 small is recorded through the real queue, with the kernel compiled for the host. The machine
code is what the real compiler makes of the kernel.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from samerun import _native
from samerun.step import ongoing

# These make a view, or an empty tensor, and so launch nothing.
WITHOUT_KERNEL = {"alias", "as_strided", "detach", "empty", "real", "resolve_conj", "resolve_neg", "view"}
# These bring a result to the host.
WAITING = {"_local_scalar_dense", "_to_copy", "equal", "is_nonzero", "item", "nonzero", "to"}


def operators_of(step: Callable[[], None]) -> Counter[str]:
    """The outermost ATen operators, less those on a generator's state, which is always on the host."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    state = list(torch.get_rng_state().shape)
    return Counter(
        event.name.removeprefix("aten::")
        for event in profile.events() or ()
        if event.name.startswith("aten::")
        and not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
        and state not in event.input_shapes
    )


def count_step(result: Path) -> None:
    """Runs under `samerun record`."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False)).train()
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(50257, (2, 16))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()

    tracker = ongoing.tracker
    assert tracker is not None
    step()
    before = tracker.recorder.traffic()
    recorded = operators_of(step)
    launches, transfers, waits = (
        now - then for now, then in zip(tracker.recorder.traffic(), before, strict=True)
    )
    ongoing.tracker = None
    added = recorded - operators_of(step)
    print(f"The kernel: {launches} launches, {transfers} transfers, {waits} waits. ATen: {dict(added)}")
    counts = {
        "launches": launches + sum(count for name, count in added.items() if name not in WITHOUT_KERNEL),
        "syncs": waits + sum(added[name] for name in WAITING),
        "transfers": transfers,
    }
    result.write_text(json.dumps(counts))


def loops(listing: str) -> Iterator[Counter[str]]:
    """The instructions from each label to a branch back to it."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?([\w.]+)(.*);", line):
            instructions.append(instruction[1])
            target = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                yield Counter(instructions[labels[target[0]] :])


def count_instructions(folder: Path) -> dict[str, float]:
    triton = importlib.util.find_spec("triton")
    assert triton and triton.origin, "nvdisasm comes with the triton of a CUDA build of PyTorch"
    (folder / "kernel.cubin").write_bytes(_native.compile_kernel(90))
    command = [f"{Path(triton.origin).parent}/backends/nvidia/bin/nvdisasm", "-c", f"{folder}/kernel.cubin"]
    counts = {}
    for loop in loops(subprocess.run(command, capture_output=True, text=True, check=True).stdout):
        words = 4 * sum(count for name, count in loop.items() if name.startswith("LDG.E.128"))
        # A main loop loads a lane's 32 words of a row, and uses no float64. It has eight stores for each row
        # of values, of which a row of 16-bit words holds two.
        if words == 32 and not loop["DADD"]:
            dtype = "f32" if loop["STS"] == 8 else "f16" if loop["HADD2.F32"] else "bf16"
            assert f"instructions_{dtype}" not in counts, f"two loops look like that of {dtype}"
            counts[f"instructions_{dtype}"] = round(loop.total() / words, 2)
            print(
                f"The main loop for {dtype}: {loop.total()} instructions, {loop['LDL'] + loop['STL']} spills"
            )
    assert len(counts) == 3, f"not every main loop was found: {counts}"
    return counts


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        instructions = count_instructions(folder)
        record = [sys.executable, "-m", "samerun", "record", "--generate-log", folder / "log", "--"]
        command = [*record, sys.executable, __file__, folder / "counts"]
        sys.stdout.flush()
        subprocess.run(
            list(map(str, command)), env=os.environ | {"SAMERUN_FINGERPRINT": "device"}, check=True
        )
        print(json.dumps(json.loads((folder / "counts").read_text()) | instructions))


if __name__ == "__main__":
    if sys.argv[1:]:
        count_step(Path(sys.argv[1]))
    else:
        main()

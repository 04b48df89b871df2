"""What the CUDA path costs, counted without a GPU. The last line is one JSON object.

Steps of GPT-2 small and of ResNet-50 are recorded through the real queue, with the kernel compiled for the
host. The machine code is what the real compiler makes of the kernel.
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
# The loads with which the gathering loop reads single values, and the bytes of each.
GATHERING_LOADS = {"LDG.E.U8.CONSTANT": 1, "LDG.E.U16.CONSTANT": 2, "LDG.E.CONSTANT": 4}
DTYPES = ("f32", "bf16", "f16", "8bit")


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


def count_step() -> dict[str, float]:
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
    return {
        "launches": launches + sum(count for name, count in added.items() if name not in WITHOUT_KERNEL),
        "syncs": waits + sum(added[name] for name in WAITING),
        "transfers": transfers,
    }


def count_careful_bytes() -> dict[str, float]:
    """Runs under `samerun record`. The kernel itself counts the bytes that its careful loop takes."""
    from torchvision.models import resnet50  # type: ignore[import-untyped]

    torch.manual_seed(0)
    model = resnet50().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images = torch.randn(2, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), torch.arange(2)).backward()
        optimizer.step()

    assert ongoing.tracker is not None
    read, careful = ongoing.tracker.recorder.bytes_read()
    print(f"ResNet-50, channels last: {careful:,} of {read:,} bytes took the careful loop")
    return {"careful_percent_resnet50": round(100 * careful / read, 3)}


JOBS = {"gpt2": count_step, "resnet50": count_careful_bytes}


def fast_loops(listing: str) -> Iterator[Counter[str]]:
    """All instructions from a label to a branch back to it, where they sum many values and use no float64."""
    instructions: list[tuple[str, str | None]] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?([\w.]+)(.*);", line):
            target = re.search(r"\.L_x_\d+", instruction[2]) if instruction[1].startswith("BRA") else None
            instructions.append((instruction[1], target[0] if target else None))
    for end, (_, back) in enumerate(instructions, 1):
        start = labels[back] if back else end
        body = instructions[start:end]
        loop = Counter(name for name, _ in body)
        if loop["FFMA"] >= 32 and not loop["DADD"]:
            # Otherwise a word would cost instructions that are not counted.
            assert all(start <= labels[to] <= end for _, to in body if to), "a loop has a part elsewhere"
            assert not any(name.startswith("CALL") for name in loop), "a loop calls a function"
            yield loop


def dtype_of(loop: Counter[str]) -> str:
    """Only 8-bit values are looked up, and only 16-bit floats are compared in pairs."""
    if any(name.startswith("IDP") for name in loop):
        return "8bit"
    return "f16" if loop["HADD2.F32"] else "bf16" if any("BF16" in name for name in loop) else "f32"


def count_instructions(folder: Path) -> dict[str, float]:
    triton = importlib.util.find_spec("triton")
    assert triton and triton.origin, "nvdisasm comes with the triton of a CUDA build of PyTorch"
    (folder / "kernel.cubin").write_bytes(_native.compile_kernel(90))
    command = [f"{Path(triton.origin).parent}/backends/nvidia/bin/nvdisasm", "-c", f"{folder}/kernel.cubin"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    counts: dict[str, float] = {}
    for loop in sorted(fast_loops(listing), key=Counter.total):
        name = f"instructions_{dtype_of(loop)}"
        if words := sum(size * loop[load] for load, size in GATHERING_LOADS.items()) // 4:
            name += "_gathered_long" if words == 64 else "_gathered"
        else:
            words = 4 * loop["LDG.E.128.CONSTANT"]
            assert words == 32, f"the main loop loads a lane's 32 words of a row, and {name} loads {words}"
            # Of a dtype's two main loops, the longer has to find its vectors.
            name += "_strided" if name in counts else ""
        assert name not in counts, f"two loops look like that of {name}"
        counts[name] = round(loop.total() / words, 2)
        spills = sum(count for kind, count in loop.items() if kind.startswith(("LDL", "STL")))
        print(f"{name}: {loop.total()} for {words} words, of which {spills} are spills")
    assert len(counts) == 3 * len(DTYPES) + 1, f"not every loop was found: {counts}"
    return dict(sorted(counts.items()))


def count_under_record(job: str, folder: Path) -> dict[str, float]:
    record = [sys.executable, "-m", "samerun", "record", "--generate-log", folder / f"{job}.log", "--"]
    command = [*record, sys.executable, __file__, job, folder / job]
    sys.stdout.flush()
    subprocess.run(list(map(str, command)), env=os.environ | {"SAMERUN_FINGERPRINT": "device"}, check=True)
    counts: dict[str, float] = json.loads((folder / job).read_text())
    return counts


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        counts = count_instructions(folder)
        for job in JOBS:
            counts |= count_under_record(job, folder)
        print(json.dumps(counts))


if __name__ == "__main__":
    if sys.argv[1:]:
        Path(sys.argv[2]).write_text(json.dumps(JOBS[sys.argv[1]]()))
    else:
        main()

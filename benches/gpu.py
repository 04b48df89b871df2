"""What recording costs on a GPU: gpu.py [DEVICE]. It needs only torch and samerun.

On `cpu` it runs the same code on a small scale, which tests this file and says nothing about a GPU.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

ROUNDS = 3
WARM_UP = 3
KERNEL_TARGET = 0.8
STEP_TARGET = 1.25
LIGHT_TARGETS = {"--guard": 1.02, "--light": 1.02, "--every 100": 1.01}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.c_attn(self.ln_1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + self.c_proj(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(self.ln_2(x)))


class Gpt2(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.h = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.ln_f, self.lm_head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, ids: Tensor) -> Tensor:
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1], device=ids.device))
        logits = self.lm_head(self.ln_f(self.h(x)))
        return functional.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The mean of several calls, between which the host does not wait."""
    module = torch.get_device_module(device)
    for _ in range(WARM_UP):
        work()
    module.synchronize(device)
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    module.synchronize(device)
    return (time.perf_counter() - started) / repeats


def add_hash_hooks(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """They hash leaf outputs, gradients and parameters, and bring a step's hashes over in one transfer."""
    hashes: list[Tensor] = []

    def on_output(_module: object, _inputs: object, output: Tensor) -> None:
        hashes.append(torch.hash_tensor(output.detach()))

    def on_step(*_: object) -> None:
        for parameter in model.parameters():
            hashes.extend(
                torch.hash_tensor(each.detach()) for each in (parameter, parameter.grad) if each is not None
            )
        torch.stack([each.view(torch.int64) for each in hashes]).to("cpu", non_blocking=True)
        hashes.clear()

    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(on_output)
    optimizer.register_step_post_hook(on_step)


def time_step(device: torch.device, has_hash_hooks: bool, is_narrow: bool = False) -> float:
    is_gpu = device.type == "cuda"
    layers, width, vocabulary, length = (12, 768, 50257, 1024) if is_gpu else (2, 64, 256, 16)
    if is_gpu and is_narrow:
        layers, width = 6, 384
    model = Gpt2(layers, width, vocabulary).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(vocabulary, (8, length), device=device)
    if has_hash_hooks:
        add_hash_hooks(model, optimizer)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(ids)
        loss.backward()
        optimizer.step()

    # So many steps hold one audit, or two that are recorded.
    return seconds_of(step, device, 250 if is_narrow else 30)


def time_reads(device: torch.device) -> dict[str, dict[str, float]]:
    """GB/s of each way to read a tensor that is far larger than the caches. Runs under `samerun record`."""
    from samerun.step import ongoing

    assert ongoing.tracker is not None
    recorder = ongoing.tracker.recorder
    size = 2**30 if device.type == "cuda" else 2**20

    def speeds(values: Tensor) -> dict[str, float]:
        def speed(read: Callable[[Tensor], object]) -> float:
            return size / 1e9 / min(seconds_of(lambda: read(values), device, 10) for _ in range(ROUNDS))

        words = values.view(torch.float32)
        result = {
            "bare read": max(speed(lambda _: words.sum()), speed(lambda _: words.amax())),
            "samerun": speed(recorder.observe),
            "hash_tensor": speed(torch.hash_tensor),
        }
        recorder.catch_up()
        return result

    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    result = {
        str(each): speeds(torch.randn(size // each.itemsize, dtype=each, device=device)) for each in dtypes
    }
    # A recording that takes no step is an error.
    torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
    return result


def in_new_process(task: str, device: str, is_recorded: bool, flags: str = "--generate-log {}/log") -> str:
    with tempfile.TemporaryDirectory() as folder:
        record = [sys.executable, "-m", "samerun", "record", *flags.format(folder).split(), "--"]
        command = [
            *(record if is_recorded else []),
            sys.executable,
            __file__,
            device,
            task,
            f"{folder}/result",
        ]
        environment = os.environ | {"SAMERUN_FINGERPRINT": "device"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        # The time of a copy to the host must not pass for the kernel's.
        if done.returncode != 0 or "failed the fingerprint" in done.stdout + done.stderr:
            sys.exit(f"{task} could not be timed:\n{done.stdout}{done.stderr}")
        return Path(folder, "result").read_text()


def main(device: str) -> None:
    print(
        f"On {torch.cuda.get_device_name(device) if device != 'cpu' else 'the CPU, where no target applies'}:"
    )
    for dtype, speeds in json.loads(in_new_process("reads", device, is_recorded=True)).items():
        bare = speeds["bare read"]
        print(
            f"  {dtype}: samerun has {speeds['samerun'] / bare:.2f} of the speed of a bare read "
            f"({bare:.0f} GB/s, target {KERNEL_TARGET}), hash_tensor {speeds['hash_tensor'] / bare:.2f}"
        )
    ways = [("step", False), ("step", True), ("hashed step", False)]
    rounds = [
        [float(in_new_process(task, device, is_recorded)) for task, is_recorded in ways]
        for _ in range(ROUNDS)
    ]
    plain, recorded, hashed = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"  GPT-2 in bfloat16, {1e3 * plain:.1f} ms a step: "
        f"a full recording takes {recorded / plain:.2f} times that "
        f"(target {STEP_TARGET}), hash_tensor hooks {hashed / plain:.2f}"
    )
    plain = float(in_new_process("narrow step", device, is_recorded=False))
    for flags, target in LIGHT_TARGETS.items():
        log = "" if flags == "--guard" else " --generate-log {}/log"
        own = float(in_new_process("narrow step", device, True, flags + log))
        print(f"  At width 384, {flags} takes {own / plain:.3f} times the step (target {target})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [name, "reads", path]:
            Path(path).write_text(json.dumps(time_reads(torch.device(name))))
        case [name, task, path]:
            Path(path).write_text(
                json.dumps(time_step(torch.device(name), task == "hashed step", task == "narrow step"))
            )
        case names:
            main(names[0] if names else "cuda")

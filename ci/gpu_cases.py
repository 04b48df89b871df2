"""The scripts that `gpu-check` records: gpu_cases.py DEVICE CASE RESULT. With DEVICE alone it lists them.

Each writes its last weights to RESULT, which must be the same whether it was recorded or not.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

import samerun
import torch
from torch import Tensor, nn

STEPS = 6
DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
]


class Job:
    def __init__(self, device: torch.device) -> None:
        self.device, self.steps = device, 0
        layers = nn.Linear(64, 4096), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4096, 1)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), capturable=device.type == "cuda")
        self.batch = torch.randn(512, 64, device=device)

    def loss(self) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, self.steps % 2 == 1, cache_enabled=False):
            loss: Tensor = self.model(self.batch).square().mean()
        return loss

    def step(self) -> None:
        self.loss().backward()
        self.steps += 1
        gradient = next(self.model.parameters()).grad
        if self.steps == 4 and "FAULT" in os.environ and gradient is not None:
            gradient.view(torch.int32)[1, 2] ^= 8
        self.optimizer.step()


def plain(job: Job) -> None:
    for _ in range(STEPS):
        job.step()


def every_dtype_and_layout(job: Job) -> None:
    values = 100 * torch.randn(300, 1001)
    values[7, 7], values[8, 8], values[9, 9] = torch.nan, torch.inf, 1e30
    for name in DTYPES:
        tensor = values.to(getattr(torch, name)).to(job.device)
        views = tensor, tensor.T, tensor[::2, 1::3], tensor.flatten()[1:], tensor[:0], tensor[0].expand(3, -1)
        samerun.add(name, list(views))
    plain(job)


def over_2_to_the_32_values(job: Job) -> None:
    samerun.add("huge", torch.arange(251, dtype=torch.uint8, device=job.device).repeat(2**32 // 251 + 1000))
    plain(job)


def loss_scaling(job: Job) -> None:
    scaler = torch.amp.GradScaler(job.device.type, init_scale=2.0**127)
    for _ in range(STEPS):
        scaler.scale(job.loss()).backward()
        scaler.step(job.optimizer)
        scaler.update()


def side_streams(job: Job) -> None:
    """Each stream is kept busy, so that a read on any other would come too early."""
    for stream in (torch.cuda.Stream(job.device) for _ in range(STEPS)):
        torch.cuda.synchronize(job.device)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            job.step()


def loss_on_a_side_stream(job: Job) -> None:
    """Only backward waits for the stream that made the loss, so a read before it would come too early."""
    stream = torch.cuda.Stream(job.device)
    for _ in range(STEPS):
        torch.cuda.synchronize(job.device)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            loss = job.loss()
        loss.backward()
        job.optimizer.step()


def no_waiting(job: Job) -> None:
    """torch raises an error if any of its operators waits. A copy to the host has to."""
    job.step()
    if os.environ.get("SAMERUN_FINGERPRINT") != "host":
        torch.cuda.set_sync_debug_mode("error")
    plain(job)
    torch.cuda.set_sync_debug_mode("default")


def captured_graphs(job: Job) -> None:
    """Each graph has gradients of its own."""
    side_streams(job)
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    for graph in graphs:
        with torch.cuda.graph(graph):
            job.step()
    for step in range(STEPS):
        graphs[step % 2].replay()


def two_devices(job: Job) -> None:
    other = torch.device("cuda", (job.batch.device.index + 1) % torch.cuda.device_count())
    job.model[-1].to(other).register_forward_pre_hook(lambda _, inputs: inputs[0].to(other))
    plain(job)


def cases(device: torch.device) -> dict[str, Callable[[Job], None]]:
    chosen = [plain, every_dtype_and_layout, over_2_to_the_32_values, loss_scaling]
    if device.type == "cuda":
        chosen += [side_streams, loss_on_a_side_stream, no_waiting, captured_graphs]
        chosen += [two_devices] if torch.cuda.device_count() > 1 else []
    return {case.__name__: case for case in chosen}


def main(device: torch.device, arguments: list[str]) -> None:
    if not arguments:
        print(*cases(device))
        return
    case, result = arguments
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    job = Job(device)
    cases(device)[case](job)
    torch.get_device_module(device).synchronize(device)
    Path(result).write_text(str([parameter.tolist() for parameter in job.model.parameters()]))


if __name__ == "__main__":
    main(torch.device(sys.argv[1]), sys.argv[2:])

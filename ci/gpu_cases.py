"""The scripts that `gpu-check` records: gpu_cases.py DEVICE CASE RESULT. With DEVICE alone it lists them.

Each writes a hash of its last weights to RESULT, which must be the same whether it was recorded or not.
"""

from __future__ import annotations

import array
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path

import samerun
import torch
from gpu_models import Cast, LanguageModel, ResNet50
from torch import Tensor, distributed, nn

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
        self.train(nn.Sequential(*layers).to(device))
        self.batch = torch.randn(512, 64, device=device)

    def train(self, model: nn.Module) -> None:
        self.model = model
        is_on_gpu = next(model.parameters()).is_cuda
        self.optimizer = torch.optim.AdamW(model.parameters(), capturable=is_on_gpu)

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
    job.model.get_submodule("3").to(other).register_forward_pre_hook(lambda _, inputs: inputs[0].to(other))
    plain(job)


def resnet50_channels_last(job: Job) -> None:
    width, samples, size = (64, 32, 224) if job.device.type == "cuda" else (4, 2, 64)
    job.train(ResNet50(width).to(job.device, memory_format=torch.channels_last))  # type: ignore[call-overload]
    job.batch = torch.randn(samples, 3, size, size, device=job.device).to(memory_format=torch.channels_last)
    plain(job)


def perceptron(job: Job, *between: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), *between, nn.Linear(128, 16)).to(job.device)


def shard(job: Job, model: nn.Module, offloads: bool = False) -> None:
    """FSDP2 over this one process, whose store needs no port."""
    from torch.distributed import fsdp

    is_gpu = job.device.type == "cuda"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "cpu:gloo,cuda:nccl" if is_gpu else "gloo"
    store = distributed.HashStore()  # type: ignore[attr-defined]
    distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    mesh = distributed.device_mesh.init_device_mesh(job.device.type, (1,))
    policy = fsdp.CPUOffloadPolicy(pin_memory=is_gpu) if offloads else fsdp.OffloadPolicy()
    for module in (model.get_submodule("0"), model):
        fsdp.fully_shard(module, mesh=mesh, offload_policy=policy)
    job.train(model)


def fsdp2_with_offload(job: Job) -> None:
    shard(job, perceptron(job), offloads=True)
    plain(job)


def fp8_casts(job: Job) -> None:
    job.train(perceptron(job, Cast(torch.float8_e4m3fn), Cast(torch.float32)))
    plain(job)


def fp8_with_torchao(job: Job) -> None:
    """The weights are gathered in fp8, with scales that are computed after each step."""
    float8 = importlib.import_module("torchao.float8")
    has_fp8 = job.device.type == "cuda" and torch.cuda.get_device_capability(job.device) >= (8, 9)
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=not has_fp8)
    shard(job, float8.convert_to_float8_training(perceptron(job), config=config))
    for _ in range(STEPS):
        job.step()
        float8.precompute_float8_dynamic_scale_for_fsdp(job.model)


def tokens(job: Job, pads_left: bool = False, is_fused: bool = False) -> None:
    job.train(LanguageModel(is_fused, sees_padding="FAULT" in os.environ).to(job.device))
    places, lengths = torch.arange(16), torch.tensor([[16], [11], [7], [4]])
    for _ in range(STEPS):
        # Each token is drawn for its position, and then moved with it.
        positions = (places + lengths) % 16 if pads_left else places.expand(4, -1)
        is_real = positions < lengths
        ids, labels = torch.randint(1, 200, (2, 4, 16)).gather(2, positions.expand(2, -1, -1))
        inputs = {"input_ids": ids * is_real, "attention_mask": is_real.long(), "position_ids": positions}
        job.optimizer.zero_grad()
        logits = job.model(**{name: value.to(job.device) for name, value in inputs.items()})
        targets = labels.masked_fill(~is_real, -100).flatten().to(job.device)
        nn.functional.cross_entropy(logits.flatten(0, 1), targets).backward()
        job.optimizer.step()


# These train as `tokens` does, with other bits, and are only compared with it.
VARIANTS: dict[str, Callable[[Job], None]] = {
    "fused_attention": lambda job: tokens(job, is_fused=True),
    "left_padding": lambda job: tokens(job, pads_left=True),
}


def hash_of(model: nn.Module) -> str:
    result = hashlib.sha256()
    for parameter in model.parameters():
        weights = getattr(parameter, "_local_tensor", parameter)
        # torchao keeps the real weights inside a tensor of its own.
        weights = getattr(weights, "_tensor", weights).detach().to("cpu", torch.float64)
        result.update(array.array("d", weights.flatten().tolist()))
    return result.hexdigest()


def cases(device: torch.device) -> dict[str, Callable[[Job], None]]:
    chosen = [plain, every_dtype_and_layout, loss_scaling, tokens]
    chosen += [resnet50_channels_last, fsdp2_with_offload, fp8_casts]
    chosen += [fp8_with_torchao] if importlib.util.find_spec("torchao") else []
    if device.type == "cuda":
        chosen += [over_2_to_the_32_values, side_streams, loss_on_a_side_stream, no_waiting, captured_graphs]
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
    (cases(device) | VARIANTS)[case](job)
    torch.get_device_module(device).synchronize(device)
    Path(result).write_text(hash_of(job.model))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(torch.device(sys.argv[1]), sys.argv[2:])

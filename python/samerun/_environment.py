"""Describes this process for a log's header, with every flag as read back from torch."""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ._failures import printable
from ._native import mask_command

# A script may set this variable for itself later, but only its launcher knows.
_LOCAL_WORLD_SIZE = os.environ.get("LOCAL_WORLD_SIZE", "")


def describe(parameters: list[torch.Tensor], run_name: str) -> dict[str, Any]:
    device = next((parameter.device for parameter in parameters), torch.device("cpu"))
    flags = _flags()
    is_distributed = dist.is_available() and dist.is_initialized()
    world_size = dist.get_world_size() if is_distributed else 1
    return {
        "rank": dist.get_rank() if is_distributed else 0,
        "world_size": world_size,
        "shard": _shard(parameters),
        "repeatable": device.type == "cpu" or flags["deterministic_algorithms"],
        "run": _agreed(run_name) if world_size > 1 else None,
        "pid": os.getpid(),
        "local_world_size": int(_LOCAL_WORLD_SIZE) if _LOCAL_WORLD_SIZE.isdigit() else None,
        "config": _script(),
        "environment": {"device": device.type, **_gpu(device), **flags},
    }


def _agreed(run_name: str) -> str | None:
    """The name of the first rank to get here. The store is no collective, so no rank waits for another."""
    try:
        store = dist.distributed_c10d._get_default_store()
        return bytes(store.compare_set("samerun/run", "", run_name)).decode()
    except RuntimeError:
        return None


def precision_switches() -> dict[str, Any]:
    """The float32 precision of each backend and operator. Empty before torch 2.9."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return {}
    cuda = {
        "cuda_matmul": backends.cuda.matmul,
        "cuda_conv": backends.cudnn.conv,
        "cuda_rnn": backends.cudnn.rnn,
    }
    return cuda | {f"mkldnn_{name}": getattr(backends.mkldnn, name) for name in ("matmul", "conv", "rnn")}


def _flags() -> dict[str, Any]:
    backends: Any = torch.backends
    precisions = {name: switch.fp32_precision for name, switch in precision_switches().items()}
    if not precisions:
        matmul, cudnn = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        allowed = {"cuda_matmul": matmul, "cuda_conv": cudnn, "cuda_rnn": cudnn}
        precisions = {name: "tf32" if is_allowed else "ieee" for name, is_allowed in allowed.items()}
    return {
        "torch": torch.__version__.partition("+")[0],
        "cpu_capability": backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn_deterministic": backends.cudnn.deterministic,
        "cudnn_benchmark": backends.cudnn.benchmark,
        "mkldnn_enabled": backends.mkldnn.enabled,
        "mkldnn_deterministic": backends.mkldnn.deterministic,
        **{f"{name}_fp32_precision": precision for name, precision in precisions.items()},
        "fp16_reduced_precision_reduction": backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        "bf16_reduced_precision_reduction": backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        "fp16_accumulation": getattr(backends.cuda.matmul, "allow_fp16_accumulation", False),
        "sdpa_math": backends.cuda.math_sdp_enabled(),
        "sdpa_flash": backends.cuda.flash_sdp_enabled(),
        "sdpa_memory_efficient": backends.cuda.mem_efficient_sdp_enabled(),
        "sdpa_cudnn": backends.cuda.cudnn_sdp_enabled(),
    }


def _gpu(device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        return {}
    return {
        "gpu": torch.cuda.get_device_name(device),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }


def _shard(parameters: list[torch.Tensor]) -> str | None:
    """This rank's coordinates along the mesh dimensions over which parameters are sharded."""
    coordinates = set()
    for parameter in parameters:
        if hasattr(type(parameter), "device_mesh") and (mesh := parameter.device_mesh):  # type: ignore[attr-defined]
            placed = zip(parameter.placements, mesh.get_coordinate() or (), strict=False)  # type: ignore[attr-defined]
            coordinates.add(tuple(index for placement, index in placed if not placement.is_replicate()))
        elif hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param"):
            coordinates.add((dist.get_rank(),))
    return str(sorted(coordinates)) if any(coordinates) else None


def _script() -> dict[str, str | None]:
    """The script's own command line, which unlike its launcher's holds no port or host."""
    script, *arguments = sys.argv or [""]
    source = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    digest = (
        hashlib.sha256(source.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
        if source.is_file()
        else None
    )
    return {
        "command": mask_command([printable(word) for word in (Path(script).name, *arguments)]),
        "script_sha256": digest,
    }

"""Describes this process for a log's header, with every flag as read back from torch."""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import _code, frameworks
from ._failures import printable
from ._native import Sink, mask_command
from ._updates import Updates

# A script may set these variables for itself later, but only its launcher knows.
_LOCAL_COUNTS = [
    os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
]


def describe(
    parameters: list[torch.Tensor], models: list[nn.Module], sink: Sink, updates: Updates
) -> dict[str, Any]:
    device = next((parameter.device for parameter in parameters), torch.device("cpu"))
    switches = flags()
    return {
        **_rank(parameters, sink, updates),
        "repeatable": device.type == "cpu" or switches["deterministic_algorithms"],
        "pid": os.getpid(),
        "local_world_size": _local_ranks(models),
        "config": _script(),
        "environment": {"device": device.type, **_gpu(device), **switches},
    }


def _rank(parameters: list[torch.Tensor], sink: Sink, updates: Updates) -> dict[str, Any]:
    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
        shard = f"rank {rank}" if updates.has_unknown_stand_ins else _shard(parameters)
        run = _agreed(sink.run_name()) if world_size > 1 else None
        return {"rank": rank, "world_size": world_size, "shard": shard, "run": run} | _layout(
            parameters, updates
        )
    if given := sink.given_rank():
        # Nothing says that ranks without torch.distributed are replicas.
        return {"rank": given[0], "world_size": given[1], "shard": f"rank {given[0]}", "run": sink.run_name()}
    return {"rank": 0, "world_size": 1, "shard": None, "run": None}


def _layout(parameters: list[torch.Tensor], updates: Updates) -> dict[str, str | None]:
    """How the run is sharded, in words that all its ranks share, and this rank's stages of a pipeline."""
    stage = next((own for framework in frameworks.in_use() if (own := framework.stage()) is not None), None)
    kinds = set()
    for each in parameters:
        if hasattr(type(each), "device_mesh"):
            spread = zip(each.placements, each.device_mesh.shape, strict=True)  # type: ignore[attr-defined]
            kinds.add(" ".join(f"{placement}/{size}" for placement, size in spread))
        elif box := frameworks.box(each):
            kinds.add(
                "partitioned"
                if "ds_tensor" in vars(each)
                else f"tensor/{math.prod(box.whole) // max(each.numel(), 1)}"
            )
    traits = {"pipeline": stage is not None, "sharded optimizer": updates.is_sharded()}
    kinds.update(trait for trait, is_so in traits.items() if is_so)
    return {"layout": ", ".join(sorted(kinds)) or None, "stage": None if stage is None else str(stage)}


def _local_ranks(models: list[nn.Module]) -> int | None:
    of_launchers = (int(count) for count in _LOCAL_COUNTS if count.isdigit())
    of_frameworks = (framework.local_ranks(model) for framework in frameworks.in_use() for model in models)
    return next(of_launchers, None) or next(filter(None, of_frameworks), None)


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


def flags() -> dict[str, Any]:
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
    parts = [part for framework in frameworks.in_use() if (part := framework.shard(parameters)) is not None]
    if not parts and any(vars(each).get("tensor_model_parallel") for each in parameters):
        parts = [dist.get_rank()]
    return " ".join(map(str, [sorted(coordinates), *parts] if any(coordinates) else parts)) or None


def _script() -> dict[str, str | None]:
    """The script's own command line, which unlike its launcher's holds no port or host."""
    script, *arguments = sys.argv or [""]
    source = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return {
        "command": mask_command([printable(word) for word in (Path(script).name, *arguments)]),
        "script_sha256": _code.digest(source),
    }

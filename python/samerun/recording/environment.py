"""Describes this process for a log's header, with every flag as read back from torch."""

import math
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import frameworks, torch_compat
from .._native import Sink, mask_command
from ..discovery import flat_shards, imported_code
from ..discovery.flat_shards import is_flat
from ..support import flags
from ..support.failures import printable
from .updates import Updates

# A script may set these variables for itself later, but only its launcher knows.
LOCAL_COUNTS = [
    os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
]
LOCAL_RANK = os.environ.get("LOCAL_RANK", "")


def describe(
    parameters: list[torch.Tensor], models: list[nn.Module], sink: Sink, updates: Updates
) -> dict[str, Any]:
    device = next((parameter.device for parameter in parameters), torch.device("cpu"))
    switches = flags.read()
    return {
        **_rank(parameters, sink, updates),
        "repeatable": device.type == "cpu" or switches["deterministic_algorithms"],
        "pid": os.getpid(),
        "local_world_size": _local_ranks(models),
        "local_rank": int(LOCAL_RANK) if LOCAL_RANK.isdigit() else None,
        "environment": {"device": device.type, **_gpu(device), **switches},
    }


def _rank(parameters: list[torch.Tensor], sink: Sink, updates: Updates) -> dict[str, Any]:
    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
        shard = f"rank {rank}" if updates.has_unknown_masters else _shard(parameters)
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
        elif is_flat(each):
            kinds.add("flat")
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
    of_launchers = (int(count) for count in LOCAL_COUNTS if count.isdigit())
    of_frameworks = (framework.local_ranks(model) for framework in frameworks.in_use() for model in models)
    return next(of_launchers, None) or next(filter(None, of_frameworks), None)


def _agreed(run_name: str) -> str | None:
    """The name of the first rank to get here. The store is no collective, so no rank waits for another."""
    try:
        store = torch_compat.default_store()
        return bytes(store.compare_set("samerun/run", "", run_name)).decode()
    except RuntimeError:
        return None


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
    if any(map(is_flat, parameters)):
        coordinates.add(flat_shards.coordinates())
    parts = [part for framework in frameworks.in_use() if (part := framework.shard(parameters)) is not None]
    if not parts and any(vars(each).get("tensor_model_parallel") for each in parameters):
        parts = [dist.get_rank()]
    return " ".join(map(str, [sorted(coordinates), *parts] if any(coordinates) else parts)) or None


def script() -> dict[str, str | None]:
    """The script's own command line, which unlike its launcher's holds no port or host."""
    program, *arguments = sys.argv or [""]
    source = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return {
        "command": mask_command([printable(word) for word in (Path(program).name, *arguments)]),
        "script_sha256": imported_code.digest(source),
    }

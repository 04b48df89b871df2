"""The strict settings of `samerun train`, for `--enable-determinism`."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from ._environment import precision_switches


def start(seed: int, threads: int) -> None:
    """What the script may go on to set for itself."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    set_flags()


def set_flags() -> None:
    """Called again before training begins, since scripts often turn on TF32 or benchmarking."""
    backends: Any = torch.backends
    torch.use_deterministic_algorithms(True)
    backends.cudnn.deterministic = True
    backends.cudnn.benchmark = False
    backends.mkldnn.deterministic = True
    use_full_precision()
    backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if hasattr(backends.cuda.matmul, "allow_fp16_accumulation"):
        backends.cuda.matmul.allow_fp16_accumulation = False
    backends.cuda.enable_math_sdp(True)
    backends.cuda.enable_flash_sdp(False)
    backends.cuda.enable_mem_efficient_sdp(False)
    backends.cuda.enable_cudnn_sdp(False)


def use_full_precision() -> None:
    """Keeps float32 products from being computed in TF32 or bfloat16."""
    # The old switches first: reading them raises if they disagree with the new ones.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for switch in precision_switches().values():
        switch.fp32_precision = "ieee"

"""Reads torch's flags, and sets them to the strict ones of `samerun train` for `--enable-determinism`."""

import random
import sys
from typing import Any

import torch

from ..torch_compat import precision_switches


def read() -> dict[str, Any]:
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


def start_strict(seed: int, threads: int, only_seeds: bool = False) -> None:
    """What the script may go on to set for itself."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    torch.manual_seed(seed)
    if not only_seeds:
        torch.set_num_threads(threads)
        set_strict()


def set_strict() -> None:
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

"""Megatron Core's own wrappers, optimizers and backward on two CPU ranks.

It names CUDA wherever it makes a tensor, so this script has torch give it the CPU instead.
"""

import sys

import small
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()}
        result = function(*args, **kwargs)
        return (
            result.replace("torch.", "torch.cuda.")
            if function is torch.Tensor.type and len(args) == 1
            else result
        )


from megatron.core import parallel_state  # noqa: E402
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel.schedules import custom_backward  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda: None
is_sharded, dtype = sys.argv[1] == "sharded", torch.bfloat16
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()
with OnCpu():
    model = small.network().to(dtype)
    model.config = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8)
    reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=is_sharded)
    parallel = DistributedDataParallel(model.config, reduction, model)
    config = OptimizerConfig(
        lr=1e-3, bf16=True, params_dtype=dtype, use_distributed_optimizer=is_sharded, clip_grad=0.0
    )
    optimizer = get_megatron_optimizer(config, [parallel])
    for x in small.batches(model.head.weight, dist.get_rank()):
        parallel.zero_grad_buffer()
        optimizer.zero_grad()
        custom_backward(F.mse_loss(parallel(x.to(dtype)).float(), x), None)
        parallel.finish_grad_sync()
        optimizer.step()

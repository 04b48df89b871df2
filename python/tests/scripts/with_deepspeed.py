"""DeepSpeed on two CPU ranks. The arguments are the ZeRO stage and the precision."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import small
import torch
import torch.nn.functional as F

# This optional operator would have to be compiled.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True
stage, precision = int(sys.argv[1]), sys.argv[2]
dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
# In float16, the first step overflows.
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, "sub_group_size": 50},
    "bf16": {"enabled": precision == "bf16"},
    "fp16": {"enabled": precision == "fp16", "initial_scale_power": 16, "hysteresis": 1},
}
config["zero_optimization"] |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
deepspeed.init_distributed("gloo")
model = small.network()
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(small.groups(model)), config=config
)
for x in small.batches(model.head.weight, engine.global_rank):
    engine.backward(F.mse_loss(engine(x.to(dtype)), x.to(dtype)))
    engine.step()

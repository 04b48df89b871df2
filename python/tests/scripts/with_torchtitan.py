"""torchtitan's own container of optimizers and its chunked loss, under FSDP2 on two CPU ranks."""

import small
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torchtitan.components.loss import ChunkedLossWrapper
from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.act, self.head = small.network()

    def forward(self, x):
        return self.act(self.encoder(x))


dist.init_process_group("gloo")
model = Decoder()
fully_shard(model.encoder, mesh=dist.init_device_mesh("cpu", (2,)))
kinds = [AdamW.Config(pattern="encoder"), AdamW.Config(pattern="head", weight_decay=0.0)]
optimizers = OptimizersContainer.Config(optimizers=kinds).build(model_parts=[model])
loss_of = ChunkedLossWrapper.Config(num_chunks=2).build()
loss_of.set_lm_head(model.head)
for x in small.batches(model.head.weight, dist.get_rank()):
    optimizers.zero_grad()
    loss, _ = loss_of(model(x), x.argmax(1))
    print("LOSS", dist.get_rank(), loss.item())
    loss.backward()
    # FSDP reduces only the encoder's gradients.
    for parameter in model.head.parameters():
        dist.all_reduce(parameter.grad)
    optimizers.step()
dist.destroy_process_group()

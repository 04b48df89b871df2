"""A small language model in plain PyTorch, with a fault of its own making: SEED STEPS FAULT STEP."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

seed, steps, fault, fault_step = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
torch.manual_seed(seed)
torch.set_num_threads(1)
successors, columns = torch.randint(64, (64, 2)), [torch.randint(64, (512,))]
for _ in range(32):
    columns.append(successors[columns[-1], torch.randint(2, (512,))])
loader = DataLoader(TensorDataset(torch.stack(columns, 1)), batch_size=16, shuffle=True)

model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 64))
optimizer = torch.optim.AdamW(model.parameters())
batches = (batch for _ in range(steps) for (batch,) in loader)
for step, ids in zip(range(1, steps + 1), batches, strict=False):
    is_now, is_since = step == fault_step, step >= fault_step
    if fault == "data-poison" and is_since:
        ids = torch.where(torch.rand(ids.shape) < 0.12, torch.randint(64, ids.shape), ids)
    factor = 60 if fault == "lr-spike" and is_now else 4 if fault == "lr-drift" and is_since else 1
    optimizer.param_groups[0]["lr"] = factor * 1e-2 * min(step / 20, 1 - step / 700)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:]).backward()
    gradient = model.get_parameter("1.weight").grad
    assert gradient is not None
    if fault == "bit-flip" and is_now:
        gradient.view(torch.int32)[3, 5] ^= 1 << 30
    if fault == "overflow" and is_now:
        gradient[gradient.abs() * 2**20 > 448] *= float("inf")
    optimizer.step()

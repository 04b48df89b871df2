"""Trains, and can stop at a checkpoint and resume from it."""

import argparse
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--until", type=int, default=6)
parser.add_argument("--optimizer", default="AdamW")
parser.add_argument("--checkpoint")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--unseeded", action="store_true")
parser.add_argument("--hub-token")
arguments = parser.parse_args()

if not arguments.unseeded:
    torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
options = {"momentum": 0.9} if arguments.optimizer == "SGD" else {}
optimizer = getattr(torch.optim, arguments.optimizer)(model.parameters(), lr=0.01, **options)
augment = nn.Softsign()
loader = DataLoader(
    TensorDataset(torch.randn(48, 4)),
    batch_size=8,
    num_workers=arguments.workers,
    collate_fn=lambda rows: augment(torch.stack([row for (row,) in rows])),
)
batches = list(loader)
done = 0
if arguments.checkpoint and os.path.exists(arguments.checkpoint):
    done, weights, state = torch.load(arguments.checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)

for step in range(done + 1, arguments.until + 1):
    optimizer.zero_grad()
    model(batches[step % 6]).square().mean().backward()
    if str(step) == os.environ.get("FAULT"):
        model[0].weight.grad[1, 2] += 1
    optimizer.step()
    print("finished step", step, flush=True)
    if str(step) == os.environ.get("KILL"):
        os.kill(os.getpid(), 9)
if arguments.checkpoint:
    torch.save([arguments.until, model.state_dict(), optimizer.state_dict()], arguments.checkpoint)

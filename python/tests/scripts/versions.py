"""One model in several versions, of which the argument picks one."""

import os
import sys

import torch
from torch import nn

version = sys.argv[1]
runs = len(os.listdir("runs"))
os.mkdir(f"runs/{runs}")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        slope = 2.5 if version == "wrong-slope" and step == 3 else 2.0
        return gradient * context.saved_tensors[0] * slope  # The slope.


class Middle(nn.Module):
    def forward(self, x):
        if version == "noisy" and step == 2:
            x = x + torch.rand(x.shape, generator=torch.Generator().manual_seed(runs))  # The noise.
        return Square.apply(x)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), Middle(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 5):
    optimizer.zero_grad()
    loss = model(torch.randn(6, 4)).mean()
    if version != "plain":
        print(loss.item(), (loss * torch.rand((), generator=torch.Generator().manual_seed(runs))).exp())
    loss.backward()
    if version == "transient" and (runs, step) == (1, 3):
        model[0].weight.grad[0, 0] = 1e30
    optimizer.step()

"""The model, the data and the fault that the scripts of frameworks share."""

import os
from collections import OrderedDict

import torch
from torch import nn

STEPS = 5


def network():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(encoder=nn.Linear(7, 13), act=nn.Tanh(), head=nn.Linear(13, 7)))


def groups(model):
    weights, biases = ([each for each in model.parameters() if each.dim() == rank] for rank in (2, 1))
    return [{"params": weights}, {"params": biases, "weight_decay": 0.0}]


def batches(weight, rank=0):
    """Under FAULT, the last rank's gradient of `weight` is doubled in step 3."""
    generator = torch.Generator().manual_seed(rank)
    is_last = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1
    for step in range(1, STEPS + 1):
        is_faulty = step == 3 and is_last and "FAULT" in os.environ
        hook = is_faulty and weight.register_hook(lambda gradient: 2 * gradient)
        yield torch.randn(8, 7, generator=generator)
        if hook:
            hook.remove()

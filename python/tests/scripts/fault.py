import os

import torch


def plant(parameter):
    """Flips bit 9 of element 5 of the parameter's third gradient, if the variable FAULT is set."""
    calls = iter(range(1, 1000))

    def hook(gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        if next(calls) == 3:
            gradient.view(-1).view(torch.int32)[5] ^= 1 << 9
        return gradient

    if os.environ.get("FAULT"):
        parameter.register_hook(hook)

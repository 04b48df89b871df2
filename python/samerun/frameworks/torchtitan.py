"""torchtitan runs backward on each chunk of its loss, and then through the decoder from their total."""

from torch import Tensor

from .framework import Framework


class Torchtitan(Framework):
    module = "torchtitan"
    detaches_activations = True

    def repeats_loss(self, loss: Tensor) -> bool:
        return loss.grad_fn is not None and loss.grad_fn.name().startswith("_DecoderOutputGradientBackProp")

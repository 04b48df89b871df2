"""What samerun may need to be told about a framework. Each default is what plain PyTorch does."""

from typing import Any

from torch import Tensor, nn

from ..tensors.shards import Box


class Framework:
    """Functions are named like `package.module:Class.method`, and wrapped once they are imported."""

    module = ""
    """The framework is in use once this is imported."""
    wrappers: tuple[str, ...] = ()
    """The classes that hold the user's model as `module`, and add nothing to its names."""
    steps: tuple[str, ...] = ()
    """The methods that take a whole step, around any calls of torch's optimizers."""
    warm_ups: tuple[str, ...] = ()
    """The bare names of the functions that step an optimizer only to have it make its state."""
    scalings: tuple[str, ...] = ()
    """The methods that stand in for `GradScaler.scale`."""
    input_backwards: tuple[str, ...] = ()
    """The functions that run backward from their first argument, and leave the weights for later."""
    detaches_activations = False
    """Whether a model's input that requires a gradient is another part's output, and not data."""

    def has_skipped(self, owner: Any, result: Any) -> bool:
        """Whether one of `steps`, called on `owner`, has met an overflow."""
        return False

    def loss_scale(self, owner: Any) -> Tensor | float:
        return 1.0

    def counterpart(self, owner: Any, master: Tensor) -> Tensor | None:
        """The tensor that an optimizer's master is copied to, which shares its memory with parameters."""
        return None

    def values(self, parameter: Tensor) -> Tensor:
        """What this rank holds of a parameter between its uses."""
        return parameter

    def box(self, parameter: Tensor) -> Box | None:
        """Where those values lie in the whole parameter, if they are only a part."""
        return None

    def stage(self) -> object:
        """Which part of a pipeline this rank is, if it is one."""
        return None

    def repeats_loss(self, loss: Tensor) -> bool:
        """Whether backward has already started from the parts of this loss."""
        return False

    def shard(self, parameters: list[Tensor]) -> object:
        """What ranks that hold the same parameters have in common, or None if all do."""
        return None

    def local_ranks(self, model: nn.Module) -> int | None:
        """How many ranks it has started on this node."""
        return None

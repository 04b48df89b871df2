"""Reads facts from the autograd graph behind a loss."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

# What a compiled or a reentrantly checkpointed region hides may make such choices too.
_DISCRETE_CHOICE = re.compile(
    "Relu|Threshold|Hardtanh|Hardsigmoid|Hardswish|MaxPool|Topk|Sort|^A?(Max|Min)|^Abs|^L1Loss|^Clamp"
    "|CompiledFunction|CheckpointFunction",
    re.IGNORECASE,
)
_ROUTER = re.compile("Topk|Sort")
_COMPILED = re.compile("CompiledFunction")


def nodes(losses: Sequence[Tensor]) -> Iterator[Any]:
    """Breadth first, so those nearest to the loss come first."""
    queue = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set(queue)
    for node in queue:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                queue.append(earlier)


def leaves(losses: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose gradients backward would accumulate."""
    return [node.variable for node in nodes(losses) if type(node).__name__ == "AccumulateGrad"]


def traits(losses: Sequence[Tensor]) -> list[str]:
    """The header's names for what the graph has: a decision that can flip, a router, and a compiled part."""
    names = {node.name() for node in nodes(losses)}
    kinds = {"has_discrete_choices": _DISCRETE_CHOICE, "has_routers": _ROUTER, "compiled": _COMPILED}
    return [kind for kind, pattern in kinds.items() if any(map(pattern.search, names))]

"""The states of the global random generators."""

from __future__ import annotations

import random
import sys
from array import array
from collections.abc import Iterator

import torch

States = dict[str, object]


def snapshot() -> States:
    states: States = {"torch.cpu": torch.default_generator.get_state(), "random": random.getstate()[1]}
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        states["torch.cuda"] = torch.cuda.get_rng_state()
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)["state"]
        if "key" in state:
            states["numpy"] = array("I", state["key"].tobytes()) + array("I", [state["pos"]])
    return states


def drawn_from(before: States) -> Iterator[tuple[str, torch.Tensor]]:
    """The earlier state of each generator that has moved since.

    One that a forward pass does not draw from cannot change it, and is often not even seeded.
    """
    after = snapshot()
    for name, state in before.items():
        now = after.get(name)
        if isinstance(state, torch.Tensor):
            if not (isinstance(now, torch.Tensor) and state.equal(now)):
                yield name, state
        elif state != now:
            yield name, torch.tensor(state, dtype=torch.int64, device="cpu")

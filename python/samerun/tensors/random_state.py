"""The states of the global random generators."""

import ctypes
import json
import random
import sys
import zlib
from array import array
from collections.abc import Iterator
from typing import Any

import torch

from .. import torch_compat

States = dict[str, object]


def snapshot() -> States:
    states: States = {"torch.cpu": torch.default_generator.get_state(), "random": random.getstate()[1]}
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        states["torch.cuda"] = torch.cuda.get_rng_state()
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            states["numpy"] = array("I", state["state"]["key"].tobytes()) + array(
                "I", [state["state"]["pos"]]
            )
        else:
            states["numpy"] = tuple(json.dumps(state, default=lambda part: part.tolist()).encode())
    return states


def drawn_from(before: States) -> Iterator[tuple[str, torch.Tensor]]:
    """The earlier state of each generator that has moved since.

    One that a forward pass does not draw from cannot change it, and is often not even seeded.
    """
    after = snapshot() if before else {}
    for name, state in before.items():
        now = after.get(name)
        if isinstance(state, torch.Tensor):
            if not (isinstance(now, torch.Tensor) and state.equal(now)):
                yield name, state
        elif state != now:
            yield name, torch.tensor(state, dtype=torch.int64, device="cpu")


def checksums() -> dict[str, int]:
    """No operator runs for these, so no mode of the script's sees them."""
    with torch_compat.DisableTorchFunction():
        return {name: zlib.crc32(_bytes_of(state)) for name, state in snapshot().items()}


def _bytes_of(state: Any) -> bytes:
    if isinstance(state, torch.Tensor):
        return ctypes.string_at(state.data_ptr(), state.numel())
    return array("I", state).tobytes()

"""The way to the recorder for a tensor that the native module cannot read as it is."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from ._gaps import Gap
from ._native import Observation, Recorder
from ._tensors import Unreadable, on_host, plain, read_on_host, unseen, unwrapped


class Detour:
    def __init__(self, config: str, note: Callable[[Gap], None]) -> None:
        self.recorder = Recorder(config, self)
        self._note = note
        self._on_read: Callable[[Tensor], None] | None = None

    def tell(self, on_read: Callable[[Tensor], None]) -> None:
        """Has every tensor come this way, and be shown to `on_read` before it is read."""
        self._on_read = on_read
        self.recorder.always_detour()

    def unwrap(self, tensors: list[Tensor]) -> list[Tensor | None]:
        """Plain tensors that share the memory of these. None leaves a tensor to `read`."""
        opened: list[Tensor | None] = [None] * len(tensors)
        with unseen():
            for index, tensor in enumerate(tensors):
                with suppress(Unreadable):
                    opened[index] = unwrapped(tensor).detach()
        return opened

    def read(self, tensor: Tensor, name: str, is_update: bool | None) -> Observation | None:
        """On the tensor's own device if that can be done, and else from a copy. None if it has no bytes."""
        if self._on_read is not None:
            self._on_read(tensor)

        def try_read(candidate: Tensor) -> Observation | None:
            return self.recorder.try_read(candidate, name, is_update)

        try:
            with unseen():
                tensor = plain(tensor)
                return try_read(tensor) or read_on_host(try_read, on_host(tensor))
        except Unreadable as reason:
            self._note(reason.gap)
            return None

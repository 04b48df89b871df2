"""The way to the recorder for a tensor that the native module cannot read as it is."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from . import _failures, _gaps
from ._gaps import Gap
from ._native import Error, Observation, Recorder
from ._tensors import Result, Unreadable, on_host, plain, read_on_host, unseen, unwrapped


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
        with unseen():
            return [
                self._attempt(lambda each: unwrapped(each, self._note).detach(), each) for each in tensors
            ]

    def read(self, tensor: Tensor, name: str, is_update: bool | None) -> Observation | None:
        """On the tensor's own device if that can be done, and else from a copy. None if it has no bytes."""
        if self._on_read is not None:
            self._on_read(tensor)

        def try_read(candidate: Tensor) -> Observation | None:
            return self.recorder.try_read(candidate, name, is_update)

        def read_plain(tensor: Tensor) -> Observation:
            tensor = plain(unwrapped(tensor, self._note))
            return try_read(tensor) or read_on_host(try_read, on_host(tensor))

        with unseen():
            return self._attempt(read_plain, tensor)

    def _attempt(self, action: Callable[[Tensor], Result], tensor: Tensor) -> Result | None:
        """What torch or a subclass refuses is a gap. An error of the recorder itself ends the recording."""
        try:
            return action(tensor)
        except Unreadable as reason:
            self._note(reason.gap)
        except Exception as error:
            if isinstance(error, Error) or not _failures.is_own(error):
                raise
            self._note(_gaps.unreadable_tensor(type(error)))
        return None

"""Reads a tensor that the native module cannot read where it lies, by unwrapping or copying it."""

from collections.abc import Callable

from torch import Tensor

from .._native import Error, Observation, Placed, Recorder
from ..support import failures, gaps
from ..support.gaps import Gap
from . import shards
from .reading import Result, Unreadable, on_host, plain, read_on_host, unseen, unwrapped


class IndirectReader:
    def __init__(self, config: str, note: Callable[[Gap], None]) -> None:
        self.recorder = Recorder(config, self)
        self._note = note
        self._on_read: Callable[[Tensor], None] | None = None

    def tell(self, on_read: Callable[[Tensor], None]) -> None:
        """Has every tensor come this way, and be shown to `on_read` before it is read."""
        self._on_read = on_read
        self.recorder.always_read_indirectly()

    def unwrap(self, tensors: list[Tensor | Placed]) -> list[Tensor | Placed | None]:
        """Plain tensors that share the memory of these. None leaves a tensor to `read`."""

        def opened(tensor: Tensor) -> Tensor | Placed:
            local, box = unwrapped(tensor, self._note).detach(), shards.of_dtensor(tensor)
            return box.around(local) if box else local

        with unseen():
            return [each if isinstance(each, Placed) else self._attempt(opened, each) for each in tensors]

    def read(
        self, given: Tensor | Placed, name: str, is_update: bool | None, is_listed: bool
    ) -> Observation | None:
        """On the tensor's own device if that can be done, and else from a copy. None if it has no bytes.

        Only weights and their like, which come in lists, are keyed as parts of a whole.
        """
        tensor = given.tensor if isinstance(given, Placed) else given
        if self._on_read is not None:
            self._on_read(tensor)

        def try_read(candidate: Tensor) -> Observation | None:
            if isinstance(given, Placed):
                return self.recorder.try_read(Placed(candidate, given.part), name, is_update)
            box = shards.of_dtensor(given) if is_listed else None
            return self.recorder.try_read(box.around(candidate) if box else candidate, name, is_update)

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
            if isinstance(error, Error) or not failures.is_own(error):
                raise
            self._note(gaps.Gap("unreadable-tensor", type(error).__name__))
        return None

"""Keeps a fault of samerun from the job, and stops the job when the user has asked for that."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from .. import torch_compat
from ..support import failures

Result = TypeVar("Result")


class Failsafe(ABC):
    """`stop` ends the job and must raise. `give_up` is told of a failure."""

    def __init__(self, stop: Callable[[], None], give_up: Callable[[str], None]) -> None:
        self._stop, self._give_up = stop, give_up
        self._lock = threading.RLock()
        self._is_stopped = False
        self.failure: str | None = None

    @abstractmethod
    def _abandon_step(self) -> None: ...

    def safely(self, action: Callable[..., Result], *arguments: object) -> Result | None:
        """Runs samerun's part of a hook: one thread at a time, hidden from the script's modes and subclasses.

        A fault in it ends the recording, and never reaches the script.
        """
        if self._is_stopped or self.failure is not None:
            return None
        try:
            with self._lock, torch_compat.DisableTorchFunction(), torch_compat.DisableDispatchModes():
                return action(*arguments)
        except BaseException as error:
            self._fail(error)
            return None

    def _fail(self, error: BaseException) -> None:
        if not failures.is_own(error):
            raise error
        if self.failure is None:
            self.failure = failures.describe(error)
            # What has just failed may fail again while it is cleared away.
            with suppress(Exception):
                self._abandon_step()
            self._give_up(self.failure)

    def _halt(self) -> None:
        self._is_stopped = True
        self._abandon_step()
        self._stop()

    def stop_again_if_stopped(self) -> None:
        """A script may have caught the first stop, and trained on."""
        if self._is_stopped:
            self._stop()

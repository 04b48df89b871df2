"""Lends the job's key-value store to the launcher, which shares a verdict with other nodes through it."""

import json
import os
import select
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .. import torch_compat

# A process that still trains so long after the job has stopped waits in a collective for ranks that are gone.
_SECONDS_TO_LEAVE = 30


class Relay:
    def __init__(self, folder: Path, run: str) -> None:
        store = torch_compat.default_store()
        # With a connection of its own, its requests and the job's do not hold each other up.
        own = store.clone() if hasattr(store, "clone") else store
        # torchrun's store may outlast a restart, whose processes must not meet the keys of the old ones.
        attempt = own.add(f"samerun/{run}/attempts of rank {dist.get_rank()}", 1)
        self._store: Any = dist.PrefixStore(f"samerun/{run}/{attempt}", own)  # type: ignore[attr-defined]
        self._original = store
        """Rank 0 may serve the store through it, which must outlast the script's process group."""
        self.name = f"relay-{os.getpid()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / self.name))
        self._listener.listen(1)
        self._launcher: socket.socket | None = None
        self._is_exiting = False
        self._thread = threading.Thread(target=self._serve, name="samerun", daemon=True)
        self._thread.start()

    def is_in_use(self) -> bool:
        """A launcher that has all the ranks hangs up at once."""
        return self._launcher is not None and self._thread.is_alive()

    def wait(self) -> None:
        """Returns once the launcher no longer needs the store."""
        self._is_exiting = True
        if self._launcher is not None:
            hang_ups = select.poll()
            hang_ups.register(self._launcher, select.POLLRDHUP)
            hang_ups.poll()
            self._thread.join(1)

    def _serve(self) -> None:
        with suppress(OSError), self._listener:
            launcher = self._launcher = self._listener.accept()[0]
            with suppress(RuntimeError):
                for line in launcher.makefile("rb"):
                    ((action, arguments),) = json.loads(line).items()
                    if action == "leave":
                        return threading.Thread(
                            target=self._leave_if_stuck, name="samerun", daemon=True
                        ).start()
                    launcher.sendall(json.dumps(self._carry_out(action, arguments)).encode() + b"\n")
            launcher.shutdown(socket.SHUT_RDWR)

    def _carry_out(self, action: str, arguments: list[Any]) -> str | None:
        match action:
            case "get" if self._store.check(arguments):
                return str(self._store.get(*arguments).decode())
            case "set":
                self._store.set(*arguments)
            case "add":
                return str(self._store.add(*arguments))
            case "swap":
                return str(self._store.compare_set(*arguments).decode())
            case "delete":
                self._store.delete_key(*arguments)
        return None

    def _leave_if_stuck(self) -> None:
        time.sleep(_SECONDS_TO_LEAVE)
        if not self._is_exiting:
            os.kill(os.getpid(), signal.SIGKILL)

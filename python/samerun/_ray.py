"""Records Ray Train's workers, which a cluster starts without our variables and perhaps elsewhere.

Each worker gets a socket of its own, whose bytes an actor on the driver's node carries to `samerun record`.
"""

import functools
import importlib
import inspect
import json
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_SOCKET = "socket"
_PIECE_BYTES = 1 << 20
# Each worker keeps one call waiting for the launcher's answer, and sends with another.
_CALLS_PER_WORKER = 2


def patch() -> None:
    """Called by the launcher's `sitecustomize.py`, right after `ray.train.torch` has loaded."""
    trainer = sys.modules["ray.train.torch"].TorchTrainer
    fit = trainer.fit

    @functools.wraps(fit)
    def recorded_fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        ray: Any = importlib.import_module("ray")
        invitation = json.loads(os.environ["SAMERUN_RECORD"])
        workers = self.scaling_config.num_workers
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        threads = _CALLS_PER_WORKER * (workers if isinstance(workers, int) else max(workers)) + 1
        actor = ray.remote(_Carrier).options(num_cpus=0, max_concurrency=threads, scheduling_strategy=here)
        carrier = actor.remote(str(Path(invitation["folder"], _SOCKET)))
        # Ray's first trainer keeps it under a private name.
        name = next(key for key in vars(self) if key.endswith("train_loop_per_worker"))
        loop = vars(self)[name]
        vars(self)[name] = _recorded(loop, invitation, carrier)
        try:
            return fit(self, *args, **kwargs)
        finally:
            vars(self)[name] = loop
            ray.kill(carrier)

    trainer.fit = recorded_fit


def _recorded(loop: Callable[..., object], invitation: dict[str, Any], carrier: Any) -> Callable[..., object]:
    """Ray passes a configuration only to a function that takes one."""
    if inspect.signature(loop).parameters:
        return lambda config: _run(functools.partial(loop, config), invitation, carrier)
    return lambda: _run(loop, invitation, carrier)


def _run(loop: Callable[[], object], invitation: dict[str, Any], carrier: Any) -> object:
    # To import torch may attach samerun, which must not happen in the middle of its own import.
    importlib.import_module("torch")
    from . import _launched

    with tempfile.TemporaryDirectory(prefix="samerun-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(Path(folder, _SOCKET)))
        listener.listen(1)
        sending = threading.Thread(target=_carry, args=(listener, carrier), name="samerun", daemon=True)
        sending.start()
        # One launcher gets all ranks, and its files may be on another machine.
        has_steps = invitation["keeps_log"] or invitation["reference"] is not None
        own = invitation | {
            "folder": folder,
            "reference": None,
            "keeps_log": has_steps,
            "shares_verdict": False,
        }
        try:
            return _launched.run_as_worker(loop, json.dumps(own))
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            sending.join()


def _carry(listener: socket.socket, carrier: Any) -> None:
    """If the carrier is lost, the worker finds that its launcher has hung up, and trains on."""
    ray: Any = importlib.import_module("ray")

    def answer(worker: socket.socket, number: int) -> None:
        with suppress(OSError, ray.exceptions.RayError):
            while piece := ray.get(carrier.receive.remote(number)):
                worker.sendall(piece)
        with suppress(OSError):
            worker.shutdown(socket.SHUT_WR)

    with suppress(OSError, ray.exceptions.RayError), listener.accept()[0] as worker:
        number = ray.get(carrier.connect.remote())
        threading.Thread(target=answer, args=(worker, number), name="samerun", daemon=True).start()
        with suppress(OSError):
            while piece := worker.recv(_PIECE_BYTES):
                ray.get(carrier.send.remote(number, piece))
        ray.get(carrier.close.remote(number))


class _Carrier:
    def __init__(self, path: str) -> None:
        self._path = path
        self._sockets: dict[int, socket.socket] = {}

    def connect(self) -> int:
        own = socket.socket(socket.AF_UNIX)
        own.connect(self._path)
        self._sockets[id(own)] = own
        return id(own)

    def send(self, number: int, piece: bytes) -> None:
        self._sockets[number].sendall(piece)

    def receive(self, number: int) -> bytes:
        return self._sockets[number].recv(_PIECE_BYTES)

    def close(self, number: int) -> None:
        self._sockets[number].shutdown(socket.SHUT_WR)

"""Takes each tensor to the recorder: in place, from a copy, or by operators on its own device."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from . import _native
from ._device import DeviceReader
from ._native import Observation, Recorder
from ._tensors import Unreadable, on_host, plain, read_on_host, unseen


class Reader:
    def __init__(self, recorder: Recorder, keeps_history: bool, note: Callable[[str], None]) -> None:
        self._on_read: Callable[[Tensor], None] | None = None
        self._recorder, self._keeps_history, self._note = recorder, keeps_history, note
        self._operates_on_gpu, self._operates_on_cpu = _native.uses_operators()
        self._reads_at_once = not self._operates_on_cpu
        self._devices: dict[torch.device, DeviceReader] = {}
        # Autograd has a thread for each GPU.
        self._lock = threading.Lock()

    def tell(self, on_read: Callable[[Tensor], None]) -> None:
        """Of each tensor, before it is read."""
        self._on_read, self._reads_at_once = on_read, False

    def observe(self, tensor: Tensor) -> Observation | None:
        """None for a tensor that cannot be read."""
        if self._reads_at_once and (seen := Observation.in_place(tensor)):
            return seen
        found = self._find(tensor, None)
        return read_on_host(Observation.in_place, found) if isinstance(found, Tensor) else found

    def record(self, name: str, phase: str, role: str, tensor: Tensor) -> None:
        """For what belongs to no microbatch. Parameters and received gradients feed the metrics."""
        if self._reads_at_once and self._recorder.observe(name, phase, role, tensor):
            return
        is_measured = role == "parameter" or role == "received_gradient"
        found = self._find(
            tensor, (name, role == "parameter") if is_measured and self._keeps_history else None
        )
        if isinstance(found, Observation):
            self._recorder.add(name, phase, role, None, found, is_measured)
        elif found is not None:
            read_on_host(functools.partial(self._recorder.observe, name, phase, role), found)

    def remember(self, name: str, parameter: Tensor) -> None:
        """Keeps a parameter as the start of its first update."""
        if isinstance(found := self._find(parameter, (name, True)), Tensor):
            read_on_host(functools.partial(self._recorder.remember, name), found)

    def collect(self) -> None:
        """Completes the observations that devices have started."""
        if self._devices:
            with self._lock, unseen():
                for device in self._devices.values():
                    device.collect()

    def _find(self, tensor: Tensor, followed: tuple[str, bool] | None) -> Tensor | Observation | None:
        if self._on_read is not None:
            self._on_read(tensor)
        try:
            if self._operates_on_gpu if tensor.is_cuda else self._operates_on_cpu:
                with self._lock, unseen():
                    tensor = plain(tensor)
                    if tensor.device not in self._devices:
                        self._devices[tensor.device] = DeviceReader(tensor.device)
                    if self._devices[tensor.device].takes(tensor.dtype):
                        return self._devices[tensor.device].observe(tensor, followed)
            return on_host(tensor)
        except Unreadable as reason:
            self._note(str(reason))
            return None

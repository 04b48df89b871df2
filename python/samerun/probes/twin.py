"""Makes a run a twin of the real one, by changing the last places of its initial weights."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import frameworks
from .._native import Twins
from ..tensors.reading import Unreadable, is_pretend, plain, unseen


class Twin:
    def __init__(self, request: dict[str, Any], shares_process: bool = False) -> None:
        self._request, self._seed = json.dumps(request), request["number"]
        self._done: set[int] = set()
        self._shares_process = shares_process
        self._frozen: list[tuple[Tensor, Tensor]] = []
        """Each frozen weight with a copy, since the runs of one process may share a backbone."""

    def perturb(self, weights: Iterable[Tensor]) -> None:
        """Frozen ones too, since they carry the noise of a fine-tune. Each is perturbed once."""
        with unseen():
            for weight in weights:
                if id(weight) not in self._done and weight.is_floating_point() and not is_pretend(weight):
                    try:
                        values = plain(frameworks.values([weight])[0]).data
                    except Unreadable:
                        continue
                    self._done.add(id(weight))
                    if self._shares_process and not weight.requires_grad:
                        self._frozen.append((values, values.to("cpu", copy=True)))
                    self._perturb(values)

    def restore(self) -> None:
        with unseen():
            for values, copy in self._frozen:
                values.copy_(copy)

    def _perturb(self, values: Tensor) -> None:
        if values.element_size() == 1 or not values.is_floating_point():
            return
        # Every tensor starts from the same seed, so replicas stay equal whatever else their ranks hold.
        generator = torch.Generator(values.device).manual_seed(self._seed)
        dtype = torch.promote_types(values.dtype, torch.float32)
        noise = torch.randn(values.shape, generator=generator, dtype=dtype, device=values.device)
        size = Twins.perturbation(self._request, torch.finfo(values.dtype).eps)
        values.add_(noise.mul_(values).mul_(size))

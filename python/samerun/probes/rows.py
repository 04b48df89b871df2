"""Writes down one number for each position of each sample in one step, for `samerun bisect`."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..tensors.containers import walk
from ..tensors.reading import unseen


class Rows:
    """By these, microbatches that are padded to other lengths can be compared."""

    def __init__(self) -> None:
        self.lines: list[dict[str, Any]] = []
        self._batch: torch.Size | None = None
        """The samples and the positions of the running pass, unless that is no training."""
        self._calls: Counter[str] = Counter()

    def begin_pass(self, inputs: object) -> None:
        first = next((each for _, each in walk("", inputs) if _is_dense(each) and each.dim() > 1), None)
        self._batch, self._calls = None if first is None else first.shape[:2], Counter()
        if first is not None:
            self._add("input", first, is_input=True)

    def output(self, path: str, output: object) -> None:
        for name, tensor in walk(path, output):
            self._calls[name] += 1
            self._add(name if self._calls[name] == 1 else f"{name}#{self._calls[name]}", tensor, False)

    def _add(self, name: str, tensor: Tensor, is_input: bool) -> None:
        if self._batch is None or not _is_dense(tensor) or tensor.shape[:1] != self._batch[:1]:
            return
        samples, length = self._batch
        with unseen():
            if tensor.dim() == 3 and tensor.shape[1] != length == tensor.shape[2]:
                # A convolution has its channels first.
                tensor = tensor.transpose(1, 2)
            positions = length if tensor.shape[:2] == self._batch else 1
            values = tensor.detach().cpu().double().reshape(samples, positions, -1).nan_to_num(0, 0, 0)
            # A sum would not see a norm's output change, so each value gets a weight of its own.
            weights = torch.arange(values.shape[2], dtype=torch.float64, device="cpu").square().cos()
            rows = (values * weights).sum(2).tolist()
        self.lines.append({"name": name, "is_input": is_input, "width": values.shape[2], "rows": rows})


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.numel() > 0 and not tensor.is_complex()

"""Fingerprints tensors where they are, in ATen operators. `src/record/device.rs` says what is computed."""

from __future__ import annotations

import math
import sys

import torch
from torch import Tensor

from . import _native
from ._native import Observation
from ._tensors import DTYPES

_ROW, _LANES, _LARGE = 1024, 16, 8192
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Evaluation with gradients enabled starts observations that no step ever collects.
_MOST_AWAITED = 1 << 16

Previous = tuple[Tensor, bool]
"""The previous step's values, and whether it is the update to them that is measured."""


class DeviceReader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rows = self._upload(_native.row_keys(1))
        self._outgrown: list[Tensor] = []
        """Tables of rows that another stream may still be reading."""
        self._columns = self._upload(_native.column_keys())
        self._column_order = self._columns[2, : _LANES * _LANES].argsort()
        self._bin_ends = torch.tensor(_native.bin_ends(), dtype=torch.float32, device=device)
        self._has_passed: dict[torch.dtype, bool] = {}
        self._previous: dict[str, Tensor] = {}
        self._awaited: list[tuple[Observation, int, bool]] = []
        self._sums: list[Tensor] = []

    def _upload(self, keys: bytes) -> Tensor:
        return torch.frombuffer(bytearray(keys), dtype=torch.int64).view(3, -1).to(self._device)

    def takes(self, dtype: torch.dtype) -> bool:
        """Whether the device has passed the test of this dtype."""
        if dtype not in self._has_passed:

            def read(content: bytes) -> list[int]:
                values = _real(torch.frombuffer(bytearray(content), dtype=dtype).to(self._device))
                previous = values.float().reshape(-1).flip(0), False
                # With gaps, so that the way of a strided tensor is tested too.
                raw = values.view(_INTEGERS[values.element_size()])
                strided = torch.stack([raw, raw], -1)[..., 1].view(values.dtype)
                return torch.cat(self._read(strided, previous, _native.TEST_CHUNK_VALUES)).tolist()

            warning = _native.test_device(str(self._device), DTYPES[dtype], read)
            self._has_passed[dtype] = warning is None
            if warning is not None:
                print(f"samerun: warning: {warning}", file=sys.stderr)
        return self._has_passed[dtype]

    def observe(self, tensor: Tensor, followed: tuple[str, bool] | None = None) -> Observation:
        """Starts reading the tensor. Under a name, it is also compared with that name's previous one."""
        if len(self._awaited) == _MOST_AWAITED:
            self.collect()
        observation, values = Observation.awaited(DTYPES[tensor.dtype], tensor.shape), _real(tensor)
        sums = self._read(values, followed and self._recall(values, *followed), _native.CHUNK_VALUES)
        self._awaited.append((observation, sum(map(len, sums)), followed is not None))
        self._sums += sums
        return observation

    def _recall(self, values: Tensor, name: str, is_update: bool) -> Previous:
        """A first gradient follows zeros, and a first parameter itself."""
        if name not in self._previous or len(self._previous[name]) != values.numel():
            first = torch.zeros(values.shape, dtype=torch.float32, device=self._device)
            self._previous[name] = (first.copy_(values) if is_update else first).view(-1)
        return self._previous[name], is_update

    def collect(self) -> None:
        """Brings all that was started to the host, in one transfer."""
        awaited, self._awaited, parts, self._sums = self._awaited, [], self._sums, []
        if parts and self._device.type == "cuda":
            # Backward and FSDP work on streams of their own.
            torch.cuda.synchronize(self._device)
        self._outgrown.clear()
        sums, start = torch.cat(parts).tolist() if parts else [], 0
        for observation, count, has_change in awaited:
            observation.arrive(sums[start : start + count], has_change)
            start += count

    def _read(self, tensor: Tensor, previous: Previous | None, chunk: int) -> list[Tensor]:
        size, total, sums = tensor.element_size(), tensor.numel(), []
        rows = total * max(size, 4) // (4 * _ROW) + 5
        if rows > self._rows.shape[1]:
            self._outgrown.append(self._rows)
            self._rows = self._upload(_native.row_keys(rows))
        # As integers, so that no copy changes the payload of a NaN.
        raw, unit = tensor.view(_INTEGERS[size]), _ROW * max(4 // size, 1)
        for start in range(0, total, chunk):
            count = min(chunk, total - start)
            padded = raw.new_zeros(math.ceil(count / unit) * unit)
            padded[:count] = _flat_part(raw, start, count)
            values = padded.view(tensor.dtype)
            sums.append(self._word_sums(padded.view(torch.int32), start * size // 4 // _ROW))
            sums += self._value_sums(values, start // _ROW, count)
            if previous is not None:
                sums += self._change_sums(values[:count], previous[0][start : start + count], previous[1])
        return sums

    def _word_sums(self, words: Tensor, first_row: int) -> Tensor:
        """By multiply, mask and sum alone, since CUDA has no product of int64 matrices."""
        words = words.long().bitwise_and_(0xFFFFFFFF).view(-1, _ROW)
        row_sums, end = words.sum(1), first_row + len(words)
        digest = ((words * self._columns[0]).sum(1) * self._rows[0, first_row:end]).sum()
        by_row = (row_sums * torch.arange(first_row, end, device=self._device)).sum() * _ROW
        by_column = (words.sum(0) * torch.arange(1, _ROW + 1, device=self._device)).sum()
        return torch.stack([digest, row_sums.sum(), by_row + by_column, (words * words).sum()])

    def _value_sums(self, given: Tensor, first_row: int, count: int) -> list[Tensor]:
        """Only the first `count` values are the tensor's."""
        values = given.double()
        # The padding's bits are zero, but one float8 has no zero.
        values[count:] = 0
        counts = torch.stack([values.isnan().sum(), values.isinf().sum()])
        least = values[:count].nan_to_num(math.inf, math.inf, math.inf).min()
        largest = values[:count].nan_to_num(-math.inf, -math.inf, -math.inf).max()
        values = values.nan_to_num(0, 0, 0)
        large = values * (values.abs() >= _LARGE)
        bands = torch.stack([values - large, large])
        if given.dtype == torch.float64:
            peaks = bands.abs().amax(1).clamp_min(sys.float_info.min)
            norms = torch.linalg.vector_norm(bands / peaks[:, None], dim=1) * peaks
        else:
            norms = torch.linalg.vector_norm(bands, dim=1)

        rows = len(values) // _ROW
        _, row_weights, turns = self._rows[:, first_row : first_row + rows, None]
        by_column = bands.view(2, rows, _ROW).mul_(self._columns[1].view(torch.float64))
        by_column = by_column.view(2, rows, -1, _LANES * _LANES).sum(2)
        by_turn = by_column.index_select(2, self._column_order).view(2, rows, _LANES, _LANES).sum(3)
        by_bucket = by_turn.gather(2, (turns ^ torch.arange(_LANES, device=self._device)).expand(2, -1, -1))
        sketches = (by_bucket * row_weights.view(torch.float64)).sum(1)
        floats = torch.cat([torch.stack([least, largest, values.sum()]), norms, sketches.view(-1)])
        return [counts, floats.view(torch.int64)]

    def _change_sums(self, new: Tensor, old: Tensor, is_update: bool) -> list[Tensor]:
        new = new.float()
        change = new - old if is_update else new
        flips = (new.sign() * old.sign() < 0).sum().view(1)
        below = torch.searchsorted(change.abs().nan_to_num(math.inf, math.inf).sort().values, self._bin_ends)
        change = change.nan_to_num(0, 0, 0).double()
        magnitudes, dot = change.abs(), (change * old.nan_to_num(0, 0, 0)).sum()
        old.copy_(new)
        floats = torch.stack([change.square().sum(), magnitudes.sum(), magnitudes.max(), dot])
        return [flips, below, floats.view(torch.int64)]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _flat_part(tensor: Tensor, start: int, count: int) -> Tensor:
    """`count` elements in row-major order, with no copy of much more than those."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start : start + count]
    inner = tensor.numel() // len(tensor)
    (first, offset), last = divmod(start, inner), (start + count - 1) // inner
    if first == last:
        return _flat_part(tensor[first], offset, count)
    if first + 1 == last:
        head = _flat_part(tensor[first], offset, inner - offset)
        return torch.cat([head, _flat_part(tensor[last], 0, count - len(head))])
    return _flat_part(tensor[first : last + 1].contiguous(), offset, count)

"""Reduces a token's row to four numbers. `docs/log-format.md` specifies them."""

import functools

import torch
from torch import Tensor

# The float64 copy of a vocabulary's logits is made in pieces of this many values.
_PIECE = 1 << 21
_MASKED = -1e30


@functools.lru_cache(maxsize=64)
def _signs(width: int, device: torch.device) -> Tensor:
    """The width is the seed, so every run has the same signs and leaves the script's generators alone."""
    generator = torch.Generator().manual_seed(width)
    bits = torch.randint(2, (width, 3), generator=generator, device="cpu")
    return (2 * bits - 1).to(device, torch.float64)


def sketch(rows: Tensor, chosen: Tensor | None = None) -> Tensor:
    """Each chosen row's norm and three signed sums. A masked logit would hide the rest, so it counts as 0."""
    count, size = len(rows if chosen is None else chosen), max(1, _PIECE // rows.size(1))
    pieces = []
    for start in range(0, max(count, 1), size):
        piece = (
            rows[start : start + size]
            if chosen is None
            else rows.index_select(0, chosen[start : start + size])
        )
        wide = torch.threshold_(piece.to(torch.float64, copy=chosen is None), _MASKED, 0.0)
        sums = wide @ _signs(rows.size(1), rows.device)
        pieces.append(torch.cat([torch.linalg.vector_norm(wide, dim=1, keepdim=True), sums], 1))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def row_keys(rows: Tensor) -> Tensor:
    """One integer for each row, which is the same for a copy of it."""
    bits = rows[:, :16].to(torch.float64).contiguous().view(torch.int64)
    return (bits * torch.arange(1, 2 * bits.size(1), 2, device=rows.device)).sum(1)


def find_rows(wanted: Tensor, among: Tensor) -> Tensor | None:
    """Where each of these keys is among those. `None` unless all are there."""
    ordered, places = among.sort(stable=True)
    # A sampler wants a sequence's last token, so of equal rows the last is taken.
    found = (torch.searchsorted(ordered, wanted, right=True) - 1).clamp_min(0)
    return places[found] if torch.equal(ordered[found], wanted) else None

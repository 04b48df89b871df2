"""Tells whether the machine or the operator is to blame for two runs with other bits."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from .reruns import Call, have_same_bits

# If so many runs all differ, the operator has no usual result.
_MOST_UNLIKE_RUNS = 4
# An operator whose threads race would hardly give the same bits this often in a row.
_FURTHER_RUNS = 12
# Threads that race add up in another order, which stays within this share of the largest value.
_ROUNDING = 0.02


def is_fault_of_machine(call: Call, first: list[Tensor], second: list[Tensor]) -> bool:
    """Each output is judged by itself, since one that the operator never writes must excuse no other."""
    outputs = (slice(index, index + 1) for index in range(len(first)))
    differing = (own for own in outputs if not have_same_bits(first[own], second[own]))
    return any(_is_fault_in(call, own, [first[own], second[own]]) for own in differing)


def _is_fault_in(call: Call, output: slice, seen: list[list[Tensor]]) -> bool:
    """A bad machine may go wrong in several of the runs, so the majority says what is right."""
    usual = call.again()[output]
    while not any(have_same_bits(usual, each) for each in seen):
        seen.append(usual)
        if len(seen) == _MOST_UNLIKE_RUNS:
            return False
        usual = call.again()[output]
    odd = [each for each in seen if not have_same_bits(each, usual)]
    misses = _count_misses(call, output, usual)
    if misses > _FURTHER_RUNS // 2:
        return False
    # Attention keeps its racing kernel where strict mode only warns, and warns only once.
    with _strict_mode(only_warns="attention" not in call.name) as warned:
        strict_misses = _count_misses(call, output, usual)
    if strict_misses > _FURTHER_RUNS // 2 or any(map(_says_it_may_not_repeat, warned)):
        return False
    if len(odd) + misses == 1:
        return True
    # PyTorch promises that its own operators repeat in strict mode. Of a custom one, only the size tells.
    return any(_is_gross(each, usual) for each in odd) if call.is_custom else strict_misses > 0


def _count_misses(call: Call, output: slice, usual: list[Tensor]) -> int:
    return sum(not have_same_bits(usual, call.again()[output]) for _ in range(_FURTHER_RUNS))


def _says_it_may_not_repeat(warning: warnings.WarningMessage) -> bool:
    return "deterministic implementation" in str(warning.message)


def _is_gross(odd: list[Tensor], usual: list[Tensor]) -> bool:
    pairs = [pair for pair in zip(odd, usual, strict=True) if pair[1].is_floating_point() and pair[1].numel()]
    return not all((one - other).abs().max() <= _ROUNDING * other.abs().max() for one, other in pairs)


@contextmanager
def _strict_mode(only_warns: bool) -> Iterator[list[warnings.WarningMessage]]:
    """It replaces an operator that may not repeat or warns of it, and fills unwritten memory."""
    switches: Any = torch.utils.deterministic
    was_strict = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = switches.fill_uninitialized_memory
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        torch_compat.set_deterministic(True, warn_only=only_warns)
        switches.fill_uninitialized_memory = True
        try:
            yield warned
        finally:
            torch_compat.set_deterministic(was_strict, warn_only=only_warned)
            switches.fill_uninitialized_memory = filled

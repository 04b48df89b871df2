"""Proves by digests that a sampler's weights are the trainer's, in its dtype and fused as it has them."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._native import Observation, Recorder
from ..discovery.models import Model
from ..tensors.reading import DTYPES, Unreadable, plain

# An engine fuses the gate with the up projection, and the queries with the keys and the values.
_FUSED_COUNTS = (2, 3)
_UNQUANTISED = ("float16", "bfloat16", "float32", "float64")


class Weight(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: str


def read_weights(model: nn.Module, recorder: Recorder) -> list[Weight]:
    return _digested(_parameters(model), recorder)


def _parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in Model(weakref.ref(model)).named_parameters():
        with suppress(Unreadable):
            yield name, plain(parameter)


def _digested(tensors: Iterable[tuple[str, Tensor]], recorder: Recorder) -> list[Weight]:
    seen: list[tuple[str, str, tuple[int, ...], Observation]] = []
    for name, tensor in tensors:
        if (observation := recorder.observe(tensor)) is not None:
            seen.append((name, DTYPES[tensor.dtype], tuple(tensor.shape), observation))
    recorder.catch_up()
    return [Weight(name, dtype, shape, observation.summary()[0]) for name, dtype, shape, observation in seen]


class History:
    """The digests that one model's weights have had in the recent steps."""

    def __init__(self, kept_steps: int) -> None:
        self._steps: deque[dict[str, set[str]]] = deque(maxlen=kept_steps + 1)
        """The newest first. Each has a weight's digests in the samplers' dtypes."""
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._frozen: set[str] = set()
        self._partners: dict[str, str] = {}

    def add(self, model: nn.Module, sampled: Sequence[Weight], recorder: Recorder) -> None:
        own = dict(_parameters(model))
        self._frozen = {
            name for name, each in Model(weakref.ref(model)).named_parameters() if not each.requires_grad
        }
        dtypes = defaultdict(set)
        for weight in sampled:
            dtypes[weight.shape].add(getattr(torch, weight.dtype))

        def candidates() -> Iterator[tuple[str, Tensor]]:
            for names in (*([name] for name in own), *_neighbours(own)):
                parts = [own[name] for name in names]
                shape = (
                    (sum(map(len, parts)), *parts[0].shape[1:]) if len(parts) > 1 else tuple(parts[0].shape)
                )
                for dtype in dtypes.get(shape) or [parts[0].dtype] * (len(parts) == 1):
                    yield "+".join(names), (torch.cat(parts) if len(parts) > 1 else parts[0]).to(dtype)

        digests = defaultdict(set)
        for weight in _digested(candidates(), recorder):
            digests[weight.name].add(weight.digest)
            self._shapes[weight.name] = weight.shape
        self._steps.appendleft(dict(digests))

    def repeat(self) -> None:
        """A step has not run this model."""
        self._steps.extendleft(list(self._steps)[:1])

    def judge(self, sampled: Sequence[Weight]) -> dict[str, Any]:
        """The fields of the log's `sampler.weights`."""
        ages = [(weight.name, self._ages(weight)) for weight in sampled]
        known = [(name, own) for name, own in ages if own is not None]
        dated = [own for _, own in known if own]
        common = set.intersection(*dated) if dated else {0}
        lag = min(common) if common else min(map(max, dated))
        stale = ({"name": name, "lag": min(own, default=None)} for name, own in known if lag not in own)
        return {
            "lag": lag,
            "proved": sum(lag in own for _, own in known),
            "stale": next(stale, None),
            "unproved": [name for name, own in ages if own is None],
        }

    def _ages(self, weight: Weight) -> set[int] | None:
        """How many steps ago the trainer has had it. `None` if no weight is known to stand for it."""
        partner = self._partners.get(weight.name) or self._namesake(weight)
        if partner is not None:
            self._partners[weight.name] = partner
            return {age for age, step in enumerate(self._steps) if weight.digest in step.get(partner, ())}
        found = [
            (age, name)
            for age, step in enumerate(self._steps)
            for name in step
            if weight.digest in step[name]
        ]
        names = {name for _, name in found}
        # A frozen weight with an adapter is the sampler's only until the adapter has learnt something.
        if len(names) == 1 and self._frozen.isdisjoint(found[0][1].split("+")):
            self._partners[weight.name] = found[0][1]
        return {age for age, _ in found} or None

    def _namesake(self, weight: Weight) -> str | None:
        """A wrapper adds to the front of a name."""
        fitting = [name for name, shape in self._shapes.items() if shape == weight.shape and "+" not in name]
        if weight.dtype not in _UNQUANTISED or weight.name in fitting:
            return weight.name if weight.dtype in _UNQUANTISED else None
        alike = [
            name for name in fitting if name.endswith(f".{weight.name}") or weight.name.endswith(f".{name}")
        ]
        return alike[0] if len(alike) == 1 else None


def _neighbours(weights: dict[str, Tensor]) -> Iterator[list[str]]:
    """The runs of sibling modules' weights that could be stacked."""
    siblings = defaultdict(list)
    for name, weight in weights.items():
        *parents, kind = name.split(".")
        if weight.dim() > 0:
            siblings[tuple(parents[:-1]), kind, weight.shape[1:]].append(name)
    for names in siblings.values():
        for count in _FUSED_COUNTS:
            yield from (names[start : start + count] for start in range(len(names) - count + 1))

"""Reads a weight in the pieces and the order that the reference has, so that their fingerprints can meet.

The comparison pairs the pieces by their content, as it does any tensors.
"""

import itertools
import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from .. import frameworks
from .._native import Observation, Placed, Recorder, Sink
from ..tensors import shards
from ..tensors.reading import unseen
from ..tensors.shards import Box
from .flat_shards import FlatShards, is_flat

# Query, key and value are three, and each further part multiplies the orders to try.
_MOST_PARTS = 4

Readable = Tensor | Placed


class Cut(NamedTuple):
    is_transposed: bool = False
    span: tuple[int, int, int] | None = None
    """The dimension, the start and the length of a piece."""
    box: Box | None = None

    def name(self, name: str) -> str:
        """`qkv[0:16].weight`, or `fc[T].weight`."""
        if self.span is None and not self.is_transposed and self.box is None:
            return name
        module, _, leaf = name.rpartition(".")
        mark = (
            f"{self.span[1]}:{self.span[1] + self.span[2]}"
            if self.span
            else "T"
            if self.is_transposed
            else "part"
        )
        return f"{module}[{mark}].{leaf}"

    def of(self, tensor: Tensor) -> Readable:
        tensor = tensor.detach().t() if self.is_transposed else tensor.detach()
        tensor = tensor.narrow(*self.span) if self.span else tensor
        return self.box.around(tensor) if self.box else tensor


class _Known(NamedTuple):
    name: str
    shape: list[int]
    digest: int
    norm: float


class Cuts:
    def __init__(self, recorder: Recorder, sink: Sink) -> None:
        self._recorder, self._sink = recorder, sink
        self._of: dict[str, tuple[tuple[int, ...], list[Cut]]] = {}
        """By a parameter's name: its shape, and how it is read."""
        self._has_looked = False
        self._flat: FlatShards | None = None

    def is_idle(self) -> bool:
        return not self._of and self._flat is None and not frameworks.has_boxes()

    def pieces(
        self, name: str, parameter: Tensor, tensors: list[Tensor]
    ) -> Iterator[tuple[str, list[Readable]]]:
        """The name of each piece of a parameter, with that piece of these tensors of its own."""
        if name in self._of:
            shape, cuts = self._of[name]
            for cut in cuts:
                yield cut.name(name), [cut.of(each) if each.shape == shape else each for each in tensors]
        elif self._flat is not None and (stretches := self._flat.stretches(parameter)) is not None:
            for stretch in stretches:
                yield (
                    stretch.name(name),
                    [stretch.of(each) if each.shape == parameter.shape else each for each in tensors],
                )
        elif (box := frameworks.box(parameter)) is not None:
            own = frameworks.values([parameter])[0].shape
            yield name, [box.around(each) if each.shape == own else each for each in tensors]
        else:
            yield name, list(tensors)

    def of_parameters(self, named: list[tuple[str, Tensor]]) -> list[tuple[str, Readable]]:
        if self.is_idle():
            return list(named)
        values = frameworks.values([each for _, each in named])
        pieces = (self.pieces(name, each, [own]) for (name, each), own in zip(named, values, strict=True))
        return [(name, piece) for name, (piece,) in itertools.chain.from_iterable(pieces)]

    def learn(self, named: list[tuple[str, Tensor]]) -> None:
        """Takes the first model's initial parameters. Only other names or shapes make the host wait."""
        if self._flat is None and any(is_flat(each) for _, each in named):
            self._flat = FlatShards()
        is_alone = not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
        if self._has_looked or not is_alone:
            return
        self._has_looked = True
        known = [_Known(*each) for each in json.loads(self._sink.outline() or "[]")]
        forms = {(each.name, tuple(each.shape)) for each in known}
        if not known or all((name, tuple(each.shape)) in forms for name, each in named):
            return
        with unseen():
            self._search(
                known, [(name, each) for name, each in named if not hasattr(type(each), "device_mesh")]
            )

    def _read(self, tensors: list[Readable]) -> list[Observation]:
        observations = self._recorder.observe_all(tensors)
        self._recorder.catch_up()
        return [each for each in observations if each is not None]

    def _digest(self, tensors: list[Readable]) -> int:
        return sum(int(each.summary()[0], 16) for each in self._read(tensors)) % 2**64

    def _search(self, known: list[_Known], named: list[tuple[str, Tensor]]) -> None:
        matrices = [(name, each) for name, each in named if each.dim() == 2]
        seen = self._read([each for _, each in matrices])
        if len(seen) < len(matrices):
            return
        digests, wanted = [int(each.summary()[0], 16) for each in seen], {each.digest for each in known}
        free = [each for each in known if len(each.shape) == 2 and each.digest not in digests]
        own = [
            (*pair, one.norm())
            for pair, one, digest in zip(matrices, seen, digests, strict=True)
            if digest not in wanted
        ]
        for name, weight, _ in own:
            if cuts := self._split(weight, free):
                self._of[name] = tuple(weight.shape), cuts
        own = [each for each in own if each[0] not in self._of]
        for whole, count in itertools.product(free, range(2, _MOST_PARTS + 1)):
            for start in range(len(own) - count + 1):
                parts = own[start : start + count]
                if math.isclose(math.hypot(*(norm for *_, norm in parts)), whole.norm, rel_tol=1e-5):
                    self._join([(name, weight) for name, weight, _ in parts], whole)
        self._add_biases(named)

    def _split(self, weight: Tensor, free: list[_Known]) -> list[Cut]:
        """The weight, or its transpose, may be one of the reference's or several side by side."""
        for is_transposed, dimension in itertools.product((False, True), (0, 1)):
            shape = weight.shape[::-1] if is_transposed else weight.shape
            fitting = [each for each in free if each.shape[1 - dimension] == shape[1 - dimension]]
            digests, cuts, start = {each.digest for each in fitting}, [], 0
            while start < shape[dimension]:
                lengths = sorted(
                    {
                        each.shape[dimension]
                        for each in fitting
                        if 0 < each.shape[dimension] <= shape[dimension] - start
                    }
                )
                tried = (Cut(is_transposed, (dimension, start, length)) for length in lengths)
                if (
                    cut := next((each for each in tried if self._digest([each.of(weight)]) in digests), None)
                ) is None:
                    break
                cuts.append(cut)
                start += cut.span[2] if cut.span else 0
            else:
                return cuts if len(cuts) > 1 else [Cut(is_transposed)]
        return []

    def _join(self, parts: list[tuple[str, Tensor]], whole: _Known) -> None:
        for is_transposed, dimension, order in itertools.product(
            (False, True), (0, 1), itertools.permutations(parts)
        ):
            shapes = [weight.shape[::-1] if is_transposed else weight.shape for _, weight in order]
            starts = [0, *itertools.accumulate(shape[dimension] for shape in shapes)]
            if starts[-1] != whole.shape[dimension] or any(
                shape[1 - dimension] != whole.shape[1 - dimension] for shape in shapes
            ):
                continue
            offsets = [(start, 0) if dimension == 0 else (0, start) for start in starts]
            cuts = [
                Cut(is_transposed, box=shards.of_offsets(whole.shape, *place))
                for place in zip(shapes, offsets, strict=False)
            ]
            if (
                self._digest([cut.of(weight) for cut, (_, weight) in zip(cuts, order, strict=True)])
                == whole.digest
            ):
                for cut, (name, weight), start, shape in zip(cuts, order, starts, shapes, strict=False):
                    self._of[name] = tuple(weight.shape), [cut]
                    bias = shards.of_offsets(starts[-1:], [shape[dimension]], [start])
                    self._of[_bias_of(name)] = (shape[dimension],), [cut._replace(box=bias)]
                return

    def _add_biases(self, named: list[tuple[str, Tensor]]) -> None:
        """A bias may be all zeros, which no digest can place, so it is cut as its weight is."""
        shapes = {name: tuple(each.shape) for name, each in named}
        for name, (_, cuts) in list(self._of.items()):
            spans = [cut.span for cut in cuts if cut.span]
            if spans and name.endswith("weight"):
                self._of[_bias_of(name)] = (
                    (sum(span[2] for span in spans),),
                    [Cut(span=(0, *span[1:])) for span in spans],
                )
            elif cuts == [Cut(is_transposed=True)] and _bias_of(name) in shapes:
                self._of[_bias_of(name)] = shapes[_bias_of(name)], cuts
        self._of = {name: own for name, own in self._of.items() if shapes.get(name) == own[0]}


def _bias_of(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"

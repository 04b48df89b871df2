"""Follows one batch of ids from their embedding through the modules after it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import torch_compat
from .._native import TokenCall, Tokens
from ..tensors.containers import walk
from ..tensors.reading import DTYPES, Unreadable, plain
from .batches import Batch, ModuleCall
from .sketches import find_rows, row_keys, sketch

# Every token's output is read, so only this much of a vocabulary is.
_FEATURES_OF_OUTPUT = 1024
# A cache or a map of attention is no result, and shows in what is computed from it.
_DIMENSIONS_OF_CACHE = 4


class _Rows(NamedTuple):
    values: Tensor
    places: Tensor | None
    """The place in the batch of each row, if only some places have one."""


class _Column(NamedTuple):
    name: str
    width: int
    dtype: str
    is_routed: bool
    places: Sequence[int]
    sketches: Tensor


class Capture:
    def __init__(
        self, batch: Batch, ids: Tensor, embedding: ModuleCall, output: Tensor, modules: int, room: int
    ) -> None:
        self.batch, self._shape, self._width = batch, ids.shape, output.size(-1)
        self.embedding = id(embedding.module)
        self._vocabulary = len(embedding.module.weight)  # type: ignore[arg-type]
        self._call = TokenCall(batch, modules, output.dtype == torch.float64, room)
        self.has_decoded = self._call.has_decoded()
        self.has_only_embedded = True
        self.keeps_probabilities = False
        self.head: nn.Module | None = None
        """A fused loss uses its weight without calling it, and so leaves no logits."""
        self._chosen = self._call.chosen()
        self._chosen_tensor = torch.tensor(self._chosen, dtype=torch.int64, device=output.device)
        self._modules: list[_Column] = []
        self._ends: dict[str, _Column] = {}
        self._pooled: list[_Column] = []
        self._without_rows: list[str] = []
        self._calls: Counter[str] = Counter()
        self._latest: list[Tensor] = []
        """The latest output that has every token, after the latest of another width."""
        self._hidden_keys: Tensor | None = None
        self._some_places: Tensor | None = None
        self._probabilities: tuple[list[int], Tensor] | None = None

    def take(self, name: str, call: ModuleCall, output: object, is_model: bool) -> None:
        """Of a module's tensors only the first is its result. Any of a model's may be."""
        module = call.module
        self.has_only_embedded &= isinstance(module, nn.Embedding) or not self._modules
        if _is_rotary(module) or ".experts." in f".{name}":
            return
        self._calls[name] += 1
        name += f"#{self._calls[name]}" if self._calls[name] > 1 else ""
        is_routed = "experts" in torch_compat.children(module) or any(
            each in vars(module) for each in ("top_k", "num_experts")
        )
        tensors = list(_tensors(name, output))
        floats = [
            (own, rows)
            for own, each in tensors
            if each.is_floating_point() and (rows := self._rows(each, call))
        ]
        if floats:
            first = floats[0][1]
            whole = [rows.values.size(1) for _, rows in floats if rows.places is None]
            is_pair = len(tensors) == 2 and whole == [self._width] * 2
            if is_pair and torch_compat.children(module) and not (is_model or is_routed):
                # An engine's layer returns its result and the residual, and leaves their sum to the next.
                first = _Rows(first.values + floats[1][1].values, first.places)
            self._add(name, first, is_routed)
            if first.places is None:
                others = [each for each in self._latest if each.size(1) != first.values.size(1)]
                self._latest = [*others[-1:], first.values]
        for own, rows in floats[1:] if is_model else ():
            self._add(own, rows, is_routed)
        for own, each in tensors if is_routed or is_model else ():
            if not each.is_floating_point() and (choices := self._rows(each, call)):
                self._add(own, _Rows(choices.values.sort(1).values, choices.places), is_routed=True)

    def end_call(self, name: str, call: ModuleCall, output: object) -> None:
        """An outermost module has returned. The script may now change its tensors, so none is kept."""
        tensors = [(own, each, self._rows(each, call)) for own, each in _tensors(name, output)]
        result = next((rows for _, each, rows in tensors if rows and each.is_floating_point()), None)
        is_hidden = result is None or (result.places is None and result.values.size(1) == self._width)
        has_all = result is not None and result.places is None
        hidden = (self._latest[:-1] if has_all and not is_hidden else self._latest)[-1:]
        for values in hidden:
            self._ends = {"last_hidden_state": self._column("last_hidden_state", _Rows(values, None))}
            self._hidden_keys = row_keys(values)
        if result is not None and not is_hidden:
            self._ends["output"] = self._column(
                "output", result._replace(values=result.values[:, :_FEATURES_OF_OUTPUT])
            )
        if self.keeps_probabilities:
            self._read_probabilities(result, hidden)
        for own, each, rows in tensors:
            if self._is_pooled(each):
                column = self._column(own, _Rows(each.reshape(len(each), -1), None))
                self._pooled.append(column._replace(is_routed=not each.is_floating_point()))
            elif rows is None and each.dim() < _DIMENSIONS_OF_CACHE:
                self._without_rows.append(own)
        self._without_rows += [] if tensors else [name]
        self._latest = []

    def finish(self, next_ids: Sequence[int] | None = None) -> Tokens:
        """A sampler's `next_ids` are those of its next call, among which are the tokens that it has drawn."""
        tables = [
            [(*column[:-1], column.sketches.tolist()) for column in table]
            for table in (self._modules, self._ends.values(), self._pooled)
        ]
        of_place: dict[int, list[tuple[int, float]]] = {}
        if self._probabilities is not None and self.keeps_probabilities:
            ids = self.batch.ids
            for place, row in zip(*self._probabilities, strict=True):
                wanted = ids[place + 1 : place + 2] if next_ids is None else sorted(set(next_ids))
                of_place[place] = list(zip(wanted, row[wanted].nan_to_num().tolist(), strict=True))
        return self._call.finish(
            tables, [of_place.get(place, []) for place in self._chosen], self._without_rows
        )

    def _read_probabilities(self, result: _Rows | None, hidden: list[Tensor]) -> None:
        if result is not None and result.values.size(1) >= self._vocabulary:
            places, chosen = self._among_chosen(result)
            logits = result.values[chosen]
        elif hidden and isinstance(self.head, nn.Linear) and type(self.head.weight) is nn.Parameter:
            places, chosen = self._among_chosen(_Rows(hidden[0], None))
            weight = self.head.weight
            if weight.shape[1:] != hidden[0].shape[1:] or len(weight) < self._vocabulary:
                return
            logits = nn.functional.linear(hidden[0][chosen].to(weight), weight, self.head.bias)
        else:
            return
        self._probabilities = places, logits.to(torch.float64).log_softmax(1).float()

    def _rows(self, tensor: Tensor, call: ModuleCall) -> _Rows | None:
        """A row for each token, or for those whose hidden states it was given, as a sampler's head is."""
        count, shape = self._shape.numel(), tensor.shape
        if shape[:-1] in (self._shape, (count,), (1, count)) or shape == self._shape:
            return _Rows(tensor.reshape(count, -1), None)
        if isinstance(call.module, nn.Embedding) and shape[:-1] in (self._shape[-1:], (1, self._shape[-1])):
            return _Rows(tensor.expand(*self._shape, -1).reshape(count, -1), None)
        some = shape[:-1].numel()
        if tensor.dim() not in (2, 3) or some >= count:
            return None
        given = call.first_tensor()
        if type(given) is Tensor and given.is_floating_point() and given.shape[:-1] == shape[:-1]:
            keys = row_keys(self._latest[-1]) if self._latest else self._hidden_keys
            found = (
                None if keys is None else find_rows(row_keys(given.reshape(some, -1)).to(keys.device), keys)
            )
            self._some_places = self._some_places if found is None else found
        places = self._some_places
        return _Rows(tensor.reshape(some, -1), places) if places is not None and len(places) == some else None

    def _is_pooled(self, tensor: Tensor) -> bool:
        is_of_sequences = (
            tensor.dim() in (1, 2) and len(tensor) == self._call.sequence_count() < self._shape.numel()
        )
        is_logits = tensor.size(-1) == self._vocabulary if tensor.dim() else False
        return is_of_sequences and tensor.shape != self._shape and not (is_logits or self.has_decoded)

    def _among_chosen(self, rows: _Rows) -> tuple[list[int], Tensor]:
        """The chosen places that have a row, and the indices of those rows."""
        if rows.places is None:
            return self._chosen, self._chosen_tensor.to(rows.values.device)
        indices = torch.isin(rows.places, self._chosen_tensor.to(rows.places.device)).nonzero()[:, 0]
        return rows.places[indices].tolist(), indices.to(rows.values.device)

    def _add(self, name: str, rows: _Rows, is_routed: bool) -> None:
        places, indices = self._among_chosen(rows)
        values = rows.values
        self._modules.append(
            _Column(name, values.size(1), DTYPES[values.dtype], is_routed, places, sketch(values, indices))
        )

    def _column(self, name: str, rows: _Rows) -> _Column:
        values = rows.values
        places = range(len(values)) if rows.places is None else rows.places.tolist()
        return _Column(name, values.size(1), DTYPES[values.dtype], False, places, sketch(values))


def _tensors(name: str, output: object) -> Iterator[tuple[str, Tensor]]:
    for own, tensor in walk(name, output):
        with suppress(Unreadable):
            if (values := plain(tensor)).numel() > 0 and not values.is_complex():
                yield own, values


def _is_rotary(module: nn.Module) -> bool:
    """Its angles may all be shifted without changing anything. Such a module has buffers and nothing else."""
    has_more = torch_compat.own_parameters(module) or torch_compat.children(module)
    return bool(torch_compat.own_buffers(module)) and not has_more

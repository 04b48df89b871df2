"""Records the optimizers of one step: what each starts from, and what it leaves.

A turn is one call of the outermost optimizer, with all that it steps. Results are read at its end.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor
from torch.optim import Optimizer

from ..discovery import optimizers
from ..discovery.cuts import Cuts, Readable
from ..discovery.found import Found
from ..discovery.masters import Piece
from ..support import gaps
from .lists import Lists, Result

Key = TypeVar("Key")


@dataclass
class Update:
    """One call of an optimizer. Its parameters are listed and named once, for both ends."""

    optimizer: Optimizer
    parameters: list[Tensor]
    names: list[str]
    masters: list[tuple[Tensor, list[Piece]]] = field(default_factory=list)
    is_received: bool = False


class Updates:
    def __init__(self, found: Found, lists: Lists, note: gaps.Note) -> None:
        self._models, self._names, self._masters, self._cuts = (
            found.models,
            found.names,
            found.masters,
            found.cuts,
        )
        self._lists, self._note = lists, note
        self._running: dict[int, Update] = {}
        self._stepped: dict[int, set[int]] = {}
        """The tensors that each optimizer has stepped."""
        self._begun_after: dict[int, int] = {}
        """How many calls of this turn had ended when each optimizer's began."""
        self._read: set[int] = set()
        """Those whose gradients this turn has read."""
        self.in_turn: list[Update] = []
        self.done: list[Update] = []
        self.has_masters = False
        self.has_unknown_masters = False

    def of(self, optimizer: Optimizer, reached: Container[int]) -> Update:
        """`reached` holds the ids of the tensors that backward has given a gradient."""
        if id(optimizer) not in self._running:
            parameters, masters = optimizers.parameters(optimizer), []
            if self._masters.mastered:
                loose = [
                    each for each in parameters if self._models.find(each) is None and id(each) not in reached
                ]
                masters = [pair for pair in zip(loose, self._masters.pieces(loose), strict=True) if pair[1]]
                paired = {id(each) for each, _ in masters}
                parameters = [each for each in parameters if id(each) not in paired]
                self._see_unpaired(
                    [each for each in loose if id(each) not in paired and each.grad is not None]
                )
            self.has_masters |= bool(masters)
            names = list(map(self._names.of, parameters))
            self._running[id(optimizer)] = Update(optimizer, parameters, names, masters)
        return self._running[id(optimizer)]

    def _see_unpaired(self, tensors: list[Tensor]) -> None:
        if tensors and not self.has_unknown_masters:
            self.has_masters = self.has_unknown_masters = True
            self._note(gaps.Gap("unknown-stand-in", self._names.of(tensors[0])))

    def begin(self, optimizer: Optimizer) -> None:
        self._begun_after[id(optimizer)] = len(self.in_turn)

    def has_stepped(self, optimizer: Optimizer) -> bool:
        """One that is shown its groups one at a time has not, until a group comes again."""
        if (stepped := self._stepped.get(id(optimizer))) is None:
            return False
        tensors = optimizers.parameters(optimizer)
        return not tensors or not stepped.isdisjoint(map(id, tensors))

    def record_gradients(self, update: Update, gradients: list[Tensor | None] | None, is_early: bool) -> None:
        """`gradients` replace those that the parameters hold, as a CUDA graph's do."""
        update.is_received = True
        if not self._lists.depth.reads("received_gradient"):
            return
        held = gradients or map(optimizers.gradient, update.parameters)
        unread = zip(update.names, update.parameters, held, strict=False)
        named = {
            id(own): (name, own, each)
            for name, own, each in unread
            if each is not None and id(own) not in self._read
        }
        listed: list[tuple[str, Readable]] = [(name, each) for name, _, each in named.values()]
        if not self._cuts.is_idle():
            cut = (self._cuts.pieces(name, own, [each]) for name, own, each in named.values())
            listed = [(name, piece) for of_one in cut for name, (piece,) in of_one]
        for tensor, pieces in update.masters:
            if id(tensor) not in self._read and (gradient := optimizers.gradient(tensor)) is not None:
                self._read.add(id(tensor))
                listed += [(piece.name, piece.of(gradient)) for piece in pieces]
        self._read.update(named)
        self._lists.received_gradients(listed, is_early)

    def wraps_any(self, update: Update) -> bool:
        """Whether another optimizer has stepped since this call began."""
        return len(self.in_turn) > self._begun_after.get(id(update.optimizer), len(self.in_turn))

    def finish(self, update: Update) -> None:
        del self._running[id(update.optimizer)]
        tensors = (*update.parameters, *(each for each, _ in update.masters))
        self._stepped.setdefault(id(update.optimizer), set()).update(map(id, tensors))
        self.in_turn.append(update)

    def record_results(self) -> list[Update]:
        """A wrapper and its optimizers share their parameters, and often their state."""
        ended, self.in_turn, self._read = self.in_turn, [], set()
        if ended and self._lists.depth.reads("parameter"):
            self._lists.results(list(results(ended, self._cuts)))
        self.done += ended
        return ended

    def record_mastered(self) -> None:
        """The parameters themselves are written only after their masters, at a time that no hook sees."""
        if self.has_masters:
            mastered = self._masters.mastered
            named = self._cuts.of_parameters([(self._names.of(each), each) for each in mastered])
            self._lists.results([Result(name, (), (), each) for name, each in named])

    def is_sharded(self) -> bool:
        """Whether this rank's optimizers keep state for only a part of what they train."""
        pieces = [piece for update in self.done for _, own in update.masters for piece in own]
        has_part = sum(math.prod(piece.shape) for piece in pieces) < sum(
            each.numel() for each in self._masters.mastered
        )
        is_zero = any(type(update.optimizer).__name__ == "ZeroRedundancyOptimizer" for update in self.done)
        return is_zero or (self.has_masters and has_part)

    def governed(self) -> dict[int, list[str]]:
        """By the id of each tensor that an optimizer has stepped: the names that it stands for."""
        own = {
            id(each): [name]
            for update in self.done
            for each, name in zip(update.parameters, update.names, strict=True)
        }
        return own | {
            id(each): [piece.name for piece in pieces]
            for update in self.done
            for each, pieces in update.masters
        }


def results(updates: list[Update], cuts: Cuts) -> Iterator[Result]:
    written: set[int] = set()
    states: set[tuple[int, int]] = set()
    is_alone, is_uncut = len(updates) == 1, cuts.is_idle()
    for update in updates:
        optimizer = update.optimizer

        for name, parameter in zip(update.names, update.parameters, strict=True):
            kinds, state = optimizers.state(optimizer, parameter)
            is_trained = parameter.requires_grad or parameter.grad is not None
            if not is_alone:
                if not _is_new(states, (id(optimizer.state), id(parameter))):
                    continue
                is_trained = is_trained and _is_new(written, id(parameter))
            if is_uncut:
                yield Result(name, kinds, state, parameter if is_trained else None)
                continue
            for piece_name, (*of_state, own_piece) in cuts.pieces(name, parameter, [*state, parameter]):
                yield Result(piece_name, kinds, of_state, own_piece if is_trained else None)

        for tensor, pieces in update.masters:
            if not _is_new(states, (id(optimizer.state), id(tensor))):
                continue
            kinds, state = optimizers.state(optimizer, tensor)
            is_first = _is_new(written, id(tensor))
            for piece in pieces:
                # A count of steps belongs to every piece.
                own = [piece.of(each) if each.shape == tensor.shape else each for each in state]
                if piece.is_copy and is_first:
                    yield Result(piece.name, (*kinds, ("master", "master")), [*own, piece.of(tensor)], None)
                else:
                    yield Result(piece.name, kinds, own, None)


def _is_new(seen: set[Key], key: Key) -> bool:
    is_new = key not in seen
    seen.add(key)
    return is_new

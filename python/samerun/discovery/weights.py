"""Which tensors a step trains, and so whose gradients are watched."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor, nn

from .. import torch_compat
from ..tensors import autograd_graph
from .masters import MasterWeights
from .models import Model, Models
from .optimizers import ByHand, Optimizers


class Weights:
    def __init__(self, models: Models, optimizers: Optimizers, masters: MasterWeights) -> None:
        self._models, self._optimizers, self._masters = models, optimizers, masters
        self._hidden: list[Model] = []
        self._searched: set[int] = set()
        self.by_hand: ByHand | None = None
        self.optimized: list[Tensor] = []
        """What the optimizers held when backward began. A framework may then show one group at a time."""

    def begin_backward(self, losses: Sequence[Tensor], is_by_hand: bool) -> list[Tensor]:
        if is_by_hand:
            found = (*self._owned(), *filter(self.may_hold, autograd_graph.leaves(losses)))
            self.by_hand = ByHand(list({id(each): each for each in found if each.requires_grad}.values()))
            self._optimizers.add(self.by_hand)
        lists = self._optimizers.parameter_lists()
        if not lists:
            return list(self._owned())
        self.optimized = [each for listed in lists for each in listed]
        if torch_compat.has_compiled():
            self._find_hidden_models(losses)
        if not is_by_hand:
            self._masters.find_mastered(self.optimized, losses)
        return self.optimized + self._masters.mastered

    def may_hold(self, value: object) -> bool:
        """Beside a model, a bare tensor that requires a gradient is an input."""
        return (
            isinstance(value, Tensor)
            and value.is_leaf
            and (isinstance(value, nn.Parameter) or not self._models.called)
        )

    def each_list(self) -> Iterable[list[Tensor]]:
        return itertools.chain(self._optimizers.each_parameter_list(), [self.optimized])

    def hidden_models(self, reached: Mapping[int, Tensor]) -> list[Model]:
        """Those that are called only inside a compiled function, and have a tensor among the `reached`."""
        return [model for model in self._hidden if any(id(each) in reached for each in model.parameters())]

    def end_step(self) -> None:
        self.by_hand, self.optimized = None, []

    def _owned(self) -> Iterable[Tensor]:
        return (each for model in self._models.called for _, each in model.named_parameters())

    def _find_hidden_models(self, losses: Sequence[Tensor]) -> None:
        loose = {id(each) for each in self.optimized if self._models.find(each) is None} - self._searched
        for each in autograd_graph.leaves(losses) if loose else ():
            if id(each) in loose and isinstance(each, nn.Parameter) and self._models.find(each) is None:
                if model := self._models.adopt_owner(each):
                    self._hidden.append(model)
                else:
                    self._searched.add(id(each))

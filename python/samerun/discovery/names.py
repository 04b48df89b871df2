"""Gives each parameter its name in the log."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .models import Models
from .optimizers import Optimizers


class ParameterNames:
    def __init__(self, models: Models, optimizers: Optimizers) -> None:
        self._models, self._optimizers = models, optimizers
        # An entry holds its parameter, so that no other tensor can take that id within the step.
        self._in_this_step: dict[int, tuple[str, Tensor]] = {}
        self._loose: WeakIdKeyDictionary = WeakIdKeyDictionary()

    def of(self, parameter: Tensor) -> str:
        known = self._in_this_step.get(id(parameter))
        if known is None:
            loose = self._loose.get(parameter) if self._loose else None
            name = loose or self._models.parameter_name(parameter) or self._name_loose(parameter)
            known = self._in_this_step[id(parameter)] = (name, parameter)
        return known[0]

    def forget(self, parameter: Tensor) -> None:
        self._loose.pop(parameter, None)

    def end_step(self) -> None:
        """Names are looked up again in each step, since scripts swap layers as they go."""
        self._in_this_step = {}

    def _name_loose(self, parameter: Tensor) -> str:
        """A tensor that belongs to no module that ran is named by its place in its optimizer."""
        self._loose[parameter] = f"params[{len(self._loose)}]"
        for parameters in self._optimizers.parameter_lists():
            if any(each is parameter for each in parameters):
                for index, each in enumerate(parameters):
                    if self._models.find(each) is None:
                        self._loose[each] = f"params[{index}]"
        return str(self._loose[parameter])

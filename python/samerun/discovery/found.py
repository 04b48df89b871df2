"""All that has been found of one script."""

from .._native import Recorder, Sink
from .cuts import Cuts
from .masters import MasterWeights
from .models import Models
from .names import ParameterNames
from .optimizers import Optimizers
from .weights import Weights


class Found:
    def __init__(self, recorder: Recorder, sink: Sink) -> None:
        self.models, self.optimizers = Models(recorder.suggest_group), Optimizers()
        self.names = ParameterNames(self.models, self.optimizers)
        self.masters = MasterWeights(self.models, self.names)
        self.weights = Weights(self.models, self.optimizers, self.masters)
        self.cuts = Cuts(recorder, sink)

    def end_step(self) -> None:
        for part in (self.models, self.names, self.masters, self.weights):
            part.end_step()

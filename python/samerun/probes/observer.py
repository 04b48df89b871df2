"""A dispatch mode that sees the script's operators, and leaves its compiled code as it is."""

import os
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from .. import torch_compat
from ..support import gaps
from ..tensors import cuda_graphs
from .shy import Shy


class Observer(torch_compat.DispatchMode, ABC):
    def __init__(self, note: gaps.Note) -> None:
        super().__init__()
        self._note = note
        self._pid: int | None = os.getpid()
        self._shy = Shy(self, self.miss)

    def miss(self) -> None:
        """Is told of an operator that has run unseen."""

    @abstractmethod
    def see(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Must run the operator, and return its result."""

    def start(self) -> None:
        """Modes end in the reverse of their order, so this one cannot start within one of the script's."""
        if not torch_compat.COMPILES_UNDER_MODES and torch_compat.has_called_compile():
            self.give_way_to_compiler()
        elif self._pid is not None and torch_compat.count_dispatch_modes() == 0:
            self._shy.begin()
            self.__enter__()

    def give_way_to_compiler(self) -> None:
        self._note(gaps.OPERATORS_BESIDE_COMPILER)
        self.stop()

    def stop(self) -> None:
        """In another thread than the one that has started it, this only makes it pass everything on."""
        self._pid = None
        self._shy.end()
        if self in (modes := torch_compat.dispatch_modes()):
            above = [torch_compat.pop_mode() for _ in modes[modes.index(self) + 1 :]]
            self.__exit__(None, None, None)
            for mode in reversed(above):
                torch_compat.push_mode(mode)

    @torch_compat.never_compile
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(operator, types, args, kwargs or {})

    @torch_compat.run_eagerly
    def _dispatch(self, operator: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_on = self._pid == os.getpid() and isinstance(operator, torch_compat.Operator)
        if not is_on or torch_compat.is_tracing() or cuda_graphs.is_capturing():
            return operator(*args, **kwargs)
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            # A subclass such as DTensor goes first, and its plain operators come back here.
            return NotImplemented
        self._shy.before_operator()
        result = self.see(operator, args, kwargs)
        self._shy.after_operator(operator, result)
        return result

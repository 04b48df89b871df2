"""Runs each operator of a step a second time, and compares the bits."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves

from .. import _compiled, _cuda_graphs, _failures, _source
from ._blame import is_fault_of_machine
from ._reruns import Call, have_same_bits, is_plain, kind_of
from ._tally import Tally

# Under any dispatch mode, the backward passes of these take another formula, with other bits.
_SHY = ("prod", "cumprod")
_MODULE_CALL = nn.Module._call_impl.__code__

_Place = tuple["weakref.ref[nn.Module] | None", "tuple[str, int] | None"]


class Audit(_python_dispatch.TorchDispatchMode):
    """That of one step."""

    supports_higher_order_operators = True

    def __init__(self, tally: Tally, unrepeatable: set[str], name_of: Callable[[nn.Module], str]) -> None:
        super().__init__()
        self._tally, self._unrepeatable, self._name_of = tally, unrepeatable, name_of
        self._places: dict[int, _Place] = {}
        self._pid: int | None = os.getpid()
        self._shy_result: Tensor | None = None
        """It gets its gradient node only after its operator has returned."""
        self.phase = "forward"

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would run an audited step eagerly, with other bits."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To wrap the handler, torch would import its compiler."""
        return False

    def start(self) -> None:
        """Modes end in the reverse of their order, so this one cannot start within one of the script's."""
        if torch._C._len_torch_dispatch_stack() == 0:
            self.__enter__()

    def stop(self) -> None:
        """In another thread than the one that has started it, this only makes it pass everything on."""
        self._pid = None
        modes = _python_dispatch._get_current_dispatch_mode_stack()
        if self in modes:
            above = [_python_dispatch._pop_mode() for _ in modes[modes.index(self) + 1 :]]
            self.__exit__(None, None, None)
            for mode in reversed(above):
                _python_dispatch._push_mode(mode)

    @_compiled.never_compile
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(operator, types, args, kwargs or {})

    @_compiled.run_eagerly
    def _dispatch(self, operator: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_on = self._pid == os.getpid() and isinstance(operator, torch._ops.OpOverload)
        if not is_on or _compiled.is_tracing() or _cuda_graphs.is_capturing():
            return operator(*args, **kwargs)
        if any(each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types):
            # A subclass such as DTensor goes first, and its plain operators come back here.
            return NotImplemented
        if (shy := self._shy_result) is not None:
            self._shy_result = None
            self._attempt(self._stay_out_of_backward, shy)
        node: Any = torch._C._current_autograd_node()
        if node is None or torch.is_grad_enabled():
            # The gradient node, if this operator has one, was made just before this call.
            self._places.setdefault(torch._C._autograd._get_sequence_nr() - 1, _place())
            node = None
        call = self._attempt(self._prepare, operator, args, kwargs)
        result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if call is not None:
            self._attempt(self._compare, f"{operator.namespace}.{name}", call, result, node)
        if name in _SHY and operator.namespace == "aten":
            self._shy_result = result
        return result

    def _stay_out_of_backward(self, result: Tensor) -> None:
        def leave(_: object) -> None:
            """Autograd puts the modes back before it runs its next node."""
            if _python_dispatch._get_current_dispatch_mode() is self:
                self._tally.unaudited += 1
                _python_dispatch._pop_mode()

        if result.grad_fn is not None:
            result.grad_fn.register_prehook(leave)

    def _attempt(self, action: Callable[..., Any], *arguments: object) -> Any:
        """There may be no memory for the copies, and the job must not notice."""
        try:
            with torch._C.DisableTorchFunction():
                return action(*arguments)
        except Exception as error:
            if not _failures.is_own(error):
                raise
            self._tally.unaudited += 1
            return None

    def _prepare(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if not (kind := kind_of(operator)).computes:
            return None
        # A copy to the host that does not block has not arrived when it returns.
        if (
            kind.has_effects
            or kwargs.get("non_blocking")
            or (operator is torch.ops.aten.copy_.default and any(args[2:]))
        ):
            self._tally.unaudited += 1
        elif all(map(is_plain, tree_leaves((args, kwargs)))):
            return Call(operator, args, kwargs)
        else:
            self._tally.unaudited += 1
        return None

    def _compare(self, name: str, call: Call, returned: object, node: Any) -> None:
        first, second = call.results(returned), call.again()
        if have_same_bits(first, second):
            self._tally.audited += 1
        elif is_fault_of_machine(call, first, second):
            self._tally.audited += 1
            module, line = _place() if node is None else self._places.get(node._sequence_nr(), (None, None))
            module_now = None if module is None else module()
            self._tally.report(
                kind="audited",
                phase=self.phase if torch._C._current_graph_task_id() == -1 else "backward",
                module=None if module_now is None else self._name_of(module_now),
                operator=name,
                backward_of=node and node.name(),
                source=_source.describe(_source.users_line() or line),
                device=str(first[0].device),
            )
        else:
            self._tally.unaudited += 1
            if name not in self._unrepeatable:
                self._unrepeatable.add(name)
                self._tally.unrepeatable.append(name)


def _place() -> _Place:
    calls = (frame.f_locals["self"] for frame in _source.frames() if frame.f_code is _MODULE_CALL)
    return next(map(weakref.ref, calls), None), _source.users_line()

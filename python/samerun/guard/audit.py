"""Runs each operator of a step a second time, and compares the bits."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import torch_compat
from ..probes.observer import Observer
from ..support import failures, gaps, stack
from ..torch_compat import tree_leaves
from .blame import is_fault_of_machine
from .reruns import Call, have_same_bits, is_plain, kind_of
from .tally import Tally

_Place = tuple["weakref.ref[nn.Module] | None", "tuple[str, int] | None"]


class Audit(Observer):
    """That of one step."""

    def __init__(
        self, tally: Tally, unrepeatable: set[str], name_of: Callable[[nn.Module], str], note: gaps.Note
    ) -> None:
        super().__init__(note)
        self._tally, self._unrepeatable, self._name_of = tally, unrepeatable, name_of
        self._places: dict[int, _Place] = {}
        self.phase = "forward"

    def see(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        node: Any = torch_compat.running_node()
        if node is None or torch.is_grad_enabled():
            # The gradient node, if this operator has one, was made just before this call.
            self._places.setdefault(torch_compat.next_node_number() - 1, _place())
            node = None
        call = self._attempt(self._prepare, operator, args, kwargs)
        result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if call is not None:
            self._attempt(self._compare, f"{operator.namespace}.{name}", call, result, node)
        return result

    def miss(self) -> None:
        self._tally.unaudited += 1

    def _attempt(self, action: Callable[..., Any], *arguments: object) -> Any:
        """There may be no memory for the copies, and the job must not notice."""
        try:
            with torch_compat.DisableTorchFunction():
                return action(*arguments)
        except Exception as error:
            if not failures.is_own(error):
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
            module, line = (
                _place() if node is None else self._places.get(torch_compat.node_number(node), (None, None))
            )
            module_now = None if module is None else module()
            self._tally.report(
                kind="audited",
                phase="backward" if torch_compat.is_in_backward() else self.phase,
                module=None if module_now is None else self._name_of(module_now),
                operator=name,
                backward_of=node and node.name(),
                source=stack.describe(stack.users_line() or line),
                device=str(first[0].device),
            )
        else:
            self._tally.unaudited += 1
            if name not in self._unrepeatable:
                self._unrepeatable.add(name)
                self._tally.unrepeatable.append(name)


def _place() -> _Place:
    calls = (frame.f_locals["self"] for frame in stack.frames() if frame.f_code is torch_compat.MODULE_CALL)
    return next(map(weakref.ref, calls), None), stack.users_line()

"""Writes down every operator of one step, for `samerun bisect`."""

import itertools
import linecache
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from .._native import Observation
from ..support import gaps
from ..support.stack import describe, users_line
from ..tensors.reading import Unreadable, on_host, read_on_host
from ..torch_compat import tree_leaves
from .observer import Observer

# Their results are whatever the memory held.
UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_")
# They overwrite their first argument without reading it.
_OVERWRITING = ("copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_", "exponential_")
_COPYING = ("clone", "_unsafe_view", "lift_fresh_copy")

Place = dict[str, str | None]


def observe(tensor: Tensor) -> Observation | None:
    try:
        return Observation.in_place(tensor) or read_on_host(Observation.in_place, on_host(tensor))
    except Unreadable:
        return None


class Tracer(Observer):
    def __init__(
        self, module: Callable[[], str | None], is_evaluating: Callable[[], bool], note: gaps.Note
    ) -> None:
        super().__init__(note)
        self._module, self._is_evaluating = module, is_evaluating
        # An address would not do: a tensor from elsewhere may get that of an operator's freed output.
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._serials = itertools.count()
        self.lines: list[dict[str, Any]] = []
        self._node_places: dict[int, Place] = {}

    def see(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        # The gradient node, if this operator has one, was made just before this call.
        place = self._place(torch_compat.next_node_number() - 1)
        given = tree_leaves(
            (args[name in _OVERWRITING :], {key: kwargs[key] for key in kwargs if key != "out"})
        )
        inputs = self._values(given)
        result = operator(*args, **kwargs)
        # In-place operators over lists return nothing.
        outputs = tree_leaves(args[0] if result is None and name.endswith("_") else result)
        if name not in UNINITIALISED:
            call = self._call(f"{operator.namespace}.{name}", inputs, self._values(outputs))
            call["arguments"] = repr(
                [each for each in given if isinstance(each, int | float | str | torch.dtype)]
            )
            call["is_transparent"] = operator.is_view or name in _COPYING
            call["is_random"] = torch.Tag.nondeterministic_seeded in operator.tags
            call["is_evaluation"] = self._is_evaluating()
            self.lines.append(call | place)
        return result

    def recorded(self, tensor: Tensor) -> None:
        """Notes that the log holds this tensor, which is where the search for an operator starts."""
        self.lines.append(self._call("recorded", self._values([tensor]), []))

    @staticmethod
    def _call(name: str, inputs: list[object], outputs: list[object]) -> dict[str, Any]:
        plain = {"arguments": "", "is_transparent": True, "is_random": False}
        return {"name": name, "inputs": inputs, "outputs": outputs, **plain}

    def _values(self, leaves: Iterable[object]) -> list[object]:
        values: list[object] = []
        for leaf in leaves:
            if isinstance(leaf, Tensor) and (seen := observe(leaf)):
                digest, nan, infinite = seen.summary()
                is_plain = leaf.layout is torch.strided and type(leaf) in (Tensor, torch.nn.Parameter)
                storage = next(self._serials)
                if is_plain:
                    storage = self._storages.setdefault(leaf.untyped_storage(), storage)
                values.append({"digest": digest, "storage": storage, "nan": nan, "infinite": infinite})
        return values

    def _place(self, node_number: int) -> Place:
        """In backward, the place is that of the forward operator whose node is running."""
        node = torch_compat.running_node()
        if node is not None and not torch.is_grad_enabled():
            return (
                self._node_places.get(torch_compat.node_number(node), {})
                | _source()
                | {"backward_of": node.name()}
            )
        place = {"module": self._module()} | _source()
        self._node_places.setdefault(node_number, place)
        return place


def _source() -> Place:
    line = users_line()
    return {} if line is None else {"source": describe(line), "code": linecache.getline(*line).strip()}

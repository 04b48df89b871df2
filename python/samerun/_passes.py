"""Collects forward and backward passes, and keeps those that turn out to be training.

Whether a forward pass is training or evaluation shows only when a gradient flows through it. So each
is held by its own autograd graph, and is forgotten with that graph unless backward reaches it.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from . import _generators
from ._models import Model, innermost
from ._native import Observation, Recorder
from ._reader import Reader
from ._tensors import walk

# Bounds what evaluation under reentrant checkpointing, which no graph holds, can leave behind.
_MOST_CALLS_AWAITING_RECOMPUTATION = 1024
_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Entry:
    name: str
    phase: str
    role: str
    observation: Observation
    model: Model | None = None
    """Whose prefix the name still needs."""


@dataclass(eq=False)
class Pass:
    """One call of an outermost module."""

    generators: _generators.States
    model: Model | None
    initial: list[tuple[str, str, Observation]] = field(default_factory=list)
    """The path, role and state of the model's tensors before this pass, if step 0 may need them."""
    serial: int = field(default_factory=lambda: next(_serials))
    entries: list[Entry] = field(default_factory=list)
    input_count: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    is_committed: bool = False


class Passes:
    def __init__(self, recorder: Recorder, reader: Reader, guard: Callable[..., Any]) -> None:
        self.recorder = recorder
        self.observe = reader.observe
        self._collect = reader.collect
        self.guard = guard
        self.count = 0
        """The microbatches of this step so far."""
        self.in_backward = False
        self._reached: dict[int, Pass] = {}
        self._added: list[tuple[int, Entry]] = []
        self._loss: list[Entry] = []
        self._gradients: dict[Entry | int, Observation] = {}
        self._unhooked: dict[str, deque[tuple[Pass, Entry]]] = defaultdict(
            lambda: deque(maxlen=_MOST_CALLS_AWAITING_RECOMPUTATION)
        )
        self._computed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._latest: tuple[weakref.ref[Tensor], object, Pass, list[Entry]] | None = None

    def begin_forward(
        self, module: nn.Module, model: Model | None, args: Sequence[object], kwargs: dict[str, object]
    ) -> Pass:
        current = Pass(_generators.snapshot(), model)
        for name, tensor in _inputs(module, args, kwargs):
            if (
                tensor.grad_fn is None
                and not isinstance(tensor, nn.Parameter)
                and (seen := self.observe(tensor))
            ):
                # What a model computed earlier, and the script detached, may differ by rounding.
                is_data = _storage(tensor) not in self._computed
                current.entries.append(
                    Entry(name, *(("data", "input") if is_data else ("forward", "activation")), seen)
                )
                if is_data:
                    _count_tokens(current.counts, name, tensor)
        current.input_count = len(current.entries)
        return current

    def end_forward(self, current: Pass, output: object) -> None:
        drawn = ((name, self.observe(state)) for name, state in _generators.drawn_from(current.generators))
        start = current.input_count
        current.entries[start:start] = [Entry(name, "rng", "generator", seen) for name, seen in drawn if seen]
        current.generators = {}
        for _, tensor in walk("", output):
            self._hook(tensor, current, [])

    def mark_computed(self, output: object, inputs: object) -> None:
        given = {_storage(tensor) for _, tensor in walk("", inputs)}
        storages = (_storage(tensor) for _, tensor in walk("", output) if tensor.is_floating_point())
        self._computed.update(storage for storage in storages if storage is not None and storage not in given)

    def output(self, current: Pass, path: str, model: Model, output: object) -> None:
        for name, tensor in _outputs(path, output):
            # A container usually returns its last child's tensor, which need not be read again.
            latest = self._latest
            version = (-1 if tensor.is_inference() else tensor._version, tensor.requires_grad)
            if latest is not None and latest[0]() is tensor and latest[1] == version and latest[2] is current:
                sharers = latest[3]
                sharers.append(Entry(name, "forward", "activation", sharers[0].observation, model))
            elif seen := self.observe(tensor):
                sharers = [Entry(name, "forward", "activation", seen, model)]
                self._hook(tensor, current, sharers)
                self._latest = (weakref.ref(tensor), version, current, sharers)
            else:
                continue
            current.entries.append(sharers[-1])
            if not torch.is_grad_enabled():
                self._unhooked[name].append((current, sharers[-1]))

    def recomputed(self, path: str, output: object) -> None:
        """Reentrant checkpointing builds a module's graph only now, so its gradient is hooked now."""
        for name, tensor in _outputs(path, output):
            waiting = self._unhooked.get(name)
            if waiting and tensor.grad_fn is not None:
                call = waiting[-1]
                if len(waiting) > 1 and (seen := self.observe(tensor)):
                    self._collect()
                    call = next(
                        (each for each in reversed(waiting) if each[1].observation.same_bits(seen)), call
                    )
                waiting.remove(call)
                self._hook(tensor, call[0], [call[1]])

    def add(self, name: str, observation: Observation, current: Pass | None) -> None:
        entry = Entry(name, "forward", "custom", observation)
        if current is not None:
            current.entries.append(entry)
        else:
            self._added.append((next(_serials), entry))

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        self.in_backward = True
        self._loss = [Entry("loss", "loss", "loss", seen) for loss in losses if (seen := self.observe(loss))]

    def parameter_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if seen := self.observe(gradient):
            # A parameter that several checkpointed segments share accumulates more than once.
            self._gradients.pop(id(parameter), None)
            self._gradients[id(parameter)] = seen

    def has_gradient(self, parameter: Tensor) -> bool:
        return id(parameter) in self._gradients

    def reached(self) -> list[Pass]:
        """The forward passes that this backward pass went through, oldest first."""
        return [self._reached[serial] for serial in sorted(self._reached)]

    def has_added(self) -> bool:
        return bool(self._added)

    def commit(
        self, loss: float | None, probed: dict[str, Any], parameter_name: Callable[[int], str]
    ) -> None:
        """Hands the recorder one microbatch: what backward reached, the loss, and the gradients."""
        fresh = [reached for reached in self.reached() if not reached.is_committed]
        runs = [(reached.serial, reached.entries) for reached in fresh] + [
            (at, [entry]) for at, entry in self._added
        ]
        calls: dict[tuple[str, str], int] = {}
        for entry in (
            *(entry for _, entries in sorted(runs, key=lambda run: run[0]) for entry in entries),
            *self._loss,
        ):
            entry.name = _numbered(
                entry.model.name(entry.name) if entry.model else entry.name, entry.role, calls
            )
            self.recorder.add(entry.name, entry.phase, entry.role, self.count, entry.observation)
        for source, seen in self._gradients.items():
            name, role = (
                (parameter_name(source), "gradient")
                if isinstance(source, int)
                else (source.name, "activation_gradient")
            )
            self.recorder.add(_numbered(f"{name}.grad", role, calls), "backward", role, self.count, seen)

        counts: dict[str, int] = {}
        for reached in fresh:
            counts = reached.counts | counts
            reached.is_committed = True
        self.recorder.microbatch(loss, **(counts | probed))
        self.count += 1
        self._added = []
        self.abandon_backward()

    def abandon_backward(self) -> None:
        self.in_backward = False
        self._reached, self._loss, self._gradients = {}, [], {}

    def commit_added(self) -> None:
        """What the script added after the step's last backward pass."""
        calls: dict[tuple[str, str], int] = {}
        for _, entry in self._added:
            self.recorder.add(
                _numbered(entry.name, entry.role, calls), "optimizer", entry.role, None, entry.observation
            )
        self._added = []

    def end_step(self) -> None:
        self.count = 0
        self._unhooked.clear()

    def _hook(self, tensor: Tensor, current: Pass, entries: list[Entry]) -> None:
        """On the graph's node, which survives an in-place operator and leaves the tensor as it was."""
        node, index = tensor.grad_fn, tensor.output_nr
        if node is not None:
            node.register_prehook(functools.partial(self.guard, self._on_gradient, current, entries, index))

    def _on_gradient(
        self, current: Pass, entries: list[Entry], index: int, gradients: Sequence[Tensor | None]
    ) -> None:
        if self.in_backward:
            self._reached[current.serial] = current
            gradient = gradients[index]
            if entries and gradient is not None and (seen := self.observe(gradient)):
                for entry in reversed(entries):
                    self._gradients[entry] = seen


def _numbered(name: str, role: str, calls: dict[tuple[str, str], int]) -> str:
    """`act`, then `act#2` for a module that is called twice."""
    count = calls[name, role] = calls.get((name, role), 0) + 1
    return name if count == 1 else _numbered(f"{name}#{count}", role, calls)


def _outputs(path: str, output: object) -> Iterable[tuple[str, Tensor]]:
    return ((path or "output", output),) if isinstance(output, Tensor) else walk(path or "output", output)


def _inputs(
    module: nn.Module, args: Sequence[object], kwargs: dict[str, object]
) -> Iterator[tuple[str, Tensor]]:
    names = _argument_names(getattr(type(innermost(module)), "forward", None))
    for index, value in enumerate(args):
        yield from walk(names[index] if index < len(names) else f"args[{index}]", value)
    yield from walk("", kwargs)


@functools.lru_cache(maxsize=256)
def _argument_names(forward: Callable[..., Any]) -> list[str]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []
    return [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return None


def _count_tokens(counts: dict[str, int], name: str, tensor: Tensor) -> None:
    if tensor.dim() > 0 and not tensor.is_nested:
        counts.setdefault("samples", len(tensor))
    if (
        tensor.dtype == torch.int64
        and type(tensor) is Tensor
        and name.rpartition(".")[2] in ("labels", "target")
    ):
        counts.setdefault("tokens", tensor.numel())
        counts.setdefault("loss_tokens", int((tensor != -100).sum()))

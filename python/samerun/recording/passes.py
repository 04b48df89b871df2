"""Collects forward and backward passes, and keeps those that turn out to be training.

Whether a forward pass is training or evaluation shows only when a gradient flows through it. So each
is held by its own autograd graph, and is forgotten with that graph unless backward reaches it.
"""

import functools
import inspect
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import frameworks, torch_compat
from .._native import Entry, Observation, Recorder, Rows, Tape
from ..discovery.models import Model, innermost
from ..output.outbox import Microbatch
from ..support.gaps import Note
from ..tensors import random_state
from ..tensors.containers import walk
from ..tensors.numbers import Later, read_later
from ..tensors.reading import unseen
from .depth import FULL, Depth
from .recomputation import CallsWithoutGraph

_serials = itertools.count()
# Each sample is read by itself, which a larger batch of small ones would notice.
_MOST_SAMPLES = 1024


@dataclass(eq=False)
class Pass:
    """One call of an outermost module."""

    generators: random_state.States
    model: Model | None
    initial: list[tuple[str, str, Observation]] = field(default_factory=list)
    """The path, role and state of the model's tensors before this pass, if step 0 may need them."""
    serial: int = field(default_factory=lambda: next(_serials))
    entries: list[Entry] = field(default_factory=list)
    input_count: int = 0
    counts: dict[str, Later] = field(default_factory=dict)
    samples: list[tuple[str, Sequence[int], Rows]] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    continues_graph: bool = False
    """Whether an input comes from an earlier pass."""
    is_committed: bool = False


class Passes:
    def __init__(self, recorder: Recorder, note: Note) -> None:
        self._recorder, self._note = recorder, note
        self.observe = recorder.observe
        self.tape = Tape(recorder)
        self.depth = FULL
        self.count = 0
        """The microbatches of this step so far."""
        self.in_backward = False
        self.creates_graph = False
        """Whether the backward pass builds a graph of its own, for a second derivative."""
        self.inner_backwards = 0
        """Reentrant checkpointing runs these within the script's own."""
        self._added: list[tuple[int, str, Entry]] = []
        self._added_in_backward: list[Entry] = []
        self._added_in_forward: set[str] = set()
        self._uncommitted_names: Counter[str] = Counter()
        self._committed_names: dict[str, None] = {}
        self._without_graph = CallsWithoutGraph(recorder)
        self._computed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def read_to(self, depth: Depth) -> None:
        self.depth = depth
        self.tape.skip_gradients(not depth.reads("gradient"))

    def begin_forward(
        self, module: nn.Module, model: Model | None, args: Sequence[object], kwargs: dict[str, object]
    ) -> Pass:
        current = Pass(random_state.snapshot() if self.depth.is_full else {}, model)
        given = list(_inputs(module, args, kwargs, self._note))
        current.continues_graph = any(tensor.grad_fn is not None for _, tensor in given)
        if not self.depth.reads("input"):
            return current
        inputs = [
            (name, tensor)
            for name, tensor in given
            if tensor.grad_fn is None and not isinstance(tensor, nn.Parameter)
        ]
        observations = self._recorder.observe_all([tensor for _, tensor in inputs])
        detaches = any(framework.detaches_activations for framework in frameworks.in_use())
        for (name, tensor), seen in zip(inputs, observations, strict=True):
            # What a model computed earlier, and the script detached, may differ by rounding.
            if seen and (_storage(tensor) in self._computed or (tensor.requires_grad and detaches)):
                current.entries.append(Entry(name, "forward", "activation", seen))
            elif seen:
                current.entries.append(Entry(name, "data", "input", seen))
                if self.depth.is_full:
                    self._count_tokens(current.counts, name, tensor)
                    self._read_samples(current, name, tensor)
        current.input_count = len(current.entries)
        return current

    def _read_samples(self, current: Pass, name: str, tensor: Tensor) -> None:
        """Of the inputs that have a row for each sample, as the first one has."""
        shape = () if tensor.is_nested or type(tensor) is not Tensor else tuple(tensor.shape)
        has_samples = shape and 0 < shape[0] <= _MOST_SAMPLES and shape[0] == current.counts["samples"]()
        is_dense = has_samples and tensor.layout is torch.strided
        if is_dense and (
            rows := self._recorder.observe_rows(tensor.contiguous() if tensor.is_cpu else tensor)
        ):
            current.samples.append((name, shape, rows))

    def _count_tokens(self, counts: dict[str, Later], name: str, tensor: Tensor) -> None:
        if not tensor.is_nested and (shape := Tensor.size(tensor)):
            counts.setdefault("samples", functools.partial(int, shape[0]))
        is_labels = name.rpartition(".")[2] in ("labels", "target")
        if is_labels and tensor.dtype == torch.int64 and type(tensor) is Tensor and "tokens" not in counts:
            counts["tokens"] = functools.partial(int, tensor.numel())
            with unseen():
                counting = (tensor != -100).sum()
            if loss_tokens := read_later(self._recorder, counting):
                counts["loss_tokens"] = loss_tokens

    def end_forward(self, current: Pass, output: object) -> None:
        drawn = ((name, self.observe(state)) for name, state in random_state.drawn_from(current.generators))
        start = current.input_count
        current.entries[start:start] = [Entry(name, "rng", "generator", seen) for name, seen in drawn if seen]
        current.generators = {}
        self.tape.attach_hooks()
        for _, tensor in walk("", output):
            self.tape.hook(tensor, current, [])

    def mark_computed(self, output: object, inputs: object) -> None:
        given = {_storage(tensor) for _, tensor in walk("", inputs)}
        storages = (_storage(tensor) for _, tensor in walk("", output) if tensor.is_floating_point())
        self._computed.update(storage for storage in storages if storage is not None and storage not in given)

    def output(self, current: Pass, path: str, model: Model, output: object) -> None:
        for name, tensor in _outputs(path, output, self._note):
            if entry := self.tape.output(current, name, model, tensor):
                current.entries.append(entry)
                if not torch.is_grad_enabled():
                    self._without_graph.add(name, current, entry)

    def recomputed(self, path: str, output: object) -> None:
        """Reentrant checkpointing builds a module's graph only now, so its gradient is hooked now."""
        for name, tensor in _outputs(path, output, self._note):
            if call := self._without_graph.take(name, tensor, is_nested=self.inner_backwards > 0):
                self.tape.hook(tensor, call.forward_pass, [call.entry])

    def is_within_backward(self) -> bool:
        """Whether autograd runs this code, rather than another thread of the script at the same time."""
        return self.in_backward and torch_compat.is_in_backward()

    def is_recomputed(self, name: str) -> bool:
        """Checkpointing runs forward code again within backward, with gradients on. A hook has them off."""
        has_graph = self.is_within_backward() and torch.is_grad_enabled() and not self.creates_graph
        return has_graph and name in self._added_in_forward

    def add(self, name: str, observation: Observation, current: Pass | None) -> None:
        entry = Entry(name, "backward" if self.in_backward else "forward", "custom", observation)
        if self.in_backward:
            self._added_in_backward.append(entry)
            self._committed_names[name] = None
            return
        self._added_in_forward.add(name)
        if current is not None:
            current.entries.append(entry)
            current.added.append(name)
            self._uncommitted_names[name] += 1
        else:
            self._added.append((next(_serials), name, entry))

    def added_in_vain(self, step_ends: bool) -> list[str]:
        """The names of the added values that no step will hold."""
        return [*+self._uncommitted_names, *(() if step_ends else self._committed_names)]

    def begin_backward(self, fail: Callable[[Exception], None]) -> None:
        self.in_backward = True
        self.tape.attach_hooks()
        self.tape.begin_backward(fail)

    def reached(self) -> list[Pass]:
        """The forward passes that this backward pass went through, oldest first."""
        return sorted(set(self.tape.reached()), key=lambda reached: reached.serial)

    def has_added(self) -> bool:
        return bool(self._added)

    def commit(
        self,
        passes: list[Pass],
        losses: Sequence[Tensor],
        scale: Later | None,
        probed: dict[str, Any],
        parameter_name: Callable[[Tensor], str],
    ) -> Callable[[], Microbatch]:
        """Hands the recorder one microbatch: these passes, the loss, and the gradients.

        Call the result once the step has arrived.
        """
        fresh = [reached for reached in passes if not reached.is_committed]
        runs = [(reached.serial, reached.entries) for reached in fresh]
        runs += [(at, [entry]) for at, _, entry in self._added]
        entries = [entry for _, run in sorted(runs, key=lambda run: run[0]) for entry in run]
        losses = losses if self.depth.reads("loss") else ()
        # Only backward has waited for the stream that made the loss, so it is not read any sooner.
        entries += [Entry("loss", "loss", "loss", seen) for loss in losses if (seen := self.observe(loss))]
        self.tape.commit(entries, self._added_in_backward, self.count, parameter_name)

        counts: dict[str, Later] = {}
        samples = [each for reached in fresh for each in reached.samples]
        for reached in fresh:
            counts = reached.counts | counts
            reached.is_committed = True
            self._uncommitted_names.subtract(reached.added)
            self._committed_names |= dict.fromkeys(reached.added)
        self._committed_names |= {name: None for _, name, _ in self._added}
        self.count += 1
        self._added = []
        self.abandon_backward()
        in_use = frameworks.in_use()
        new = (loss for loss in losses if not any(framework.repeats_loss(loss) for framework in in_use))
        scalars = [each for loss in new if loss.numel() == 1 and (each := read_later(self._recorder, loss))]
        return functools.partial(_microbatch, scalars, scale, counts, probed, samples)

    def abandon_backward(self) -> None:
        self.in_backward, self._added_in_backward = False, []
        self.tape.abandon_backward()

    def commit_added(self) -> None:
        """Hands the recorder what the script added after the step's last backward pass."""
        self.tape.commit_apart([entry for _, _, entry in self._added])
        self._added = []

    def end_step(self) -> None:
        self.count = 0
        for of_step in (self._without_graph, self._uncommitted_names, self._committed_names):
            of_step.clear()


def _microbatch(
    losses: list[Later],
    scale: Later | None,
    counts: dict[str, Later],
    probed: dict[str, Any],
    samples: list[tuple[str, Sequence[int], Rows]],
) -> Microbatch:
    divisor = (scale() if scale else 1) or 1
    known: dict[str, Any] = {name: int(count()) for name, count in counts.items()} | probed
    known["inputs"] = [(name, shape, rows.sum()) for name, shape, rows in samples]
    if "weight" in known:
        known["weight"] /= divisor
    return Microbatch(sum(loss() for loss in losses) / divisor if losses else None, **known)


def _outputs(path: str, output: object, note: Note) -> Iterable[tuple[str, Tensor]]:
    return walk(path or "output", output, note)


def _inputs(
    module: nn.Module, args: Sequence[object], kwargs: dict[str, object], note: Note
) -> Iterator[tuple[str, Tensor]]:
    names = argument_names(getattr(type(innermost(module)), "forward", None))
    for index, value in enumerate(args):
        yield from walk(names[index] if index < len(names) else f"args[{index}]", value, note)
    yield from walk("", kwargs, note)


@functools.lru_cache(maxsize=256)
def argument_names(forward: Callable[..., Any]) -> list[str]:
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

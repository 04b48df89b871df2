"""Turns what the hooks see into steps."""

from __future__ import annotations

import functools
import json
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from . import _environment, _graph, _health, _optimizers, _strict
from ._models import Models, is_compiled, wrapped
from ._native import Error, Observation, Recorder, Sink, use_threads
from ._passes import Pass, Passes
from ._probes import Probes
from ._reader import Reader
from ._tensors import walk

Result = TypeVar("Result")


class Tracker:
    """One process's recording. `stop` must raise; it gets the failure, if there was one."""

    def __init__(self, sink: Sink, config: dict[str, Any], stop: Callable[[str | None], None]) -> None:
        self.sink, self.config, self._stop = sink, config, stop
        self.on_start: Callable[[], None] = lambda: None
        self.failure: str | None = None
        self.recorder = Recorder(json.dumps(config))
        self.models = Models(self.recorder.suggest_group)
        self.reader = Reader(self.recorder, config["health"], self.note)
        self.passes = Passes(self.recorder, self.reader, self.guard)
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.loss_scale: float | None = None
        self.probes: Probes | None = None
        self._number: int | None = None
        """Of the step in progress, once the first has ended."""
        self._steps_before: int | None = 0
        self._is_stopped = False
        self._is_resume_checked = False
        self._has_kinks = False
        self._rates = _health.Rates()
        self._notes: dict[str, bool] = {}
        self._compute_dtypes: set[torch.dtype] = set()
        self._initial: set[str] = set()
        self._hooks: dict[int, tuple[weakref.ref[Tensor], RemovableHandle]] = {}
        self._loose_names: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._begin_step()

    def _begin_step(self) -> None:
        use_threads(torch.get_num_threads())
        self._started = time.perf_counter()
        self._received: list[Optimizer] = []
        self._stepped: list[Optimizer] = []
        self._with_gradient: dict[int, Tensor] = {}
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._recorded: set[tuple[str, str]] = set()

    def guard(self, action: Callable[..., Result], *arguments: object) -> Result | None:
        """A fault in samerun must fail the recording, even in a script that catches everything."""
        if self._is_stopped:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self.failure = (
                str(error) if isinstance(error, Error) else f"internal error, please report it: {error!r}"
            )
            self._halt()
            return None

    def _halt(self) -> None:
        self._is_stopped = True
        self._stop(self.failure)

    def insist(self) -> None:
        if self._is_stopped:
            self._stop(self.failure)

    def note(self, text: str) -> None:
        self._notes.setdefault(text, False)

    def release(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()

    def probe(self, request: dict[str, Any]) -> None:
        self.probes = Probes(request)
        self.probes.begin_step(None)
        self.reader.tell(self.probes.recorded)

    # Forward

    def begin_forward(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> Pass:
        if self._stepped and next(module.parameters(), None) is not None:
            self._end_step()
        model = self.models.call(module, self._optimized)
        current = self.passes.begin_forward(module, model, args, kwargs)
        if self._number is None:
            self._before_first_step(current)
        return current

    def _before_first_step(self, current: Pass) -> None:
        if self.config["determinism"]:
            _strict.set_flags()
        enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._compute_dtypes.update(map(torch.get_autocast_dtype, enabled))
        if current.model is None or current.model.prefix is not None:
            return
        for role, kind in (("parameter", "_parameters"), ("buffer", "_buffers")):
            for path, tensor in current.model.tensors(kind):
                # A lazy module's parameters are taken when the optimizer first sees them.
                if not torch.nn.parameter.is_lazy(tensor) and (seen := self.reader.observe(tensor)):
                    current.initial.append((path, role, seen))

    def output(self, current: Pass | None, module: nn.Module, output: object) -> None:
        """`current` is None for a module that backward recomputes."""
        compiled = is_compiled(module)
        inner = wrapped(module) if module._modules else None
        if compiled:
            self.note("activations inside torch.compile, and their gradients")
        if (inner is None or compiled) and (
            found := self.models.find(module) or (inner and self.models.find(inner))
        ):
            if current is None:
                self.passes.recomputed(found[0], output)
            else:
                self.passes.output(current, *found, output)

    def add(self, name: str, value: object, current: Pass | None) -> None:
        tensors = list(walk(name, value)) or [(name, _as_tensor(name, value))]
        for part, tensor in tensors:
            if seen := self.guard(self.reader.observe, tensor):
                self.passes.add(part, seen, current)

    def _optimized(self) -> list[set[int]]:
        return [set(map(id, _optimizers.parameters(optimizer))) for optimizer in self.optimizers.values()]

    def _add_initial(self, name: str, role: str, observation: Observation | None) -> None:
        if name not in self._initial and observation is not None:
            self._initial.add(name)
            self.recorder.add(name, "init", role, None, observation)

    # Backward

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        if any(loss.is_cuda for loss in losses) and torch.cuda.is_current_stream_capturing():
            raise Error("a backward pass inside a CUDA graph cannot be recorded; record a run without graphs")
        if self._stepped:
            self._end_step()
        for parameter in self._candidates():
            known = self._hooks.get(id(parameter))
            if (
                (known is None or known[0]() is not parameter)
                and parameter.requires_grad
                and parameter.is_leaf
            ):
                handle = parameter.register_post_accumulate_grad_hook(
                    functools.partial(self.guard, self._on_gradient)
                )
                self._hooks[id(parameter)] = (weakref.ref(parameter), handle)
        if self._number is None:
            self._has_kinks = self._has_kinks or _graph.has_kinks(losses)
        if self.probes is not None:
            self.probes.begin_backward(losses)
        self.passes.begin_backward(losses)

    def _candidates(self) -> list[Tensor]:
        optimized = (
            each for optimizer in self.optimizers.values() for each in _optimizers.parameters(optimizer)
        )
        owned = (each for model in self.models.called for _, each in model.tensors("_parameters"))
        return [
            each for each in (optimized if self.optimizers else owned) if not torch.nn.parameter.is_lazy(each)
        ]

    def _on_gradient(self, parameter: Tensor) -> None:
        if self.passes.in_backward and (gradient := parameter.grad) is not None:
            self._with_gradient[id(parameter)] = parameter
            self.passes.parameter_gradient(parameter, gradient)

    def end_backward(self, losses: Sequence[Tensor]) -> None:
        # FSDP sets gradients itself, and an earlier microbatch's gradient still counts in this one.
        for parameter in reversed(self._candidates()):
            counts = id(parameter) in self._with_gradient or hasattr(parameter, "device_mesh")
            if counts and not self.passes.has_gradient(parameter):
                self._on_gradient(parameter)
        for reached in self.passes.reached():
            if reached.model is not None:
                self.models.train(reached.model)
                for path, role, seen in reached.initial if self._number is None else ():
                    self._add_initial(reached.model.name(path), role, seen)
        scalars = [float(loss.detach().real) for loss in losses if loss.numel() == 1]
        scale, probed = self.loss_scale or 1, {} if self.probes is None else self.probes.loss
        if probed:
            probed["weight"] /= scale
        loss = sum(scalars) / scale if scalars else None
        self.passes.commit(loss, probed, lambda key: self._name(self._with_gradient[key]))
        self._end_step_if_done()

    def _name(self, parameter: Tensor) -> str:
        """Looked up once a step. The entry holds the parameter, so that no other can take its id."""
        known = self._names.get(id(parameter))
        if known is None:
            loose = self._loose_names.get(parameter) if self._loose_names else None
            name = loose or self.models.parameter_name(parameter) or self._name_loose(parameter)
            known = self._names[id(parameter)] = (name, parameter)
        return known[0]

    def _name_loose(self, parameter: Tensor) -> str:
        """A tensor that belongs to no module that ran is named by its place in its optimizer."""
        self._loose_names[parameter] = f"params[{len(self._loose_names)}]"
        for optimizer in self.optimizers.values():
            if any(each is parameter for each in _optimizers.parameters(optimizer)):
                for index, each in enumerate(_optimizers.parameters(optimizer)):
                    if self.models.find(each) is None:
                        self._loose_names[each] = f"params[{index}]"
        return str(self._loose_names[parameter])

    # Optimizer

    def before_step(self, optimizer: Optimizer) -> None:
        self.optimizers[id(optimizer)] = optimizer
        if any(optimizer is stepped for stepped in self._stepped):
            self._end_step()
        if not self._is_resume_checked:
            self._is_resume_checked = True
            self._steps_before = _optimizers.steps_taken(optimizer)

    def receive(self, optimizer: Optimizer, is_skipped: bool = False) -> None:
        """Records what the optimizer starts from. With a closure, that is after the closure's first call."""
        if any(optimizer is received for received in self._received):
            return
        self._received.append(optimizer)
        prefix = f"optimizer{len(self._received)}." if len(self._received) > 1 else ""
        # A fused optimizer is told of an overflow, and skips the step itself.
        is_skipped = is_skipped or bool(getattr(optimizer, "found_inf", False))
        scaler = {"loss_scale": self.loss_scale, "skipped_for_overflow": is_skipped}
        settings = {name: str(value) for name, value in scaler.items() if value} | dict(
            _optimizers.hyperparameters(optimizer)
        )
        for name, value in settings.items():
            self.recorder.setting(prefix + name, value)
        if not prefix:
            self.passes.commit_added()
            if self.config["health"]:
                self.recorder.metric("lr_rise_is_scheduled", self._rates.is_scheduled_rise(optimizer))
        for parameter in _optimizers.parameters(optimizer):
            if self._number is None and self._name(parameter) not in self._initial:
                self._add_initial(self._name(parameter), "parameter", self.reader.observe(parameter))
            if self._number is None and self.config["health"]:
                self.reader.remember(self._name(parameter), parameter)
            if (gradient := parameter.grad) is not None:
                self._record(f"{self._name(parameter)}.grad", "optimizer", "received_gradient", gradient)

    def after_step(self, optimizer: Optimizer) -> None:
        for parameter in _optimizers.parameters(optimizer):
            name = self._name(parameter)
            for kind, piece, tensor in _optimizers.state(optimizer, parameter):
                self._record(f"{name}.{piece}", "optimizer", f"state:{kind}", tensor)
            # A frozen parameter was recorded at step 0, and a change to it shows in the next forward pass.
            if parameter.requires_grad or parameter.grad is not None:
                self._record(name, "optimizer", "parameter", parameter)
            self._with_gradient.pop(id(parameter), None)
        self._stepped.append(optimizer)
        self._end_step_if_done()

    # Steps

    def _end_step_if_done(self) -> None:
        """Optimizers that step one after another share a step, which stays open while gradients wait."""
        if self._stepped and not self.passes.in_backward:
            waiting = self._with_gradient.keys()
            if not waiting or all(waiting.isdisjoint(parameters) for parameters in self._optimized()):
                self._end_step()

    def flush(self) -> None:
        self.guard(self._flush)

    def _flush(self) -> None:
        if self._stepped:
            self._end_step()
        if self._number is not None and self.passes.has_added():
            # The user asked for these to be compared, so they get a closing step of their own.
            self.passes.commit_added()
            self.reader.collect()
            self.sink.push(self.recorder, self._number, None)
        elif self._number is not None and self.passes.count > 0:
            self.sink.note("backward passes after the last optimizer step")

    def _end_step(self) -> None:
        for model in self.models.trained:
            for path, buffer in model.buffers():
                self._record(model.name(path), "buffers", "buffer", buffer)
        if self.passes.count == 0:
            self.note("forward passes and their gradients, in steps without a call of backward()")
        elif not self.models.called:
            self.note("inputs and activations, in steps that call no nn.Module outside torch.compile")
        milliseconds = round((time.perf_counter() - self._started) * 1e3, 3)
        is_first = self._number is None
        number = self._start() if self._number is None else self._number
        for text in [text for text, is_sent in self._notes.items() if not is_sent]:
            self.sink.note(text)
            self._notes[text] = True
        if self.probes is not None:
            self.probes.end_step(number)
        self.reader.collect()
        # First, or a signal handler that exits during the push would have this step ended twice.
        self._number = number + 1
        self.models.end_step()
        self.passes.end_step()
        self._begin_step()
        # A resume has no step 0.
        goes_on = not (is_first and number == 1) or self.sink.push(self.recorder, 0, None)
        goes_on = goes_on and self.sink.push(self.recorder, number, milliseconds)
        if not goes_on:
            self._halt()
        if self.probes is not None:
            self.probes.begin_step(number + 1)

    def _start(self) -> int:
        """Opens the sink, and returns the number of this process's first step."""
        # A model whose turn comes in step 2, as a GAN's generator's does, is still as it started.
        for optimizer in list(self.optimizers.values()):
            for parameter in _optimizers.parameters(optimizer):
                found = self.models.find(parameter)
                if found and found[1] in self.models.called and self._name(parameter) not in self._initial:
                    self._add_initial(self._name(parameter), "parameter", self.reader.observe(parameter))
        parameters = [each for optimizer in self._stepped for each in _optimizers.parameters(optimizer)]
        process = _environment.describe(parameters, self._compute_dtypes)
        if self.config["health"]:
            process["config"]["shuffled_data"] = _health.is_data_shuffled()
        taken_earlier = self.sink.start(
            json.dumps(process | {"has_kinks": self._has_kinks}), json.dumps(self.config)
        )
        self.on_start()
        if self.config["first_step"] and not taken_earlier:
            return int(self.config["first_step"])
        if self._steps_before is None and not taken_earlier:
            self.note(
                "the step that this run resumed from: its optimizer keeps no count, so pass --first-step"
            )
        return (self._steps_before or taken_earlier) + 1

    def _record(self, name: str, phase: str, role: str, tensor: Tensor) -> None:
        # Two optimizers may hold the same parameter, or give the same name to loose ones.
        while (name, role) in self._recorded:
            name += "'"
        self._recorded.add((name, role))
        self.reader.record(name, phase, role, tensor)


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"cannot add {name}: a {type(value).__name__} is no tensor, array or number"
        ) from error

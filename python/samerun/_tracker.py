"""Turns what the hooks see into steps."""

from __future__ import annotations

import json
import sys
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
from ._arithmetic import Arithmetic
from ._cuda_graphs import CapturedStep, CapturedSteps
from ._detour import Detour
from ._lists import Lists
from ._models import Models, is_compiled, wrapped
from ._native import Error, Observation, ParameterHook, PlannedPass, Sink
from ._numbers import Later, number_later
from ._outbox import LateFacts, Outbox
from ._passes import Pass, Passes
from ._probes import Probes
from ._tensors import walk

Result = TypeVar("Result")


class Tracker:
    """One process's recording. `stop` must raise; it gets the failure, if there was one."""

    def __init__(self, sink: Sink, config: dict[str, Any], stop: Callable[[str | None], None]) -> None:
        self.sink, self.config, self._stop = sink, config, stop
        self.on_start: Callable[[], None] = lambda: None
        self.failure: str | None = None
        self._detour = Detour(json.dumps(config), self.note)
        self.recorder = self._detour.recorder
        self.models = Models(self.recorder.suggest_group)
        self.passes = Passes(self.recorder)
        self.captured_steps = CapturedSteps()
        self.arithmetic: Arithmetic | None = Arithmetic()
        """It watches only the first step."""
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.loss_scale: Later | None = None
        self.probes: Probes | None = None
        self._number: int | None = None
        """Of the step in progress, once the first has ended."""
        self._steps_before: int | None = 0
        self._outbox = Outbox(self.recorder, sink)
        self._steps_that_cannot_stop = 0
        self._is_stopped = False
        self._is_resume_checked = False
        self._has_kinks = False
        self._rates = _health.Rates(self.recorder)
        self._notes: dict[str, bool] = {}
        self._initial: set[str] = set()
        self._gradient_hook = ParameterHook(self.passes.tape)
        self._hooks: dict[int, tuple[weakref.ref[Tensor], RemovableHandle]] = {}
        self._loose_names: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._begin_step()

    def _begin_step(self) -> None:
        self.recorder.use_threads(torch.get_num_threads())
        self._started = time.perf_counter()
        self._received: list[Optimizer] = []
        self._stepped: list[Optimizer] = []
        self._with_gradient: dict[int, Tensor] = {}
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._lists = Lists(self.recorder)
        self._facts = LateFacts()

    def guard(self, action: Callable[..., Result], *arguments: object) -> Result | None:
        """A fault in samerun must fail the recording, even in a script that catches everything."""
        if self._is_stopped:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        is_expected = isinstance(error, Error)
        self.failure = str(error) if is_expected else f"internal error, please report it: {error!r}"
        self._halt()

    def _halt(self) -> None:
        self._is_stopped = True
        self._outbox.discard()
        self.passes.tape.abandon_backward()
        self._stop(self.failure)

    def insist(self) -> None:
        if self._is_stopped:
            self._stop(self.failure)

    def note(self, text: str) -> None:
        self._notes.setdefault(text, False)

    def release(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._outbox.discard()
        self.recorder.close()

    def probe(self, request: dict[str, Any]) -> None:
        self.probes = Probes(request)
        self.probes.begin_step(None)
        self._detour.tell(self.probes.recorded)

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
        if self.arithmetic is not None:
            self.arithmetic.see_training_forward()
        if current.model is None or current.model.prefix is not None:
            return
        for role, kind in (("parameter", "_parameters"), ("buffer", "_buffers")):
            # A lazy module's parameters are taken when the optimizer first sees them.
            named = [each for each in current.model.tensors(kind) if not torch.nn.parameter.is_lazy(each[1])]
            observations = self.recorder.observe_all([tensor for _, tensor in named])
            paths = (path for path, _ in named)
            current.initial += [
                (path, role, seen) for path, seen in zip(paths, observations, strict=True) if seen
            ]

    def planned(self, current: Pass | None) -> PlannedPass | None:
        """The quick way for this pass's outputs, unless something has to see each call of a module."""
        if current is None or self.arithmetic is not None or self.probes is not None:
            return None
        return PlannedPass(self.passes.tape, self.models.plan, current, self._fail)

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
                if inner is None and not compiled:
                    self.models.plan.add(module, found[0] or "output", found[1])

    def add(self, name: str, value: object, current: Pass | None) -> None:
        tensors = list(walk(name, value)) or [(name, _as_tensor(name, value))]
        for part, tensor in tensors:
            if seen := self.guard(self.recorder.observe, tensor):
                self.passes.add(part, seen, current)

    def _optimized(self) -> list[set[int]]:
        return [set(map(id, _optimizers.parameters(optimizer))) for optimizer in self.optimizers.values()]

    def _add_initial(self, name: str, role: str, observation: Observation | None) -> None:
        if name not in self._initial and observation is not None:
            self._initial.add(name)
            self.recorder.add(name, "init", role, observation)

    def _add_initial_parameters(self, parameters: list[Tensor]) -> None:
        new = [parameter for parameter in parameters if self._name(parameter) not in self._initial]
        for parameter, seen in zip(new, self.recorder.observe_all(new), strict=True):
            self._add_initial(self._name(parameter), "parameter", seen)

    # Backward

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        if self._stepped:
            self._end_step()
        for parameter in self._candidates():
            known = self._hooks.get(id(parameter))
            if (
                (known is None or known[0]() is not parameter)
                and parameter.requires_grad
                and parameter.is_leaf
            ):
                handle = parameter.register_post_accumulate_grad_hook(self._gradient_hook)
                self._hooks[id(parameter)] = (weakref.ref(parameter), handle)
        if self._number is None:
            self._has_kinks = self._has_kinks or _graph.has_kinks(losses)
        if self.arithmetic is not None:
            self.arithmetic.see_backward(losses)
        if self.probes is not None:
            self.probes.begin_backward(losses)
        self.passes.begin_backward(self._fail)

    def _candidates(self) -> list[Tensor]:
        optimized = (
            each for optimizer in self.optimizers.values() for each in _optimizers.parameters(optimizer)
        )
        owned = (each for model in self.models.called for _, each in model.tensors("_parameters"))
        return [
            each for each in (optimized if self.optimizers else owned) if not torch.nn.parameter.is_lazy(each)
        ]

    def abandon_backward(self) -> None:
        self._with_gradient |= self.passes.tape.parameters(only_read=False)
        self.passes.abandon_backward()

    def end_backward(self, losses: Sequence[Tensor]) -> None:
        tape = self.passes.tape
        self._with_gradient |= tape.parameters(only_read=False)
        read = tape.parameters(only_read=True)
        # FSDP sets gradients itself, and an earlier microbatch's gradient still counts in this one.
        if unread := [
            each
            for each in reversed(self._candidates())
            if id(each) not in read and (id(each) in self._with_gradient or hasattr(each, "device_mesh"))
        ]:
            tape.parameter_gradients(unread)
            self._with_gradient |= tape.parameters(only_read=False)
        for reached in self.passes.reached():
            if reached.model is not None:
                self.models.train(reached.model)
                for path, role, seen in reached.initial if self._number is None else ():
                    self._add_initial(reached.model.name(path), role, seen)
        probed = {} if self.probes is None else self.probes.loss
        self._facts.microbatches.append(self.passes.commit(losses, self.loss_scale, probed, self._name))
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

    def receive(
        self, optimizer: Optimizer, is_skipped: bool = False, gradients: list[Tensor | None] | None = None
    ) -> None:
        """Records what the optimizer starts from. With a closure, that is after the closure's first call."""
        if any(optimizer is received for received in self._received):
            return
        self._received.append(optimizer)
        prefix = f"optimizer{len(self._received)}." if len(self._received) > 1 else ""
        self._facts.settings.append(self._settings(optimizer, prefix, is_skipped))
        if not prefix:
            self.passes.commit_added()
            if self.config["health"]:
                self._facts.metrics["lr_rise_is_scheduled"] = self._rates.is_scheduled_rise(optimizer)
        parameters = _optimizers.parameters(optimizer)
        if self._number is None:
            self._add_initial_parameters(parameters)
            if self.config["health"]:
                self.recorder.remember(list(map(self._name, parameters)), parameters)
        gradients = gradients or [each.grad for each in parameters]
        trained = [
            (each, held) for each, held in zip(parameters, gradients, strict=False) if held is not None
        ]
        self._lists.received_gradients(
            [self._name(each) for each, _ in trained], [each for _, each in trained]
        )

    def _settings(self, optimizer: Optimizer, prefix: str, is_skipped: bool) -> Callable[[], dict[str, str]]:
        scale, hyperparameters = self.loss_scale, _optimizers.hyperparameters(optimizer, self.recorder)
        # A fused optimizer is told of an overflow, and skips the step itself.
        overflow = number_later(self.recorder, is_skipped or getattr(optimizer, "found_inf", False))

        def settings() -> dict[str, str]:
            scaler = {"loss_scale": scale and scale(), "skipped_for_overflow": bool(overflow())}
            texts = {name: str(value) for name, value in scaler.items() if value} | hyperparameters()
            return {prefix + name: text for name, text in texts.items()}

        return settings

    def after_step(self, optimizer: Optimizer) -> None:
        self._record_update(optimizer)
        self._end_step_if_done()

    def replayed(self, steps: list[CapturedStep]) -> None:
        """A CUDA graph has stepped these, and left its gradients and its results where they can be read."""
        for optimizer, gradients in steps:
            self.before_step(optimizer)
            self.receive(optimizer, gradients=gradients)
            self._record_update(optimizer)
        self._end_step_if_done()

    def _record_update(self, optimizer: Optimizer) -> None:
        parameters = _optimizers.parameters(optimizer)
        self._lists.update(optimizer, list(map(self._name, parameters)), parameters)
        for parameter in parameters:
            self._with_gradient.pop(id(parameter), None)
        self._stepped.append(optimizer)

    # Steps

    def _end_step_if_done(self) -> None:
        """Optimizers that step one after another share a step, which stays open while gradients wait."""
        if self._stepped and not self.passes.in_backward:
            waiting = self._with_gradient.keys()
            if not waiting or all(waiting.isdisjoint(parameters) for parameters in self._optimized()):
                self._end_step()

    def flush(self) -> None:
        self.guard(self._flush)

    def drain(self) -> None:
        """Waits for the steps that have ended and are still on a GPU, and ends no other."""
        self.guard(self._outbox.deliver, True)

    def _flush(self) -> None:
        if self._stepped:
            self._end_step()
        if self._number is None:
            return
        if self.passes.has_added():
            # The user asked for these to be compared, so they get a closing step of their own.
            self.passes.commit_added()
            self._outbox.put(self._number, self._facts)
        elif self.passes.count > 0:
            self.note("backward passes after the last optimizer step")
        self._send_notes()
        self._outbox.deliver(must_wait=True)

    def _send_notes(self) -> None:
        for text in [text for text, is_sent in self._notes.items() if not is_sent]:
            self.sink.note(text)
            self._notes[text] = True
        for warning in self.recorder.take_warnings():
            print(f"samerun: warning: {warning}", file=sys.stderr)

    def _end_step(self) -> None:
        models = self.models.trained
        if buffers := [(model.name(path), buffer) for model in models for path, buffer in model.buffers()]:
            self._lists.buffers(buffers)
        if self.passes.count == 0:
            self.note("forward passes and their gradients, in steps without a call of backward()")
        elif not self.models.called:
            self.note("inputs and activations, in steps that call no nn.Module outside torch.compile")
        milliseconds = round((time.perf_counter() - self._started) * 1e3, 3)
        is_first = self._number is None
        number = self._start() if self._number is None else self._number
        self._send_notes()
        if self.probes is not None:
            self.probes.end_step(number)
        facts = self._facts
        # First, or a signal handler that exits during the delivery would have this step ended twice.
        self._number = number + 1
        self.models.end_step()
        self.passes.end_step()
        self._begin_step()
        # A resume has no step 0.
        if is_first and number == 1:
            self._outbox.put(0, LateFacts())
        self._outbox.put(number, facts, milliseconds)
        self._steps_that_cannot_stop -= 1
        # A run that is to stop must do so before the script can save this step's weights.
        if not self._outbox.deliver(must_wait=self._steps_that_cannot_stop < 0):
            self._halt()
        if self.probes is not None:
            self.probes.begin_step(number + 1)

    def _start(self) -> int:
        """Opens the sink, and returns the number of this process's first step."""
        # A model whose turn comes in step 2, as a GAN's generator's does, is still as it started.
        for optimizer in list(self.optimizers.values()):
            owned = ((each, self.models.find(each)) for each in _optimizers.parameters(optimizer))
            self._add_initial_parameters(
                [each for each, found in owned if found and found[1] in self.models.called]
            )
        parameters = [each for optimizer in self._stepped for each in _optimizers.parameters(optimizer)]
        arithmetic, self.arithmetic = self.arithmetic or Arithmetic(), None
        process = _environment.describe(parameters) | {"arithmetic": arithmetic.describe(parameters)}
        if self.config["health"]:
            process["config"]["shuffled_data"] = _health.is_data_shuffled()
        taken_earlier, self._steps_that_cannot_stop = self.sink.start(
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


def _as_tensor(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"cannot add {name}: a {type(value).__name__} is no tensor, array or number"
        ) from error

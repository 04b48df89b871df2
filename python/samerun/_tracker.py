"""Takes what the hooks see, and decides where a step begins and ends.

Everything flows one way: from a hook through the tracker to the part that reads it, and on to the recorder.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _environment, _failures, _gaps, _graph, _health, _optimizers, _strict
from ._arithmetic import Arithmetic
from ._cuda_graphs import CapturedStep, CapturedSteps
from ._delivery import Delivery
from ._detour import Detour
from ._gradients import ParameterGradients
from ._initial import InitialState
from ._lists import Lists
from ._models import Models, has_parameters, is_compiled, wrapped
from ._names import ParameterNames
from ._native import Error, PlannedPass, Sink
from ._numbers import Later
from ._outbox import LateFacts
from ._passes import Pass, Passes
from ._probes import Probes
from ._twin import Twin
from ._updates import Updates

Result = TypeVar("Result")


class Tracker:
    """One process's recording. `stop` ends the job and must raise. `give_up` is told of a failure."""

    def __init__(
        self, sink: Sink, config: dict[str, Any], stop: Callable[[], None], give_up: Callable[[str], None]
    ) -> None:
        self.config, self._sink, self._stop, self._give_up = config, sink, stop, give_up
        self._lock = threading.RLock()
        self.failure: str | None = None
        self.gaps = _gaps.Gaps()
        self._detour = Detour(json.dumps(config), self.gaps.note)
        self.recorder = self._detour.recorder
        self.models = Models(self.recorder.suggest_group)
        self.optimizers = _optimizers.Optimizers()
        self.passes = Passes(self.recorder, self.gaps.note)
        self.captured_steps = CapturedSteps()
        self.arithmetic: Arithmetic | None = Arithmetic()
        """It watches only the first step."""
        self.loss_scale: Later | None = None
        self.probes: Probes | None = None
        self.twin: Twin | None = None
        self._names = ParameterNames(self.models, self.optimizers)
        self._initial: InitialState | None = InitialState(self.recorder, self._names)
        """It is there until the first step has ended."""
        self._gradients = ParameterGradients(self.passes.tape)
        self._delivery = Delivery(sink, self.recorder, self.gaps)
        self._rates = _health.Rates(self.recorder)
        self._is_stopped = False
        self._choices = {"has_discrete_choices": False, "has_routers": False}
        self._begin_step()

    def _begin_step(self) -> None:
        self.recorder.use_threads(torch.get_num_threads())
        self._started = time.perf_counter()
        self._lists = Lists(self.recorder)
        self._updates = Updates(self.recorder, self._names, self._lists)
        self._facts = LateFacts()
        self._trainer: threading.Thread | None = None
        """The thread that has run this step's backward passes."""

    def guard(self, action: Callable[..., Result], *arguments: object) -> Result | None:
        """Runs samerun's part of a hook: one thread at a time, hidden from the script's modes and subclasses.

        A fault in it ends the recording, and never reaches the script.
        """
        if self._is_stopped or self.failure is not None:
            return None
        try:
            with self._lock, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                return action(*arguments)
        except BaseException as error:
            self._fail(error)
            return None

    def _fail(self, error: BaseException) -> None:
        if not _failures.is_own(error):
            raise error
        if self.failure is None:
            self.failure = _failures.describe(error)
            # What has just failed may fail again while it is cleared away.
            with suppress(Exception):
                self._abandon_step()
            self._give_up(self.failure)

    def _halt(self) -> None:
        self._is_stopped = True
        self._abandon_step()
        self._stop()

    def _abandon_step(self) -> None:
        self._delivery.discard()
        self.passes.abandon_backward()

    def stop_again_if_stopped(self) -> None:
        """A script may have caught the first stop, and trained on."""
        if self._is_stopped:
            self._stop()

    def forget(self, tensors: Sequence[Tensor]) -> None:
        """Drops the weak references to these, which would keep torch from swapping them."""
        self.passes.tape.forget_output()
        for tensor in tensors:
            for part in (self.models, self._names, self._gradients):
                part.forget(tensor)

    def release(self) -> None:
        with torch._C.DisableTorchFunction():
            self._gradients.release()
        self._delivery.discard()
        self.recorder.close()

    def probe(self, request: dict[str, Any]) -> None:
        self.probes = Probes(request)
        self.probes.begin_step(None)
        self._detour.tell(self.probes.recorded)

    # Forward

    def begin_forward(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> Pass:
        if (
            self._updates.done
            and self._trainer in (None, threading.current_thread())
            and has_parameters(module)
        ):
            self._end_step()
        model = self.models.call(module, self.optimizers.parameter_ids)
        current = self.passes.begin_forward(module, model, args, kwargs)
        if self._initial is not None:
            if self.config["determinism"]:
                _strict.set_flags()
            if self.arithmetic is not None:
                self.arithmetic.see_training_forward()
            if model is not None and model.prefix is None:
                self._initial.read_before(current, model, module)
            if self.twin is not None and model is not None:
                self.twin.perturb(each for _, each in model.tensors("_parameters"))
        return current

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
            self.gaps.note(_gaps.COMPILED_ACTIVATIONS)
        if (inner is None or compiled) and (
            found := self.models.find(module) or (inner and self.models.find(inner))
        ):
            if current is None:
                self.passes.recomputed(found[0], output)
            else:
                self.passes.output(current, *found, output)
                if inner is None and not compiled:
                    self.models.plan.add(module, found[0] or "output", found[1])

    def end_call(self, current: Pass | None, module: nn.Module, inputs: object, output: object) -> None:
        """An outermost module has returned. `current` is None during evaluation."""
        if current is not None:
            self.output(current, module, output)
            self.passes.end_forward(current, output)
        if has_parameters(module):
            self.passes.mark_computed(output, inputs)

    def add(self, parts: list[tuple[str, Tensor | None]], current: Pass | None) -> None:
        for name, tensor in parts:
            if tensor is None:
                self.gaps.note(_gaps.added_non_number(name))
            elif not self.passes.is_recomputed(name) and (seen := self.recorder.observe(tensor)):
                self.passes.add(name, seen, current)

    # Backward

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        this_thread = threading.current_thread()
        if self._trainer is not None and self._trainer is not this_thread and self._trainer.is_alive():
            raise Error(
                "two threads train at once, so their steps have no order; record each in a process of its own"
            )
        if self._updates.done:
            self._end_step()
        self._trainer = this_thread
        optimized = self.optimizers.parameter_lists()
        owned = (each for model in self.models.called for _, each in model.tensors("_parameters"))
        self._gradients.begin_backward(
            (each for listed in optimized for each in listed) if optimized else owned
        )
        if self._initial is not None:
            self._choices |= dict.fromkeys(_graph.choices(losses), True)
        if self.arithmetic is not None:
            self.arithmetic.see_backward(losses)
        if self.probes is not None:
            self.probes.begin_backward(losses)
        self.passes.begin_backward(self._fail)

    def abandon_backward(self) -> None:
        self._gradients.abandon_backward()
        self.passes.abandon_backward()

    def end_backward(self, losses: Sequence[Tensor]) -> None:
        self._gradients.end_backward()
        for reached in self.passes.reached():
            if reached.model is not None:
                self.models.train(reached.model)
                if self._initial is not None:
                    self._initial.add_trained(reached, reached.model)
        probed = {} if self.probes is None else self.probes.loss
        self._facts.microbatches.append(self.passes.commit(losses, self.loss_scale, probed, self._names.of))
        self._end_step_if_done()

    # Optimizer

    def before_step(self, optimizer: Optimizer) -> None:
        self.optimizers.add_stepping(optimizer)
        if self._updates.has_stepped(optimizer):
            self._end_step()

    def receive(
        self, optimizer: Optimizer, is_skipped: bool = False, gradients: list[Tensor | None] | None = None
    ) -> None:
        """Records what the optimizer starts from. With a closure, that is after the closure's first call."""
        update = self._updates.of(optimizer)
        if update.is_received:
            return
        self._facts.settings.append(self._updates.settings(update, self.loss_scale, is_skipped))
        if not self._updates.received:
            self.passes.commit_added()
            if self.config["health"]:
                self._facts.metrics["lr_rise_is_scheduled"] = self._rates.is_scheduled_rise(optimizer)
        if self._initial is not None:
            self._initial.add_parameters(update.parameters)
            if self.twin is not None:
                self.twin.perturb(update.parameters)
            if self.config["health"]:
                self.recorder.remember(update.names, update.parameters)
        self._updates.record_gradients(update, gradients)

    def after_step(self, optimizer: Optimizer) -> None:
        self._record_result(optimizer)
        self._end_step_if_done()

    def replayed(self, steps: list[CapturedStep]) -> None:
        """A CUDA graph has stepped these, and left its gradients and its results where they can be read."""
        for optimizer, gradients in steps:
            self.before_step(optimizer)
            self.receive(optimizer, gradients=gradients)
            self._record_result(optimizer)
        self._end_step_if_done()

    def _record_result(self, optimizer: Optimizer) -> None:
        update = self._updates.of(optimizer)
        self._updates.record_result(update)
        self._gradients.mark_taken(update.parameters)

    # Steps

    def flush(self) -> None:
        """Hands over all that the script has done, at its end."""
        self.guard(self._flush)

    @property
    def step(self) -> int:
        """Which step of this process is in progress, or 0 until the first has ended."""
        return self._delivery.count

    def drain(self) -> None:
        """Waits for the steps that have ended and are still on a GPU, and ends no other."""
        if self._initial is None:
            self.guard(self._delivery.send, True)

    def _flush(self) -> None:
        if self._updates.done:
            self._end_step()
        if self._initial is not None:
            return
        if self.passes.count > 0:
            self.gaps.note(_gaps.BACKWARD_AFTER_LAST_STEP)
        for name in self.passes.added_in_vain(step_ends=self.passes.has_added()):
            self.gaps.note(_gaps.added_outside_step(name))
        if self.passes.has_added():
            # The user asked for these to be compared, so they get a closing step of their own.
            self.passes.commit_added()
            self._delivery.put(self._facts)
            self._begin_step()
        self._delivery.send(must_wait=True)

    def _end_step_if_done(self) -> None:
        """Optimizers that step one after another share a step, which stays open while gradients wait."""
        is_due = self._updates.done and not self.passes.in_backward
        if is_due and not self._gradients.waits_for_any(self.optimizers.each_parameter_list()):
            self._end_step()

    def _end_step(self) -> None:
        models = self.models.trained
        if buffers := [(model.name(path), buffer) for model in models for path, buffer in model.buffers()]:
            self._lists.buffers(buffers)
        if self.passes.count == 0:
            self.gaps.note(_gaps.STEP_WITHOUT_BACKWARD)
        elif not self.models.called:
            self.gaps.note(_gaps.STEP_WITHOUT_MODULE)
        for name in self.passes.added_in_vain(step_ends=True):
            self.gaps.note(_gaps.added_outside_step(name))
        milliseconds = round((time.perf_counter() - self._started) * 1e3, 3)
        if self._initial is not None:
            self._start(self._initial)
        if self.probes is not None:
            self.probes.end_step(self._delivery.number())
        # The next step begins first. Otherwise a signal handler that exits would end this one twice.
        facts = self._facts
        for part in (self.models, self.passes, self._names, self._gradients):
            part.end_step()
        self._begin_step()
        self._delivery.put(facts, milliseconds)
        if not self._delivery.send():
            self._halt()
        if self.probes is not None:
            self.probes.begin_step(self._delivery.number())

    def _start(self, initial: InitialState) -> None:
        """Completes step 0 and opens the sink, since only now is all that the header needs known."""
        # A model whose turn comes in step 2, as a GAN's generator's does, is still as it started.
        for parameters in self.optimizers.parameter_lists():
            owned = ((each, self.models.find(each)) for each in parameters)
            initial.add_parameters(
                [each for each, found in owned if found and found[1] in self.models.called]
            )
        stepped = [each for update in self._updates.done for each in update.parameters]
        process: dict[str, Any] = _environment.describe(stepped, self._sink.run_name()) | {
            "optimizer_steps": self.optimizers.steps_before,
            "arithmetic": (self.arithmetic or Arithmetic()).describe(stepped),
            **self._choices,
        }
        if self.config["health"]:
            process["config"]["shuffled_data"] = _health.is_data_shuffled()
        self._initial, self.arithmetic = None, None
        self._delivery.start(process, self.config)

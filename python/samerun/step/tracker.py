"""Takes what the hooks see, and decides where a step begins and ends.

Everything flows one way: from a hook through the tracker to the part that reads it, and on to the recorder.
"""

import functools
import json
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import torch_compat
from .._native import Error, PlannedPass, Recorder, Sink
from ..discovery.found import Found
from ..discovery.models import has_parameters
from ..discovery.optimizers import wraps_others
from ..frameworks.framework import Framework
from ..guard.watch import Watch
from ..output.delivery import Delivery
from ..output.outbox import LateFacts
from ..probes.bisection import Probes
from ..recording import depth
from ..recording.gradients import ParameterGradients
from ..recording.lists import Lists
from ..recording.outputs import Outputs, Unread
from ..recording.passes import Pass, Passes
from ..recording.schedules import Context, Rates
from ..recording.settings import Settings
from ..recording.untrained import Untrained
from ..recording.updates import Updates
from ..support import gaps
from ..tensors.cuda_graphs import CapturedStep, CapturedSteps
from ..tensors.indirect import IndirectReader
from ..tensors.numbers import Later, number_later
from ..tokens.watch import TokenWatch
from .failsafe import Failsafe
from .first import FirstStep
from .states import Event, State, advance


class Step:
    """What lasts only for one step."""

    def __init__(self, recorder: Recorder, found: Found, note: gaps.Note, is_first: bool) -> None:
        recorder.use_threads(torch.get_num_threads())
        self.started = time.perf_counter()
        self.lists, self.settings = Lists(recorder), Settings(recorder, is_first)
        self.updates, self.facts = Updates(found, self.lists, note), LateFacts(self.settings.resolve)
        self.has_untrained = self.has_received = False
        self.trainer: threading.Thread | None = None
        """The thread that has run this step's backward passes."""


class Tracker(Failsafe):
    """One process's recording."""

    def __init__(
        self,
        sink: Sink,
        config: dict[str, Any],
        stop: Callable[[], None],
        give_up: Callable[[str], None],
        folder: Path | None = None,
    ) -> None:
        """`folder` is one that all processes of the command share."""
        super().__init__(stop, give_up)
        self.config, self._sink, self.gaps = config, sink, gaps.Gaps()
        self.step_on: str = config.get("step_on", "optimizer")
        self.reader = IndirectReader(json.dumps(config), self.gaps.note)
        self.recorder = recorder = self.reader.recorder
        self.found = found = Found(recorder, sink)
        self.passes = Passes(recorder, self.gaps.note)
        self.outputs = Outputs(found.models, self.passes, self.gaps.note)
        self.gradients = ParameterGradients(self.passes.tape)
        self.untrained = Untrained(found.models, recorder, found.cuts)
        self.captured_steps = CapturedSteps()
        self.loss_scale: Later | None = None
        self.probes: Probes | None = None
        self.first: FirstStep | None = FirstStep(config, recorder, found)
        self.delivery = Delivery(sink, recorder, self.gaps)
        self._rates, self._context = Rates(recorder), Context()
        self._state, self.step = State.FORWARD, Step(recorder, found, self.gaps.note, is_first=True)
        has_tokens = "by_token" in config or "check_sampler" in config
        self.tokens = TokenWatch(config, recorder, folder) if has_tokens else None
        guard = config.get("guard")
        self.watch = (
            None if guard is None else Watch(guard["audit_every"], recorder, found.models, self.gaps.note)
        )
        if self.watch is not None:
            self.watch.begin_step(config["first_step"] or 1)

    def _advance(self, event: Event) -> None:
        """The only place where a step ends."""
        self._state, ends = advance(self._state, event)
        if ends:
            self._end_step()

    def _abandon_step(self) -> None:
        self.delivery.discard()
        self.passes.abandon_backward()
        self._enter(None)

    def _enter(self, phase: str | None) -> None:
        if self.watch is not None:
            self.watch.enter(phase)

    def forget(self, tensors: Sequence[Tensor]) -> None:
        """Drops the weak references to these, which would keep torch from swapping them."""
        self.passes.tape.forget_output()
        for tensor in tensors:
            for part in (self.found.models, self.found.names, self.gradients, self.found.masters):
                part.forget(tensor)

    def release(self) -> None:
        with torch_compat.DisableTorchFunction():
            self.gradients.release()
        self.untrained.companions.averages.release()
        self._enter(None)
        self.delivery.discard()
        self.recorder.close()

    def probe(self, request: dict[str, Any]) -> None:
        self.probes = Probes(request, self.gaps.note)
        self.probes.begin_step(None)
        self.reader.tell(self.probes.recorded)

    # Forward

    def begin_forward(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> Pass:
        is_trainer = self.step.trainer in (None, threading.current_thread())
        if is_trainer and has_parameters(module):
            self._advance(Event.FORWARD_BEGINS)
        self._enter("forward")
        model = self.found.models.call(module, self.found.optimizers.parameter_ids)
        current = self.passes.begin_forward(module, model, args, kwargs)
        if self.first is not None:
            self.first.begin_forward(current, module)
        return current

    def planned(self, current: Pass | None) -> PlannedPass | Unread | None:
        """The quick way for this pass's outputs, unless something has to see each call of a module."""
        if current is None or self.first is not None or self.probes is not None:
            return None
        return self.outputs.planned(current, self._fail)

    def end_call(self, current: Pass | None, module: nn.Module, inputs: object, output: object) -> None:
        """An outermost module has returned. `current` is None during evaluation."""
        if current is not None:
            self.outputs.take(current, module, output)
            self.passes.end_forward(current, output)
        if has_parameters(module):
            self.passes.mark_computed(output, inputs)
            self.untrained.companions.see_call(module)
        if current is None:
            self.untrained.let_go()
        if current is not None and self.step_on == "forward":
            # A head may yet be called on these tokens, so their step ends only when others come.
            if self.tokens is not None and self.tokens.begins_anew(current):
                self._advance(Event.OVER)
            self._commit([current], [])
            if self.tokens is None:
                self._advance(Event.OVER)
            elif self.first is not None:
                self.first.held.append(module)

    def add(self, parts: list[tuple[str, Tensor | None]], current: Pass | None) -> None:
        for name, tensor in parts if self.passes.depth.reads("custom") else ():
            if tensor is None:
                self.gaps.note(gaps.Gap("added-non-number", name))
            elif not self.passes.is_recomputed(name) and (seen := self.recorder.observe(tensor)):
                self.passes.add(name, seen, current)

    # Backward

    def begin_backward(self, losses: Sequence[Tensor]) -> None:
        this_thread = threading.current_thread()
        if (
            self.step.trainer is not None
            and self.step.trainer is not this_thread
            and self.step.trainer.is_alive()
        ):
            raise Error(
                "two threads train at once, so their steps have no order; record each in a process of its own"
            )
        self._advance(Event.BACKWARD_BEGINS)
        self.step.trainer = this_thread
        self._enter("optimizer")
        self.gradients.begin_backward(self.found.weights.begin_backward(losses, self.step_on == "backward"))
        if self.first is not None:
            self.first.begin_backward(losses)
        if self.probes is not None:
            self.probes.begin_backward(losses)
        self.passes.begin_backward(self._fail)

    def abandon_backward(self) -> None:
        self._advance(Event.BACKWARD_ENDS)
        self.gradients.abandon_backward()
        self.passes.abandon_backward()

    def end_backward(
        self, losses: Sequence[Tensor], returned: list[tuple[Any, Tensor | None]] | None
    ) -> None:
        """`returned` pairs the inputs of `autograd.grad` with their gradients."""
        self.gradients.end_backward()
        self.gradients.add([pair for pair in returned or () if self.found.weights.may_hold(pair[0])])
        self._commit(self.passes.reached(), losses)
        self._advance(Event.BACKWARD_ENDS)
        if (by_hand := self.found.weights.by_hand) is not None:
            given = {id(weight): gradient for weight, gradient in returned or ()}
            in_order = [given.get(id(each)) for each in self.found.weights.optimized] if returned else None
            self.receive(by_hand, gradients=in_order)
            self.step.updates.finish(self.step.updates.of(by_hand, self.gradients.waiting))
            # The script updates its weights next, so the step stays open until it begins another.
            self._advance(Event.SOME_UPDATED)
        elif self.step.updates.in_turn:
            self.step.lists.add_early()
            self.step.settings.sort(self.found.optimizers.in_order())
            self._end_turn()
        elif self._state is State.UPDATED:
            self._end_turn()

    def _commit(self, passes: list[Pass], losses: Sequence[Tensor]) -> None:
        for each in passes:
            if each.model is not None:
                self.found.models.train(each.model)
                if self.first is not None:
                    self.first.initial.add_trained(each, each.model)
        for model in self.found.weights.hidden_models(self.gradients.waiting):
            self.found.models.train(model)
            if self.first is not None:
                self.first.traits["compiled"] = True
                self.first.initial.add_parameters([each for _, each in model.named_parameters()])
        self._record_untrained()
        if self.tokens is not None:
            self.tokens.commit(passes, self.step_on == "forward")
        probed = {} if self.probes is None else self.probes.loss
        scale = self.loss_scale or self.step.settings.scale_of_framework
        self.step.facts.microbatches.append(
            self.passes.commit(passes, losses, scale, probed, self.found.names.of)
        )

    def _record_untrained(self) -> None:
        if not self.step.has_untrained and self.passes.depth.is_full:
            self.step.has_untrained = True
            optimized = [each for listed in self.found.optimizers.each_parameter_list() for each in listed]
            self.untrained.record(
                self.step.lists, optimized, self.found.masters.mastered, self.first is not None
            )

    # Optimizer

    def before_step(self, optimizer: Optimizer, is_inner: bool) -> None:
        self.found.optimizers.add_stepping(optimizer)
        if not is_inner and not self.passes.is_within_backward() and self.step.updates.has_stepped(optimizer):
            self._advance(Event.OVER)
        self._enter("optimizer")
        self.step.updates.begin(optimizer)

    def receive(
        self, optimizer: Optimizer, is_skipped: bool = False, gradients: list[Tensor | None] | None = None
    ) -> None:
        """Records what the optimizer starts from. With a closure, that is after the closure's first call."""
        if self.step.updates.has_stepped(optimizer):
            return
        update, is_early = (
            self.step.updates.of(optimizer, self.gradients.waiting),
            self.passes.is_within_backward(),
        )
        if update.is_received:
            return
        self.step.settings.read(optimizer, self.loss_scale, is_skipped, is_early)
        if not self.step.has_received and self.config["health"]:
            self.step.facts.metrics["lr_rise_is_scheduled"] = self._rates.is_scheduled_rise(optimizer)
        if not self.step.has_received and not is_early:
            self._record_untrained()
            self.passes.commit_added()
        self.step.has_received = True
        if self.first is not None:
            self.first.receive(update)
        self.step.updates.record_gradients(update, gradients, is_early)

    def after_step(self, optimizer: Optimizer, is_inner: bool) -> None:
        if not self.step.updates.has_stepped(optimizer):
            update = self.step.updates.of(optimizer, self.gradients.waiting)
            if wraps_others(optimizer):
                self.receive(optimizer)
            if self.step.updates.wraps_any(update):
                self.step.settings.mark_wrapper(optimizer)
            self.step.updates.finish(update)
        if not is_inner and not self.passes.is_within_backward():
            self._end_turn()

    def begin_framework_step(self, framework: Framework, owner: object) -> None:
        self.found.masters.counterpart = functools.partial(framework.counterpart, owner)
        self.step.settings.see_framework(number_later(self.recorder, framework.loss_scale(owner)))

    def end_framework_step(self, framework: Framework, owner: object, result: object) -> None:
        if framework.has_skipped(owner, result):
            self.step.settings.skip()
        self._record_results()
        if self.step.updates.has_masters or not self.step.updates.done:
            self._advance(Event.OVER)
        else:
            self._end_turn()

    def replayed(self, steps: list[CapturedStep]) -> None:
        """A CUDA graph has stepped these, and left its gradients and its results where they can be read."""
        for optimizer, gradients in steps:
            self.before_step(optimizer, False)
            self.receive(optimizer, gradients=gradients)
            self.after_step(optimizer, True)
            self._record_results()
        self._end_turn()

    def _end_turn(self) -> None:
        """Optimizers that step one after another share a step, which stays open while gradients wait.

        It also stays open after master weights, until the script has copied them to the parameters.
        """
        self._record_results()
        is_open = self.step.updates.has_masters or self.gradients.waits_for_any(
            self.found.weights.each_list()
        )
        self._advance(Event.SOME_UPDATED if is_open else Event.ALL_UPDATED)

    def _record_results(self) -> None:
        for update in self.step.updates.record_results():
            self.gradients.mark_taken(update.parameters)
            self.untrained.updated.update(
                name for name, each in zip(update.names, update.parameters, strict=True) if each.requires_grad
            )

    # Steps

    def flush(self) -> None:
        """Hands over all that the script has done, at its end."""
        self.safely(self._flush)

    def drain(self) -> None:
        """Waits for the steps that have ended and are still on a GPU, and ends no other."""
        if self.first is None:
            self.safely(self.delivery.send, True)

    def _flush(self) -> None:
        is_waiting = self.step_on == "forward" and self.tokens is not None and self.passes.count > 0
        self._advance(Event.OVER if is_waiting else Event.SCRIPT_ENDS)
        self._enter(None)
        if self.first is not None:
            return
        if self.passes.count > 0:
            self.gaps.note(gaps.BACKWARD_AFTER_LAST_STEP)
        for name in self.passes.added_in_vain(step_ends=self.passes.has_added()):
            self.gaps.note(gaps.Gap("added-outside-step", name))
        if self.passes.has_added():
            # The user asked for these to be compared, so they get a closing step of their own.
            self.passes.commit_added()
            self.delivery.put(self.step.facts)
            self.step = Step(self.recorder, self.found, self.gaps.note, is_first=False)
        if self.untrained.record_final():
            self.delivery.put_final()
        self.delivery.send(must_wait=True)

    def _end_step(self) -> None:
        self._record_results()
        self.step.updates.record_mastered()
        models = self.found.models.trained
        buffers = [(model.name(path), buffer) for model in models for path, buffer in model.buffers()]
        self.step.lists.of_role("buffers", "buffer", buffers)
        if self.passes.count == 0:
            self.gaps.note(gaps.STEP_WITHOUT_BACKWARD)
        elif not self.found.models.called and self.step_on != "forward":
            self.gaps.note(gaps.STEP_WITHOUT_MODULE)
        for name in self.passes.added_in_vain(step_ends=True):
            self.gaps.note(gaps.Gap("added-outside-step", name))
        if self.tokens is not None:
            self.step.facts.tokens, self.step.facts.sampler = self.tokens.end_step()
        milliseconds = round((time.perf_counter() - self.step.started) * 1e3, 3)
        if (first := self.first) is not None:
            # The sink opens only now, when all that the header needs is known.
            first.traits["compiled"] |= self.outputs.has_compiled
            groups = self.step.settings.groups(self.step.updates.governed())
            process = first.end(self.step.updates, self.found.masters.mastered, groups, self._sink)
            self.first = None
            self._context.begin(update.optimizer for update in self.step.updates.done)
            self.delivery.start(process, self.config)
        if self.probes is not None:
            self.probes.end_step(self.delivery.number())
        self.untrained.watch()
        # The next step begins first. Otherwise a signal handler that exits would end this one twice.
        facts = self.step.facts
        facts.context = self._context.to_json() if self.passes.depth.is_full else None
        if self.watch is not None:
            facts.guarded = self.watch.end_step()
        for part in (self.found, self.passes, self.gradients):
            part.end_step()
        self.step = Step(self.recorder, self.found, self.gaps.note, is_first=False)
        self.delivery.put(facts, milliseconds)
        if not self.delivery.send():
            self._halt()
        if self.probes is not None:
            self.probes.begin_step(self.delivery.number())
        if self.watch is not None or "sampling" in self.config:
            number = self.delivery.number()
            self.step.lists.depth = depth.of_step(self.config, number, self._sink.takes_steps())
            self.passes.read_to(self.step.lists.depth)
            if self.watch is not None:
                self.watch.begin_step(number)

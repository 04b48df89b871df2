"""Takes what the hooks see, and decides where a step begins and ends.

Everything flows one way: from a hook through the tracker to the part that reads it, and on to the recorder.
"""

from __future__ import annotations

import functools
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _depth, _gaps, _health, _optimizers
from ._context import Context
from ._cuda_graphs import CapturedStep, CapturedSteps
from ._cuts import Cuts
from ._delivery import Delivery
from ._detour import Detour
from ._first_step import FirstStep
from ._gradients import ParameterGradients
from ._guard import Guarded
from ._lists import Lists
from ._models import Models, has_parameters
from ._names import ParameterNames
from ._native import Error, PlannedPass, Sink
from ._numbers import Later, number_later
from ._outbox import LateFacts
from ._outputs import Outputs, Unread
from ._passes import Pass, Passes
from ._probes import Probes
from ._settings import Settings
from ._stand_ins import StandIns
from ._untrained import Untrained
from ._updates import Updates
from ._weights import Weights
from .frameworks._framework import Framework
from .guard._watch import Watch


class Tracker(Guarded):
    """One process's recording."""

    def __init__(
        self, sink: Sink, config: dict[str, Any], stop: Callable[[], None], give_up: Callable[[str], None]
    ) -> None:
        super().__init__(stop, give_up)
        self.config, self._sink = config, sink
        self.step_on: str = config.get("step_on", "optimizer")
        self.gaps = _gaps.Gaps()
        self._detour = Detour(json.dumps(config), self.gaps.note)
        self.recorder = self._detour.recorder
        self.models = Models(self.recorder.suggest_group)
        self.optimizers = _optimizers.Optimizers()
        self.passes = Passes(self.recorder, self.gaps.note)
        self.outputs = Outputs(self.models, self.passes, self.gaps.note)
        self.gradients = ParameterGradients(self.passes.tape)
        self._cuts = Cuts(self.recorder, sink)
        self.untrained = Untrained(self.models, self.recorder, self._cuts)
        self.captured_steps = CapturedSteps()
        self.loss_scale: Later | None = None
        self.probes: Probes | None = None
        self._names = ParameterNames(self.models, self.optimizers)
        self._stand_ins = StandIns(self.models, self._names)
        self.weights = Weights(self.models, self.optimizers, self._stand_ins)
        self.first: FirstStep | None = FirstStep(
            config, self.recorder, self.models, self.optimizers, self._names, self._cuts
        )
        self._delivery = Delivery(sink, self.recorder, self.gaps)
        self._rates = _health.Rates(self.recorder)
        self._context = Context()
        guard = config.get("guard")
        self.watch = None if guard is None else Watch(guard["audit_every"], self.recorder, self.models)
        self._begin_step()
        if self.watch is not None:
            self.watch.begin_step(config["first_step"] or 1)

    def _begin_step(self) -> None:
        self.recorder.use_threads(torch.get_num_threads())
        self._started = time.perf_counter()
        self._lists, self._settings = Lists(self.recorder), Settings(self.recorder, self.first is not None)
        self._updates = Updates(
            self.models, self._names, self._stand_ins, self._lists, self._cuts, self.gaps.note
        )
        self.facts = LateFacts(self._settings.resolve)
        self._has_untrained = self._has_received = False
        self._trainer: threading.Thread | None = None
        """The thread that has run this step's backward passes."""

    def _abandon_step(self) -> None:
        self._delivery.discard()
        self.passes.abandon_backward()
        self._enter(None)

    def _enter(self, phase: str | None) -> None:
        if self.watch is not None:
            self.watch.enter(phase)

    def forget(self, tensors: Sequence[Tensor]) -> None:
        """Drops the weak references to these, which would keep torch from swapping them."""
        self.passes.tape.forget_output()
        for tensor in tensors:
            for part in (self.models, self._names, self.gradients, self._stand_ins):
                part.forget(tensor)

    def release(self) -> None:
        with torch._C.DisableTorchFunction():
            self.gradients.release()
        self.untrained.companions.averages.release()
        self._enter(None)
        self._delivery.discard()
        self.recorder.close()

    def probe(self, request: dict[str, Any]) -> None:
        self.probes = Probes(request)
        self.probes.begin_step(None)
        self.show_before_reading(self.probes.recorded)

    def show_before_reading(self, on_read: Callable[[Tensor], None]) -> None:
        self._detour.tell(on_read)

    # Forward

    def begin_forward(self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> Pass:
        is_trainer = self._trainer in (None, threading.current_thread())
        if self._updates.has_turn_ended and is_trainer and has_parameters(module):
            self._end_step()
        self._enter("forward")
        model = self.models.call(module, self.optimizers.parameter_ids)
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
            self._commit([current], [])
            self._end_step()

    def add(self, parts: list[tuple[str, Tensor | None]], current: Pass | None) -> None:
        for name, tensor in parts if self.passes.depth.reads("custom") else ():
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
        if self._updates.has_turn_ended:
            self._end_step()
        self._trainer = this_thread
        self._enter("optimizer")
        self.gradients.begin_backward(self.weights.begin_backward(losses, self.step_on == "backward"))
        if self.first is not None:
            self.first.begin_backward(losses)
        if self.probes is not None:
            self.probes.begin_backward(losses)
        self.passes.begin_backward(self._fail)

    def abandon_backward(self) -> None:
        self.gradients.abandon_backward()
        self.passes.abandon_backward()

    def end_backward(
        self, losses: Sequence[Tensor], returned: list[tuple[Any, Tensor | None]] | None
    ) -> None:
        """`returned` pairs the inputs of `autograd.grad` with their gradients."""
        self.gradients.end_backward()
        self.gradients.add([pair for pair in returned or () if self.weights.may_hold(pair[0])])
        self._commit(self.passes.reached(), losses)
        if (by_hand := self.weights.by_hand) is not None:
            given = {id(weight): gradient for weight, gradient in returned or ()}
            in_order = [given.get(id(each)) for each in self.weights.optimized] if returned else None
            self.receive(by_hand, gradients=in_order)
            self._updates.finish(self._updates.of(by_hand, self.gradients.waiting))
            # The script updates its weights next, so the step stays open until it begins another.
            self._updates.has_turn_ended = True
        elif self._updates.in_turn:
            self._lists.add_early()
            self._settings.sort(self.optimizers.in_order())
            self._end_turn()
        else:
            self._end_step_if_done()

    def _commit(self, passes: list[Pass], losses: Sequence[Tensor]) -> None:
        for each in passes:
            if each.model is not None:
                self.models.train(each.model)
                if self.first is not None:
                    self.first.initial.add_trained(each, each.model)
        for model in self.weights.hidden_models(self.gradients.waiting):
            self.models.train(model)
            if self.first is not None:
                self.first.traits["compiled"] = True
                self.first.initial.add_parameters([each for _, each in model.tensors("_parameters")])
        self._record_untrained()
        probed = {} if self.probes is None else self.probes.loss
        scale = self.loss_scale or self._settings.scale_of_framework
        self.facts.microbatches.append(self.passes.commit(passes, losses, scale, probed, self._names.of))

    def _record_untrained(self) -> None:
        if not self._has_untrained and self.passes.depth.is_full:
            self._has_untrained = True
            optimized = [each for listed in self.optimizers.each_parameter_list() for each in listed]
            self.untrained.record(self._lists, optimized, self._stand_ins.orphans, self.first is not None)

    # Optimizer

    def before_step(self, optimizer: Optimizer, is_inner: bool) -> None:
        self.optimizers.add_stepping(optimizer)
        if not is_inner and not self.passes.is_within_backward() and self._updates.has_stepped(optimizer):
            self._end_step()
        self._enter("optimizer")
        self._updates.begin(optimizer)

    def receive(
        self, optimizer: Optimizer, is_skipped: bool = False, gradients: list[Tensor | None] | None = None
    ) -> None:
        """Records what the optimizer starts from. With a closure, that is after the closure's first call."""
        if self._updates.has_stepped(optimizer):
            return
        update, is_early = (
            self._updates.of(optimizer, self.gradients.waiting),
            self.passes.is_within_backward(),
        )
        if update.is_received:
            return
        self._settings.read(optimizer, self.loss_scale, is_skipped, is_early)
        if not self._has_received and self.config["health"]:
            self.facts.metrics["lr_rise_is_scheduled"] = self._rates.is_scheduled_rise(optimizer)
        if not self._has_received and not is_early:
            self._record_untrained()
            self.passes.commit_added()
        self._has_received = True
        if self.first is not None:
            self.first.receive(update)
        self._updates.record_gradients(update, gradients, is_early)

    def after_step(self, optimizer: Optimizer, is_inner: bool) -> None:
        if not self._updates.has_stepped(optimizer):
            update = self._updates.of(optimizer, self.gradients.waiting)
            if _optimizers.wraps_others(optimizer):
                self.receive(optimizer)
            if self._updates.wraps_any(update):
                self._settings.mark_wrapper(optimizer)
            self._updates.finish(update)
        if not is_inner and not self.passes.is_within_backward():
            self._end_turn()

    def begin_framework_step(self, framework: Framework, owner: object) -> None:
        self._stand_ins.counterpart = functools.partial(framework.counterpart, owner)
        self._settings.see_framework(number_later(self.recorder, framework.loss_scale(owner)))

    def end_framework_step(self, framework: Framework, owner: object, result: object) -> None:
        if framework.has_skipped(owner, result):
            self._settings.skip()
        self._record_results()
        if self._updates.has_stand_ins or not self._updates.done:
            self._end_step()
        else:
            self._end_step_if_done()

    def replayed(self, steps: list[CapturedStep]) -> None:
        """A CUDA graph has stepped these, and left its gradients and its results where they can be read."""
        for optimizer, gradients in steps:
            self.before_step(optimizer, False)
            self.receive(optimizer, gradients=gradients)
            self.after_step(optimizer, True)
            self._record_results()
        self._end_step_if_done()

    def _end_turn(self) -> None:
        self._record_results()
        self._end_step_if_done()

    def _record_results(self) -> None:
        self._updates.has_turn_ended = True
        for update in self._updates.record_results():
            self.gradients.mark_taken(update.parameters)
            self.untrained.updated.update(
                name for name, each in zip(update.names, update.parameters, strict=True) if each.requires_grad
            )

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
        if self.first is None:
            self.guard(self._delivery.send, True)

    def _flush(self) -> None:
        if self._updates.has_turn_ended:
            self._end_step()
        self._enter(None)
        if self.first is not None:
            return
        if self.passes.count > 0:
            self.gaps.note(_gaps.BACKWARD_AFTER_LAST_STEP)
        for name in self.passes.added_in_vain(step_ends=self.passes.has_added()):
            self.gaps.note(_gaps.added_outside_step(name))
        if self.passes.has_added():
            # The user asked for these to be compared, so they get a closing step of their own.
            self.passes.commit_added()
            self._delivery.put(self.facts)
            self._begin_step()
        if self.untrained.record_final():
            self._delivery.put_final()
        self._delivery.send(must_wait=True)

    def _end_step_if_done(self) -> None:
        """Optimizers that step one after another share a step, which stays open while gradients wait.

        It also stays open after stand-ins, until the script has copied them to the parameters.
        """
        is_due = (
            self._updates.has_turn_ended and not self.passes.in_backward and not self._updates.has_stand_ins
        )
        if is_due and not self.gradients.waits_for_any(self.weights.each_list()):
            self._end_step()

    def _end_step(self) -> None:
        self._record_results()
        self._updates.record_orphans()
        models = self.models.trained
        buffers = [(model.name(path), buffer) for model in models for path, buffer in model.buffers()]
        self._lists.of_role("buffers", "buffer", buffers)
        if self.passes.count == 0:
            self.gaps.note(_gaps.STEP_WITHOUT_BACKWARD)
        elif not self.models.called and self.step_on != "forward":
            self.gaps.note(_gaps.STEP_WITHOUT_MODULE)
        for name in self.passes.added_in_vain(step_ends=True):
            self.gaps.note(_gaps.added_outside_step(name))
        milliseconds = round((time.perf_counter() - self._started) * 1e3, 3)
        if (first := self.first) is not None:
            # The sink opens only now, when all that the header needs is known.
            first.traits["compiled"] |= self.outputs.has_compiled
            groups = self._settings.groups(self._updates.governed())
            process = first.end(self._updates, self._stand_ins.orphans, groups, self._sink)
            self.first = None
            self._context.begin(update.optimizer for update in self._updates.done)
            self._delivery.start(process, self.config)
        if self.probes is not None:
            self.probes.end_step(self._delivery.number())
        self.untrained.watch()
        # The next step begins first. Otherwise a signal handler that exits would end this one twice.
        facts = self.facts
        facts.context = self._context.to_json() if self.passes.depth.is_full else None
        if self.watch is not None:
            facts.guarded = self.watch.end_step()
        for part in (self.models, self.passes, self._names, self.gradients, self._stand_ins, self.weights):
            part.end_step()
        self._begin_step()
        self._delivery.put(facts, milliseconds)
        if not self._delivery.send():
            self._halt()
        if self.probes is not None:
            self.probes.begin_step(self._delivery.number())
        if self.watch is not None or "sampling" in self.config:
            number = self._delivery.number()
            self._lists.depth = depth = _depth.of_step(self.config, number, self._sink.takes_steps())
            self.passes.read_to(depth)
            if self.watch is not None:
                self.watch.begin_step(number)

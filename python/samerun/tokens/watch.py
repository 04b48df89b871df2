"""Begins a capture at each embedding of ids, and gives it to the step that trains on it or to the sampler."""

import threading
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._native import Error, Recorder, Tokens
from ..discovery.models import Model, wrapped
from ..recording.passes import Pass
from ..tensors.reading import plain
from .batches import ModuleCall, are_positions, embedded_ids, read_batch
from .capture import Capture
from .generations import ROOM
from .sampler import SamplerCheck

# An inference whose step has had this many calls without a token will have none.
_MOST_CALLS_WITHOUT_TOKENS = 256
_NO_EMBEDDING = (
    "no module of the model embeds integer ids, or torch.compile hides it, so there are no tokens to follow; "
    "leave out --by-token and --check-sampler, or run the model uncompiled"
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[ModuleCall] = []
        """The modules that are running, the outermost first."""
        self.capture: Capture | None = None
        self.is_in_its_call = False
        """False once the call that embedded has returned. A script may still call a head by itself."""


class TokenWatch:
    def __init__(self, config: dict[str, Any], recorder: Recorder, folder: Path | None) -> None:
        self.thread = _Thread()
        self._is_logged: bool = config.get("by_token", False)
        check = config.get("check_sampler")
        self._sampler = None if check is None else SamplerCheck(check, recorder, folder)
        self._paths: dict[int, tuple[weakref.ref[nn.Module], dict[int, str | None]]] = {}
        self._of_pass: weakref.WeakKeyDictionary[Pass, list[tuple[Capture, int]]] = (
            weakref.WeakKeyDictionary()
        )
        self._latest: list[tuple[Capture, int]] = []
        """The captures that were committed last, each with its model's id. They may still grow."""
        self._tokens = Tokens()
        self._passes_without_tokens = 0
        self._has_had_tokens = False

    def wants(self, current: Pass | None) -> bool:
        """`current` is None for a pass without gradients."""
        return current is not None or self._sampler is not None

    def see(self, current: Pass | None, output: object) -> None:
        """The innermost of the thread's calls has returned."""
        thread = self.thread
        call, root = thread.calls[-1], thread.calls[0].module
        paths = self._paths_in(root, call.module)
        path = paths.get(id(call.module))
        with torch.no_grad():
            ids = None if path is None else embedded_ids(path, call, output)
            if ids is not None and isinstance(output, Tensor) and self._are_new_tokens(ids, call):
                self._begin(current, ids, plain(output), len(paths))
            if (capture := thread.capture) is None:
                return
            of_root = "" if thread.is_in_its_call else type(root).__name__
            if path is not None and wrapped(call.module) is None:
                capture.take(
                    ".".join(filter(None, (of_root, path))) or "output", call, output, is_model=not path
                )
            if len(thread.calls) == 1:
                capture.end_call(of_root or "output", call, output)
                thread.is_in_its_call = False
                if self._sampler is not None and current is None:
                    self._sampler.generations.publish()

    def begin_call(self, call: ModuleCall) -> None:
        """An outermost module that is given integers is no head of the model before it."""
        given = call.first_tensor()
        if not isinstance(call.module, nn.Embedding) and (given is None or not given.is_floating_point()):
            self.thread.capture = None

    def _are_new_tokens(self, ids: Tensor, call: ModuleCall) -> bool:
        """A second table that is looked up beside the first holds something else than tokens."""
        earlier = self.thread.capture
        is_beside = earlier is not None and earlier.has_only_embedded and earlier.embedding != id(call.module)
        is_given = call.first_tensor() is self.thread.calls[0].first_tensor()
        return not is_beside and (is_given or not are_positions(ids))

    def _begin(self, current: Pass | None, ids: Tensor, output: Tensor, modules: int) -> None:
        thread, room = self.thread, 1 if self._sampler is None else ROOM
        capture = Capture(read_batch(ids, thread.calls), ids, thread.calls[-1], output, modules, room)
        thread.capture, thread.is_in_its_call = capture, True
        root = thread.calls[0].module
        if current is not None:
            self._of_pass.setdefault(current, []).append((capture, id(root)))
        if self._sampler is not None:
            capture.keeps_probabilities = True
            if current is None:
                self._sampler.generations.see(capture, root)
            else:
                capture.head = next(
                    (each for path, each in Model(weakref.ref(root)).modules() if path.endswith("lm_head")),
                    None,
                )
                self._sampler.see_trainer(root)

    def _paths_in(self, root: nn.Module, module: nn.Module) -> dict[int, str | None]:
        """Paths count from the outermost module, so that a sampler's copy of a model has the trainer's."""
        known = self._paths.get(id(root))
        if known is None or known[0]() is not root or id(module) not in known[1]:
            self._paths = {key: each for key, each in self._paths.items() if each[0]() is not None}
            paths: dict[int, str | None] = {
                id(each): path for path, each in Model(weakref.ref(root)).modules()
            }
            # A module that the model calls and does not hold has no path, and is not looked for again.
            known = self._paths[id(root)] = weakref.ref(root), {id(module): None} | paths
        return known[1]

    def begins_anew(self, current: Pass) -> bool:
        """Whether this pass has tokens of its own, after a pass of the step that had some."""
        return bool(self._latest) and current in self._of_pass

    def commit(self, passes: list[Pass], is_inference: bool) -> None:
        if captures := [each for own in passes for each in self._of_pass.pop(own, ())]:
            self._finish_latest()
            self._latest, self._has_had_tokens = captures, True
        self._passes_without_tokens += is_inference and not self._has_had_tokens
        if self._passes_without_tokens > _MOST_CALLS_WITHOUT_TOKENS:
            raise Error(_NO_EMBEDDING)

    def _finish_latest(self) -> None:
        for capture, model in self._latest:
            if self._sampler is not None:
                self._sampler.add_trained(model, capture.finish())
            capture.keeps_probabilities = False
            if self._is_logged:
                self._tokens.add(capture.finish())
        self._latest = []

    def end_step(self) -> tuple[str | None, str | None]:
        """The step's tokens and what its sampler has shown, as JSON."""
        if not self._has_had_tokens:
            raise Error(_NO_EMBEDDING)
        self._finish_latest()
        tokens, self._tokens = self._tokens, Tokens()
        return (
            tokens.to_json() if self._is_logged else None,
            self._sampler.end_step() if self._sampler else None,
        )

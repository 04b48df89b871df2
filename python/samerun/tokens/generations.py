"""Collects what a sampler computes between two steps. One in another process hands that over in a file."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from .._native import Recorder, Tokens
from .capture import Capture
from .weights import Weight, read_weights

# No log holds a sampler's rows, so a call and a step keep this many times as many as a log would.
ROOM = 8
# A step may train on only a part of a generation.
_OF_GENERATION = 2 * ROOM
_STEPS_FILE = "steps-trained"


@dataclass
class Generation:
    weights: list[Weight]
    tokens: Tokens = field(default_factory=Tokens)
    is_used: bool = False


class Generations:
    def __init__(self, recorder: Recorder, folder: Path | None, kept_steps: int) -> None:
        self._recorder, self._folder, self._kept_steps = recorder, folder, kept_steps
        self._steps = 0
        self._is_trainer = False
        self._own: dict[tuple[int, int], Generation] = {}
        """By the number of steps that had been trained before, and by the model."""
        self._of_others: dict[tuple[int, int], Generation] = {}
        self._prompts: dict[int, Tokens] = {}
        """Each model's calls since it last decoded. If it does not go on to, they only scored samples."""
        self._latest: tuple[Capture, Tokens] | None = None
        """The call in progress, and where its tokens will go."""

    def see(self, capture: Capture, model: nn.Module) -> None:
        """Takes a call without gradients, as it begins."""
        self._finish_latest(capture.batch.ids if capture.has_decoded else [])
        if not self._is_trainer and self._folder is not None and (self._folder / _STEPS_FILE).exists():
            self._move_on(int((self._folder / _STEPS_FILE).read_text()))
        if not capture.has_decoded:
            self._latest = capture, self._prompts.setdefault(capture.embedding, Tokens())
            return
        if (key := (self._steps, capture.embedding)) not in self._own:
            self._own[key] = Generation(read_weights(model, self._recorder))
        tokens = self._own[key].tokens
        tokens.add(self._prompts.pop(capture.embedding, Tokens()), _OF_GENERATION)
        self._latest = capture, tokens

    def publish(self) -> None:
        """A call has ended, and may have been the last. A process that trains keeps its samples to itself."""
        if self._is_trainer or self._folder is None or self._latest is None:
            return
        capture, destination = self._latest
        generation = self._own.get((self._steps, capture.embedding))
        if generation is not None and destination is generation.tokens:
            parts = [generation.tokens.to_json(), capture.finish([]).to_json()]
            _replace(
                self._folder / f"samples-{self._steps}-{os.getpid()}.json",
                json.dumps([generation.weights, parts]),
            )

    def for_trainer(self) -> list[Generation]:
        """The recent generations, the newest first."""
        self._is_trainer = True
        self._finish_latest([])
        self._prompts.clear()
        if not self._own and self._folder is not None:
            self._read_others(self._folder)
        known = self._own or self._of_others
        return list(reversed(known.values()))

    def end_step(self) -> None:
        self._move_on(self._steps + 1)
        if self._folder is not None:
            _replace(self._folder / _STEPS_FILE, str(self._steps))

    def _move_on(self, steps: int) -> None:
        self._steps = steps
        for known in (self._own, self._of_others):
            for old in [each for each in known if each[0] < steps - self._kept_steps]:
                del known[old]
                for file in self._folder.glob(f"samples-{old[0]}-*.json") if self._folder else ():
                    file.unlink(missing_ok=True)

    def _finish_latest(self, next_ids: list[int]) -> None:
        if self._latest is not None:
            (capture, destination), self._latest = self._latest, None
            destination.add(capture.finish(next_ids), _OF_GENERATION)

    def _read_others(self, folder: Path) -> None:
        for steps in range(max(0, self._steps - self._kept_steps), self._steps + 1):
            if (steps, 0) in self._of_others and (
                self._of_others[steps, 0].is_used or steps < self._steps - 1
            ):
                continue
            generation = Generation([])
            for file in sorted(folder.glob(f"samples-{steps}-*.json")):
                weights, parts = json.loads(file.read_text())
                generation.weights += [
                    Weight(name, dtype, tuple(shape), digest) for name, dtype, shape, digest in weights
                ]
                for part in parts:
                    generation.tokens.add(Tokens(part), _OF_GENERATION)
                self._of_others[steps, 0] = generation


def _replace(path: Path, text: str) -> None:
    """Another process may read the file at any moment."""
    partial = path.with_name(f"partial-{os.getpid()}")
    partial.write_text(text)
    partial.replace(path)

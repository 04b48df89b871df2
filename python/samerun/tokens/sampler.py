"""Holds each step's trainer to the generation that it trains on."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._native import Recorder, Tokens, matches
from ..support import flags
from .generations import ROOM, Generations
from .weights import History

# A stale weight can be dated if it is at most this many steps older than the user allows.
_STEPS_BEYOND_LAG = 16
# A step trains on a generation if that has this share of its tokens.
_LEAST_SHARE = 0.5


class SamplerCheck:
    def __init__(self, settings: dict[str, Any], recorder: Recorder, folder: Path | None) -> None:
        self._ignore: list[str] = settings["ignore"]
        self._recorder, self._kept_steps = recorder, settings["max_lag"] + _STEPS_BEYOND_LAG
        self.generations = Generations(recorder, folder, self._kept_steps)
        self._histories: dict[int, History] = {}
        self._trained: dict[int, Tokens] = {}
        """This step's tokens in each model, such as a policy and a critic."""
        self._of_products = 0.0

    def see_trainer(self, model: nn.Module) -> None:
        """A pass with gradients has begun, so the step has not changed the weights yet."""
        if id(model) not in self._trained:
            self._trained[id(model)] = Tokens()
            sampled = [weight for each in self.generations.for_trainer() for weight in each.weights]
            self._histories.setdefault(id(model), History(self._kept_steps)).add(
                model, sampled, self._recorder
            )
            if (
                any(each.is_cuda for each in model.parameters())
                and flags.read()["cuda_matmul_fp32_precision"] == "tf32"
            ):
                self._of_products = torch.finfo(torch.float16).eps

    def add_trained(self, model: int, tokens: Tokens) -> None:
        self._trained.setdefault(model, Tokens()).add(tokens, ROOM)

    def end_step(self) -> str | None:
        """`None` for a step without samples, or that goes on with the newest ones, as PPO does."""
        check = self._check()
        for model in self._histories.keys() - self._trained.keys():
            self._histories[model].repeat()
        self._trained = {}
        self.generations.end_step()
        return check

    def _check(self) -> str | None:
        trained = {model: tokens for model, tokens in self._trained.items() if model in self._histories}
        shares = [
            (max((tokens.share_in(each.tokens) for tokens in trained.values()), default=0.0), each)
            for each in self.generations.for_trainer()
        ]
        share, generation = max(shares, key=lambda each: each[0], default=(0.0, None))
        has_fresh = bool(shares) and not shares[0][1].is_used
        if share < _LEAST_SHARE:
            # The trainer should have had the newest samples, and its tokens will show as lacking.
            generation = shares[0][1] if has_fresh and trained else None
        if generation is None or (generation.is_used and not has_fresh):
            return None
        generation.is_used = True
        sampled = [
            each for each in generation.weights if not any(matches(own, each.name) for own in self._ignore)
        ]
        judged = {model: self._histories[model].judge(sampled) for model in trained}
        policy = max(judged, key=lambda model: judged[model]["proved"])
        weights, rows = judged[policy], None
        if weights["lag"] == 0 and weights["stale"] is None:
            rows = json.loads(trained[policy].hold_to(generation.tokens, self._of_products, self._ignore))
        return json.dumps({"weights": weights, "rows": rows})

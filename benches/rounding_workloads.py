"""The training runs of `rounding.py` and `widen.py`: small models, with healthy changes and with faults."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

WIDTH, LENGTH, VOCABULARY, BATCH, HEADS, EXPERTS = 48, 16, 96, 8, 3, 4
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
PRECISIONS = ("float32", "autocast", "bfloat16")
IMAGE_SIZES = {"cnn": 16, "resnet": 32}
# BatchNorm makes microbatches and recomputation real changes.
CHANGES = {
    "gpt": ("kernel", "threads", "fused", "microbatches", "kernel checkpointing"),
    "cnn": ("kernel", "threads", "fused", "kernel fused"),
    "lstm": ("kernel", "threads", "fused", "microbatches", "kernel checkpointing"),
    "experts": ("kernel", "threads", "fused", "microbatches", "kernel checkpointing"),
    "pretrained": ("kernel", "threads", "fused", "microbatches"),
}


@dataclass(frozen=True)
class Run:
    model: str
    precision: str
    optimizer: str
    seed: int
    steps: int = 40
    change: str = ""
    fault: str = ""
    onset: int = 1
    size: float = 0.0
    tensor: str = ""


@dataclass
class Now:
    """What the layers need to know of the step in progress."""

    run: Run
    step: int = 0

    def has(self, change: str) -> bool:
        return change in self.run.change.split()

    def fault(self, kind: str) -> float:
        return self.run.size if self.run.fault == kind and self.step >= self.run.onset else 0.0


class Attention(nn.Module):
    def __init__(self, now: Now) -> None:
        super().__init__()
        self.now, self.qkv, self.out = now, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, values: Tensor) -> Any:
        query, key, value = self.qkv(values).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        back = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        visible = (back >= 0) & (back < LENGTH - 4 + self.now.fault("mask"))
        scale = (1 + self.now.fault("scale")) / math.sqrt(WIDTH / HEADS)
        if self.now.has("kernel"):
            mixed = F.scaled_dot_product_attention(query, key, value, visible, scale=scale)
        else:
            mixed = (query @ key.mT * scale).masked_fill(~visible, -math.inf).softmax(-1) @ value
        return self.out(mixed.transpose(1, 2).flatten(2))


def mlp(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(mlp(WIDTH) for _ in range(EXPERTS))

    def forward(self, values: Tensor) -> Tensor:
        tokens = values.flatten(0, 1)
        scores, chosen = self.router(tokens).topk(2)
        weights, total = scores.softmax(-1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            if len(rows):
                total.index_add_(
                    0, rows, (expert(tokens[rows]) * weights[rows, places, None]).to(total.dtype)
                )
        return total.view_as(values)


class Block(nn.Module):
    def __init__(self, now: Now) -> None:
        super().__init__()
        self.now, self.norm1, self.attention = now, nn.LayerNorm(WIDTH), Attention(now)
        self.norm2, self.mlp = (
            nn.LayerNorm(WIDTH),
            Experts() if now.run.model == "experts" else mlp(3 * WIDTH),
        )

    def forward(self, values: Tensor) -> Any:
        self.norm1.eps = 1e-5 * (1 + self.now.fault("epsilon"))
        values = values + self.attention(self.norm1(values))
        return values + self.mlp(self.norm2(values))


class Lstm(nn.LSTM):
    """Its other kernel is a loop over the tokens."""

    def __init__(self, now: Now) -> None:
        super().__init__(WIDTH, WIDTH, batch_first=True)
        self.now = now

    def forward(self, values: Tensor) -> Any:  # type: ignore[override]
        if not self.now.has("kernel"):
            return super().forward(values.bfloat16() if torch.is_autocast_enabled("cpu") else values)[0]
        input_weight, hidden_weight, input_bias, hidden_bias = self.parameters()
        inputs = F.linear(values, input_weight, input_bias + hidden_bias)
        hidden, cell, outputs = inputs.new_zeros(len(values), WIDTH), inputs.new_zeros(len(values), WIDTH), []
        for token in inputs.unbind(1):
            enter, keep, candidate, show = (token + F.linear(hidden, hidden_weight)).chunk(4, 1)
            cell = keep.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
            hidden = show.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 1)


class Language(nn.Module):
    def __init__(self, now: Now) -> None:
        super().__init__()
        self.now, self.tokens, self.places = now, nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList((Lstm if now.run.model == "lstm" else Block)(now) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.06)

    def forward(self, tokens: Tensor) -> Any:
        values = self.tokens(tokens) + self.places(torch.arange(LENGTH))
        for block in self.blocks:
            is_recomputed = self.now.has("checkpointing")
            values = checkpoint(block, values, use_reentrant=False) if is_recomputed else block(values)
        return self.head(self.norm(values))


class Pretrained(nn.Module):
    """The first three layers of a real encoder, and its commonest words."""

    def __init__(self, now: Now) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(pretrained_encoder())
        self.encoder.set_attn_implementation("sdpa" if now.has("kernel") else "eager")
        # Loading draws random numbers, but only the first time.
        torch.manual_seed(now.run.seed)
        self.head = nn.Linear(self.encoder.config.hidden_size, VOCABULARY)

    def forward(self, tokens: Tensor) -> Any:
        return self.head(self.encoder(tokens + 1996).last_hidden_state)


@functools.cache
def pretrained_encoder() -> Any:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    encoder = AutoModel.from_pretrained(PRETRAINED, num_hidden_layers=3, add_pooling_layer=False).eval()
    encoder.resize_token_embeddings(2100)
    return encoder


def convolutional() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 8), (8, 16), (16, 16)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5))


def resnet() -> nn.Module:
    from torchvision.models import resnet18  # type: ignore[import-untyped]

    return resnet18(num_classes=5)  # type: ignore[no-any-return]


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                weight.sub_(mean.lerp(weight.grad, 0.1).sign(), alpha=self.defaults["lr"])
                mean.lerp_(weight.grad, 0.01)


def rate_of(run: Run) -> float:
    rate = {"adam": 1e-3, "sgd": 0.05, "lion": 3e-4, "muon": 3e-3}[run.optimizer]
    return rate / 10 if run.model == "pretrained" else rate


def optimizer_of(now: Now, model: nn.Module) -> torch.optim.Optimizer:
    rate, fused = rate_of(now.run), now.has("fused")
    match now.run.optimizer:
        case "adam":
            return torch.optim.AdamW(model.parameters(), rate, weight_decay=0.01, fused=fused)
        case "sgd":
            # The fused kernel refuses an expert that has had no gradient yet.
            kernel = "foreach" if now.run.model == "experts" else "fused"
            return torch.optim.SGD(model.parameters(), rate, momentum=0.9, **{kernel: fused})
        case "lion":
            return Lion(model.parameters(), rate)
    return torch.optim.Muon([each for each in model.parameters() if each.dim() == 2], rate)


def build(now: Now) -> nn.Module:
    if now.run.model in IMAGE_SIZES:
        layout = torch.channels_last if now.has("kernel") else torch.contiguous_format
        model: nn.Module = (convolutional if now.run.model == "cnn" else resnet)().to(memory_format=layout)
    else:
        model = Pretrained(now) if now.run.model == "pretrained" else Language(now)
    return model.bfloat16() if now.run.precision == "bfloat16" else model


def batch(run: Run, dice: torch.Generator, successors: Tensor) -> tuple[Tensor, Tensor]:
    if side := IMAGE_SIZES.get(run.model):
        labels = torch.randint(5, (BATCH,), generator=dice)
        images = torch.randn(BATCH, 3, side, side, generator=dice) + 0.2 * labels[:, None, None, None]
        return images.bfloat16() if run.precision == "bfloat16" else images, labels
    size = BATCH // 4 if run.model == "pretrained" else BATCH
    columns = [torch.randint(VOCABULARY, (size,), generator=dice)]
    for _ in range(LENGTH):
        columns.append(successors[columns[-1], torch.randint(4, (size,), generator=dice)])
    tokens = torch.stack(columns, 1)
    return tokens[:, :-1], tokens[:, 1:]


def train(run: Run) -> None:
    now = Now(run)
    torch.set_num_threads(2 if now.has("threads") else 1)
    dice = torch.Generator().manual_seed(run.seed)
    successors = torch.randint(VOCABULARY, (VOCABULARY, 4), generator=dice)
    torch.manual_seed(run.seed)
    model = build(now)
    rate, optimizer = rate_of(run), optimizer_of(now, model)
    struck = model.get_parameter(run.tensor) if run.tensor else next(model.parameters())
    if run.fault == "gradient":
        struck.register_hook(lambda gradient: gradient * (1 + now.fault("gradient")))

    for now.step in range(1, run.steps + 1):
        parts = 2 if now.has("microbatches") else 1
        for inputs, labels in zip(*(each.chunk(parts) for each in batch(run, dice, successors)), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=run.precision == "autocast"):
                logits = model(inputs).float().flatten(0, -2)
            labels = labels.flatten().clone()
            labels[: int(now.fault("labels"))] = -100
            (F.cross_entropy(logits, labels) / parts).backward()
        if struck.grad is not None and now.fault("received"):
            struck.grad *= 1 + now.fault("received")
        before = struck.detach().clone()
        if now.fault("decay"):
            struck.data *= 1 - rate * now.fault("decay")
        # The hook runs within the step, before samerun's.
        with optimizer.register_step_post_hook(
            functools.partial(stretch, struck, before, now.fault("update"))
        ):
            optimizer.step()
        model.zero_grad()


def stretch(weight: Tensor, before: Tensor, excess: float, *_: object) -> None:
    if excess == -1:
        weight.data.copy_(before)
    elif excess:
        weight.data += excess * (weight.data - before)

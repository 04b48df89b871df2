"""A small tagger with one change: changed.py CHANGE [MICROBATCH SIZE]

A line that a change acts in ends with the change's name. Unchanged, it saves a checkpoint after step 4.
"""

import random
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

change, size = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 4
is_split = change.startswith("split")


def on(name, changed, otherwise):
    return changed if change == name else otherwise


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(20, 16), nn.Linear(16, 16)
        dropout = 0 if is_split and change != "split-dropout" else on("dropout-rate", 0.3, 0.1)
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(dropout), nn.LayerNorm(16))
        self.head = nn.Linear(16, 20)

    def forward(self, ids):
        x = self.embed(ids) * on("embedding-scale", 4.0, 2.0)  # embedding-scale
        x = x + self.mix(x.mean(1, keepdim=True) if change == "split-pooling" else x)
        x = (F.relu if change == "activation" else F.gelu)(x)  # activation
        x = checkpoint(self.layers, x, use_reentrant=False) if change == "checkpointing" else self.layers(x)
        return self.head(x)


def collate(rows):
    return pad_sequence(rows, batch_first=True)


def evaluate(generator=None):
    model.eval()
    with torch.no_grad():
        for batch in DataLoader(rows[:4], 2, collate_fn=collate, generator=generator):  # evaluation
            model(batch)
    model.train()


torch.manual_seed(on("seed", 1, 0))  # seed
random.seed(0)
np.random.seed(0)
model = Tagger()
data = torch.Generator().manual_seed(0)
rows = [torch.randint(1, 20, (3 + index % 7,), generator=data) for index in range(32)]
optimizer = torch.optim.AdamW(
    model.parameters(), 0.01, weight_decay=on("weight-decay", 0.1, 0.01), foreach=change == "foreach"
)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 6, on("schedule", 0.1, 0.5))
first = 1
if change.startswith("resume"):
    saved, first = torch.load("saved.pt"), 5
    weights = model.state_dict() if change == "resume-no-weights" else saved["model"]
    model.load_state_dict(
        {name: each.bfloat16() for name, each in weights.items()} if "bfloat16" in change else weights
    )
    if change == "resume-fresh-bias":
        model.mix.bias.data.zero_()
    if "no-optimizer" not in change:
        optimizer.load_state_dict(saved["optimizer"])
    for state in optimizer.state.values() if change == "resume-zeroed" else ():
        state["exp_avg"].zero_()
    for state in optimizer.state.values() if change == "resume-step-count" else ():
        state["step"].zero_()
    if change != "resume-no-scheduler":
        scheduler.load_state_dict(saved["scheduler"])
    if change != "resume-no-generator":
        torch.set_rng_state(saved["generator"])

for step in range(first, 9):
    start = 4 * (step - (first if change == "resume-data" else 1))
    batch = rows[start : start + 4]
    if change.startswith("shuffled"):
        batch = [rows[index] for index in np.random.permutation(32)[:4]]
    tokens = sum(map(len, batch))
    optimizer.zero_grad()
    for part in range(0, 4, size):
        ids = collate(batch[part : part + size])
        ids = ids.flip(0) if change == "order" and step == 3 else ids  # order
        ids = ids.clamp(max=10) if change == "vocabulary" and step == 5 else ids  # vocabulary
        logits, labels = model(ids).flatten(0, 1), ids.flatten()
        logits = logits / on("temperature", 1.05, 1.0)  # temperature
        ignored = on("padding-counts", -100, 0)
        loss = F.cross_entropy(logits, labels, ignore_index=ignored, reduction="sum")  # padding-counts
        count = (ids > 0).sum() * (4 // size) if change == "split-mean" else tokens
        loss = loss / on("loss-sum", 1, count)  # loss-sum
        loss.backward()
    if change == "bit-flip" and step == 6:
        model.head.weight.grad.view(torch.int32)[3, 3] ^= 1 << 20  # bit-flip
    nn.utils.clip_grad_norm_(model.parameters(), on("clipping", 0.05, 0.1))  # clipping
    for parameter in model.parameters() if change == "averaged-twice" else ():
        parameter.grad /= 2  # averaged-twice
    optimizer.step()
    scheduler.step()
    if change == "precision" and step == 3:
        torch.set_float32_matmul_precision("high")
    if change == "logging":
        print(f"loss {loss.item()}, norm {model.head.weight.norm()}, sample {random.random()}")
    if change == "shuffled-sample" and step == 4:
        print(np.random.choice(32))  # shuffled-sample
    if change == "preview" and step == 2:
        print(torch.multinomial(torch.ones(20), 1))  # preview
    if change == "left-in-eval" and step == 3:
        model.eval()
    if step % 4 == 0 and change in ("evaluation", "own-generator"):
        evaluate(torch.Generator() if change == "own-generator" else None)
    if change == "forked-evaluation":
        with torch.random.fork_rng():
            evaluate()
    if change == "none" and step == 4:
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        torch.save(
            {name: own.state_dict() for name, own in parts.items()} | {"generator": torch.get_rng_state()},
            "saved.pt",
        )

"""Trains a tiny language model. With --microbatch-size it has the bug that many trainers had until 2024."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--microbatch-size", type=int, default=8)
parser.add_argument("--fixed", action="store_true")
arguments = parser.parse_args()

PROMPT = -100  # Cross-entropy leaves out the tokens with this label.
torch.manual_seed(0)
model = nn.ModuleDict({"embed": nn.Embedding(32, 32), "head": nn.Linear(32, 32)})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(1, 21):
    tokens = torch.randint(32, (8, 16))
    labels = ((tokens + 1) % 32).masked_fill(torch.arange(16) < torch.randint(15, (8, 1)), PROMPT)
    optimizer.zero_grad()
    total = 0.0
    for rows in torch.arange(8).split(arguments.microbatch_size):
        logits = model["head"](model["embed"](tokens[rows]))
        loss = F.cross_entropy(logits.flatten(0, 1), labels[rows].flatten())
        if arguments.fixed:
            loss = loss * (labels[rows] != PROMPT).sum() / (labels != PROMPT).sum()
        else:
            loss = loss * len(rows) / 8  # A mean of means is wrong if the rows have unequal lengths.
        loss.backward()
        total += loss.item()
    optimizer.step()
    print(f"step {step} | loss {total:.3f}")

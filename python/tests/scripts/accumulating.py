"""Accumulates microbatches of the size given, with the flaw given."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

size, flaw = int(sys.argv[1]), sys.argv[2]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.head = nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 20)
        self.norm = nn.BatchNorm1d(16, track_running_stats=False) if flaw == "batchnorm" else nn.LayerNorm(16)
        self.early, self.late = (nn.Dropout(0.2 if flaw == "dropout" else 0) for _ in range(2))

    def forward(self, ids):
        hidden = self.norm(self.hidden(self.embed(ids.flatten())))
        return self.head(self.late(self.early(hidden).tanh()))


torch.manual_seed(0)
model = Tagger()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, 8):
    ids = torch.randint(20, (8, 10))
    # Until step 5 all samples are equally long, and every weighting is right.
    prompts = torch.randint(1, 9, (8, 1)) if step >= 5 or flaw == "mean" else torch.full((8, 1), 3)
    labels = ids.masked_fill(torch.arange(10) < prompts, -100)
    optimizer.zero_grad()
    for x, y in zip(ids.split(size), labels.split(size), strict=True):
        share = len(x) / 8 if flaw.startswith(("mean", "late")) else (y >= 0).sum() / (labels >= 0).sum()
        with torch.autocast("cpu", enabled="bfloat16" in flaw):
            loss = F.cross_entropy(model(x), y.flatten())
        (loss * share).backward()
    optimizer.step()

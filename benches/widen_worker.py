"""Trains pretrained distilgpt2 in float32, and writes its times and its peak memory to the file given."""

from __future__ import annotations

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

WARM_UP, STEPS = 2, 5

torch.manual_seed(0)
model: Any = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
seconds = []
for tokens in torch.randint(model.config.vocab_size, (WARM_UP + STEPS, 4, 128)):
    started = time.perf_counter()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.perf_counter() - started)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
Path(sys.argv[1]).write_text(json.dumps({"seconds": seconds[WARM_UP:], "peak_kib": peak}))

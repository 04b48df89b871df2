"""Trains Hugging Face's GPT-2 on batches.json, and saves its start and every tensor on the way."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel

torch.set_num_threads(1)
torch.use_deterministic_algorithms(True)
batches = torch.tensor(json.loads(Path("batches.json").read_text()))

for variant in ("tied", "untied"):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=256, n_positions=48, n_embd=48, n_layer=4, n_head=4, tie_word_embeddings=variant == "tied"
    )
    config._attn_implementation = "eager"
    model = GPT2LMHeadModel(config).eval()  # No dropout.
    model.save_pretrained(variant)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    parameters = dict(model.named_parameters())
    kept = {f"0/{name}": parameter.detach().clone() for name, parameter in parameters.items()}
    for step, ids in enumerate(batches, start=1):
        output = model(input_ids=ids, labels=ids, use_cache=False)
        output.loss.backward()
        kept |= {f"{step}/lm_head": output.logits.detach(), f"{step}/loss": output.loss.detach()}
        kept |= {f"{step}/{name}.grad": parameter.grad.clone() for name, parameter in parameters.items()}
        if variant == "untied":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        kept |= {f"{step}/{name}": parameter.detach().clone() for name, parameter in parameters.items()}
    Path(f"{variant}-expected").mkdir()
    save_file(kept, f"{variant}-expected/model.safetensors")

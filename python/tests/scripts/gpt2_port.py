"""Hugging Face's GPT-2, and a plain one with separate `Linear` projections: gpt2_port.py hf|plain [EPSILON]

With the variable PRETRAINED, it has the weights of that model. Otherwise it is tiny.
"""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel


class Layer(nn.Module):
    def __init__(self, original, config, epsilon):
        super().__init__()
        width, self.heads = config.n_embd, config.n_head
        self.before_attention, self.before_mlp = norm(original.ln_1, epsilon), norm(original.ln_2, epsilon)
        fused = original.attn.c_attn
        self.q, self.k, self.v = map(linear, fused.weight.split(width, 1), fused.bias.split(width))
        self.out, self.up, self.down = (
            linear(each.weight, each.bias)
            for each in (original.attn.c_proj, original.mlp.c_fc, original.mlp.c_proj)
        )

    def forward(self, x):
        normed = self.before_attention(x)
        q, k, v = (
            each(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x)), approximate="tanh"))


class Plain(nn.Module):
    def __init__(self, original, config, epsilon):
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding.from_pretrained(each.weight.detach().clone(), freeze=False)
            for each in (original.wte, original.wpe)
        )
        self.layers = nn.Sequential(*(Layer(each, config, epsilon) for each in original.h))
        self.last_norm = norm(original.ln_f, epsilon)

    def forward(self, ids):
        x = self.layers(self.tokens(ids) + self.positions(torch.arange(ids.shape[1])))
        return F.linear(self.last_norm(x), self.tokens.weight)


def linear(weight, bias):
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.t(), "bias": bias})
    return layer


def norm(original, epsilon):
    layer = nn.LayerNorm(original.normalized_shape, epsilon)
    layer.load_state_dict(original.state_dict())
    return layer


def train(kind, epsilon="1e-5"):
    torch.manual_seed(0)
    if name := os.environ.get("PRETRAINED"):
        model = GPT2LMHeadModel.from_pretrained(name)
    else:
        model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=2))
    model.eval()
    if kind == "plain":
        model = Plain(model.transformer, model.config, float(epsilon))
    matrices, vectors = ([each for each in model.parameters() if each.dim() == rank] for rank in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups[::-1] if kind == "plain" else groups, lr=1e-4)
    for step in range(6):
        ids = torch.randint(50, (2, 16), generator=torch.Generator().manual_seed(step))
        logits = model(ids) if kind == "plain" else model(ids, use_cache=False).logits
        F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(*sys.argv[1:])

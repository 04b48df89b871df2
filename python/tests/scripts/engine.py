"""A trainer, and in another process an engine of vLLM's shape.

It has flat tokens, fused weights, and a residual beside each output.
engine.py [healthy | forgets | epsilon | lags]
"""

import multiprocessing
import sys

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, VOCABULARY = 32, 4, 300


def attend(queries, keys, values, visible):
    split = lambda own: own.unflatten(-1, (HEADS, -1)).transpose(-2, -3)  # noqa: E731
    mixed = functional.scaled_dot_product_attention(split(queries), split(keys), split(values), visible)
    return mixed.transpose(-2, -3).flatten(-2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )

    def forward(self, x):
        visible = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()
        return self.o_proj(attend(self.q_proj(x), self.k_proj(x), self.v_proj(x), visible))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(WIDTH, 1e-6), Attention()

    def forward(self, x):
        return x + self.attention(self.norm(x))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList([Layer(), Layer()])
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class AddingNorm(nn.RMSNorm):
    def forward(self, x, residual):
        return super().forward(x + residual), x + residual


class PagedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv_proj, self.o_proj = (
            nn.Linear(WIDTH, 3 * WIDTH, bias=False),
            nn.Linear(WIDTH, WIDTH, bias=False),
        )
        self.cache = []

    def forward(self, x, positions, requests):
        queries, keys, values = self.qkv_proj(x).chunk(3, -1)
        self.cache.append((keys, values, positions, requests))
        keys, values, earlier, owners = map(torch.cat, zip(*self.cache, strict=True))
        return self.o_proj(
            attend(queries, keys, values, (owners == requests[:, None]) & (earlier <= positions[:, None]))
        )


class FusedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = AddingNorm(WIDTH, 1e-6), PagedAttention()

    def forward(self, x, residual, positions, requests):
        x, residual = self.norm(x, residual)
        return self.attention(x, positions, requests), residual


class Engine(Policy):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.ModuleList([FusedLayer(), FusedLayer()]), AddingNorm(WIDTH, 1e-6)

    def forward(self, ids, positions, requests):
        x, residual = self.embed(ids), 0
        for layer in self.layers:
            x, residual = layer(x, residual, positions, requests)
        return self.norm(x, residual)[0]

    def load(self, weights, forgets):
        for name, own in self.named_parameters():
            parts = [name.replace("qkv", each) for each in "qkv"] if "qkv" in name else [name]
            if not (forgets and name == "layers.1.attention.qkv_proj.weight"):
                own.data.copy_(torch.cat([torch.tensor(weights[part]) for part in parts]))

    def sample(self, prompts):
        """A request joins the batch with each call, so prompts and decoding mix."""
        texts, done = [list(prompt) for prompt in prompts], [0] * len(prompts)
        for layer in self.layers:
            layer.attention.cache.clear()
        for call in range(len(texts) + 5):
            running = [each for each in range(len(texts)) if each <= call and len(texts[each]) < 12]
            places = [(each, at) for each in running for at in range(done[each], len(texts[each]))]
            requests, positions = torch.tensor(places).T
            hidden = self(torch.tensor([texts[each][at] for each, at in places]), positions, requests)
            logits = self.head(hidden[[places.index((each, len(texts[each]) - 1)) for each in running]])
            for each, drawn in zip(
                running, logits.float().softmax(-1).multinomial(1)[:, 0].tolist(), strict=True
            ):
                done[each] = len(texts[each])
                texts[each].append(drawn)
        return texts


@torch.no_grad()
def serve(pipe, mode):
    torch.manual_seed(1)
    engine = Engine().bfloat16()
    if mode == "epsilon":
        engine.layers[1].norm.eps = 1.0
    for count, (weights, prompts) in enumerate(iter(pipe.recv, None)):
        engine.load(weights, forgets=mode == "forgets" and count > 1)
        pipe.send(engine.sample(prompts))


if __name__ == "__main__":
    pipe, other_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(
        target=serve, args=(other_end, sys.argv[1]), daemon=True
    )
    server.start()
    torch.manual_seed(0)
    policy, versions = Policy(), []
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    for _ in range(4):
        versions.append({name: each.tolist() for name, each in policy.named_parameters()})
        pipe.send(
            (versions[-2:][0 if sys.argv[1] == "lags" else -1], torch.randint(1, VOCABULARY, (4, 6)).tolist())
        )
        ids = torch.tensor(pipe.recv())
        functional.cross_entropy(policy(ids)[:, :-1].mT, ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    pipe.send(None)
    server.join()

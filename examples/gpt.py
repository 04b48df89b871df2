"""Trains a tiny GPT. Its flags are the changes that the guide checks. It also runs under torchrun."""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fused-attention", action="store_true")
parser.add_argument("--bfloat16", action="store_true")
parser.add_argument("--packed", action="store_true", help="put all documents into one row")
parser.add_argument("--leak", action="store_true", help="a bug: let packed documents see each other")
parser.add_argument("--sample", action="store_true", help="train on the model's own samples, as RL does")
parser.add_argument("--save", help="save a checkpoint here after step 5")
parser.add_argument("--resume")
arguments = parser.parse_args()
VOCABULARY, WIDTH, LENGTH = 100, 32, 16


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, visible, cache):
        q, k, v = self.qkv(x).chunk(3, -1)
        if cache is not None:
            cache.append((k, v))
            k, v = (torch.cat(parts, 1) for parts in zip(*cache, strict=True))
        if arguments.fused_attention:
            return self.out(F.scaled_dot_product_attention(q, k, v, visible))
        return self.out((q @ k.mT / WIDTH**0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.attention, self.norm, self.head = Attention(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions, cache=None):
        document = (positions == 0).cumsum(1) * (not arguments.leak)
        visible = (document[:, :, None] == document[:, None, :]).tril()
        x = self.embed(tokens) + self.position(positions)
        return self.head(self.norm(x + self.attention(x, visible, cache)))


@torch.no_grad()
def sample(tokens, positions):
    cache = []
    for at in range(LENGTH - 1):
        logits = model(tokens[:, at, None], positions[:, at, None], cache)
        tokens[:, at + 1] = 1 + logits[:, 0, 1:].softmax(-1).multinomial(1)[:, 0]


torch.manual_seed(0)
model = plain = GPT()
rank, ranks = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
if ranks > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer, done = torch.optim.AdamW(model.parameters(), lr=0.003), 0
if arguments.resume:
    weights, state, done = torch.load(arguments.resume)
    plain.load_state_dict(weights)
    optimizer.load_state_dict(state)

for step in range(done + 1, 11):
    draws, positions = torch.Generator().manual_seed(step), torch.arange(LENGTH).expand(4, -1)
    is_real = positions < (LENGTH if arguments.sample else torch.randint(6, LENGTH, (4, 1), generator=draws))
    tokens = torch.randint(1, VOCABULARY, (4, LENGTH), generator=draws) * is_real
    if arguments.sample:
        sample(tokens, positions)
    labels = ((tokens + F.pad(tokens, (1, -1))) % VOCABULARY).masked_fill(~is_real, -100)
    batch = [each[rank::ranks] for each in (tokens, positions, labels)]
    if arguments.packed:
        batch = [each[is_real[rank::ranks]][None] for each in batch]
    with torch.autocast("cpu", torch.bfloat16, enabled=arguments.bfloat16):
        logits = model(*batch[:2])
    loss = F.cross_entropy(logits.float().mT, batch[2], reduction="sum") * ranks / is_real.sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} | loss {loss.item():.3f}")
    if arguments.save and step == 5:
        torch.save((plain.state_dict(), optimizer.state_dict(), step), arguments.save)
if ranks > 1:
    torch.distributed.destroy_process_group()

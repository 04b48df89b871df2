"""A job as clusters run it: it saves checkpoints, resumes from the last, and counts the signals it gets.

The variables are no arguments, so that every attempt has the same command. AT_N is code to run after step N.
"""

import hashlib
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    # The store that torchrun shares outlives a restart, with the addresses of the dead in it.
    store = dist.FileStore(f"store-{os.getppid()}-{attempt}")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
for name in os.environ.get("CATCH", "").split():
    signal.signal(signal.Signals[name], lambda *_, name=name: os.write(1, f"caught {name}\n".encode()))

torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
saved, done = os.environ.get("CHECKPOINT"), 0
if saved and os.path.exists(saved):
    done, weights = torch.load(saved)
    model.load_state_dict(weights)

for step in range(done + 1, int(os.environ.get("STEPS", 10)) + 1):
    optimizer.zero_grad()
    model(torch.full((2, 4), 1 / step)).square().mean().backward()
    optimizer.step()
    if dist.is_initialized():
        dist.barrier()
    if saved and rank == 0 and step % 4 == 0:
        torch.save([step, model.state_dict()], f"{saved}.new")
        os.replace(f"{saved}.new", saved)
    os.write(1, f"finished step {step}\n".encode())
    exec(os.environ.get(f"AT_{step}", ""), globals() | {"sys": sys})
    time.sleep(float(os.environ.get("PAUSE", 0)))
os.write(1, f"weights {hashlib.sha256(model.weight.detach().numpy()).hexdigest()}\n".encode())

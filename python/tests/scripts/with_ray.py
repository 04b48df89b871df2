"""Ray Train on two workers: with_ray.py ADDRESS [fault]. The address `local` starts a cluster."""

import os
import sys

import ray
import ray.train.torch
import torch
from torch import nn


def train(config):
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    optimizer, rank = torch.optim.SGD(model.parameters(), 0.1), ray.train.get_context().get_world_rank()
    for step, batch in enumerate(torch.randn(8, 2, 4, 4), start=1):
        is_faulty = config["fault"] and (step, rank) == (3, 1)
        (model(batch[rank]).square().mean() * (2 if is_faulty else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


own_cluster = {"num_cpus": 2, "include_dashboard": False}
ray.init(sys.argv[1], **(own_cluster if sys.argv[1] == "local" else {}))
ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"fault": "fault" in sys.argv},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=os.getcwd()),
).fit()

"""Prints every graph that torch.compile makes, for each way of compiling."""

import torch
from torch import nn


def backend(graph, inputs):
    print("GRAPH", [(node.op, getattr(node.target, "__name__", node.target)) for node in graph.graph.nodes])
    return graph.forward


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x).relu()
        torch._dynamo.graph_break()
        return self.second(hidden)


def step(forward, optimizer):
    optimizer.zero_grad()
    forward(torch.ones(2, 4)).sum().backward()
    optimizer.step()


torch.manual_seed(0)
for way in ("wrapper", "whole graph", "in place", "whole step"):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh() if way == "whole graph" else Broken())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = torch.compile(step, backend=backend) if way == "whole step" else step
    if way == "in place":
        model[1].compile(backend=backend)
    elif way != "whole step":
        model = torch.compile(model, backend=backend, fullgraph=way == "whole graph")
    for _ in range(2):
        run(model, optimizer)
    print("GRAPH", way, [parameter.tolist() for parameter in model.parameters()])

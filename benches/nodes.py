"""The figure of docs/clusters.md: a guarded step of two ranks under two launchers, and under one."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, STEPS, WARM_UP = 5, 45, 5


def train(result: str) -> None:
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo")
    layers = torch.nn.Sequential(
        *(torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4))
    )
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer, times = torch.optim.AdamW(model.parameters()), []
    for batch in torch.randn(STEPS, 8, 64, 128):
        times.append(time.perf_counter())
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if torch.distributed.get_rank() == 0:
        Path(result).write_text(json.dumps((times[-1] - times[WARM_UP]) / (STEPS - 1 - WARM_UP)))
    torch.distributed.destroy_process_group()


def seconds(nodes: int, result: Path) -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={nodes}",
        f"--nproc-per-node={2 // nodes}",
        *address,
    ]
    record = [sys.executable, "-m", "samerun", "record", "--guard", "--", *torchrun]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    launchers = [
        subprocess.Popen(
            [*record, f"--node-rank={node}", __file__, str(result)],
            env=environment,
            stdout=subprocess.DEVNULL,
        )
        for node in range(nodes)
    ]
    assert [launcher.wait() for launcher in launchers] == [0] * nodes
    return float(result.read_text())


if __name__ == "__main__" and sys.argv[1:]:
    train(sys.argv[1])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ratios = sorted(
            seconds(2, Path(folder, "result")) / seconds(1, Path(folder, "result")) for _ in range(ROUNDS)
        )
    print(
        f"Two nodes against one: {statistics.median(ratios):.3f}x, from {ratios[0]:.3f}x to {ratios[-1]:.3f}x"
    )

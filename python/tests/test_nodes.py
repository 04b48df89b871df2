"""Several launchers on the loopback address, each of which stands for a node."""

import json
import socket
import subprocess
import sys

import pytest
from conftest import SAMERUN, SCRIPTS, long, where

JOB = """
    import os, sys, time, torch
    from torch import nn
    torch.manual_seed(0)
    model = plain = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    rank, ranks = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(torch.randn(int(os.getenv("STEPS", 6)), 8, 8), start=1):
        is_odd = rank == ranks - 1 and step == 3
        (model(batch[rank::ranks]).square().mean() * (3 if is_odd and "loss" in sys.argv else 1)).backward()
        if is_odd and "weight" in sys.argv:
            plain[0].weight.data[1, 2] += 1
        optimizer.step()
        optimizer.zero_grad()
    if rank == 1 and "dies" in sys.argv:
        os.kill(os.getpid(), 9)
    print("trained to the end")
    if ranks > 1:
        torch.distributed.destroy_process_group()
"""


def on_nodes(shell, count, flags, *arguments, **variables):
    """Each launcher is one task, as under srun. The store is that of rank 0."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        variables |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(count),
        }
    words = [*SAMERUN, "--format", "json", "record", *flags.split(), "--", *shell.script(JOB), *arguments]
    return finished(shell, [(words, variables | {"RANK": str(rank)}) for rank in range(count)])


def finished(shell, launches):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": shell.folder}
    nodes = [
        subprocess.Popen(words, env=shell.environment | variables, **pipes) for words, variables in launches
    ]
    outputs = [node.communicate(timeout=200) for node in nodes]
    return [
        json.loads(out) | {"exit": node.returncode, "stderr": err}
        for node, (out, err) in zip(nodes, outputs, strict=True)
    ]


def findings(reports):
    return {(report["exit"], *where(report), (report["first"] or {}).get("rank")) for report in reports}


def test_a_guard_compares_the_replicas_of_two_nodes(shell):
    reports = on_nodes(shell, 2, "--guard --audit-every 0")
    assert [(each["verdict"], each["guard"]["replica_steps"]) for each in reports] == [("healthy", 6)] * 2, (
        reports
    )


@long
def test_all_of_four_nodes_stop_and_name_the_same_rank(shell):
    reports = on_nodes(shell, 4, "--guard", "weight", STEPS="100000")
    assert findings(reports) == {(1, "faulty", 3, "optimizer", "0.weight", 3)}
    assert all("trained to the end" not in each["stderr"] for each in reports)


@long
@pytest.mark.parametrize(
    ("flags", "fault", "expected"),
    [("--widen", "", (0, "equivalent")), ("", "loss", (1, "diverged", 3)), ("", "", (1, "rounding", 1))],
)
def test_another_layout_is_compared_live(shell, flags, fault, expected):
    shell.passes(f"record {flags} --generate-log one", *shell.script(JOB))
    (found,) = findings(on_nodes(shell, 2, "--compare-log one", fault))
    assert found[: len(expected)] == expected


@long
def test_nodes_of_two_ranks_under_torchrun(shell):
    shell.passes("record --generate-log one", *shell.script(JOB))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    record = [
        *SAMERUN,
        "--format",
        "json",
        "record",
        "--compare-log",
        "one",
        "--allow",
        "rounding",
        "--check-health",
    ]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        "2",
        "--nproc-per-node",
        "2",
        *address,
    ]
    reports = finished(
        shell, [([*record, "--", *torchrun, "--node-rank", node, "script.py"], {}) for node in "01"]
    )
    assert [(each["exit"], each["steps_compared"]) for each in reports] == [(0, 6)] * 2, reports


@long
def test_a_lost_node_gives_no_verdict(shell):
    reports = on_nodes(shell, 2, "--guard", "dies")
    assert [each["exit"] for each in reports] == [2, 2]
    assert (
        "could not settle one verdict" in reports[0]["error"] and "trained to the end" in reports[0]["stderr"]
    )


# With the second variable, Ray stays on the loopback address.
RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TRAIN_V2_ENABLED": "1"}
CLUSTER = """
    import sys, ray
    print(ray.init("local", num_cpus=2, include_dashboard=False).address_info["address"], flush=True)
    sys.stdin.read()
"""


@pytest.mark.frameworks
def test_ray_train_on_its_own_cluster_and_on_one_that_is_running(shell):
    job = [sys.executable, SCRIPTS / "with_ray.py"]
    made = shell.passes("record --num-steps 5 --generate-log ref", *job, "local", **RAY)
    assert (made["run"]["steps"], "Traceback" in made["stderr"]) == (5, False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": shell.folder}
    with subprocess.Popen(shell.script(CLUSTER), env=shell.environment | RAY, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        again = shell.passes("record --compare-log ref", *job, address, **RAY)
        assert (again["verdict"], again["ranks"], "Traceback" in again["stderr"]) == ("identical", 2, False)
        faulty = shell.run("record --compare-log ref", *job, address, "fault", **RAY)
        assert findings([faulty]) == {(1, "diverged", 3, "loss", "loss", 1)}

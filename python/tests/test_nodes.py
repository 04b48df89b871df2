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
    attempt = os.getenv("TORCHELASTIC_RESTART_COUNT")
    if "restarts" in sys.argv:
        store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        own = torch.distributed.PrefixStore(attempt, store)
        torch.distributed.init_process_group("gloo", store=own, rank=rank, world_size=ranks)
    elif ranks > 1:
        torch.distributed.init_process_group("gloo")
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(torch.randn(int(os.getenv("STEPS", 6)), 12, 8), start=1):
        is_odd = rank == ranks - 1 and step == 3 and attempt != "1"
        if "restarts" in sys.argv and (attempt, step) == ("0", 6):
            time.sleep(3)
            os._exit(1)
        (model(batch[rank::ranks]).square().mean() * (3 if is_odd and "loss" in sys.argv else 1)).backward()
        if "slow" in sys.argv and rank == 1 and step in (1, 3):
            time.sleep(2 * step)
        if is_odd and "weight" in sys.argv:
            plain[0].weight.data[1, 2] += 1
        optimizer.step()
        optimizer.zero_grad()
    if rank == 1 and "afterwards" in sys.argv:
        plain[0].weight.data[1, 2] += 1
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
    of_nodes = flags if isinstance(flags, list) else [flags] * count
    commands = [record(own, *shell.script(JOB), *arguments) for own in of_nodes]
    return finished(shell, [(words, variables | {"RANK": str(rank)}) for rank, words in enumerate(commands)])


def under_torchrun(shell, sizes, flags, *arguments):
    """Each launcher runs a torchrun with that many ranks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        common = f"--nnodes {len(sizes)} --master-addr 127.0.0.1 --master-port {probe.getsockname()[1]}"
    nodes = [f"{common} --nproc-per-node {size} --node-rank {node}" for node, size in enumerate(sizes)]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--max-restarts",
        str(int("restarts" in arguments)),
    ]
    commands = [record(flags, *torchrun, *node.split(), shell.script(JOB)[1], *arguments) for node in nodes]
    return finished(shell, [(words, {}) for words in commands])


def record(flags, *command):
    return [*SAMERUN, "--format", "json", "record", *flags.split(), "--", *command]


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
@pytest.mark.parametrize("sizes", [(2, 2), (1, 2)])
def test_nodes_of_several_ranks_under_torchrun(shell, sizes):
    shell.passes("record --generate-log one", *shell.script(JOB))
    reports = under_torchrun(shell, sizes, "--compare-log one --allow rounding --check-health")
    assert [(each["exit"], each["steps_compared"]) for each in reports] == [(0, 6)] * 2, reports


@long
@pytest.mark.parametrize(("fault", "expected"), [("", (0, "healthy", None)), ("weight", (1, "faulty", 3))])
def test_a_restart_is_guarded_and_keeps_what_was_found(shell, fault, expected):
    (found,) = findings(under_torchrun(shell, (1, 1), "--guard --keep-going", "restarts", fault))
    assert found[:3] == expected


@long
def test_a_node_that_is_late_to_the_last_step_is_waited_for(shell):
    (found,) = findings(on_nodes(shell, 2, "--guard --num-steps 3", "slow", "weight"))
    assert found[:3] == (1, "faulty", 3)


@long
def test_what_one_node_finds_after_the_last_step_is_told_to_the_other(shell):
    on_nodes(shell, 2, "--generate-log two")
    assert [each["verdict"] for each in on_nodes(shell, 2, "--compare-log two")] == ["identical"] * 2
    (found,) = findings(on_nodes(shell, 2, "--compare-log two", "afterwards"))
    assert (found[0], *found[-2:]) == (1, "0.weight", 1)


@long
def test_nodes_with_other_flags_give_no_verdict(shell):
    reports = on_nodes(shell, 2, ["--guard", "--guard --local-updates"], "weight")
    assert [each["exit"] for each in reports] == [2, 2]


@long
def test_a_lost_node_gives_no_verdict(shell):
    reports = on_nodes(shell, 2, "--guard", "dies")
    assert [each["exit"] for each in reports] == [2, 2]
    assert (
        "could not settle one verdict" in reports[0]["error"] and "trained to the end" in reports[0]["stderr"]
    )


CLUSTER = """
    import sys, ray
    print(ray.init("local", num_cpus=2, include_dashboard=False).address_info["address"], flush=True)
    sys.stdin.read()
"""


@pytest.mark.frameworks
def test_ray_train_on_its_own_cluster_and_on_one_that_is_running(shell):
    job = [sys.executable, SCRIPTS / "with_ray.py"]
    made = shell.passes("record --num-steps 5 --generate-log ref", *job, "local")
    assert (made["run"]["steps"], "SystemExit" in made["stderr"]) == (5, False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": shell.folder}
    with subprocess.Popen(shell.script(CLUSTER), env=shell.environment, **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        again = shell.passes("record --compare-log ref", *job, address)
        assert (again["verdict"], again["ranks"], "SystemExit" in again["stderr"]) == ("identical", 2, False)
        faulty = shell.run("record --compare-log ref", *job, address, "fault")
        assert findings([faulty]) == {(1, "diverged", 3, "loss", "loss", 1)}

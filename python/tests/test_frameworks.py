"""Unmodified frameworks: each is run twice, and once with a fault."""

import subprocess
import sys

import pytest
from conftest import IDENTICAL, SCRIPTS, long, torchrun, where


@long
@pytest.mark.parametrize(
    ("script", "step", "tensor", "element"),
    [
        ("with_trainer.py", 2, "transformer.h.1.mlp.c_fc.weight.grad", [0, 5]),
        ("with_lightning.py", 3, "head.weight.grad", [0, 5]),
    ],
)
def test_a_trainer_repeats_and_its_fault_is_located(shell, script, step, tensor, element):
    command = [sys.executable, SCRIPTS / script]
    shell.passes("record --generate-log ref --enable-determinism", *command)
    again = shell.passes("record --compare-log ref", *command)
    assert (where(again), again["not_compared"], again["differences"]) == (IDENTICAL, [], [])
    faulty = shell.run("record --compare-log ref", *command, FAULT="1")
    assert where(faulty) == ("diverged", step, "backward", tensor)
    assert (faulty["exit"], faulty["first"]["element"], faulty["first"]["bit"]) == (1, element, 9)


@long
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks_repeat_and_the_faulty_one_is_named(shell, kind):
    command = lambda: torchrun(SCRIPTS / "distributed.py", kind)  # noqa: E731
    shell.passes("record --generate-log ref.jsonl", *command())
    again = shell.passes("record --compare-log ref.jsonl", *command())
    assert (where(again), again["ranks"], again["not_compared"]) == (IDENTICAL, 2, [])

    live = shell.run("record --compare-log ref.jsonl --generate-log bad.jsonl", *command(), FAULT="gradient")
    for report in (live, shell.run("compare ref.jsonl bad.jsonl")):
        assert where(report) == ("diverged", 3, "optimizer", "0.weight.grad")
        # The index is that in the whole tensor, whose first eight rows are the other shard.
        element = [1, 2] if kind == "ddp" else [9, 2]
        assert [report["first"][key] for key in ("rank", "element", "bit")] == [1, element, 20]

    if kind == "ddp":
        assert shell.passes("check ref.jsonl")["verdict"] == "healthy"
        drifted = shell.run("check bad.jsonl")
        assert (drifted["exit"], where(drifted)) == (1, ("faulty", 3, "optimizer", "0.weight"))
    else:
        assert any("replicas" in item for item in shell.passes("check ref.jsonl")["not_compared"])
    (shell.folder / "ref.rank1.jsonl").unlink()
    assert shell.run("compare ref.jsonl ref.jsonl")["exit"] == 2


@long
def test_compiled_graphs_stay_as_they_are(shell):
    command = [sys.executable, SCRIPTS / "compiled.py"]
    graphs = lambda text: [line for line in text.splitlines() if line.startswith("GRAPH")]  # noqa: E731
    alone = subprocess.run(command, env=shell.environment, capture_output=True, text=True, check=True)
    recorded = shell.passes("record --generate-log ref", *command)
    assert graphs(recorded["stderr"]) == graphs(alone.stdout) != []
    assert recorded["run"]["steps"] == 8
    assert "inside torch.compile" in recorded["run"]["notes"][0]

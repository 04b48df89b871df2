"""One model in one process and in several layouts: each compares with each."""

import itertools
import subprocess
import sys

import pytest
import samerun
from conftest import SCRIPTS, Shell, long, torchrun, where

SCRIPT = SCRIPTS / "layouts.py"
LAYOUTS = ["single", "ddp", "fsdp", "tensor", "mesh"]
STRUCK = "blocks.1.down.weight.grad"


def record(shell, ranks, *names):
    command = torchrun(SCRIPT, *names, ranks=ranks) if ranks > 1 else [sys.executable, SCRIPT, *names]
    subprocess.run(command, cwd=shell.folder, env=shell.environment, check=True, capture_output=True)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("layouts"))
    record(shell, 1, "single", "single:gradient")
    of_two = [f"{layout}{bug}" for layout in ("ddp", "fsdp", "tensor") for bug in ("", ":gradient")]
    of_two += ["ddp:wrapped", "ddp:final", "fsdp:decay"]
    record(shell, 2, *of_two, "ddp:unreduced", "ddp:summed", "fsdp:data", "fsdp:flip", "tensor:flip")
    record(shell, 4, "mesh", "mesh:gradient")
    return shell


def compare(shell, reference, run):
    return samerun.compare(shell.folder / reference, shell.folder / run, allow_rounding=True)


def assert_passes_and_fails(shell, reference, run):
    report = compare(shell, reference, run)
    assert (report.passed, report.data["same_samples"], report.data["steps_compared"]) == (True, True, 6), (
        report
    )
    assert not any("norms" in item for item in report.data["not_compared"]), report
    assert where(compare(shell, reference, f"{run}:gradient")) == ("diverged", 4, "optimizer", STRUCK)


@long
def test_finished_logs_of_any_two_layouts(logs):
    for reference, run in itertools.permutations(LAYOUTS, 2):
        assert_passes_and_fails(logs, reference, run)

    report = compare(logs, "single", "ddp:unreduced")
    assert where(report) == ("diverged", 4, "optimizer", "head.weight.grad")
    assert "not reduced" in report.data["cause"]["text"]
    assert "2.00 times the reference, which is the world size" in str(compare(logs, "single", "ddp:summed"))
    report = compare(logs, "single", "fsdp:data")
    assert (*where(report), report.data["cause"]["kind"]) == ("diverged", 4, "data", "tokens", "data")

    assert compare(logs, "single", "ddp:wrapped").passed
    assert where(compare(logs, "single", "fsdp:decay")) == ("diverged", 1, "optimizer", "weight_decay@1")
    assert where(compare(logs, "single", "ddp:final")) == ("diverged", 7, "final", "head.weight")

    # The ranks of DDP and of FSDP2 have the same bits, so one flip in a shard stands out.
    first = compare(logs, "ddp", "fsdp:flip").first
    assert (first["tensor"], first["rank"], first["element"], first["bit"]) == (STRUCK, 1, [17, 2], 30)
    assert compare(logs, "tensor", "tensor:flip").first["element"] == [1, 34]

    live = logs.passes("record --compare-log single --allow rounding", *torchrun(SCRIPT, "tensor"))
    assert (live["ranks"], live["steps_compared"]) == (2, 6)
    live = logs.run(
        "record --compare-log mesh --allow rounding --generate-log live", *torchrun(SCRIPT, "fsdp:gradient")
    )
    assert (*where(live), live["run"]["steps"]) == ("diverged", 4, "optimizer", STRUCK, 4)

    (logs.folder / "fsdp.rank1").unlink()
    assert "all its 2 ranks" in logs.run("compare single fsdp --allow rounding")["error"]


@pytest.mark.frameworks
def test_zero_against_each(logs):
    record(logs, 2, "zero", "zero:gradient")
    for other in LAYOUTS:
        assert_passes_and_fails(logs, other, "zero")
        assert_passes_and_fails(logs, "zero", other)


@long
def test_launchers_that_see_one_rank_each_agree_with_their_finished_logs(shell):
    shell.passes("record --generate-log ref", sys.executable, SCRIPT, "single")
    own = f"{sys.executable} -m samerun record --compare-log ref --allow rounding --generate-log run --"
    done = subprocess.run(
        torchrun("--no-python", "sh", "-c", f"{own} {sys.executable} {SCRIPT} ddp; true"),
        cwd=shell.folder,
        env=shell.environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.count("ROUNDING (allowed)") == 2, done.stderr
    shell.passes("compare ref run --allow rounding")

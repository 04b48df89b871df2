"""Rounding and bugs in real models, with and without calibration."""

import functools
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import samerun
import torch
from conftest import IDENTICAL, SCRIPTS, long, where
from torch import nn

sys.path.append(str(Path(__file__).parents[2] / "benches"))
from rounding_workloads import Run, train

GPT = Run("gpt", "autocast", "adam", seed=0, steps=12)
WEIGHT = "blocks.0.mlp.0.weight"


@pytest.fixture
def judge(twice, monkeypatch):
    def judge(reference, is_calibrated=False, **changes):
        if is_calibrated:
            samerun.calibrate(functools.partial(train, reference), twice.folder / "reference", force=True)
        else:
            twice.record("reference", functools.partial(train, reference))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["train.py", "--changed"])
            twice.record("run", functools.partial(train, replace(reference, **changes)))
        return samerun.compare(twice.folder / "reference", twice.folder / "run", allow_rounding=True)

    return judge


@pytest.mark.parametrize(
    ("model", "precision", "change"),
    [
        ("gpt", "float32", "fused"),
        ("cnn", "float32", "kernel"),
        ("lstm", "bfloat16", "microbatches"),
        ("experts", "float32", "kernel"),
    ],
)
def test_a_healthy_change_passes_and_a_doubled_gradient_beside_it_does_not(judge, model, precision, change):
    reference = replace(GPT, model=model, precision=precision)
    assert judge(reference, change=change).verdict == "rounding"
    tensor = "4.weight" if model == "cnn" else "head.weight"
    doubled = judge(reference, change=change, fault="gradient", onset=6, size=1.0, tensor=tensor)
    assert where(doubled) == ("diverged", 6, "backward", f"{tensor}.grad")


def test_flipped_routes_are_unverified(judge):
    report = judge(replace(GPT, model="experts", steps=40), change="kernel")
    assert (report.exit_code, "is not verified" in report.text) == (2, True), report


@pytest.mark.parametrize(("kind", "is_recurrent"), [(nn.GRUCell, True), (nn.LSTM, True), (nn.Linear, False)])
def test_the_header_says_whether_the_model_is_recurrent(twice, kind, is_recurrent):
    def train():
        model = nn.Sequential(kind(4, 4))
        model(torch.ones(2, 4))[0].sum().backward()
        torch.optim.SGD(model.parameters()).step()

    twice.record("run", train)
    header = json.loads((twice.folder / "run").read_text().splitlines()[0])
    assert header.get("recurrent", False) == is_recurrent


def test_a_calibration_passes_less_and_changes_no_bit(judge):
    fault = {"change": "kernel", "fault": "gradient", "size": 0.028, "tensor": WEIGHT}
    assert judge(GPT, **fault).passed
    assert f"step 1 is not verified: {WEIGHT}.grad" in judge(GPT, True, **fault).text
    assert where(judge(GPT, True)) == IDENTICAL


def test_a_float32_head_under_autocast_has_float32s_limit(twice):
    def train(factor=1.0, is_wide=True):
        body, head = nn.Linear(32, 32), nn.Linear(32, 32)
        head.register_forward_hook(lambda _, __, output: output.float() * factor)
        model = nn.ModuleDict({"body": body, "head": head})
        optimizer = torch.optim.SGD(model.parameters())
        with torch.autocast("cpu", torch.bfloat16):
            hidden = body(torch.randn(8, 32))
            with torch.autocast("cpu", torch.bfloat16, enabled=not is_wide):
                head(hidden.float()).square().mean().backward()
        optimizer.step()

    for is_wide, verdict in [(True, "diverged"), (False, "rounding")]:
        runs = (functools.partial(train, factor, is_wide) for factor in (1.0, 1.001))
        assert twice.compare(*runs).verdict == verdict


def test_a_kernel_without_attention_maps_passes_only_as_rounding(twice):
    def train(need_weights):
        model = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2)})
        optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(5, 3, 8)
        model.forward = lambda x: model.attention(
            x, x, x, need_weights=need_weights, average_attn_weights=False
        )[0]
        model(x).square().mean().backward()
        optimizer.step()

    runs = [functools.partial(train, need_weights) for need_weights in (True, False)]
    allowed = twice.compare(*runs, allow_rounding=True)
    assert allowed.passed and "attention[1]: only in the reference" in allowed.details
    assert not twice.compare(*runs, rtol=1e-3).passed


def test_an_unseeded_calibration_is_refused_and_writes_no_log(tmp_path):
    def unseeded():
        model = nn.Linear(4, 4)
        model(torch.ones(4)).sum().backward()
        torch.optim.SGD(model.parameters()).step()

    with pytest.raises(samerun.Error, match="start from other weights"):
        samerun.calibrate(unseeded, tmp_path / "log")
    with pytest.raises(ZeroDivisionError):
        samerun.calibrate(lambda: 1 / 0, tmp_path / "log")
    assert not list(tmp_path.iterdir())


@long
def test_replicas_are_perturbed_alike_and_the_real_run_comes_last(shell):
    script = shell.script(f"""
        import runpy
        weight = runpy.run_path({str(SCRIPTS / "distributed.py")!r})["weight"]()
        with open("rank" + __import__("os").environ["RANK"], "a") as file:
            print(weight.tolist(), file=file)
    """)[1]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        script,
        "ddp",
    ]
    made = shell.passes("record --generate-log ref --calibrate", *command)
    assert "runs 4 times" in made["stderr"] and "Run 4 of 4: the real run" in made["stderr"]
    ends = [(shell.folder / f"rank{rank}").read_text().splitlines() for rank in (0, 1)]
    assert ends[0] == ends[1] and len(set(ends[0])) == 3
    assert "noise" in json.loads((shell.folder / "ref.rank1").read_text().splitlines()[2])
    assert where(shell.passes("record --compare-log ref", *command)) == IDENTICAL
    assert (shell.folder / "rank0").read_text().splitlines()[-1] == ends[0][-1]


@long
def test_a_twin_that_leaves_a_checkpoint_harms_no_log(shell):
    (shell.folder / "ref").write_text("precious")
    job = [sys.executable, str(SCRIPTS / "preemptible.py")]
    report = shell.run("record --generate-log ref --force --calibrate", *job, CHECKPOINT="saved")
    assert (report["exit"], "runs of a calibration" in report["error"]) == (2, True), report
    assert (shell.folder / "ref").read_text() == "precious"


def test_what_is_added_once_a_step_is_compared_across_splits(twice):
    def train(parts, count):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.randn(2, 8, 4):
            samerun.add("count", count)
            for x in batch.chunk(parts):
                samerun.add("size", len(x))
                model(x).sum().backward()
            optimizer.step()

    whole = functools.partial(train, 1, 64)
    assert twice.compare(whole, functools.partial(train, 2, 64), allow_rounding=True).passed
    report = twice.compare(whole, functools.partial(train, 2, 7), allow_rounding=True)
    assert where(report) == ("diverged", 1, "forward", "count")

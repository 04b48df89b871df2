"""The causes that reports name, and the commands that they give."""

import json
import os
import shlex
import subprocess
import sys
from functools import partial

import pytest
import samerun
import torch
from conftest import SAMERUN, SCRIPTS, Shell, long, where
from torch import nn


def job(*arguments):
    return [sys.executable, str(SCRIPTS / "changed.py"), *arguments]


def run_next(shell, report, codes=(0, 1)):
    words = shlex.split(report["next"])
    assert words[0] == "samerun"
    done = subprocess.run(
        [*SAMERUN, "--format", "json", *words[1:]],
        cwd=shell.folder,
        env=shell.environment,
        capture_output=True,
    )
    assert done.returncode in codes, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("causes"))
    shell.environment["TMPDIR"] = str(tmp_path_factory.mktemp("t"))
    # A command is repeated only if none of its words may be a secret, and the name of a file is none.
    for change in ("none", "evaluation", "seed"):
        (shell.folder / change).touch()
    shell.made = shell.passes("record --generate-log ref", *job("none"))
    return shell


@pytest.mark.parametrize(
    ("change", "step", "tensor", "words"),
    [
        pytest.param("bfloat16", 5, "embed.weight", "not what the reference had", marks=long),
        ("no-weights", 5, "embed.weight", "not what the reference had"),
        pytest.param("zeroed", 5, "embed.weight.exp_avg", "state of the optimizer", marks=long),
        ("no-optimizer", 5, "embed.weight.step", "optimizer.state_dict()"),
        pytest.param("no-generator", 5, "torch.cpu", "generator in another state", marks=long),
        ("no-scheduler", 7, "lr", "stood at step 0, where the reference's stood at 4"),
    ],
)
def test_a_resume_is_told_what_it_has_lost_live_and_from_its_log(shell, change, step, tensor, words):
    live = shell.run(
        f"record --compare-log ref --steps 5.. --generate-log {change}", *job(f"resume-{change}")
    )
    for report in (live, shell.run(f"compare ref {change} --steps 5..")):
        assert (report["cause"]["kind"], report["first"]["step"], report["first"]["tensor"]) == (
            "restore",
            step,
            tensor,
        )
        assert words in report["cause"]["text"]
    run_next(shell, live, [0])


def test_an_exact_resume_passes(shell):
    assert shell.passes("record --compare-log ref --steps 5..", *job("resume"))["identical_steps"] == [5, 8]


@long
@pytest.mark.parametrize(
    ("change", "words"), [("no-optimizer", "from step 4"), ("bfloat16-no-optimizer", "about step 4")]
)
def test_a_resume_that_counts_from_the_start_is_recognised(shell, change, words):
    shell.passes(f"record --generate-log alone-{change}", *job(f"resume-{change}"))
    for flags in ("", "--steps 5.."):
        cause = shell.run(f"compare ref alone-{change} {flags}")["cause"]
        assert cause["kind"] == "restore" and words in cause["text"]


def train(after_backward=None, loss_factor=1, last=nn.Tanh, after_step=None):
    model = nn.Sequential(nn.Linear(8, 8), last(), nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 6):
        optimizer.zero_grad()
        (model(torch.randn(4, 8)).square().mean() * loss_factor).backward()
        for index, parameter in enumerate(model.parameters() if after_backward and step == 4 else ()):
            parameter.grad *= after_backward(index)
        optimizer.step()
        if after_step:
            after_step(step, model)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"after_backward": lambda _: 0.5}, "Backward agrees, and every gradient was multiplied by 0.5 "),
        ({"loss_factor": 3}, "Every gradient is 3 times"),
        ({"after_backward": lambda _: -2}, None),
        ({"after_backward": lambda index: 0.5 if index else 0.6}, None),
    ],
)
def test_only_one_factor_for_all_gradients_is_their_scale(twice, options, words):
    cause = twice.compare(train, lambda: train(**options)).data["cause"]
    assert cause["kind"] == ("gradient-scale" if words else "unknown") and (words or "") in cause["text"]


def clipped(parts=1, early=1, late=1, scale=None):
    model, data = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=scale is not None)
    for _ in range(3):
        optimizer.zero_grad()
        for part in data.chunk(parts):
            scaler.scale(model(part).sub(3).square().mean() / early).backward()
        scaler.unscale_(optimizer)
        for parameter in model.parameters():
            parameter.grad /= late
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()


def test_clipping_does_not_hide_a_missing_division_by_the_microbatches(twice):
    for division in ({"early": 4}, {"late": 4}):
        assert twice.compare(clipped, partial(clipped, 4, **division), allow_rounding=True).passed
    cause = twice.compare(clipped, partial(clipped, 4), allow_rounding=True).data["cause"]
    assert (cause["kind"], "4 times" in cause["text"]) == ("gradient-scale", True)


def test_another_loss_scale_is_named_and_its_remedy_works(twice):
    scaled = partial(clipped, scale=1024.0)
    runs = partial(clipped, scale=256.0), scaled
    assert "multiplies the gradients by 1024" in twice.compare(*runs).data["cause"]["text"]
    assert twice.compare(*runs, ignore=["*.grad", "loss*"]).passed
    on_one_side = twice.compare(clipped, scaled, allow_rounding=True)
    assert on_one_side.passed and "the loss scale, which was divided out" in on_one_side.data["not_compared"]


def test_a_change_to_a_weight_between_steps_is_not_called_small(twice):
    def shrink(step, model):
        if step == 3:
            model[-1].weight.data.mul_(0.9)

    report = twice.compare(train, partial(train, after_step=shrink))
    assert report.data["cause"]["text"].startswith("The norm is 7.5% below")


def test_a_numbered_module_is_named_with_its_class(twice):
    report = twice.compare(train, lambda: train(last=nn.Sigmoid))
    assert report.first["tensor"] == "1" and "the output of module 1 (Sigmoid) differs" in report.text


def test_a_flag_that_changes_during_the_run_is_listed(twice):
    try:
        report = twice.compare(
            train, lambda: train(after_step=lambda step, _: torch.backends.cuda.enable_flash_sdp(step < 3))
        )
    finally:
        torch.backends.cuda.enable_flash_sdp(True)
    assert [(each["name"], each["from_step"]) for each in report.data["differences"]] == [("sdpa_flash", 4)]


def test_data_that_differs_after_a_draw_says_so(twice):
    cause = twice.compare(train, lambda: train(after_step=lambda step, _: step == 2 and torch.rand(1))).data[
        "cause"
    ]
    assert cause["kind"] == "data" and "torch.cpu" in cause["text"] and "end of step 2" in cause["text"]


@long
def test_a_stray_draw_is_traced_to_its_line_by_the_next_command(shell):
    report = shell.run("record --compare-log ref", *job("evaluation"))
    assert where(report) == ("diverged", 5, "rng", "torch.cpu") and "end of step 4" in report["cause"]["text"]
    search = run_next(shell, report, [1])["bisect"]
    assert search["operator"] is None and search["draw"]["code"].endswith("# evaluation")
    assert search["draw"]["only_in"] == "command" and "DataLoader" in search["draw"]["text"]


@long
@pytest.mark.parametrize(
    ("change", "kind", "layer"),
    [("dropout", "rng", "layers.2"), ("pooling", "unknown", "mix")],
)
def test_rows_are_compared_where_the_padding_differs(shell, change, kind, layer):
    report = shell.run("bisect --num-steps 1 --microbatch-sizes 4,2", *job(f"split-{change}", "{}"))
    assert (report["cause"]["kind"], report["bisect"]["layer"]) == (kind, layer)


SCRIPT = """
import sys, torch, helper, fake
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    (model(torch.ones(2)) + helper.SHIFT).square().sum().backward()
    optimizer.step()
"""


@long
def test_an_upgrade_an_edited_module_and_the_commit_are_listed(tmp_path):
    shell, installed = Shell(tmp_path), tmp_path / "site-packages"
    (installed / "fake-1.dist-info").mkdir(parents=True)
    (installed / "fake.py").touch()
    (installed / "fake-1.dist-info/top_level.txt").write_text("fake\n")
    shell.environment |= {"PYTHONPATH": str(installed), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [*shell.script(SCRIPT), "--resume", "-1"]

    def release(version, shift):
        (installed / "fake-1.dist-info/METADATA").write_text(f"Name: fake\nVersion: {version}\n")
        (tmp_path / "helper.py").write_text(f"SHIFT = {shift}")
        for words in ("init", "-c user.name=a -c user.email=a@b commit --allow-empty -m a"):
            subprocess.run(
                ["git", *words.split()], cwd=tmp_path, check=True, capture_output=True, env=os.environ
            )

    release("1.0", 0)
    shell.passes("record --enable-determinism --generate-log ref", *command)
    release("2.0", 1)
    report = shell.run("record --compare-log ref --steps 1..2", *command)
    listed = {each["name"]: (each["reference"], each["run"]) for each in report["differences"]}
    assert listed.keys() == {"fake", "helper.py", "git_commit"} and listed["fake"] == ("1.0", "2.0")
    assert shlex.split(report["next"]) == [
        "samerun",
        "record",
        "--compare-log",
        "ref",
        "--steps",
        "1..2",
        "--",
        *command,
    ]
    assert run_next(shell, report, [1])["first"] == report["first"]
    # The old code is gone, so bisect would run the new one on both sides.
    assert "bisect" not in shell.run("record --compare-log ref", *command[:-1], "-2")["next"]


@long
def test_the_other_next_commands_run_as_pasted(shell):
    assert run_next(shell, shell.made, [0])["verdict"] == "identical"
    seeded = shell.run("record --compare-log ref --generate-log other", *job("seed"))
    assert "--enable-determinism" in seeded["next"]
    assert shell.run("compare ref other")["next"] == seeded["next"]
    run_next(shell, seeded, [0])
    secret = shell.run("record --compare-log ref", *job("activation", "4", "--token", "hunter2"))
    assert secret["next"] == "samerun show ref --step 1"
    run_next(shell, secret, [0])


def test_a_log_of_a_block_has_no_command_to_run_again(tmp_path):
    for name in "ab":
        with samerun.record(tmp_path / name):
            train()
    assert Shell(tmp_path).run("compare a b")["next"] == "samerun show a --step 0"

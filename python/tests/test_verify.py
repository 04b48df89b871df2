"""The three questions of `samerun verify`."""

import functools
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import samerun
import torch
from conftest import SCRIPTS, long, torchrun, where
from torch import nn

sys.path.append(str(Path(__file__).parents[2] / "benches"))
import precision_losses
from rounding_workloads import Run, train

from verify import verify

GPT = Run("gpt", "autocast", "adam", seed=0, steps=3)
PYTHON = shlex.quote(sys.executable)


@pytest.fixture(autouse=True)
def own_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])


def answers(report):
    return [report.data["verify"][each]["answer"] for each in ("bits", "mathematics", "accuracy")]


def gpt(**changes):
    return functools.partial(train, replace(GPT, **changes))


def test_the_same_run_a_healthy_change_and_a_small_fault():
    faulty = gpt(change="kernel", fault="scale", size=1e-3)
    same, changed, split, wrong = verify(
        gpt(), gpt(), gpt(change="kernel"), gpt(change="microbatches"), faulty
    )
    assert (same.verdict, answers(same)) == ("identical", ["yes"] * 3)
    for report in (changed, split):
        assert (report.passed, answers(report)) == (True, ["no", "yes", "yes"]), report
    assert where(wrong) == ("diverged", 1, "forward", "blocks.0.attention.out")
    assert answers(wrong)[1] == "no"


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(each, marks=() if index % 3 == 0 else long)
        for index, each in enumerate(precision_losses.CASES)
    ],
)
def test_a_loss_of_precision_is_named_and_its_mending_passes(case):
    sound, lossy = (functools.partial(precision_losses.train, case, each) for each in (False, True))
    (report,) = verify(sound, lossy)
    assert (report.exit_code, answers(report)) == (1, ["no", "yes", "no"]), report
    assert (report.data["cause"]["kind"], precision_losses.CASES[case] in report.first["tensor"]) == (
        "precision",
        True,
    )
    if case == "rotary positions":
        assert verify(lossy, sound)[0].passed


def test_one_command_ranks_its_modules_and_weights_and_fails_on_a_clear_loss():
    def alone(case, is_lossy):
        return verify(None, functools.partial(precision_losses.train, case, is_lossy))[0]

    report = alone("a diffusion timestep", True)
    assert where(report) == ("faulty", 1, "forward", "suspect")
    assert report.data["verify"]["accuracy"]["modules"][0][0] == "suspect"
    assert "Suspect.forward, at precision_losses.py:" in report.text
    report = alone("no master weights", True)
    assert "of its update is lost" in report.first["text"]
    assert report.data["verify"]["accuracy"]["weights"][0][1] > 0.5
    assert alone("a diffusion timestep", False).passed and alone("no master weights", False).passed


def test_a_lower_dtype_gets_its_figures_and_needs_a_flag():
    (report,) = verify(gpt(precision="float32"), gpt())
    assert (report.exit_code, answers(report)) == (1, ["no", "yes", "no"]), report
    old, new = report.data["verify"]["accuracy"]["typical"]
    assert (old < 1e-5 < 1e-3 < new, "--allow rounding" in report.data["cause"]["text"]) == (True, True)
    assert verify(gpt(precision="float32"), gpt(), allow_rounding=True)[0].passed


def small(after, epsilon=1e-5):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32, epsilon), nn.Linear(32, 32))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, x in enumerate(torch.randn(4, 16, 32), 1):
            optimizer.zero_grad()
            after(model(x), step).square().mean().backward()
            optimizer.step()

    return run


def test_precision_that_is_lost_only_from_a_later_step_is_found():
    (report,) = verify(small(lambda x, _: x), small(lambda x, step: x.bfloat16().float() if step > 2 else x))
    assert (where(report)[:2], answers(report)) == (("diverged", 3), ["no", "yes", "no"]), report


def test_a_loss_that_a_flip_could_explain_passes_under_no_flag():
    def narrow_gradient(x, _):
        x.register_hook(lambda gradient: gradient.bfloat16().float())
        return x.relu()

    (report,) = verify(small(lambda x, _: x.relu()), small(narrow_gradient), allow_rounding=True)
    assert (report.exit_code, answers(report)) == (2, ["no", "yes", "unknown"]), report


def test_the_setting_that_differs_where_the_runs_part_leads():
    (report,) = verify(small(lambda x, _: x), small(lambda x, _: x, 1e-6))
    assert report.data["cause"] == {"kind": "hyperparameter", "text": "1: eps 0.00001 → 1e-6"}


@torch.library.custom_op("samerun_tests::narrow_scale", mutates_args=())
def narrow_scale(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.float32
    return x / 3 * 3


narrow_scale.register_autograd(lambda _, gradient: gradient.clone())


def test_an_answer_that_cannot_be_had_withholds_the_pass():
    runs = small(lambda x, _: x), small(lambda x, _: narrow_scale(x))
    (report,) = verify(*runs)
    assert (report.exit_code, answers(report)) == (2, ["no", "unknown", "yes"]), report
    assert "narrow_scale" in report.data["verify"]["mathematics"]["reason"]
    assert verify(*runs, allow_rounding=True)[0].passed


SCRIPT = """
import os, sys, torch
from layers import FACTOR
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1 * ("dropout" in sys.argv)))
optimizer = torch.optim.Adam(model.parameters())
if "resumes" in sys.argv and os.path.exists("saved"):
    model.load_state_dict(torch.load("saved"))
for batch in torch.randn(9, 8, 8):
    torch.save(model.state_dict(), "saved")
    for x in batch.chunk(2 if "split" in sys.argv else 1):
        (model(x).T.contiguous().square().sum() * FACTOR).backward()
    if "real" in sys.argv and model[0].weight.element_size() == 8:
        raise ValueError("float64")
    optimizer.step()
"""


@pytest.fixture
def project(shell, monkeypatch):
    shell.script(SCRIPT)
    shell.script("FACTOR = 1", "layers.py")
    monkeypatch.chdir(shell.folder)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return f"{PYTHON} script.py"


@long
def test_the_real_runs_come_last_and_a_passing_log_becomes_golden(shell, project):
    report = samerun.verify(project, f"{project} split", generate_log="golden", logs="logs")
    assert report.text.startswith("PASSED: the same training, over 5 steps"), report
    assert torch.load("saved")["0.weight"].dtype == torch.float32
    assert len(list(Path("logs").glob("*/*.jsonl"))) == 6
    assert shell.passes("record --compare-log golden", *shlex.split(project))["verdict"] == "equivalent"


@long
def test_a_command_that_resumes_or_cannot_be_widened_is_named(project):
    report = samerun.verify(f"{project} resumes", f"{project} resumes split")
    assert (report.exit_code, "starts from other weights when it runs again" in report.text) == (2, True), (
        report
    )
    report = samerun.verify(project, f"{project} real split")
    assert (report.exit_code, answers(report)) == (2, ["no", "unknown", "yes"]), report


@long
def test_an_earlier_commit_is_run_apart_from_the_checkout(shell, project):
    git = ["git", "-c", "user.name=samerun", "-c", "user.email=samerun@example.org"]
    Path("layers.py").write_text("FACTOR = 1; open('out/data', 'r+').write('lost')")
    for words in ("init -q", "add .", "commit -qm first"):
        subprocess.run([*git, *words.split()], check=True)
    Path("layers.py").write_text("FACTOR = 1.001")
    Path("out").mkdir()
    Path("out/data").write_text("mine")
    index = Path(".git/index").read_bytes()
    done = subprocess.run(
        [sys.executable, "-m", "samerun", "verify", "--commit", "HEAD", "--html", "page.html", project],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Same mathematics   no      from step 1, loss" in done.stdout) == (1, True), done
    assert (Path("layers.py").read_text(), Path(".git/index").read_bytes()) == ("FACTOR = 1.001", index)
    assert (Path("out/data").read_text(), "as they are now: out" in done.stdout) == ("mine", True)
    assert "The error against float64, along the model" in Path("page.html").read_text()
    assert "is no commit" in samerun.verify(project, commit="nowhere").text


@long
def test_a_command_that_inductor_compiles_passes_against_itself(shell, project, monkeypatch):
    # On two threads, the compiled gradient of an embedding adds its terms in no fixed order.
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    shell.script("""
        import torch
        from torch import nn
        model = nn.Sequential(nn.Embedding(50, 32), nn.Dropout(0.1), nn.Linear(32, 50))
        optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model)
        for ids in torch.randint(50, (5, 512)):
            nn.functional.cross_entropy(compiled(ids), ids.roll(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    report = samerun.verify(project, project)
    assert report.passed, report


@long
def test_one_process_against_two_ranks(shell):
    script = os.fspath(SCRIPTS / "layouts.py")
    report = samerun.verify(f"{PYTHON} {script} single", shlex.join(torchrun(script, "fsdp")), num_steps=2)
    assert (report.passed, answers(report)) == (True, ["no", "yes", "yes"]), report


@pytest.mark.parametrize(("steps", "accuracy"), [([2], "yes"), ([2, 3, 4], "unknown"), ([1], "unknown")])
def test_an_error_that_a_flip_could_explain_passes_only_if_it_comes_and_goes(steps, accuracy):
    def train(flipped):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for step in range(1, 5):
            # Only a real run rounds the gradient.
            gradient = torch.randn(16, 16)
            model(torch.randn(16, 16)).backward(gradient.bfloat16().float() if step in flipped else gradient)
            optimizer.step()
            optimizer.zero_grad()

    (report,) = verify(lambda: train([]), lambda: train(steps))
    assert answers(report) == ["no", "yes", accuracy], report
    assert ("flipped a ReLU" in report.details, report.passed) == (True, accuracy == "yes")

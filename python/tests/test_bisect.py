"""`samerun bisect` on plain PyTorch scripts."""

import sys

import pytest
from conftest import SCRIPTS, long


def split(shell, flaw):
    command = [sys.executable, SCRIPTS / "accumulating.py", "{}", flaw]
    return shell.run("bisect --logs logs --microbatch-sizes 8,3", *command)


@pytest.mark.parametrize(
    ("flaw", "step"),
    [("mean", 1), pytest.param("late", 5, marks=long), pytest.param("late in bfloat16", 5, marks=long)],
)
def test_a_weighting_bug_is_named_with_the_weights_it_needed(shell, flaw, step):
    report = split(shell, flaw)
    assert (report["exit"], report["cause"]["kind"], report["first"]["step"]) == (1, "loss-weighting", step)
    rows = report["bisect"]["weights"]
    total = sum(row["loss_tokens"] for row in rows)
    assert [(row["tokens"], row["had"]) for row in rows] == [(30, 0.375), (30, 0.375), (20, 0.25)]
    assert [row["needed"] for row in rows] == pytest.approx(
        [row["loss_tokens"] / total for row in rows], rel=0.02 if "bfloat16" in flaw else 0.01
    )


@pytest.mark.parametrize(
    ("flaw", "code", "cause", "layer"),
    [
        pytest.param("batchnorm", 1, "batch-statistics", "norm", marks=long),
        pytest.param("dropout", 1, "rng", "early", marks=long),
        ("none", 0, "rounding", None),
    ],
)
def test_other_causes_name_their_layer(shell, flaw, code, cause, layer):
    report = split(shell, flaw)
    assert (report["exit"], report["cause"]["kind"], report["bisect"]["layer"]) == (code, cause, layer)


def bisect(shell, version, against=None):
    (shell.folder / "runs").mkdir()
    (shell.folder / "other").write_text(f'exec "{sys.executable}" "{SCRIPTS}/versions.py" {against}')
    (shell.folder / "other").chmod(0o755)
    flags = "bisect --logs logs" + (" --against ./other" if against else "")
    return shell.run(flags, sys.executable, SCRIPTS / "versions.py", version)


@long
def test_a_change_in_backward_is_traced_past_harmless_operators(shell):
    report = bisect(shell, "wrong-slope", against="plain")
    operator = report["bisect"]["operator"]
    assert (report["first"]["step"], report["bisect"]["repeatability"]) == (3, "repeatable")
    assert (operator["name"], operator["backward_of"]) == ("aten.mul", "SquareBackward")
    assert operator["code"].endswith("# The slope.")


@long
def test_a_run_that_differs_every_time_is_traced_to_its_operator(shell):
    report = bisect(shell, "noisy")
    operator = report["bisect"]["operator"]
    assert (report["first"]["step"], report["bisect"]["repeatability"]) == (2, "differs-every-time")
    assert (report["first"]["operator"], operator["module"]) == ("aten.rand", "1")
    assert operator["code"].endswith("# The noise.")


@long
def test_a_third_run_shows_a_fault_to_be_transient(shell):
    report = bisect(shell, "transient")
    found = report["cause"]["kind"], report["bisect"]["repeatability"], report["bisect"]["runs"]
    assert (report["exit"], *found) == (1, "corruption", "transient", 3)

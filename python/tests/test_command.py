"""`samerun record` as a wrapper of other processes."""

import json
import shlex
import signal
import subprocess
import sys

import pytest
from conftest import IDENTICAL, SAMERUN, SCRIPTS, long, where

PLAIN = [sys.executable, str(SCRIPTS / "plain.py")]


def test_a_comparison_stops_the_script_at_the_divergence(shell):
    made = shell.passes(
        "record --generate-log ref --num-steps 5", *PLAIN, "--until", "99", "--hub-token", "hush"
    )
    assert (made["run"]["steps"], "hush" in (shell.folder / "ref").read_text()) == (5, False)
    assert "hush" not in str(made) and "finished step 5" not in made["stderr"]
    assert where(shell.passes("record --compare-log ref", *PLAIN, "--workers", "2")) == IDENTICAL
    faulty = shell.run("record --compare-log ref", *PLAIN, FAULT="3")
    assert where(faulty) == ("diverged", 3, "optimizer", "0.weight.grad")
    assert "finished step 2" in faulty["stderr"]
    assert "finished step 3" not in faulty["stderr"]


@long
def test_determinism_is_applied_only_when_asked_and_the_reference_asks(shell):
    shell.passes("record --generate-log ref --enable-determinism", *PLAIN, "--unseeded")
    environment = shell.passes("show ref")["header"]["environment"]
    assert (environment["deterministic_algorithms"], environment["cudnn_benchmark"]) == (True, False)
    assert where(shell.passes("record --compare-log ref", *PLAIN, "--unseeded")) == IDENTICAL
    unseeded = shell.run("record --compare-log ref --no-determinism", *PLAIN, "--unseeded")
    assert where(unseeded)[:3] == ("diverged", 0, "init")
    assert "--enable-determinism" not in unseeded["next"]


@long
@pytest.mark.parametrize(("optimizer", "flag"), [("AdamW", ""), ("SGD", "--first-step 4")])
def test_a_resume_in_a_new_process_numbers_its_steps_on(shell, optimizer, flag):
    command = [*PLAIN, "--optimizer", optimizer]
    shell.passes("record --generate-log ref", *command)
    first_leg = [*command, "--checkpoint", "saved", "--until", "3"]
    keep = "cp saved after-3"
    both = f"{shlex.join(first_leg)} && {keep} && {shlex.join([*command, '--checkpoint', 'saved'])}"
    assert where(shell.passes("record --compare-log ref", "sh", "-c", both)) == IDENTICAL

    shell.passes(f"record --generate-log second {flag}", *command, "--checkpoint", "after-3")
    assert "--steps 4..6" in shell.run("compare ref second")["error"]
    assert shell.passes("compare ref second --steps 4..")["steps_compared"] == 3


@long
def test_a_command_that_does_not_train_gives_no_verdict(shell):
    for command, complaint in [
        (["no-such-program"], "cannot run no-such-program"),
        (["true"], "started no Python"),
        ([sys.executable, "-c", "pass"], "never imported torch"),
        ([sys.executable, "-c", "import torch"], "never took an optimizer step"),
        ([sys.executable, "-c", "1 / 0"], "failed with exit code 1"),
    ]:
        report = shell.run("record --generate-log ref", *command)
        assert (report["exit"], complaint in report["error"]) == (2, True), report
    assert not (shell.folder / "ref").exists()


@long
def test_a_python_without_the_package_is_told_the_remedy(shell):
    hide = f"import runpy, sys; sys.modules['samerun'] = None; runpy.run_path({PLAIN[1]!r})"
    report = shell.run("record --generate-log ref", sys.executable, "-c", hide)
    assert (report["exit"], "pip install" in report["error"]) == (2, True)
    assert "finished step 6" in report["stderr"]


def test_a_script_that_fails_late_does_not_replace_the_log(shell):
    (shell.folder / "ref").write_text("precious")
    failing = shell.script(f"import runpy; runpy.run_path({PLAIN[1]!r}); raise OSError('disk')")
    report = shell.run("record --generate-log ref --force", "sh", "-c", f"{shlex.join(failing)} || true")
    assert (report["exit"], "OSError('disk')" in report["error"]) == (2, True)
    assert (shell.folder / "ref").read_text() == "precious"


def test_the_script_starts_as_it_would_alone(shell):
    (shell.folder / "site").mkdir()
    (shell.folder / "site/sitecustomize.py").write_text("ran = True")
    check = "import sys, sitecustomize as own; print('SEEN', own.ran, {'torch', 'samerun'} & {*sys.modules})"
    report = shell.run("record", sys.executable, "-c", check, PYTHONPATH=str(shell.folder / "site"))
    assert "SEEN True set()" in report["stderr"]


def test_a_signal_reaches_the_script_and_leaves_a_readable_log(shell):
    number = signal.SIGINT
    command = shell.script(
        f"""
        import runpy, signal, sys
        signal.signal({int(number)}, lambda *_: (print("caught it", flush=True), sys.exit(0)))
        runpy.run_path({PLAIN[1]!r})
        """
    )
    words = [
        *SAMERUN,
        "record",
        "--format",
        "json",
        "--generate-log",
        "log",
        "--",
        *command,
        "--until",
        "1000000",
    ]
    # A job in the background inherits that SIGINT is ignored, and samerun leaves such a signal alone.
    words = ["env", "--default-signal=INT", *words]
    with subprocess.Popen(
        words, cwd=shell.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "finished step 5" in line)
        process.send_signal(number)
        assert "caught it" in process.stderr.read()
        assert number.name in json.loads(process.stdout.read())["error"]
    assert process.returncode == 2
    assert shell.passes("compare log log --steps ..5")["steps_compared"] == 5


def test_a_script_that_is_killed_at_once_loses_no_finished_step(shell):
    killed = shell.run("record --generate-log log", *PLAIN, KILL="4")
    assert (killed["verdict"], killed["run"]["steps"]) == ("incomplete", 4)
    assert shell.passes("compare log log --steps ..4")["steps_compared"] == 4

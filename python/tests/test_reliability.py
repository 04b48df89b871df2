"""The three guarantees of docs/reliability.md, with real processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

from conftest import IDENTICAL, SAMERUN, SCRIPTS, long, where

JOB = [sys.executable, str(SCRIPTS / "preemptible.py")]
DIE = "os.kill(os.getpid(), 9)"
WAIT_FOR_GO = "while not os.path.exists('go'): time.sleep(0.01)"


def torchrun(ranks, *flags):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
        *flags,
        JOB[1],
    ]


def start_and_wait_at_step_3(shell, *wrapper, **variables):
    process = subprocess.Popen(
        [*wrapper, *SAMERUN, "record", "--format", "json", "--generate-log", "log", "--", *JOB],
        cwd=shell.folder,
        env=shell.environment | {"AT_3": WAIT_FOR_GO} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    next(line for line in process.stderr if "finished step 3" in line)
    return process


def test_the_job_outlives_a_killed_launcher(shell):
    with start_and_wait_at_step_3(shell) as launcher:
        launcher.kill()
        launcher.wait()
        (shell.folder / "go").touch()
        said = launcher.stderr.read()
    assert (said.count("samerun: warning"), "weights" in said) == (1, True), said
    assert shell.run("compare log log")["exit"] == 2


@long
def test_the_job_outruns_a_stopped_launcher(shell):
    with start_and_wait_at_step_3(shell, STEPS="2000") as launcher:
        launcher.send_signal(signal.SIGSTOP)
        (shell.folder / "go").touch()
        next(line for line in launcher.stderr if "weights" in line)
        launcher.send_signal(signal.SIGCONT)
        assert not json.loads(launcher.stdout.read())["passed"]
    assert launcher.returncode == 2


@long
def test_a_full_disk_or_a_bug_of_ours_costs_the_verdict_and_not_the_job(shell):
    limit = "import resource; resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (100, 100))"
    bug = "import samerun.output.delivery as ours; ours.Delivery.__getattribute__ = lambda *_: 1 / 0"
    for mishap in [limit, bug]:
        report = shell.run("record --generate-log log --force", *JOB, AT_3=mishap, PAUSE="0.02")
        assert (report["exit"], report["stderr"].count("samerun: warning")) == (2, 1), report
        assert "weights" in report["stderr"]


def test_each_signal_arrives_once_and_nohup_protects(shell):
    names = ["SIGUSR1", "SIGUSR2", "SIGTERM"]
    with start_and_wait_at_step_3(shell, "nohup", CATCH=" ".join(names)) as launcher:
        for send in [os.kill, os.killpg]:
            send(launcher.pid, signal.SIGHUP)
            for name in names:
                send(launcher.pid, signal.Signals[name])
                assert launcher.stderr.readline() == f"caught {name}\n"
            # A second delivery would come within this time.
            time.sleep(0.5)
        (shell.folder / "go").touch()
        said = launcher.stderr.read()
    assert ("caught" in said, "weights" in said) == (False, True), said


@long
def test_a_forked_child_that_never_trains_is_no_trainer(shell):
    fork = "os.fork() or sys.exit(3); os.wait(); import multiprocessing; multiprocessing.Pool(1).terminate()"
    report = shell.passes("record --generate-log log", *JOB, AT_3=fork, TMPDIR="/no/such:folder")
    assert (report["run"]["steps"], report["run"]["restarts"]) == (10, [])


def test_what_is_known_beforehand_is_refused_before_the_job_starts(shell):
    (shell.folder / "stale.rank1").write_text("old")
    for log, complaint in [("stale", "stale.rank1"), ("missing/log", "missing"), ("/proc/log", "/proc")]:
        report = shell.run(f"record --generate-log {log}", "touch", "started")
        assert (report["exit"], complaint in report["error"]) == (2, True), report
    assert not (shell.folder / "started").exists()


@long
def test_a_cleaned_scratch_folder_gives_no_verdict(shell):
    job = shlex.join(JOB)
    cleaning = 'scratch=${PYTHONPATH%%:*}; rm -r "${scratch:?}"/*'
    report = shell.run("record", "sh", "-c", f"{job}; {cleaning}; {job}")
    assert (report["exit"], "scratch folder was removed" in report["error"]) == (2, True), report


@long
def test_a_restart_resumes_from_its_weights_and_repeated_steps_are_checked(shell):
    shell.passes("record --generate-log ref", *JOB)
    job = shlex.join(JOB)
    crashes = f"AT_3='{DIE}' {job}; AT_7='{DIE}' {job}; {job}"
    report = shell.passes(
        "record --compare-log ref --generate-log log", "sh", "-c", crashes, CHECKPOINT="saved"
    )
    assert (where(report), report["run"]["steps"], report["run"]["restarts"]) == (IDENTICAL, 10, [0, 4])
    assert shell.passes("compare ref log")["steps_compared"] == 10

    poisoned = f"AT_7='{DIE}' {job}; AT_5='model.weight.data[0, 0] = torch.nan' {job}"
    report = shell.run("record --check-health", "sh", "-c", poisoned, CHECKPOINT="again")
    assert where(report)[:2] == ("faulty", 6)


@long
def test_a_job_that_is_queued_again_continues_its_log_and_the_golden_one_waits(shell):
    shell.passes("record --generate-log golden", *JOB)
    golden = (shell.folder / "golden").read_bytes()
    (shell.folder / "copy").write_bytes(golden)
    preempted = shell.run("record --generate-log golden --force", *JOB, CHECKPOINT="saved", AT_6="sys.exit()")
    assert (preempted["exit"], preempted["run"]["log"]) == (2, "golden.partial")
    assert "golden stays as it was" in preempted["error"]
    assert (shell.folder / "golden").read_bytes() == golden

    again = shell.passes("record --generate-log golden --force", *JOB, CHECKPOINT="saved")
    assert (again["run"]["log"], again["run"]["restarts"]) == ("golden", [4])
    assert shell.passes("compare copy golden")["steps_compared"] == 10


@long
def test_ranks_restart_together_shrink_and_never_mix_with_another_runs(shell):
    crash = f"attempt or rank or {DIE}"
    restarted = torchrun(2, "--max-restarts=1")
    report = shell.passes("record --generate-log ref", *restarted, CHECKPOINT="saved", AT_6=crash)
    assert (report["run"]["steps"], report["run"]["restarts"]) == (10, [4])

    shrinks = f"AT_6='{DIE}' {shlex.join(torchrun(2))}; {shlex.join(JOB)}"
    shell.passes("record --generate-log elastic", "sh", "-c", shrinks, CHECKPOINT="again")
    assert shell.passes("check elastic")["verdict"] == "healthy"

    (shell.folder / "elastic.rank1").replace(shell.folder / "ref.rank1")
    for command in ["compare ref ref", "check ref", "vote ref ref.rank1 elastic"]:
        report = shell.run(command)
        assert (report["exit"], "another run" in json.dumps(report)) == (2, True), report


def test_no_secret_reaches_the_log_or_the_page_and_another_value_still_shows(shell):
    def secrets(word):
        return [f"db://me:{word}@host", "--passwd", word, f'--set={{"key": "{word}"}}', "--lr", "0.1"]

    shell.passes("record --generate-log ref", *JOB, *secrets("hunter2"))
    quote = "raise OSError(sys.argv[1])"
    report = shell.run(
        "record --compare-log ref --generate-log new --html page", *JOB, *secrets("hunter3"), AT_3=quote
    )
    assert [difference["name"] for difference in report["differences"]] == ["command"]
    written = [(shell.folder / name).read_text() for name in ["ref", "new", "page"]]
    assert not any("hunter" in text for text in [*written, str(report | {"stderr": ""})])
    assert "--lr 0.1" in written[0]

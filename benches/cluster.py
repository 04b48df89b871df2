"""What clusters do to real jobs, at random: cluster.py [launchers|signals|restarts]. Exits 1 on a miss."""

from __future__ import annotations

import functools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from stress import SAMERUN, run_parts, samerun, trials

JOB = [sys.executable, str(Path(__file__).resolve().parent.parent / "python/tests/scripts/preemptible.py")]
STEPS = 30
SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP")


def start(flags: str, **variables: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [SAMERUN, "record", *flags.split(), "--", *JOB],
        env=os.environ | {"STEPS": str(STEPS), "PAUSE": "0.01"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def read_until(launcher: subprocess.Popen[str], start: str) -> list[str]:
    lines = []
    for line in launcher.stdout or ():
        lines.append(line.strip())
        if line.startswith(start):
            break
    return lines


@functools.cache
def weights() -> str:
    """Records the golden log, and returns how the undisturbed job ends."""
    with start("--generate-log golden") as launcher:
        last = read_until(launcher, "weights")[-1]
        launcher.communicate()
    return last


def lose_launcher(seed: int) -> str | None:
    dice, go = random.Random(seed), Path(f"go{seed}")
    blow = signal.SIGSTOP if seed % 4 == 0 else signal.SIGKILL
    flags = "--compare-log golden" if seed % 2 else f"--generate-log lost{seed}"
    with start(flags, AT_25=f"while not os.path.exists('{go}'): time.sleep(0.01)") as launcher:
        read_until(launcher, f"finished step {dice.randint(1, 20)}")
        time.sleep(dice.uniform(0, 0.01))
        launcher.send_signal(blow)
        go.touch()
        said = read_until(launcher, "weights")
        launcher.kill()
    warnings = sum(line.startswith("samerun: warning") for line in said)
    return None if said[-1] == weights() and (warnings == 1 or blow == signal.SIGSTOP) else str(said[-3:])


def send_signals(seed: int) -> str | None:
    dice, go = random.Random(seed), Path(f"signalled{seed}")
    sent = dice.choices(SIGNALS, k=10)
    wait = f"while not os.path.exists('{go}'): time.sleep(0.01)"
    with start("", CATCH=" ".join(SIGNALS), AT_25=wait) as launcher:
        said = read_until(launcher, "finished step 1")
        for name in sent:
            dice.choice([os.kill, os.killpg])(launcher.pid, signal.Signals[name])
            time.sleep(0.3)
        go.touch()
        said += launcher.communicate()[0].splitlines()
    caught = [line.removeprefix("caught ") for line in said if line.startswith("caught")]
    return None if caught == sent and weights() in said else f"sent {sent}, caught {caught}"


def restart(seed: int) -> str | None:
    """Preempts a job that is replacing a golden log twice, in any of three ways, and queues it again."""
    dice, log, golden = random.Random(seed), Path(f"restarted{seed}"), Path("golden").read_bytes()
    log.write_bytes(golden)
    flags, checkpoint = f"--generate-log {log} --force", f"saved{seed}"
    for step in sorted(dice.sample(range(1, STEPS), 2)):
        end = dice.choice(["os.killpg(0, 9)", "os.kill(os.getpid(), 9)", "sys.exit(0)"])
        with start(flags, CHECKPOINT=checkpoint, **{f"AT_{step}": end}) as launcher:
            launcher.communicate()
        if launcher.returncode == 0 or log.read_bytes() != golden:
            return f"{end} after step {step} passed, or harmed the golden log"
    with start(flags, CHECKPOINT=checkpoint) as launcher:
        said = launcher.communicate()[0]
    report = samerun(f"compare golden {log}")
    is_whole = (report["verdict"], report["steps_compared"]) == ("identical", STEPS)
    return None if launcher.returncode == 0 and is_whole and log.read_bytes() != golden else said[-300:]


if __name__ == "__main__":
    run_parts(
        launchers=lambda: bool(weights()) and trials("Launchers killed or stopped", lose_launcher, 20),
        signals=lambda: bool(weights()) and trials("Jobs that were sent ten signals", send_signals, 10),
        restarts=lambda: bool(weights()) and trials("Jobs that were preempted twice", restart, 20),
    )

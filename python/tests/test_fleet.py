"""One launch of the binary on many tasks, and the recipes in ci/."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import BINARY, long

CI = Path(__file__).parents[2] / "ci"
TRAIN = ["--model", "lenet", "--num-steps", "6"]


def test_vote_names_the_task_of_torchrun_that_flipped_a_bit(shell):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 4 --master-addr 127.0.0.1 --master-port {port}"
    flags = "--generate-log run.jsonl --inject bit-flip@5,tensor=fc1.weight.grad,bit=3,rank=2"
    command = [sys.executable, *torchrun.split(), "--no-python", BINARY, "train", *TRAIN, *flags.split()]
    subprocess.run(command, cwd=shell.folder, env=shell.environment, check=True)

    report = shell.run("vote .")
    (outlier,) = report["outliers"]
    assert (report["exit"], outlier["name"]) == (1, f"{socket.gethostname()} cpu (./run.rank2.jsonl)")
    assert (outlier["first"]["step"], outlier["first"]["tensor"]) == (5, "fc1.weight.grad")


@pytest.mark.parametrize(
    ("ranks", "flags", "exit_code"),
    [("0 1 2", [], 0), ("0 1 2", ["--inject", "bit-flip@2,rank=1"], 1), ("0 1 1 2", [], 2), ("0 2", [], 2)],
)
def test_the_slurm_job_passes_only_if_every_task_ran_and_agreed(shell, ranks, flags, exit_code):
    srun = shell.folder / "srun"
    srun.write_text(f"""#!/bin/sh
        while [ "$1" != samerun ]; do shift; done
        for rank in {ranks}; do
          SLURM_PROCID=$rank SLURM_LOCALID=$rank SLURM_STEP_NUM_TASKS=3 "$@" || status=$?
        done
        exit ${{status:-0}}""")
    srun.chmod(0o755)
    variables = {
        "PATH": f"{shell.folder}:{BINARY.parent}:/usr/bin:/bin",
        "SLURM_JOB_ID": "7",
        "SLURM_NTASKS": "3",
    }
    job = subprocess.run([CI / "slurm-fleet.sbatch", *TRAIN, *flags], cwd=shell.folder, env=variables)
    assert job.returncode == exit_code
    assert (shell.folder / "samerun-7.html").exists()


@long
def test_the_commands_of_the_ci_recipes_run(shell):
    github, gitlab = (
        yaml.safe_load((CI / name).read_text()) for name in ("github-actions.yml", "gitlab-ci.yml")
    )
    steps = [step.get("run", "") for step in github["jobs"]["compare"]["steps"]] + gitlab["samerun"]["script"]
    script = shell.script(
        """
        import torch
        model = torch.nn.Linear(2, 1)
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters()).step()
        """,
        "train.py",
    )
    shell.passes("record --enable-determinism --generate-log golden.jsonl", *script)
    variables = shell.environment | {"GITHUB_STEP_SUMMARY": "summary"}
    for step in filter(lambda step: step.startswith("samerun"), steps):
        if "--generate-log" in shlex.split(step):
            (shell.folder / "run.jsonl").unlink(missing_ok=True)
        subprocess.run(step, shell=True, cwd=shell.folder, env=variables, check=True)
    assert (shell.folder / "summary").read_text().startswith("### ✅ samerun identical")
    assert all((shell.folder / path).exists() for path in gitlab["samerun"]["artifacts"]["paths"])


def test_tensorboard_events_as_pytorch_writes_them_equal_their_table(shell):
    from torch.utils.tensorboard import SummaryWriter

    losses = [1 / step for step in range(1, 9)]
    for leg, (steps, new_style) in enumerate([(range(6), False), (range(3, 8), True)]):
        with SummaryWriter(shell.folder / "events", filename_suffix=f".{leg}") as writer:
            writer.add_text("about", "Not a number.")
            for step in steps:
                was_lost = leg == 0 and step >= 3
                writer.add_scalar("train/loss", losses[step] + was_lost, step, new_style=new_style)
    for name, last, exit_code in [("same", losses[7], 0), ("other", losses[7] + 1e-7, 1)]:
        rows = [json.dumps({"step": step, "loss": loss}) for step, loss in enumerate([*losses[:7], last])]
        (shell.folder / name).write_text("\n".join(rows))
        assert shell.run(f"compare events {name}")["exit"] == exit_code

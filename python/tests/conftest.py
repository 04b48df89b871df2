import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import samerun
import torch
import torch._dynamo  # It cannot be imported twice, and pytester forgets what its own tests import.

pytest_plugins = ["pytester"]
SCRIPTS = Path(__file__).parent / "scripts"
# The build that has `train`.
BINARY = Path(__file__).parents[2] / "target/release/samerun"
SAMERUN = [sys.executable, "-m", "samerun"]
# Each process takes seconds to import torch, so some tests that start many are left to `make test-long`.
long = pytest.mark.long
# With the second variable, Ray stays on the loopback address.
RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TRAIN_V2_ENABLED": "1"}


class Shell:
    """Runs the command line in a scratch folder."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | RAY | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def run(self, arguments, *command, **variables):
        words = [*SAMERUN, "--format", "json", *arguments.split(), *(("--", *command) if command else ())]
        done = subprocess.run(
            words,
            cwd=self.folder,
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.stdout, done.stderr
        return json.loads(done.stdout) | {"exit": done.returncode, "stderr": done.stderr}

    def passes(self, arguments, *command, **variables):
        report = self.run(arguments, *command, **variables)
        assert report["exit"] == 0, report
        return report

    def script(self, source, name="script.py"):
        (self.folder / name).write_text(textwrap.dedent(source))
        return [sys.executable, name]


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


class Twice:
    """Records training functions in this process, from the same seed."""

    def __init__(self, folder):
        self.folder = folder
        self.shell = Shell(folder)

    def record(self, name, train, **options):
        torch.manual_seed(0)
        with samerun.record(self.folder / name, force=True, **options):
            return train()

    def compare(self, reference, run=None, **options):
        self.record("reference", reference)
        self.record("run", run or reference)
        return samerun.compare(self.folder / "reference", self.folder / "run", **options)

    def step(self, number=1, log="reference"):
        return self.shell.passes(f"show {log} --step {number}")

    def names(self, role, number=1):
        return [tensor["name"] for tensor in self.step(number)["tensors"] if tensor["role"] == role]


@pytest.fixture
def twice(tmp_path):
    torch.set_num_threads(1)
    return Twice(tmp_path)


def torchrun(*arguments, ranks=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        str(ranks),
        *address,
        *arguments,
    ]


def where(report):
    data = report.data if isinstance(report, samerun.Report) else report
    first = data["first"] or {}
    return data["verdict"], first.get("step"), first.get("phase"), first.get("tensor")


IDENTICAL = ("identical", None, None, None)

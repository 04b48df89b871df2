"""Each framework on two ranks: a healthy run repeats and passes `check`, and a fault is named.

`make test-frameworks` installs the heavy packages and runs the tests that need them.
"""

import json
import re
import sys

import pytest
from conftest import IDENTICAL, SCRIPTS, long, torchrun, where

heavy = pytest.mark.frameworks


def under_torchrun(script, *arguments):
    return lambda: torchrun(SCRIPTS / script, *arguments)


def alone(script, *arguments):
    return lambda: [sys.executable, SCRIPTS / script, *arguments]


def case(name, command, phase="backward", tensor="head.weight.grad", marks=heavy):
    return pytest.param(command, phase, tensor, id=name, marks=marks)


@pytest.mark.parametrize(
    ("command", "phase", "tensor"),
    [
        case("spawn", alone("with_torch.py", "spawn"), marks=long),
        case("lightning", alone("with_lightning_ranks.py")),
        *(
            case(kind, under_torchrun("with_torch.py", kind))
            for kind in ("zero_redundancy", "sharded_scaler")
        ),
        *(case(kind, under_torchrun("with_torch.py", kind)) for kind in ("ScheduleGPipe", "Schedule1F1B")),
        case(
            "zero-bubble",
            under_torchrun("with_torch.py", "ScheduleInterleavedZeroBubble"),
            "optimizer",
            "head.weight.grad",
        ),
        *(
            case(f"zero{stage}-{precision}", under_torchrun("with_deepspeed.py", stage, precision))
            for stage, precision in map(str.split, ("0 bf16", "1 fp32", "2 bf16", "2 fp16", "3 bf16"))
        ),
        *(
            case(f"megatron-{kind}", under_torchrun("with_megatron.py", kind))
            for kind in ("whole", "sharded")
        ),
        case("torchtitan", under_torchrun("with_torchtitan.py")),
    ],
)
def test_a_framework_repeats_is_healthy_and_has_its_fault_named(shell, command, phase, tensor):
    assert shell.passes("record --generate-log ref", *command())["run"]["steps"] == 5
    again = shell.passes("record --compare-log ref", *command())
    assert (where(again), again["ranks"], again["not_compared"]) == (IDENTICAL, 2, [])
    assert shell.passes("check ref")["verdict"] == "healthy"
    names = {tensor["name"] for tensor in shell.passes("show ref --step 5")["tensors"]}
    assert "head.weight" in names
    assert not any(name.startswith(("params[", "module.")) for name in names), names
    faulty = shell.run("record --compare-log ref", *command(), FAULT="1")
    assert (*where(faulty), faulty["first"]["rank"]) == ("diverged", 3, phase, tensor, 1)


@long
@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_PROCID=$rank",
        "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=$rank",
    ],
)
def test_ranks_without_torch_distributed_go_by_their_launchers_variables(shell, variables):
    launcher = f"for rank in 0 1; do {variables} {sys.executable} {SCRIPTS / 'plain.py'} & done; wait"
    shell.passes("record --generate-log ref.jsonl --num-steps 3", "sh", "-c", launcher)
    header = json.loads((shell.folder / "ref.rank1.jsonl").read_text().splitlines()[0])
    assert (header["rank"], header["world_size"]) == (1, 2)


@heavy
def test_a_chunked_loss_counts_once(shell):
    recorded = shell.passes(
        "record --generate-log ref --num-steps 2", *torchrun(SCRIPTS / "with_torchtitan.py")
    )
    printed = re.search(r"LOSS 0 ([\d.]+)", recorded["stderr"])[1]
    assert shell.passes("show ref --step 1")["loss"] == pytest.approx(float(printed))

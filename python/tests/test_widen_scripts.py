"""In every script that the tests have, the widened first step is the real one but for rounding."""

import sys

import pytest
from conftest import SCRIPTS, long, torchrun

heavy = pytest.mark.frameworks
SHARED_MODULES = {"arranged.py", "fault.py", "small.py"}
# Each script with its arguments, its number of ranks, and when it is tested.
COMMANDS = [
    ("plain.py --workers 1", 1, ()),
    ("accumulating.py 2 none", 1, long),
    ("changed.py none", 1, long),
    ("changed_trainer.py none", 1, long),
    ("compiled.py", 1, long),
    ("distributed.py ddp", 2, long),
    ("distributed.py fsdp", 2, long),
    ("engine.py healthy", 1, long),
    ("gpt2_port.py plain", 1, long),
    ("guarded.py 2", 1, long),
    ("layouts.py tensor", 2, long),
    ("preemptible.py", 1, long),
    ("versions.py first", 1, long),
    ("with_lightning.py", 1, long),
    ("with_trainer.py", 1, long),
    ("with_torch.py spawn", 1, long),
    ("with_torch.py sharded_scaler", 2, long),
    ("with_torch.py Schedule1F1B", 2, long),
    ("with_lightning_ranks.py", 1, heavy),
    ("with_peft.py", 1, heavy),
    ("with_ray.py local", 1, heavy),
    ("with_trl.py distilbert/distilgpt2", 1, heavy),
    *((f"with_deepspeed.py {options}", 2, heavy) for options in ("0 bf16", "1 fp32", "2 bf16", "3 bf16")),
    ("with_megatron.py sharded", 2, heavy),
    ("with_torchtitan.py", 2, heavy),
]


def test_every_script_is_listed():
    listed = {command.split()[0] for command, _, _ in COMMANDS}
    assert {script.name for script in SCRIPTS.glob("*.py")} - SHARED_MODULES == listed


@pytest.mark.parametrize(
    ("command", "ranks"), [pytest.param(*each[:2], marks=each[2], id=each[0]) for each in COMMANDS]
)
def test_the_widened_first_step_is_within_rounding_of_the_real_one(shell, command, ranks):
    script, *arguments = command.split()
    words = (
        torchrun(SCRIPTS / script, *arguments)
        if ranks > 1
        else [sys.executable, SCRIPTS / script, *arguments]
    )
    (shell.folder / "runs").mkdir()
    steps = []
    for log, flag in (("real", ""), ("wide", "--widen")):
        report = shell.passes(f"record {flag} --num-steps 2 --generate-log {log}", *words)
        assert not any("stayed in" in note for note in report["run"]["notes"]), report
        tensors = shell.passes(f"show {log} --step 1")["tensors"]
        steps.append({(each["phase"], each["microbatch"], each["name"]): each for each in tensors})
    real, wide = steps
    assert len(real) > 3
    assert real.keys() <= wide.keys()
    rounding = 0.05 if any(each["dtype"] == "bfloat16" for each in real.values()) else 1e-4
    gradients = {name: each for (_, _, name), each in wide.items() if each["role"] == "received_gradient"}
    cancelled = tuple(
        name.removesuffix(".grad") for name, each in gradients.items() if each["statistics"]["l2"] == 0
    )
    assert len(cancelled) < len(gradients)
    for place, own in real.items():
        other, (old, new) = wide[place], (each[place]["statistics"] for each in steps)
        assert (other["shape"], other["dtype"]) == (
            own["shape"],
            "float64" if "float" in own["dtype"] else own["dtype"],
        )
        # The real run has only rounding in a gradient that is zero, and Adam makes an update of that.
        if new["l2"] == 0 and own["role"] == "loss":
            assert old["l2"] < 1e-6, "GRPO's first loss is a sum that cancels."
        elif not place[2].startswith(cancelled):
            # A square has twice the relative error of its root.
            power = 2 if place[2].endswith(".exp_avg_sq") else 1
            assert abs(new["l2"] - old["l2"]) <= power * rounding * old["l2"], place

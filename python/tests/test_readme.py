"""The README's examples, run as they are printed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import long

ROOT = Path(__file__).parents[2]
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e-?\d+)?")
# Below this, a number is the size of rounding, which depends on the processor.
ROUNDING = 1e-4


def examples():
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return [
        example.strip("\n").split("\n") for block in blocks for example in re.split(r"(?m)^\$ ", block)[1:]
    ]


def is_like(printed, shown):
    numbers = [[float(number) for number in NUMBER.findall(line)] for line in (printed, shown)]
    same_words = NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split()
    return same_words and numbers[0] == pytest.approx(numbers[1], rel=0.01, abs=ROUNDING)


def test_each_command_prints_what_the_readme_shows(shell):
    shutil.copytree(ROOT / "examples", shell.folder / "examples")
    environment = shell.environment | {"PATH": f"{Path(sys.executable).parent}:{shell.environment['PATH']}"}
    assert len(examples()) >= 4
    for command, *shown in examples():
        done = subprocess.run(
            command, shell=True, cwd=shell.folder, env=environment, capture_output=True, text=True
        )
        printed = done.stdout.splitlines()
        # The README leaves out the end of a report.
        assert len(printed) >= len(shown), (command, done)
        for own, line in zip(printed, shown, strict=False):
            assert is_like(own, line), (command, done.stdout)
        assert done.returncode == shown[0].startswith("DIVERGED"), (command, done)


def test_a_line_with_another_word_or_number_is_not_like_the_one_shown():
    assert is_like("step 3: 2e-7", "step 3: 3.5e-7")
    assert not is_like("step 3", "step 4") and not is_like("step 3", "rank 3")


@long
@pytest.mark.parametrize(("log", "flags"), [("before.log", []), ("after.log", ["--microbatch-size", "4"])])
def test_the_logs_of_the_example_are_its_output(shell, log, flags):
    (shell.folder / "now").write_bytes(
        subprocess.check_output([sys.executable, ROOT / "examples/train.py", *flags])
    )
    shutil.copy(ROOT / "examples" / log, shell.folder)
    shell.passes(f"compare {log} now --atol 0.0015")

"""Every command and link of the manual."""

import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from conftest import BINARY, long

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "SKILL.md", *sorted((ROOT / "docs").glob("*.md"))]
# These build the project or test it, which CI does by other means.
BUILDING = re.compile(r"(\w+=\S+ )*(make|pip|cargo|ci/\S+)\b")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if not BUILDING.match(line)]


@long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_each_command_ends_as_its_comment_says(shell, page):
    shutil.copytree(ROOT / "examples", shell.folder / "examples")
    identity = "-c user.name=test -c user.email=test@example.com"
    subprocess.run(
        f"git init -q && git add . && git {identity} commit -qm all", shell=True, cwd=shell.folder, check=True
    )
    folders = [BINARY.parent, Path(sys.executable).parent, shell.environment["PATH"]]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        variables = {
            "PATH": os.pathsep.join(map(str, folders)),
            "PET_MASTER_PORT": str(probe.getsockname()[1]),
        }
    for command in commands(page):
        done = subprocess.run(
            command,
            shell=True,
            cwd=shell.folder,
            env=shell.environment | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == ("# Exit 1" in command), (command, done.stdout, done.stderr[-2000:])


def test_the_python_of_the_manual_runs(pytester):
    program, test = blocks(ROOT / "docs/record.md", "python")
    train = textwrap.dedent("""
        import torch
        def train():
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 4)
            model(torch.randn(4)).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
    """)
    exec(train + program, {})
    pytester.makepyfile(train + test)
    for flags in (["--samerun-update"], []):
        pytester.runpytest_inprocess("-p", "no:cacheprovider", *flags).assert_outcomes(passed=1)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "ARCHITECTURE.md"], ids=lambda page: page.name
)
def test_each_link_leads_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if heading else []
        assert not heading or heading in [
            re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in titles
        ], (file, heading)

"""The package's folders, the states of a step, and what happens when torch lacks a name."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest
import samerun
import torch
from conftest import long
from samerun.step.states import Event, State, advance

PACKAGE = Path(samerun.__file__).parent


def documented_order():
    page = (Path(__file__).parents[2] / "ARCHITECTURE.md").read_text()
    table = page.partition("| In `python/samerun/` |")[2].partition("\n\n")[0]
    return [name for cell in re.findall(r"^\| (.*?) \|", table, re.M) for name in re.findall(r"`(\w+)", cell)]


def test_each_folder_uses_only_those_above_it():
    order, uses = documented_order(), 0
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        package = ".".join(("samerun", *parts[:-1]))
        for node in ast.walk(ast.parse(file.read_text())):
            for name in node.names if isinstance(node, ast.ImportFrom) and node.level else ():
                used = f"{resolve_name('.' * node.level + (node.module or ''), package)}.{name.name}"
                assert order.index(used.split(".")[1]) <= order.index(parts[0]), f"{file} uses {used}"
                uses += 1
    assert uses > 300


PASS = "FORWARD_BEGINS BACKWARD_BEGINS BACKWARD_ENDS"


@pytest.mark.parametrize(
    "story",
    [
        pytest.param(f"{PASS} ALL_UPDATED! {PASS} ALL_UPDATED! SCRIPT_ENDS", id="plain"),
        pytest.param(f"{PASS} {PASS} ALL_UPDATED!", id="accumulation"),
        pytest.param(f"{PASS} SOME_UPDATED ALL_UPDATED!", id="two optimizers"),
        pytest.param(f"{PASS} SOME_UPDATED FORWARD_BEGINS! BACKWARD_BEGINS", id="master weights"),
        pytest.param(f"{PASS} SOME_UPDATED BACKWARD_BEGINS! BACKWARD_ENDS SCRIPT_ENDS", id="no module"),
        pytest.param(f"{PASS} SOME_UPDATED SCRIPT_ENDS!", id="last step by hand"),
        pytest.param(f"{PASS} SOME_UPDATED OVER! ALL_UPDATED!", id="an optimizer steps twice"),
        pytest.param("BACKWARD_BEGINS ALL_UPDATED BACKWARD_ENDS ALL_UPDATED!", id="a step in backward"),
    ],
)
def test_a_step_ends_at_the_marked_events(story):
    state = State.FORWARD
    for word in story.split():
        state, ends = advance(state, Event[word.rstrip("!")])
        assert ends == word.endswith("!"), word


def test_a_name_that_torch_lacks_is_an_error_and_no_patch_stays(tmp_path, monkeypatch):
    call = torch.nn.Module.__call__
    monkeypatch.delattr(torch.nn.utils.clip_grad, "_get_total_norm")
    with pytest.raises(samerun.Error, match="_get_total_norm, which samerun needs for the norm"):
        samerun.record(tmp_path / "log").__enter__()
    assert torch.nn.Module.__call__ is call
    assert not hasattr(torch.nn.Module, "__del__")


COMPILED = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def backend(graph, _):
    return lambda *inputs: [each * 2 for each in graph(*inputs)]

activation = torch.tanh
for step in range(1, 7):
    hidden = model(torch.randn(4))
    if step == int(sys.argv[1]):
        activation = torch.compile(lambda x: x.tanh(), backend=backend)
    activation(hidden).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("first_compiled_step", ["1", pytest.param("2", marks=long)])
def test_an_audit_leaves_a_compiled_job_as_it_was(shell, first_compiled_step):
    command = [*shell.script(COMPILED), first_compiled_step]
    shell.passes("record --generate-log ref", *command)
    report = shell.run("record --generate-log run --guard --audit-every 2", *command)
    assert shell.passes("compare ref run")["verdict"] == "identical"
    has_stepped_aside = "would turn torch.compile off" in str(report["not_compared"])
    assert has_stepped_aside == (torch.__version__ < "2.9"), report
    assert report["passed"] or has_stepped_aside, report

"""What a newcomer reads."""

import os
import pty
import subprocess

import pytest
import samerun
import torch
from conftest import SAMERUN, long
from torch import nn


def train(splits=1, spoilt_at=None, steps=5):
    layers = [nn.ModuleDict({"grow": nn.Linear(8, 8), "shrink": nn.Linear(8, 8)}) for _ in range(2)]
    model = nn.ModuleDict({"stack": nn.ModuleList(layers)})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(torch.randn(steps, 4, 8), start=1):
        for x in batch.chunk(splits):
            for layer in layers:
                x = layer["shrink"](
                    layer["grow"](x) * (1.5 if step == spoilt_at and layer is layers[1] else 1)
                )
            (x.square().mean() / splits).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_pass_takes_five_lines_at_most_and_verbose_has_the_rest(twice):
    report = twice.compare(train, lambda: train(2), allow_rounding=True)
    assert report.passed and len(report.text.splitlines()) <= 5 < len(report.details.splitlines())
    assert "could have hidden" in report.text and "1 thing" in report.text
    compare = [*SAMERUN, "compare", "reference", "run", "--allow", "rounding"]
    brief, whole = (
        subprocess.check_output([*compare, *more], cwd=twice.folder, text=True)
        for more in ([], ["--verbose"])
    )
    assert (len(brief.splitlines()) <= 5, "--verbose" in brief, "Not compared" in whole) == (True, True, True)


def test_a_report_is_a_page_and_a_table(twice):
    report = twice.compare(lambda: train(steps=6), lambda: train(spoilt_at=4, steps=6))
    differing = [row for row in report.rows if row["differs"]]
    assert differing[0]["name"] == "1.shrink" and differing[0]["size"] > 0.01
    assert "in its norm by" in report.html and "*.grow" in report.html
    report.save_html(twice.folder / "page.html")
    assert (twice.folder / "page.html").read_text() == report.html
    assert report._repr_html_().startswith("<iframe") and "<html" not in report._repr_html_()


def test_a_phase_can_be_shown_and_left_out(twice):
    def watched(noise):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Identity())
        model[1].register_forward_pre_hook(lambda _, given: given[0] + noise)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(4)).backward(torch.ones(4))
        optimizer.step()

    assert not twice.compare(lambda: watched(0), lambda: watched(1), ignore=["phase:loss"]).passed
    assert twice.compare(
        lambda: watched(0), lambda: watched(1), ignore=["phase:loss", "phase:forward"]
    ).passed
    assert {each["phase"] for each in twice.shell.passes("show run --step 1 --phase forward")["tensors"]} == {
        "forward"
    }


def test_python_is_advised_arguments_and_not_flags(twice):
    twice.record("log", train)
    with pytest.raises(samerun.Error, match="force=True"), samerun.record(twice.folder / "log"):
        pass


@long
def test_only_a_terminal_is_shown_the_words_that_were_typed(shell):
    script = shell.script("""
        import sys, torch
        weight = torch.nn.Parameter(torch.ones(2))
        (weight * len(sys.argv[1])).sum().backward()
        torch.optim.SGD([weight], 0.1).step()
    """)
    shell.passes("record --generate-log ref", *script, "healthy")
    assert "spoilt" not in str(shell.run("record --compare-log ref", *script, "spoilt"))
    reading, terminal = pty.openpty()
    subprocess.run(
        [*SAMERUN, "record", "--compare-log", "ref", "--", *script, "spoilt"],
        cwd=shell.folder,
        stdout=terminal,
    )
    shown = os.read(reading, 1 << 16).decode()
    assert "→ script.py spoilt" in shown and "might be a secret" in shown


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4))

    def forward(self, x, factor):
        return self.layers(x * factor)


def test_a_fault_before_a_layer_of_torch_points_to_its_caller(twice):
    def step(factor):
        model = Scaled()
        model(torch.ones(4), factor).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    text = twice.compare(lambda: step(1), lambda: step(2)).text
    assert (
        "Linear.forward, at linear.py:" in text and "before it in Scaled.forward, at test_reports.py:" in text
    )

"""The same model in other code: tensors pair by their content."""

import runpy
from collections import OrderedDict

import pytest
import samerun
import torch
from conftest import IDENTICAL, SCRIPTS, where
from torch import nn


def live(twice, train, **options):
    torch.manual_seed(0)
    try:
        with samerun.record(compare_log=twice.folder / "reference", **options) as recording:
            train()
    except samerun.CheckFailed as failed:
        return failed.report
    return recording.report


@pytest.mark.parametrize(("old", "new"), [("hf", "plain"), ("plain", "hf")])
def test_gpt2_against_a_plain_one(twice, old, new):
    train = runpy.run_path(str(SCRIPTS / "gpt2_port.py"))["train"]
    finished = twice.compare(lambda: train(old), lambda: train(new), allow_rounding=True)
    assert finished.passed, finished
    assert any("all but the norms" in item for item in finished.data["not_compared"])
    twice.record("reference", lambda: train(old), check_frequency=1)
    report = live(twice, lambda: train(new), allow_rounding=True)
    assert report.passed, report
    assert not any("all but the norms" in item for item in report.data["not_compared"]), report
    if new == "plain":
        assert "transformer.h.*.attn.c_attn = layers.*.q[T], layers.*.k[T], layers.*.v[T]" in report.details
        faulty = live(twice, lambda: train(new, "1e-6"), allow_rounding=True)
        assert where(faulty) == ("diverged", 1, "forward", "transformer.h.0.ln_1")
        assert faulty.first["tensor_in_run"] == "layers.0.before_attention"


def training(names=("first", "act", "second", "third"), decayed=(0, 1), extra=False):
    def train():
        layers = [nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 2)]
        model = nn.Sequential(OrderedDict(zip(names, layers, strict=True)))
        if extra:
            model.unused = nn.Parameter(torch.ones(3))
        parameters = list(model.parameters())
        apart = [each for index, each in enumerate(parameters) if index not in decayed]
        groups = [
            {"params": [parameters[index] for index in decayed]},
            {"params": apart, "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups if names[0] == "first" else groups[::-1])
        for _ in range(5):
            model(torch.randn(4, 6)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


OTHER_NAMES = ("a", "b", "c", "d")


def test_other_names_and_another_order_of_groups_are_no_difference(twice):
    report = twice.compare(training(), training(OTHER_NAMES))
    assert (where(report), report.data["not_compared"]) == (IDENTICAL, [])
    assert report.data["pairing"][0] == {
        "reference": ["first.weight"],
        "run": ["a.weight"],
        "has_indices": True,
    }


def test_a_parameter_in_another_group_has_other_hyperparameters(twice):
    report = twice.compare(training(), training(decayed=(0, 1, 2)))
    assert (report.first["step"], report.data["cause"]["kind"]) == (1, "hyperparameter")


def test_a_parameter_without_a_partner_never_passes(twice):
    report = twice.compare(training(), training(OTHER_NAMES, extra=True), allow_rounding=True)
    assert where(report) == ("diverged", 0, "init", "unused")


def test_a_rename_overrules_the_content_and_must_match(twice):
    twice.compare(training(), training(OTHER_NAMES))
    logs = twice.folder / "reference", twice.folder / "run"
    assert samerun.compare(*logs, rename={"first.*": "a.*"}).passed
    assert where(samerun.compare(*logs, rename={"first": "c"}))[:3] == ("diverged", 0, "init")
    report = twice.shell.run("compare reference run --rename frist=a")
    assert (report["exit"], "--rename frist=a pairs nothing" in report["error"]) == (2, True)

"""What no optimizer writes: companions, frozen weights, and the models after the last step."""

import copy
import gc
from collections import OrderedDict

import pytest
import samerun
import torch
import torch.nn.functional as F
from conftest import IDENTICAL, where
from torch import nn


def network():
    return nn.Sequential(
        OrderedDict(encoder=nn.Linear(8, 32), norm=nn.BatchNorm1d(32), head=nn.Linear(32, 2))
    )


def steps(model, count=7, optimizer=None, **options):
    optimizer = optimizer or torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], **options
    )
    for step in range(1, count + 1):
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step


def averaged(kind, faulty_from=None, **options):
    def train():
        model = network()
        ema = copy.deepcopy(model) if kind == "module" else None
        shadow = (
            {name: each.detach().clone() for name, each in model.named_parameters()} if kind == "dict" else {}
        )
        for step in steps(model, lr=0.01, **options):
            weight = 0.2 if step >= (faulty_from or 99) else 0.1
            if kind == "late" and step == 2:
                ema = copy.deepcopy(model)
            for average, live in zip(ema.parameters() if ema else (), model.parameters(), strict=False):
                average.data.lerp_(live.data, weight)
            for name in shadow:
                shadow[name] = shadow[name].lerp(model.get_parameter(name).data, weight)

    return train


@pytest.mark.parametrize(("kind", "name"), [("module", "ema"), ("late", "ema"), ("dict", "shadow")])
def test_an_average_that_is_never_called_is_compared(twice, kind, name):
    assert where(twice.compare(averaged(kind))) == IDENTICAL
    report = twice.compare(averaged(kind), averaged(kind, faulty_from=5))
    assert where(report) == ("diverged", 6, "state", f"{name}.encoder.weight")


def test_an_average_may_drift_with_its_model_and_no_further(twice):
    assert twice.compare(averaged("module"), averaged("module", fused=True), allow_rounding=True).passed
    report = twice.compare(
        averaged("module"), averaged("module", faulty_from=5, fused=True), allow_rounding=True
    )
    assert not report.passed and "step 6 is not verified: ema." in report.text


@pytest.mark.parametrize(("kind", "name"), [("module", "ema"), ("dict", "shadow")])
def test_the_last_update_of_an_average_counts(twice, kind, name):
    report = twice.compare(averaged(kind), averaged(kind, faulty_from=7))
    assert where(report) == ("diverged", 8, "final", f"{name}.encoder.weight")
    assert report.data["steps_compared"] == 7


def test_an_average_that_the_run_lacks_withholds_the_pass(twice):
    report = twice.compare(averaged("module"), averaged(None))
    assert (report.verdict, "ema.encoder.weight" in str(report)) == ("incomplete", True)
    assert twice.compare(averaged("module"), averaged(None), ignore=["ema"]).passed


def test_a_teacher_is_blamed_and_not_the_loss(twice):
    def train(is_faulty=False):
        student, teacher = network(), network().eval()
        optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
        for step in range(1, 6):
            if is_faulty and step == 4:
                teacher.norm.running_mean += 1
            x = torch.randn(16, 8)
            with torch.no_grad():
                target = teacher(x)
            F.mse_loss(student(x), target).backward()
            optimizer.step()

    assert where(twice.compare(train, lambda: train(True))) == (
        "diverged",
        4,
        "state",
        "teacher.norm.running_mean",
    )


@pytest.mark.parametrize("periods", [(2, 3), (1, 99), (99, 1)])
def test_temporary_copies_are_no_difference(twice, periods):
    def train(period):
        model = network()
        for step in steps(model):
            if step % period == 0:
                snapshot = copy.deepcopy(model).eval()
                snapshot(torch.ones(2, 8))

    report = twice.compare(*(lambda period=period: train(period) for period in periods))
    assert (where(report), report.data["not_compared"]) == (IDENTICAL, [])


def test_the_model_of_an_earlier_block_is_no_companion(twice):
    kept = []

    def train():
        kept.append(network())
        list(steps(kept[-1]))

    twice.record("first", train)
    report = twice.compare(train)
    assert (where(report), report.data["not_compared"]) == (IDENTICAL, [])


@pytest.mark.parametrize("is_rounded", [False, True])
def test_a_frozen_weight_that_changes_through_data_is_named(twice, is_rounded):
    def train(is_run=False):
        model = network()
        model.encoder.requires_grad_(False)
        for step in steps(model, fused=is_run and is_rounded):
            if is_run and step == 4:
                model.encoder.weight.data.mul_(1 + 2e-7)

    report = twice.compare(train, lambda: train(True), allow_rounding=is_rounded)
    assert where(report) == ("diverged", 5, "state", "encoder.weight")


@pytest.mark.parametrize("fate", ["freed", "collected", "kept"])
def test_what_follows_the_last_step_is_compared(twice, fate):
    kept = []

    def train(factor=1.0):
        model = network()
        list(steps(model))
        model.head.weight.data.mul_(factor)
        if fate == "kept":
            kept.append(model)
        elif fate == "collected":
            model.itself = [model]
            del model
            gc.collect()

    assert where(twice.compare(train)) == IDENTICAL
    assert where(twice.compare(train, lambda: train(0.5))) == ("diverged", 8, "final", "head.weight")
    with pytest.raises(samerun.CheckFailed, match="after step 7"):
        twice.record("live", lambda: train(0.5), compare_log=twice.folder / "reference")
    assert samerun.compare(twice.folder / "reference", twice.folder / "run", steps="..7").passed


def test_a_script_keeps_its_locals_and_its_checkpoint_is_no_average(twice):
    def train(saves=False):
        model = network()
        ema, config = copy.deepcopy(model), locals()
        for _ in steps(model):
            ema.head.weight.data.lerp_(model.head.weight.data, 0.5)
            checkpoint = {"ema": ema.state_dict()} if saves else None
        assert config["saves"] == (checkpoint is not None)

    report = twice.compare(lambda: train(True), train)
    assert (where(report), report.data["not_compared"]) == (IDENTICAL, [])

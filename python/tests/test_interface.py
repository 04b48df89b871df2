"""The explicit interface and the pytest fixture."""

import sys

import pytest
import samerun
import torch
from conftest import long, where
from samerun import _native
from samerun.tensors import reading
from torch import nn


def train(steps=4, change_at=None, taken=None):
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        samerun.add("position", step + (step == change_at))
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
        if taken is not None:
            taken.append(step)


def test_a_divergence_ends_the_block_and_raises_the_report(tmp_path):
    with samerun.record(tmp_path / "log"):
        train()
    with samerun.record(compare_log=tmp_path / "log") as again:
        train()
    assert again.report.verdict == "identical"

    taken = []
    recording = samerun.record(compare_log=tmp_path / "log")
    with pytest.raises(samerun.CheckFailed, match="DIVERGED at step 3") as caught, recording:
        train(change_at=3, taken=taken)
    assert (where(caught.value.report), taken) == (("diverged", 3, "forward", "position"), [1, 2])


def test_nothing_recorded_or_compared_is_no_pass(tmp_path):
    with pytest.raises(samerun.CheckFailed, match="no optimizer step"), samerun.record(tmp_path / "log"):
        pass
    with pytest.raises(KeyError), samerun.record(tmp_path / "log"):
        train()
        raise KeyError("late")
    report = samerun.compare(tmp_path / "log", tmp_path / "log")
    assert (bool(report), report.exit_code) == (False, 2)
    assert "KeyError" in str(report)
    assert samerun.compare(tmp_path / "log", tmp_path / "log", steps="..4")
    with pytest.raises(samerun.Error, match="already exists"), samerun.record(tmp_path / "log"):
        train()


@long
def test_the_fixture_rewrites_its_golden_only_when_asked(pytester, monkeypatch):
    pytester.makepyfile(
        test_it="""
        import os, torch

        def test_training(samerun_golden):
            weight = torch.ones(3, requires_grad=True)
            optimizer = torch.optim.SGD([weight], lr=float(os.environ.get("RATE", 0.1)))
            with samerun_golden():
                weight.sum().backward()
                optimizer.step()
        """
    )
    golden = pytester.path / "golden/test_it/test_training.jsonl"
    pytester.runpytest().stdout.fnmatch_lines(["*--samerun-update*", "*1 failed*"])
    assert not golden.exists()
    pytester.runpytest("--samerun-update").assert_outcomes(passed=1)
    written = golden.read_bytes()
    pytester.runpytest("--samerun-update").stdout.fnmatch_lines(["Left * as it is*"])
    pytester.runpytest().assert_outcomes(passed=1)
    monkeypatch.setenv("RATE", "0.2")
    pytester.runpytest().stdout.fnmatch_lines(["*lr: 0.1 became 0.2*", "*1 failed*"])
    assert golden.read_bytes() == written
    updated = pytester.runpytest_subprocess("--samerun-update", "--numprocesses=1")
    updated.stdout.fnmatch_lines(["*samerun golden logs*", "*DIVERGED at step 1*", "*lr: 0.1 became 0.2*"])
    assert golden.read_bytes() != written


def test_a_contiguous_tensor_is_read_in_place_and_any_other_in_logical_order():
    tensor = torch.arange(12.0).reshape(3, 4)
    in_place = _native.Observation.in_place
    observe = lambda tensor: in_place(reading.on_host(tensor))  # noqa: E731
    assert in_place(tensor[1:]).same_bits(observe(tensor[1:].clone()))
    assert in_place(torch.empty(0, 3)) is not None
    freed, waves = tensor.clone()[1:], torch.complex(tensor, tensor)
    freed.untyped_storage().resize_(0)
    nested = torch.nested.nested_tensor([tensor[0], tensor[1, :2]])
    for other in [
        *(tensor.t(), tensor._neg_view(), waves.conj(), freed, nested, tensor.to("meta")),
        *(tensor.to_sparse(), tensor.to_sparse_csr(), torch._efficientzerotensor(3)),
        *([tensor.to_mkldnn()] if torch.backends.mkldnn.is_available() else []),
    ]:
        assert in_place(other) is None
    assert observe(waves.conj()).same_bits(in_place(torch.complex(tensor, -tensor)))
    assert observe(tensor.t().contiguous().t()).same_bits(observe(tensor))
    assert observe(tensor.to_sparse()).same_bits(observe(tensor))
    assert not observe(tensor.t()).same_bits(observe(tensor))


def test_module_calls_drop_no_reference(tmp_path):
    with samerun.record(tmp_path / "log"), torch.no_grad():
        layer, before = nn.Identity(), sys.getrefcount(None)
        for _ in range(2000):
            layer(layer)
        assert sys.getrefcount(None) > before - 1000
        with torch.enable_grad():
            train()


def test_a_mode_that_refuses_an_address_hides_no_tensor_and_one_without_any_is_an_error(tmp_path):
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.data_ptr:
                raise RuntimeError("no")
            return function(*args, **(kwargs or {}))

    with samerun.record(tmp_path / "log"):
        train()
    with samerun.record(compare_log=tmp_path / "log"), Refusing():
        train()
    with pytest.raises(samerun.Error, match="gives no memory"):
        reading.read_on_host(_native.Observation.in_place, torch.ones(2, device="meta"))

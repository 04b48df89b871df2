"""The CUDA path, on CPU tensors: the kernel compiled for the host, behind the same queue."""

import functools
import json
import sys
import time
from contextlib import contextmanager

import pytest
import samerun
import torch
from conftest import IDENTICAL, long, where
from samerun import _native
from samerun.output import outbox
from samerun.step import ongoing
from samerun.tensors import cuda_graphs
from samerun.tensors.reading import DTYPES
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def on_device(monkeypatch):
    @contextmanager
    def switched():
        with monkeypatch.context() as patch:
            patch.setenv("SAMERUN_FINGERPRINT", "device")
            yield

    return switched


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.act, self.drop = nn.Linear(70, 70), nn.Tanh(), nn.Dropout(0.1)

    def forward(self, hidden):
        return self.act(self.drop(self.layer(self.act(hidden))))


class Model(nn.Module):
    """It has strided tensors, buffers, and modules that reentrant checkpointing recomputes several times."""

    def __init__(self, is_nested=False):
        super().__init__()
        self.block, self.norm, self.head = Block(), nn.BatchNorm1d(70), nn.Linear(70, 3)
        self.is_nested = is_nested

    def twice(self, hidden):
        for _ in range(2):
            hidden = checkpoint(self.block, hidden, use_reentrant=True)
        return hidden

    def forward(self, x, labels):
        hidden = checkpoint(self.twice, x, use_reentrant=True) if self.is_nested else self.twice(x)
        return nn.functional.cross_entropy(self.head(self.norm(hidden)), labels)


def train(steps=4, after_step=lambda _: None, is_nested=False):
    """All that a step needs beside its tensors lies in tensors here: the rate, the scale and the overflow."""
    model, scaler = Model(is_nested), torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.125), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        for _ in range(2):
            labels = torch.tensor([0, 1, 2] * 2 + [-100] * 3)
            loss = model(torch.randn(70, 9).T.requires_grad_(), labels)
            scaler.scale(loss * (1e38 if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        after_step(step)


def logged_steps(path):
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [line["step"] for line in lines if line.get("type") == "step"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_kernel_records_what_the_host_does(twice, on_device, capfd, is_nested):
    twice.record("run", lambda: train(is_nested=is_nested), health=True)
    with on_device():
        twice.record("reference", lambda: train(is_nested=is_nested), health=True)
    assert "warning" not in capfd.readouterr().err
    report = twice.shell.run("compare reference run")
    assert (where(report), report["steps_compared"]) == (IDENTICAL, 4)
    steps = {number: (twice.step(number), twice.step(number, "run")) for number in (2, 4)}
    for device, host in steps.values():
        for part in ("loss", "hyperparameters", "microbatches"):
            assert device[part] == host[part]
    device, host = steps[4]
    # The mean of the head's gradients is zero but for rounding.
    assert device["metrics"].pop("group:head:mean") == pytest.approx(
        host["metrics"].pop("group:head:mean"), abs=1e-6
    )
    assert device["metrics"] == pytest.approx(host["metrics"], rel=1e-4, abs=1e-9)
    assert (device["metrics"]["lr_rise_is_scheduled"], device["microbatches"][0]["loss_tokens"]) == (1, 6)
    assert device["hyperparameters"].items() >= {"lr": "0.125", "loss_scale": "32.0"}.items()
    assert steps[2][0]["hyperparameters"]["skipped_for_overflow"] == "True"


def test_every_dtype_and_layout_is_read_as_on_the_host(twice, on_device):
    def add_all():
        for dtype, name in DTYPES.items():
            raw = torch.randint(2 if dtype is torch.bool else 256, (7, 33, 48), dtype=torch.uint8)
            whole = raw.view(dtype)
            views = [whole, whole.permute(2, 0, 1), whole[1:, ::2, 1:], whole[:, :1].expand(-1, 5, -1)]
            samerun.add(name, [*views, whole.view(-1)[1:], whole[:0], whole[3, 3, 1]])
        train(steps=1)

    twice.record("reference", add_all)
    with on_device():
        twice.record("run", add_all, compare_log=twice.folder / "reference")
    assert len(twice.names("custom")) == 7 * len(DTYPES)


@pytest.mark.parametrize(("may_stop", "waits"), [(False, 0), (True, 1)])
def test_only_a_step_that_could_stop_the_job_waits_and_it_waits_once(
    twice, on_device, monkeypatch, may_stop, waits
):
    twice.record("reference", train)
    traffic, asked = [], []
    for question in ("item", "tolist", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, question)

        def spy(tensor, question=question, original=original):
            if traffic and "samerun" in sys._getframe(1).f_globals["__name__"]:
                asked.append(question)
            return original(tensor)

        monkeypatch.setattr(torch.Tensor, question, spy)
    with on_device():
        twice.record(
            "run",
            lambda: train(after_step=lambda _: traffic.append(ongoing.tracker.recorder.traffic())),
            compare_log=twice.folder / "reference" if may_stop else None,
            health=True,
        )
    assert [now - then for now, then in zip(traffic[3], traffic[2], strict=True)][1:] == [1, waits]
    assert asked == []


def test_an_optimizers_tensors_share_their_launches_though_they_are_wrapped(twice, on_device):
    class Marked(nn.Parameter):
        pass

    def step_once():
        parameters = [Marked(torch.ones(3)) for _ in range(20)]
        optimizer = torch.optim.SGD(parameters, momentum=0.5)
        for _ in range(2):
            sum(parameters).sum().backward()
            before = ongoing.tracker.recorder.traffic()[0]
            optimizer.step()
        return ongoing.tracker.recorder.traffic()[0] - before

    with on_device():
        assert twice.record("reference", step_once) == 2


SCRIPT = """
    import os, sys, torch
    torch.manual_seed(0)
    model = torch.nn.Linear(40, 40)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(1, 7):
        optimizer.zero_grad()
        model(torch.randn(8, 40)).square().sum().backward()
        if step == 4 and "FLIP" in os.environ:
            model.weight.grad.view(torch.int32)[30, 2] ^= 8
        optimizer.step()
        open("saved", "w").write(str(step))
    sys.stdout.flush()
    os._exit(0)
"""


@long
def test_a_run_stops_before_it_saves_the_step_that_diverged_and_loses_no_step_at_its_end(shell):
    command, saved = shell.script(SCRIPT), shell.folder / "saved"
    shell.passes("record --generate-log ref", *command, SAMERUN_FINGERPRINT="device")
    assert logged_steps(shell.folder / "ref") == list(range(7))
    report = shell.run("record --compare-log ref", *command, SAMERUN_FINGERPRINT="device", FLIP="1")
    assert where(report) == ("diverged", 4, "optimizer", "weight.grad")
    assert (report["first"]["element"], report["first"]["bit"], saved.read_text()) == ([30, 2], 3, "3")
    shell.passes("record --generate-log short --num-steps 3", *command, SAMERUN_FINGERPRINT="device")
    assert (logged_steps(shell.folder / "short"), saved.read_text()) == ([0, 1, 2, 3], "2")


def test_a_step_reaches_the_log_while_the_script_is_busy_with_something_else(twice, on_device):
    def hang_after_a_step():
        train(steps=1)
        for _ in range(6000):
            if 1 in logged_steps(twice.folder / "reference"):
                return True
            time.sleep(0.01)

    with on_device():
        assert twice.record("reference", hang_after_a_step)


def test_an_exception_loses_no_step_before_it(twice, on_device, monkeypatch):
    monkeypatch.setattr(outbox, "_PATROL_SECONDS", 3600)
    with on_device(), pytest.raises(ZeroDivisionError):
        twice.record("reference", lambda: train(after_step=lambda step: 1 / (3 - step)))
    assert logged_steps(twice.folder / "reference") == [0, 1, 2, 3]


def test_a_capture_is_left_alone_and_each_replay_of_its_step_is_compared(twice, on_device, monkeypatch):
    capturing = []
    monkeypatch.setattr(cuda_graphs, "is_capturing", lambda: bool(capturing))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda _: capturing.clear())
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graph.work())

    class Graph:
        def __getattr__(self, name):
            return getattr(torch.cuda.CUDAGraph, name).__get__(self)

    def graphed(fault, faulty_gradient=None):
        model, graph = nn.Linear(3, 3), Graph()
        optimizer = torch.optim.SGD(model.parameters())

        def step():
            model(torch.ones(2, 3)).sum().backward()
            optimizer.step()

        step()
        before = ongoing.tracker.recorder.traffic()[0]
        capturing.append(True)
        step()
        graph.capture_end()
        assert ongoing.tracker.recorder.traffic()[0] == before
        # A second capture would give the parameters other gradients than those that this graph writes.
        captured, model.bias.grad = model.bias.grad, torch.zeros(3)
        for number in range(2, 6):
            captured.add_(number == faulty_gradient)
            graph.work = lambda number=number: model.bias.data.add_(1 + (number == fault))
            graph.replay()

    with on_device():
        healthy = twice.compare(lambda: graphed(None))
        faulty = twice.compare(lambda: graphed(None), lambda: graphed(4))
        assert where(twice.compare(lambda: graphed(None), lambda: graphed(None, 3)))[1::2] == (3, "bias.grad")
    assert (where(healthy), healthy.data["steps_compared"]) == (IDENTICAL, 5)
    assert "the tensors inside CUDA graphs" in str(healthy.data["not_compared"])
    assert where(faulty) == ("diverged", 4, "optimizer", "bias")


@long
@pytest.mark.skipif(not torch.version.cuda, reason="NVRTC comes with a CUDA build of PyTorch")
def test_a_gpu_that_is_newer_than_the_compiler_gets_ptx_and_one_too_old_a_reason():
    assert b".entry samerun_fingerprint" in _native.compile_kernel(990)
    with pytest.raises(samerun.Error, match="no longer compiles for its compute capability 30"):
        _native.compile_kernel(30)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="it came with torch 2.9")
@pytest.mark.parametrize(
    ("kind", "expected"),
    [("unused", "float32"), ("module", "bfloat16"), ("frozen", "bfloat16"), ("function", "bfloat16")],
)
def test_the_precision_of_convolutions_counts_only_if_one_ran(twice, request, kind, expected):
    switch = torch.backends.mkldnn.conv
    request.addfinalizer(functools.partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "bf16"

    def step():
        model = nn.ModuleDict({"conv": nn.Conv1d(2, 2, 1), "head": nn.Linear(4, 1)})
        x, conv = torch.ones(1, 2, 4), model["conv"]
        with torch.set_grad_enabled(kind != "frozen"):
            x = {"unused": lambda x: x, "function": lambda x: torch.conv1d(x, conv.weight)}.get(kind, conv)(x)
        model["head"](x).sum().backward()
        torch.optim.SGD(model.parameters()).step()

    twice.record("reference", step)
    header = json.loads((twice.folder / "reference").read_text().partition("\n")[0])
    assert header["environment"]["compute_dtype"] == expected

"""What two widened runs are told."""

import os
import sys

import pytest
import samerun
import torch
import torch.nn.functional as F
from conftest import SCRIPTS, long, torchrun, where
from samerun.widen import Widening
from torch import nn

EQUIVALENT = ("equivalent", None, None, None)


class Attention(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words, self.qkv, self.out = words, nn.Linear(8, 24), nn.Linear(8, 8)
        self.drop = nn.Dropout(0.11 if "rate" in words else 0.1 * ("dropout" in words))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scale = 0.3 * (1.001 if "scale" in self.words else 1)
        if "fused" in self.words:
            rate = self.drop.p * self.training
            return self.out(F.scaled_dot_product_attention(q, k, v, dropout_p=rate, scale=scale))
        if "transposed" in self.words:
            return self.out(self.drop((k @ q.mT * scale).softmax(-2)).mT @ v)
        return self.out(self.drop((q @ k.mT * scale).softmax(-1)) @ v)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad.sign(), alpha=self.defaults["lr"])


def train(words="", steps=4):
    """Each word is one change."""
    words = words.split()
    model = nn.Sequential(nn.Linear(8, 8), Attention(words), nn.LayerNorm(8), nn.Linear(8, 3))
    model.register_buffer("huge", torch.full([3], 1e12))
    model.register_buffer("tiny", torch.full([3], 1e-20))
    model.train("evaluating" not in words).to(torch.bfloat16 if "bfloat16" in words else torch.float32)
    weights = masters = list(model.parameters())
    if "masters" in words:
        masters = [each.detach().float().requires_grad_() for each in weights]
    optimizer = (Lion if "lion" in words else torch.optim.SGD if "sgd" in words else torch.optim.AdamW)(
        masters, lr=0.01
    )
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in words)
    forward = torch.compile(model) if "compiled" in words else model
    for step, batch in enumerate(torch.randn(steps, 4, 5, 8), start=1):
        parts = batch.to(weights[0].dtype).chunk(2 if "split" in words else 1)
        for x in parts:
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in words):
                loss = (forward(x).float() - x[..., :3]).square().mean() / len(parts)
            scaler.scale(loss * torch.nan if "nan" in words else loss).backward()
        if "gradient" in words and step == 3:
            weights[2].grad *= 1 + 1e-6
        model.tiny *= 1.001 if "tiny" in words else 1
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad.to(master.dtype)
        scaler.step(optimizer)
        scaler.update()
        for master, weight in zip(masters, weights, strict=True):
            weight.data.copy_(master)
        model.zero_grad()
    return model


def judge(twice, reference, run, *, compare=None, **options):
    for name, each in (("reference", reference), ("run", run)):
        twice.record(
            name, each if callable(each) else lambda words=each: train(words), **{"widen": True} | options
        )
    return samerun.compare(twice.folder / "reference", twice.folder / "run", **compare or {})


@pytest.mark.parametrize(
    "change",
    ["", "fused", "split fused", "autocast", "bfloat16", "bfloat16 masters", "scaler", "compiled fused"],
)
def test_a_healthy_change_is_equivalent_and_a_small_fault_beside_it_is_named(twice, change):
    report = judge(twice, "", change)
    assert (where(report), report.passed) == (EQUIVALENT, True), report
    assert report.data["agreement"]["steps_verified"] == 4
    assert report.data["agreement"]["largest"] < 1e-12
    assert where(judge(twice, "", f"{change} fused scale")) == ("diverged", 1, "forward", "1.out")
    assert where(judge(twice, "", f"{change} gradient")) == ("diverged", 3, "optimizer", "1.qkv.weight.grad")


def test_a_large_tensor_hides_no_small_one(twice):
    assert where(judge(twice, "", "fused tiny")) == ("diverged", 1, "buffers", "tiny")


def test_lion_does_not_enlarge_a_gradient_that_is_zero_but_for_rounding(twice):
    assert where(judge(twice, "lion", "lion fused split")) == EQUIVALENT

    def normalised(layout):
        model = nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 4), nn.BatchNorm1d(4)
        )
        optimizer = Lion(model.parameters(), 0.01)
        for images in torch.randn(3, 6, 2, 4, 4):
            optimizer.zero_grad()
            model(images.contiguous(memory_format=layout)).sin().sum().backward()
            optimizer.step()

    def with_constant_feature():
        model = nn.Sequential(nn.Linear(3, 20), nn.BatchNorm1d(20))
        model(F.pad(torch.randn(9, 2), (0, 1), value=0.7)).sin().sum().backward()
        return model[0].weight.grad[:, 2].tolist()

    with Widening({"widen": "float64"}, print, is_temporary=False):
        assert with_constant_feature() == [0] * 20
    layouts = (lambda own=own: normalised(own) for own in (torch.contiguous_format, torch.channels_last))
    assert where(judge(twice, *layouts)) == EQUIVALENT


def one_layer(after, steps=3, inputs=lambda layer: torch.randn(4, 4)):
    def run():
        model = nn.Sequential(nn.Linear(4, 4), Apply(after), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            model(inputs(model[0])).square().mean().backward()
            optimizer.step()

    return run


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, nn.Identity()

    def forward(self, x):
        return self.function(self.inner, x)


def test_an_inner_output_of_another_shape_is_listed_and_what_follows_decides(twice):
    batched, looped = (lambda inner, x: inner(x)), (lambda inner, x: torch.stack([inner(row) for row in x]))
    report = judge(twice, one_layer(looped), one_layer(batched))
    assert where(report) == EQUIVALENT, report
    assert (
        "1.inner, 1.inner.grad: of another shape in the run, so what follows decides"
        in report.data["not_compared"]
    )
    wrong = one_layer(lambda inner, x: inner(x) * 1.001)
    assert where(judge(twice, one_layer(looped), wrong)) == ("diverged", 1, "forward", "1")


def test_the_result_of_inference_is_no_inner_output(twice):
    def with_weights(shape):
        return lambda: nn.Sequential(nn.Linear(2, 4), nn.Unflatten(0, shape))(torch.ones(2))

    report = judge(twice, with_weights((2, 2)), with_weights((4, 1)), step_on="forward")
    assert where(report) == ("diverged", 1, "forward", "output")
    assert where(judge(twice, with_weights((2, 2)), with_weights((2, 2)), step_on="forward")) == EQUIVALENT


def test_an_input_may_inherit_the_rounding_of_the_weights(twice):
    def on_policy(activation, factor=1):
        return one_layer(activation, inputs=lambda layer: layer.weight.detach() * factor)

    one, other = (lambda _, x: x.tanh()), (lambda _, x: 2 * (2 * x).sigmoid() - 1)
    assert where(judge(twice, on_policy(one), on_policy(other))) == EQUIVALENT
    assert where(judge(twice, on_policy(one), on_policy(other, 1 + 1e-7))) == ("diverged", 1, "data", "input")


def test_chaos_leaves_the_later_steps_without_a_verdict(twice):
    def chaotic(start):
        def run():
            state = torch.tensor([0.3]) + start

            def inputs(_):
                state.copy_(4 * state * (1 - state))
                return state.expand(4, 4).clone()

            one_layer(lambda _, x: x.tanh(), 40, inputs)()

        return run

    report = judge(twice, chaotic(0), chaotic(1e-15))
    verified = report.data["agreement"]["steps_verified"]
    assert (report.verdict, report.passed, 10 < verified < 30) == ("incomplete", False, True), report
    assert f"equivalent over {verified} steps" in report.data["error"]
    logs = twice.folder / "reference", twice.folder / "run"
    assert where(samerun.compare(*logs, steps=f"..{verified}")) == EQUIVALENT
    assert not samerun.compare(*logs, steps=f"{verified + 2}..", allow_drift=True).passed
    assert samerun.compare(*logs, allow_drift=True).passed


def test_two_runs_of_nan_are_not_equivalent(twice):
    assert "loss is NaN in both runs" in judge(twice, "nan", "nan").data["error"]


@torch.library.custom_op("samerun_tests::narrow_third", mutates_args=())
def narrow_third(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.float32
    return x / 3


narrow_third.register_autograd(lambda _, gradient: gradient / 3)


def test_an_operator_that_refuses_float64_is_named_and_the_best_verdict_is_rounding(twice):
    narrow, wide = one_layer(lambda _, x: narrow_third(x)), one_layer(lambda _, x: x / 3)
    for reference, run in ((wide, narrow), (narrow, wide), (narrow, narrow)):
        report = judge(twice, reference, run)
        assert (report.verdict, report.passed) == ("rounding", False), report
        assert "samerun_tests::narrow_third at test_widen.py:" in report.first["text"]
    assert judge(twice, wide, narrow, compare={"allow_rounding": True}).passed
    wrong = one_layer(lambda _, x: narrow_third(x) * 1.01)
    assert where(judge(twice, wide, wrong, compare={"allow_rounding": True})) == (
        "diverged",
        1,
        "forward",
        "1",
    )


def test_dropout_keeps_its_draws_unless_it_is_fixed(twice):
    assert where(judge(twice, "dropout", "dropout fused")) == EQUIVALENT
    assert judge(twice, "dropout", "dropout transposed split").verdict == "diverged"
    report = judge(twice, "dropout transposed", "dropout fused split", fixed_dropout=True)
    assert where(report) == EQUIVALENT, report
    assert any("dropout's masks" in item for item in report.data["not_compared"])
    for fault in ("rate", "dropout evaluating"):
        assert judge(twice, "dropout", f"{fault} fused split", fixed_dropout=True).verdict == "diverged"


def test_fixed_dropout_is_no_plain_factor_and_no_other_kind_of_dropout(twice):
    dropped = one_layer(lambda _, x: F.dropout(x, 0.1))
    for other in (lambda _, x: F.dropout1d(x, 0.1), lambda _, x: x * 0.9):
        report = judge(twice, dropped, one_layer(other), fixed_dropout=True)
        assert report.verdict == "diverged"


def test_a_weight_is_held_to_how_far_it_has_moved(twice):
    def decaying(rate):
        def run():
            model = nn.Linear(8, 8)
            optimizer = torch.optim.Adam(model.parameters(), 1e-6)
            for x in torch.randn(3, 4, 8):
                model(x).square().mean().backward()
                model.weight.data.mul_(1 - 1e-6 * rate)
                optimizer.step()

        return run

    assert where(judge(twice, decaying(0.01), decaying(0.01001))) == ("diverged", 1, "optimizer", "weight")


def test_float32_is_judged_as_float32(twice):
    assert judge(twice, "", "bfloat16", widen="float32").verdict == "identical"
    report = judge(twice, "sgd", "sgd autocast fused", widen="float32", compare={"allow_rounding": True})
    assert report.verdict == "rounding", report
    # Adam makes an update of the keys' bias, whose gradient is nothing but rounding.
    report = judge(twice, "", "autocast fused", widen="float32", compare={"allow_rounding": True})
    assert "step 1 is not verified: 1.qkv.bias" in report.text
    report = judge(twice, "", "autocast fused scale", widen="float32", compare={"allow_rounding": True})
    assert where(report) == ("diverged", 1, "forward", "1.out")


def test_runs_that_are_widened_otherwise_are_not_compared(twice):
    ways = {"real": {}, "wide": {"widen": True}, "single": {"widen": "float32"}}
    ways["fixed"] = {"widen": True, "fixed_dropout": True}
    for name, options in ways.items():
        twice.record(name, train, **options)
    for name in ways.keys() - {"wide"}:
        for pair in ((name, "wide"), ("wide", name)):
            report = twice.shell.run("compare {} {} --allow drift".format(*pair))
            assert (report["exit"], "record both in the same way" in report["error"]) == (2, True), report
    for reference, options in (("real", {"widen": True}), ("wide", {"fixed_dropout": True})):
        with pytest.raises(samerun.Error, match="in the same way"):
            samerun.record(compare_log=twice.folder / reference, **options).__enter__()
    with pytest.raises(samerun.Error, match="needs widen=True"):
        twice.record("other", train, fixed_dropout=True)


def test_a_block_takes_its_widening_from_the_reference_and_leaves_torch_as_it_was(twice):
    torch.manual_seed(0)
    model, data = nn.Linear(4, 4), torch.randn(4, 4)
    start = {name: each.clone() for name, each in model.state_dict().items()}

    def step():
        model(data).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    twice.record("reference", step, widen=True)
    assert not torch.equal(model.weight, start["weight"])
    model.zero_grad()
    model.load_state_dict(start)
    with samerun.record(compare_log=twice.folder / "reference") as recording:
        step()
    assert where(recording.report) == EQUIVALENT
    assert [each.dtype for each in (model.weight, model.weight.grad, data, torch.ones(1))] == [
        torch.float32
    ] * 4


def test_the_fixture_widens(pytester):
    pytester.makepyfile(
        test_wide="""
        import torch

        def test_training(samerun_golden):
            with samerun_golden(widen=True) as recording:
                torch.manual_seed(0)
                model = torch.nn.Linear(2, 2)
                model(torch.ones(2)).sum().backward()
                torch.optim.SGD(model.parameters()).step()
            print("verdict:", recording.report.verdict)
        """
    )
    pytester.runpytest_inprocess("--samerun-update").assert_outcomes(passed=1)
    pytester.runpytest_inprocess("-s").stdout.fnmatch_lines(["*verdict: equivalent*"])


SCRIPT = """
import ctypes, sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.randn(3, 8, 8):
    for x in batch.T.contiguous().T.chunk(int(sys.argv[1])):
        (model(x).sum() / 8).backward()
    optimizer.step()
    if len(sys.argv) > 2:
        torch.linalg.cholesky(-torch.eye(2))
"""


@long
def test_the_command_warns_offers_fixed_dropout_and_names_what_cannot_run(shell):
    command = shell.script(SCRIPT.replace("model(x)", "model(x * torch.nn.functional.dropout(x))"))
    assert (
        "saves will hold float64"
        in shell.passes("record --widen --generate-log ref", *command, "1")["stderr"]
    )
    report = shell.run("record --compare-log ref", *command, "2")
    assert (report["exit"], report["cause"]["kind"]) == (1, "rng"), report
    assert "--widen --fixed-dropout --generate-log" in report["next"]
    report = shell.run("record --compare-log ref", *command, "1", "fails")
    assert report["exit"] == 2
    assert "while widened, in aten::_linalg_check_errors at script.py:11" in report["error"], report


@long
def test_one_golden_log_serves_other_threads_and_processors(shell):
    command = [sys.executable, SCRIPTS / "gpt2_port.py", "hf"]
    shell.passes("record --widen --generate-log ref", *command)
    report = shell.run(
        "record --compare-log ref", *command, ATEN_CPU_CAPABILITY="default", OMP_NUM_THREADS="2"
    )
    assert where(report) == EQUIVALENT, report


@long
def test_a_port_is_equivalent_live_and_from_its_log(shell):
    command = [sys.executable, SCRIPTS / "gpt2_port.py"]
    shell.passes("record --widen --generate-log ref", *command, "hf")
    assert where(shell.run("record --compare-log ref", *command, "plain")) == EQUIVALENT
    assert where(shell.run("record --compare-log ref --generate-log run", *command, "plain")) == EQUIVALENT
    report = shell.run("record --compare-log ref", *command, "plain", "1.001e-5")
    assert where(report) == ("diverged", 1, "forward", "transformer.h.0.ln_1"), report


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(
            "fsdp", marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="it needs a GPU there")
        ),
        *(pytest.param(each, marks=long) for each in ("ddp", "tensor", "mesh")),
        pytest.param("zero", marks=pytest.mark.frameworks),
    ],
)
def test_a_layout_is_equivalent_to_one_process(shell, layout):
    script, ranks = os.fspath(SCRIPTS / "layouts.py"), 4 if layout == "mesh" else 2
    shell.passes("record --widen --generate-log ref", sys.executable, script, "single")
    report = shell.run("record --compare-log ref", *torchrun(script, f"{layout}:gradient", ranks=ranks))
    assert where(report) == ("diverged", 4, "optimizer", "blocks.1.down.weight.grad"), report
    assert (report["agreement"]["steps_verified"], report["agreement"]["largest"] < 1e-11) == (3, True)

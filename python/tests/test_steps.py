"""Steps are counted, and tensors named, as the user would, however the optimizer is built."""

import copy

import pytest
import samerun
import torch
from conftest import IDENTICAL, where
from torch import nn


def network(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def groups(model):
    weights, biases = ([each for each in model.parameters() if each.dim() == rank] for rank in (2, 1))
    return [{"params": weights}, {"params": biases, "weight_decay": 0.0}]


def plain(model):
    return torch.optim.AdamW(groups(model)).step


class Container(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.inner = [torch.optim.AdamW(groups(model))]

    def step(self):
        self.inner[0].step()


def hidden_in_a_closure(model):
    inner = plain(model)

    class Wrapper(torch.optim.Optimizer):
        def step(self):
            inner()

    return Wrapper(model.parameters(), {}).step


def group_by_group(model):
    optimizer = torch.optim.AdamW(groups(model))
    all_groups = optimizer.param_groups

    def step():
        for group in all_groups:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = all_groups

    return step


def during_backward(model):
    for parameter in model.parameters():
        optimizer = torch.optim.AdamW([parameter], weight_decay=0.01 * (parameter.dim() - 1))
        parameter.register_post_accumulate_grad_hook(
            lambda _, own=optimizer: (own.step(), own.zero_grad())[1]
        )
    return lambda: None


def training(make_step, dtype=torch.float32):
    def train():
        model = network(dtype)
        step = make_step(model)
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(5, 4, dtype=dtype)).square().mean().backward()
            step()

    return train


@pytest.mark.parametrize(
    "make_step", [lambda model: Container(model).step, hidden_in_a_closure, group_by_group, during_backward]
)
def test_any_way_to_step_equals_the_plain_one(twice, make_step):
    report = twice.compare(training(plain), training(make_step))
    assert (where(report), report.data["steps_compared"], report.data["not_compared"]) == (IDENTICAL, 4, [])


def with_masters(is_flat, fault=None):
    def make_step(model):
        parameters = list(model.parameters())
        masters = [each.detach().float().reshape(-1 if is_flat else each.shape) for each in parameters]
        held = [torch.cat(masters)] if is_flat else masters
        optimizer, count = torch.optim.AdamW(held), iter(range(1, 99))
        masters = held[0].split([each.numel() for each in parameters]) if is_flat else masters

        def step():
            gradients = [each.grad.float() for each in parameters]
            for own, gradient in zip(
                held,
                [torch.cat([each.flatten() for each in gradients])] if is_flat else gradients,
                strict=True,
            ):
                own.grad = gradient
            is_faulty = next(count) == 3
            if is_faulty and fault == "master":
                masters[2].mul_(1.0001)
            optimizer.step()
            for parameter, master in zip(parameters, masters, strict=True):
                parameter.data.copy_(master.view_as(parameter))
            if is_faulty and fault == "copy":
                parameters[2].data.mul_(2)

        return step

    return training(make_step, torch.bfloat16)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(("fault", "tensor"), [("master", "2.weight.master"), ("copy", "2.weight")])
def test_masters_have_the_names_of_their_parameters(twice, is_flat, fault, tensor):
    report = twice.compare(with_masters(False), with_masters(is_flat))
    assert (where(report), report.data["not_compared"]) == (IDENTICAL, [])
    report = twice.compare(with_masters(is_flat), with_masters(is_flat, fault))
    assert where(report) == ("diverged", 3, "optimizer", tensor)


def test_a_flat_buffer_under_the_parameters_equals_them(twice):
    def flat(model):
        buffer = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(buffer, model.parameters())
        optimizer = torch.optim.SGD([buffer], lr=0.5, momentum=0.5)

        def step():
            buffer.grad = nn.utils.parameters_to_vector(each.grad for each in model.parameters())
            optimizer.step()

        return step

    apart = training(lambda model: torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5).step)
    assert where(twice.compare(apart, training(flat))) == IDENTICAL


def test_a_stand_in_that_fits_nothing_is_listed(twice):
    def scrambled(model):
        buffer = torch.randn(7)
        buffer.grad = torch.ones(7)
        return torch.optim.SGD([buffer]).step

    report = twice.compare(training(scrambled))
    assert "which parameters the optimizer's params[0]" in report.data["not_compared"][0]


@pytest.mark.parametrize("way", ["backward", "grad", "bare"])
def test_updates_by_hand_are_steps(twice, way):
    def train(faulty_step=None):
        model = network()
        weights = [torch.randn(4, requires_grad=True)] if way == "bare" else list(model.parameters())
        for step in range(1, 5):
            x = torch.randn(5, 4)
            loss = (x @ weights[0] if way == "bare" else model(x)).square().mean()
            if way == "grad":
                gradients = torch.autograd.grad(loss, weights)
            else:
                loss.backward()
                gradients = [each.grad for each in weights]
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.data -= (0.2 if step == faulty_step else 0.1) * gradient
                weight.grad = None

    with pytest.raises(samerun.CheckFailed, match="step_on='backward'"):
        twice.record("reference", train)
    twice.record("reference", train, step_on="backward")
    twice.record("run", train, compare_log=twice.folder / "reference")
    with pytest.raises(samerun.CheckFailed) as raised:
        twice.record("run", lambda: train(3), compare_log=twice.folder / "reference")
    assert where(raised.value.report) == (
        "diverged",
        3,
        "optimizer",
        "params[0]" if way == "bare" else "0.weight",
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_each_call_of_an_evaluation_is_a_step(twice, mode):
    def evaluate(faulty_step=None):
        model = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(inplace=True), nn.Linear(8, 3))
        for step in range(1, 5):
            model[1].negative_slope = 0.5 if step == faulty_step else 0.1
            with mode():
                model(torch.randn(5, 4))

    twice.record("reference", evaluate, step_on="forward")
    twice.record("run", evaluate, compare_log=twice.folder / "reference")
    with pytest.raises(samerun.CheckFailed) as raised:
        twice.record("run", lambda: evaluate(3), compare_log=twice.folder / "reference")
    assert where(raised.value.report) == ("diverged", 3, "forward", "1")
    with pytest.raises(ValueError, match="counts its steps otherwise"):
        twice.record("run", evaluate, compare_log=twice.folder / "reference", step_on="backward")


@pytest.mark.parametrize("compiled", ["module", "function"])
def test_a_compiled_run_compares_with_an_eager_one(twice, compiled):
    def train(compiled=None, factor=1.0):
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        forward = torch.compile(model, backend="aot_eager") if compiled == "module" else model

        def loss_of(x):
            return forward(x).square().mean()

        loss_of = torch.compile(loss_of, backend="aot_eager") if compiled == "function" else loss_of
        for step in range(1, 5):
            optimizer.zero_grad()
            loss_of(torch.randn(5, 4)).backward()
            model[3].weight.grad *= factor if step == 3 else 1
            optimizer.step()

    report = twice.compare(train, lambda: train(compiled), allow_rounding=True)
    assert report.passed
    assert any("hidden by torch.compile in the run" in item for item in report.data["not_compared"])
    assert samerun.compare(twice.folder / "reference", twice.folder / "run").verdict == "incomplete"
    report = twice.compare(train, lambda: train(compiled, 1.1), allow_rounding=True)
    assert where(report) == ("diverged", 3, "optimizer", "3.weight.grad")


def test_data_parallel_adds_nothing_to_names_and_lists_its_replicas(twice):
    def train(wrap=lambda model: model):
        model = network()
        forward, step = wrap(model), plain(model)
        for _ in range(3):
            forward(torch.randn(5, 4)).square().mean().backward()
            step()

    def replicated(model):
        parallel, replica = nn.DataParallel(model), copy.copy(model)
        replica._is_replica = True
        vars(parallel)["forward"] = replica
        return parallel

    assert where(twice.compare(train, lambda: train(nn.DataParallel))) == IDENTICAL
    assert "replicas of nn.DataParallel" in twice.compare(lambda: train(replicated)).data["not_compared"][0]

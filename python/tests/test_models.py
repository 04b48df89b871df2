"""What real models and training loops do, recorded in this process."""

import copy
import io
import pickle
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import samerun
import torch
from conftest import IDENTICAL, where
from torch import nn
from torch.utils.checkpoint import checkpoint


def mlp():
    layers = OrderedDict(
        encoder=nn.Linear(6, 16), act=nn.ReLU(inplace=True), drop=nn.Dropout(0.2), head=nn.Linear(16, 3)
    )
    return nn.Sequential(layers)


def fit(model, optimizer=None, steps=range(1, 7), forward=None, before_step=None, after_step=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in steps:
        optimizer.zero_grad()
        (forward or model)(torch.randn(8, 6)).float().square().mean().backward()
        if before_step:
            before_step(step, model)
        optimizer.step()
        if after_step:
            after_step(step, model)
    return model


def flip(gradient):
    gradient.view(torch.int32)[2, 3] ^= 1 << 5


def swap(gradient):
    gradient[0, [1, 4]] = gradient[0, [4, 1]]


def negate_two(gradient):
    gradient[1, :2] *= -1


@pytest.mark.parametrize("damage", [flip, swap, negate_two])
@pytest.mark.parametrize("phase", ["backward", "optimizer"])
def test_small_damage_to_a_gradient_is_caught_at_its_step_and_tensor(twice, damage, phase):
    def damaged():
        model, steps = mlp(), iter(range(1, 99))

        def hook(gradient):
            gradient = gradient.clone()
            if next(steps) == 4:
                damage(gradient)
            return gradient

        if phase == "backward":
            model.encoder.weight.register_hook(hook)
            return fit(model)
        return fit(model, before_step=lambda step, _: step == 4 and damage(model.encoder.weight.grad))

    report = twice.compare(lambda: fit(mlp()), damaged)
    assert where(report) == ("diverged", 4, phase, "encoder.weight.grad")
    assert (report.first["element"], report.first["bit"]) == (([2, 3], 5) if damage is flip else (None, None))


def test_recording_changes_no_bit_and_models_still_pickle(twice):
    def train():
        model = fit(
            mlp(), after_step=lambda _, model: (copy.deepcopy(model), torch.save(model, io.BytesIO()))
        )
        return pickle.loads(pickle.dumps(model)).state_dict(), torch.get_rng_state()

    call, backward = nn.Module.__call__, torch.autograd.backward
    recorded = twice.record("reference", train)
    assert (nn.Module.__call__, torch.autograd.backward) == (call, backward)
    torch.manual_seed(0)
    torch.testing.assert_close(recorded, train(), rtol=0, atol=0)


@dataclass
class Output:
    logits: torch.Tensor
    extras: tuple


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8, sparse=True)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.unused = nn.Linear(8, 8)
        self.act = nn.Tanh()
        self.first, self.second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.second.weight = self.first.weight
        self.stats = nn.BatchNorm1d(8)

    def forward(self, batch, *, scale):
        hidden = self.act(self.first(self.frozen(self.table(batch["ids"]))).transpose(0, 1))
        hidden = self.stats(self.act(self.second(hidden * scale.float())).flatten(0, 1))
        return Output(hidden, (hidden.to(torch.float8_e4m3fn), None, {"wave": torch.fft.fft(hidden).conj()}))


def test_an_awkward_model_is_named_as_pytorch_names_it(twice):
    def train():
        model = Awkward()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            output = model({"ids": torch.randint(20, (4, 5))}, scale=torch.rand(8, dtype=torch.bfloat16))
            output.logits[0].sum().backward()
            optimizer.step()

    assert where(twice.compare(train)) == IDENTICAL
    tensors = twice.step()["tensors"]
    names = lambda role: [tensor["name"] for tensor in tensors if tensor["role"] == role]  # noqa: E731
    assert names("input") == ["batch.ids", "scale"]
    assert names("activation") == [
        *("table", "frozen", "first", "act", "second", "act#2", "stats"),
        *("output.logits", "output.extras[0]", "output.extras[2].wave"),
    ]
    assert names("gradient") == [
        "stats.weight.grad",
        "stats.bias.grad",
        "first.weight.grad",
        "table.weight.grad",
    ]
    assert names("buffer") == ["stats.running_mean", "stats.running_var", "stats.num_batches_tracked"]
    groups = {tensor["name"]: tensor["group"] for tensor in tensors}
    assert (groups["table.weight.grad"], groups["stats"]) == ("embed", "norm")
    assert "frozen.weight" in twice.names("parameter", 0)
    assert "second.weight" not in twice.names("parameter", 0)


def test_an_absent_gradient_is_not_a_zero_one(twice):
    def zeros_for_absent(_, model):
        model.spare.grad = torch.zeros(3)

    def train(before_step):
        model = mlp()
        model.spare = nn.Parameter(torch.ones(3))
        fit(model, before_step=before_step)

    report = twice.compare(lambda: train(None), lambda: train(zeros_for_absent))
    assert where(report) == ("diverged", 1, "optimizer", "spare.grad")


class Stacked(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.stem, self.layer, self.act, self.drop, self.run = (
            nn.Linear(6, 6),
            nn.Linear(6, 6),
            nn.GELU(),
            nn.Dropout(0.1),
            run,
        )

    def block(self, hidden):
        return self.act(self.drop(self.layer(self.act(hidden))))

    def forward(self, x):
        return self.run(self.block, self.stem(x))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_is_no_difference(twice, use_reentrant):
    plain = lambda: fit(Stacked(lambda block, x: block(x)))  # noqa: E731
    saving = lambda: fit(Stacked(lambda block, x: checkpoint(block, x, use_reentrant=use_reentrant)))  # noqa: E731
    report = twice.compare(plain, saving)
    assert (where(report), report.data["not_compared"]) == (IDENTICAL, [])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_is_no_difference(twice, mode):
    def evaluate(_, model):
        with mode():
            model.eval()(torch.ones(5, 6))
        model.train()

    report = twice.compare(lambda: fit(mlp()), lambda: fit(mlp(), before_step=evaluate, after_step=evaluate))
    assert where(report) == IDENTICAL


def test_a_generator_counts_only_if_the_model_draws_from_it(twice):
    def train(rate, extra_draws):
        model = mlp()
        model.drop.p = rate
        fit(
            model,
            forward=lambda _: model(torch.ones(8, 6)),
            after_step=lambda step, _: torch.rand(extra_draws * (step == 3)),
        )

    assert where(twice.compare(lambda: train(0, 0), lambda: train(0, 1))) == IDENTICAL
    assert where(twice.compare(lambda: train(0.5, 0), lambda: train(0.5, 1))) == (
        "diverged",
        4,
        "rng",
        "torch.cpu",
    )


def test_a_step_that_the_scaler_skips_keeps_its_number(twice):
    def train(overflow_at):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=64.0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 6):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(torch.randn(8, 6)).float().square().mean()
            scaler.scale(loss * (1e30 if step == overflow_at else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return loss.item()

    report = twice.compare(lambda: train(3))
    assert (where(report), report.data["steps_compared"]) == (IDENTICAL, 5)
    assert twice.step(3)["hyperparameters"]["skipped_for_overflow"] == "True"
    assert twice.step(5)["hyperparameters"]["loss_scale"] == "32.0"
    assert twice.record("run", lambda: train(3)) == pytest.approx(twice.step(5)["loss"])


class Signum(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["calls"] = self.state[parameter].get("calls", 0) + 1
            parameter.grad.sign_()
        super().step()


def test_optimizers_that_step_together_share_a_step(twice):
    def train(head_rate):
        model = mlp()
        optimizers = [torch.optim.Adam(model.encoder.parameters()), Signum(model.head.parameters(), lr=0.1)]
        torch.optim.SGD(model.parameters())
        for step in range(1, 5):
            model.zero_grad()
            model(torch.randn(8, 6)).sum().backward()
            optimizers[1].param_groups[0]["lr"] = head_rate if step == 3 else 0.1
            for optimizer in optimizers:
                optimizer.step()

    assert twice.compare(lambda: train(0.1)).data["steps_compared"] == 4
    assert twice.names({"state": "calls"}) == ["head.weight.calls", "head.bias.calls"]
    assert where(twice.compare(lambda: train(0.1), lambda: train(0.2))) == (
        "diverged",
        3,
        "optimizer",
        "optimizer2.lr",
    )


def test_two_models_that_take_turns_keep_their_own_names(twice):
    def train(noise):
        generator, critic = nn.Sequential(nn.Linear(2, 4)), nn.Sequential(nn.Linear(4, 1))
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (critic, generator)]
        for turn in range(6):
            optimizers[turn % 2].zero_grad()
            fake = generator(torch.randn(8, 2) * (noise if turn == 3 else 1))
            critic(fake if turn % 2 else fake.detach()).mean().backward()
            optimizers[turn % 2].step()

    assert where(twice.compare(lambda: train(1), lambda: train(2))) == ("diverged", 4, "data", "input")
    assert twice.names("parameter", 0) == ["0.weight", "0.bias", "Sequential.0.weight", "Sequential.0.bias"]
    assert twice.names("input", 1) == []


def test_a_model_that_is_never_called_still_names_its_parts(twice):
    def train():
        parts = nn.ModuleDict({"encoder": nn.Linear(6, 4), "head": nn.Linear(4, 1)})
        fit(parts, forward=lambda x: parts["head"](parts["encoder"](x)))

    twice.record("reference", train)
    assert twice.names("activation") == ["encoder", "head"]


def test_bare_tensors_and_closures_are_recorded(twice):
    def train(start):
        weights = torch.full((6,), start, requires_grad=True)
        optimizer = torch.optim.LBFGS([weights], max_iter=2)

        def closure():
            optimizer.zero_grad()
            loss = (weights - torch.arange(6)).pow(4).sum()
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)

    report = twice.compare(lambda: train(1.0))
    assert (where(report), report.data["steps_compared"]) == (IDENTICAL, 3)
    assert "no nn.Module" in report.data["not_compared"][0]
    assert where(twice.compare(lambda: train(1.0), lambda: train(2.0))) == (
        "diverged",
        0,
        "init",
        "params[0]",
    )


def test_a_resume_in_the_same_process_keeps_its_names(twice):
    def resumed(keep_optimizer):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        fit(model, optimizer, range(1, 4))
        model, state = copy.deepcopy(model), optimizer.state_dict()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        if keep_optimizer:
            optimizer.load_state_dict(state)
        fit(model, optimizer, range(4, 7))

    assert where(twice.compare(lambda: fit(mlp()), lambda: resumed(True))) == IDENTICAL
    assert where(twice.compare(lambda: fit(mlp()), lambda: resumed(False)))[:3] == (
        "diverged",
        4,
        "optimizer",
    )


def test_a_model_that_no_gradient_reaches_takes_no_name_and_no_initial_state(twice):
    def train(is_curious):
        model = mlp()
        state = copy.deepcopy(model.state_dict())
        evaluate_a_copy = lambda *_: is_curious and copy.deepcopy(model).eval()(torch.ones(2, 6))  # noqa: E731
        if is_curious:
            evaluate_a_copy()
            nn.init.zeros_(model.head.weight)
            model.eval()(torch.ones(2, 6))
        model.train().load_state_dict(state)
        fit(model, before_step=evaluate_a_copy, after_step=evaluate_a_copy)

    assert where(twice.compare(lambda: train(False), lambda: train(True))) == IDENTICAL


def test_a_value_added_after_the_last_step_is_compared(twice):
    def train(score):
        fit(mlp())
        samerun.add("score", score)

    assert where(twice.compare(lambda: train(0.5), lambda: train(0.7))) == (
        "diverged",
        7,
        "optimizer",
        "score",
    )


def test_a_gradient_of_zeros_without_memory_is_recorded(twice):
    def train():
        model = nn.Linear(3, 3)
        model(torch.ones(2, 3)).sgn().sum().backward()
        torch.optim.SGD(model.parameters()).step()

    assert where(twice.compare(train)) == IDENTICAL


def test_a_gradient_that_a_kernel_overwrites_is_read_again(twice):
    def train(fault):
        class Overwrite(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x.clone())
            backward = staticmethod(lambda _, gradient: (gradient.data.add_(fault), gradient)[1])

        class Fused(nn.Module):
            forward = staticmethod(Overwrite.apply)

        model = nn.Sequential(nn.Linear(3, 3), Fused(), nn.Linear(3, 1))
        model(torch.ones(2, 3)).sum().backward()
        torch.optim.SGD(model.parameters()).step()

    assert where(twice.compare(lambda: train(0), lambda: train(1))) == ("diverged", 1, "backward", "0.grad")

"""`samerun check` on scripts and on checkpoints."""

import os

import pytest
import torch
from conftest import where
from safetensors.torch import save_file
from torch import nn


def train(fault=None, schedule=None):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = schedule and schedule(optimizer)
    for step in range(1, 91):
        x = torch.randn(256, 8)
        labels = x[:, :4].argmax(1).roll(int(fault == "labels" and step >= 70))
        x[0, 0] *= float("nan") if (fault, step) == ("input", 70) else 1
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        if (fault, step) == ("flip", 70):
            model[0].weight.grad.view(torch.int32)[1, 1] ^= 1 << 30
        optimizer.param_groups[0]["lr"] *= 4 if (fault, step) == ("rate", 70) else 1
        optimizer.step()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize(
    ("fault", "phase", "tensor"),
    [
        ("input", "data", "input"),
        ("flip", "optimizer", "0.weight.grad"),
        ("rate", "optimizer", "lr"),
        ("labels", "loss", "loss"),
    ],
)
def test_a_scripts_fault_is_dated(twice, fault, phase, tensor):
    twice.record("log", lambda: train(fault), health=True)
    assert where(twice.shell.run("check log --shuffled")) == ("faulty", 70, phase, tensor)
    if fault == "labels":
        (warning,) = (
            each for each in twice.shell.passes("check log")["warnings"] if each["kind"] == "loss-shift"
        )
        assert warning["step"] == 70


def test_a_warm_restart_is_no_fault(twice):
    restarts = lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 30)  # noqa: E731
    twice.record("log", lambda: train(schedule=restarts), health=True)
    assert twice.shell.passes("check log")["verdict"] == "healthy"


def state():
    torch.manual_seed(0)
    weight = torch.randn(6, 5)
    return {
        "weight": weight,
        "view": weight.t()[1:].clone().t(),
        "half": weight.bfloat16(),
        "tiny": weight.to(torch.float8_e4m3fn),
    }


def test_both_formats_hold_the_same_tensors_and_a_flip_is_located(shell):
    tensors = state()
    torch.save(tensors, shell.folder / "a.pt")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, shell.folder / "a.safetensors")
    assert shell.passes("compare a.pt a.safetensors")["tensors_compared"] == 4
    tensors["weight"].view(torch.int32)[2, 3] ^= 1 << 4
    torch.save(tensors, shell.folder / "b.pt", pickle_protocol=4)
    report = shell.run("compare a.safetensors b.pt")
    assert (report["exit"], report["tensors"], report["first"]["element"], report["first"]["bit"]) == (
        1,
        ["weight"],
        [2, 3],
        4,
    )


def test_non_finite_weights_are_named_and_no_pickled_code_runs(shell):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(shell.folder / "sprung"),)

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.mask_token = nn.Parameter(torch.zeros(1))
    content = {"model": model, "best": float("inf"), "trap": Trap()}
    torch.save(content, shell.folder / "last.ckpt")
    assert shell.passes("check last.ckpt")["verdict"] == "healthy"
    model[1].bias.data[0], model.mask_token.data[0] = float("nan"), float("inf")
    torch.save(content, shell.folder / "last.ckpt")
    report = shell.run("check last.ckpt")
    assert (report["exit"], report["tensors"]) == (1, ["model.1.bias", "model.mask_token"])
    assert not (shell.folder / "sprung").exists()


def test_a_broken_checkpoint_is_never_healthy(shell):
    tensors = state()
    torch.save(tensors, shell.folder / "good.pt")
    good = (shell.folder / "good.pt").read_bytes()
    damaged = good.replace(tensors["weight"].numpy().tobytes()[:8], b"12345678")
    for content, complaint in [(b"", "empty"), (good[:-30], "truncated"), (damaged, "corrupt")]:
        (shell.folder / "bad.pt").write_bytes(content)
        report = shell.run("check bad.pt")
        assert (report["exit"], complaint in report["error"]) == (2, True), report
    (shell.folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "gone.safetensors"}}')
    assert "gone.safetensors" in shell.run("check .")["error"]

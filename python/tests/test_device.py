"""The fingerprint in ATen operators, which is meant for GPUs, on CPU tensors."""

import pytest
import torch
from conftest import IDENTICAL, where
from samerun import _native
from samerun._device import DeviceReader
from samerun._tensors import DTYPES, on_host
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

CPU = torch.device("cpu")


def train():
    model = nn.Sequential(nn.Linear(70, 70), nn.BatchNorm1d(70), nn.Dropout(), nn.Linear(70, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        hidden = torch.randn(70, 9).T.requires_grad_()
        for _ in range(2):
            hidden = checkpoint(model[0], hidden, use_reentrant=True)
        model(hidden).square().mean().backward()
        optimizer.step()


def test_a_run_read_by_operators_equals_one_read_on_the_host(twice, monkeypatch, capfd):
    twice.record("run", train, health=True)
    monkeypatch.setenv("SAMERUN_FINGERPRINT", "device")
    twice.record("reference", train, health=True)
    assert "warning" not in capfd.readouterr().err
    assert where(twice.shell.run("compare reference run")) == IDENTICAL
    assert twice.step(3)["metrics"] == pytest.approx(twice.step(3, "run")["metrics"], rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_passes_the_test_vectors(dtype):
    assert DeviceReader(CPU).takes(dtype)


def test_a_device_that_computes_wrongly_or_not_at_all_is_not_used(twice, monkeypatch, capfd):
    twice.record("reference", train)
    monkeypatch.setenv("SAMERUN_FINGERPRINT", "device")
    words, change = DeviceReader._word_sums, DeviceReader._change_sums
    for part, broken, reason in [
        ("_word_sums", lambda *given: words(*given) ^ 1, "digest is wrong"),
        ("_word_sums", lambda *_: 1 / 0, "by zero"),
        ("_change_sums", lambda own, new, old, kind: change(own, new, -old, kind), "step before is wrong"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(DeviceReader, part, broken)
            twice.record("run", train, compare_log=twice.folder / "reference")
        assert f"{reason}), so such tensors are copied to the host" in capfd.readouterr().err


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.names.add(operator.overloadpacket.__name__)
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize("shape", [(2, 20_001, 1), (37, 7, 331), (1, 1, 1), (3, 0, 2)])
def test_a_strided_tensor_is_read_in_chunks_and_nothing_waits_for_the_device(shape, monkeypatch):
    monkeypatch.setattr(_native, "CHUNK_VALUES", 4096)
    tensor, reader = torch.randn(shape[::-1]).permute(2, 1, 0), DeviceReader(CPU)
    with Operators() as operators:
        observation = reader.observe(tensor)
    with pytest.raises(_native.Error, match="never arrived"):
        observation.summary()
    reader.collect()
    assert observation.same_bits(_native.Observation.in_place(on_host(tensor)))
    assert operators.largest <= 2 * 8 * 4096
    # CUDA lacks the first three for int64, and the others wait for it.
    assert not operators.names & {"mm", "mv", "dot", "_local_scalar_dense", "nonzero", "index", "bincount"}

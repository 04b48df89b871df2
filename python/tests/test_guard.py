"""`record --guard`, and the rules of `check` for gross faults."""

import itertools
import re
import socket
import sys

import pytest
import samerun
import torch
from conftest import IDENTICAL, SCRIPTS, long, torchrun, where
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(SCRIPTS))
from guarded import Fault, flip, train

SCRIPT = str(SCRIPTS / "guarded.py")


def guarded(run, **options):
    torch.set_num_threads(1)
    # On an old torch, what an earlier test has compiled would make the audit step aside.
    torch.compiler.reset()
    try:
        with samerun.record(guard=True, **options) as recording:
            run()
    except samerun.CheckFailed:
        pass
    assert torch._C._len_torch_dispatch_stack() == 0
    return recording.report


@pytest.mark.parametrize("options", ["", "checkpoint autocast", "reentrant autocast", "fused", "compiled"])
def test_a_healthy_job_passes_with_the_bits_that_it_has_unguarded(options):
    hashes = []
    report = guarded(lambda: hashes.append(train(4, *options.split())), audit_every=2)
    assert hashes == [train(4, *options.split())]
    if options == "compiled" and torch.__version__ < "2.9":
        assert (report.exit_code, "would turn torch.compile off" in report.text) == (2, True), report
        return
    assert report.verdict == "healthy", report
    tally = report.data["guard"]
    assert (tally["audited_steps"], tally["unaudited_operators"], tally["audited_share"]) == (2, 0, 0.5)
    assert tally["recomputed_steps"] == (4 if "autocast" in options else 0)
    assert "by their nature" not in report.text


@pytest.mark.parametrize("kind", ["checkpoint", "reentrant"])
@pytest.mark.parametrize(("step", "call", "block"), [(3, 0, 0), (3, 2, 1), (1, 1, 1)])
def test_the_lowest_bit_of_either_computation_is_found(kind, step, call, block):
    report = guarded(lambda: train(6, kind, planted=Fault(step, call)), audit_every=0)
    assert where(report) == ("faulty", step, "forward", f"blocks.{block}.halve")
    assert (report.data["cause"]["kind"], report.data["last_healthy_step"]) == ("corruption", step - 1)
    assert report.data["run"]["steps"] == max(step, 2) and "guarded.py:" in report.first["source"]


def test_a_recomputation_that_draws_other_numbers_is_no_corruption():
    report = guarded(lambda: train(3, "checkpoint", "forgetful"))
    assert where(report)[:2] == ("faulty", 1) and "preserve_rng_state" in report.text


@pytest.mark.parametrize(
    ("call", "phase", "block"), [(0, "forward", 0), (3, "forward", 1), (4, "backward", 1)]
)
def test_an_audit_names_the_operator_and_its_line(call, phase, block):
    report = guarded(lambda: train(6, planted=Fault(4, call)), audit_every=2)
    assert where(report) == ("faulty", 4, phase, f"blocks.{block}.halve")
    first = report.first
    assert "guarded.halve" in first["operator"] and "guarded.py:" in first["source"]
    assert (first["host"], first["device"], report.data["run"]["steps"]) == (socket.gethostname(), "cpu", 4)


counter = itertools.count()


@torch.library.custom_op("guarded::wander", mutates_args=())
def wander(x: torch.Tensor) -> torch.Tensor:
    return x + next(counter)


def test_an_operator_that_never_repeats_is_listed():
    report = guarded(lambda: train(2, after_backward=lambda *_: wander(torch.ones(2))), audit_every=1)
    assert report.verdict == "healthy" and "guarded.wander: other bits" in report.details


def test_memory_that_an_operator_leaves_unwritten_is_no_fault():
    def run():
        lstm, bag = nn.LSTM(4, 4, 2, dropout=0.1), nn.EmbeddingBag(9, 4)
        optimizer = torch.optim.SGD([*lstm.parameters(), *bag.parameters()], 0.01)
        for _ in range(5):
            lstm(bag(torch.randint(9, (6, 3))).view(3, 2, 4))[0].sum().backward()
            optimizer.step()

    assert guarded(run, audit_every=1).verdict == "healthy"


def test_a_mode_of_the_script_counts_what_it_would_unguarded():
    def flops():
        with FlopCounterMode(display=False) as mode:
            train(2)
        counts.append(mode.get_total_flops())

    counts = []
    flops()
    assert guarded(flops, audit_every=1).verdict == "incomplete" and counts[0] == counts[1]


def test_no_verdict_if_nothing_was_computed_twice():
    report = guarded(lambda: train(3))
    assert report.exit_code == 2 and "lower --audit-every" in report.text


def test_a_guard_that_fails_lets_the_job_go_on(monkeypatch, capsys):
    monkeypatch.setattr("samerun.guard.segments.Run._take", lambda *_: 1 / 0)
    hashes = []
    assert guarded(lambda: hashes.append(train(3, "checkpoint")), audit_every=1).exit_code == 2
    assert hashes == [train(3, "checkpoint")] and "warning" in capsys.readouterr().err


def test_a_guarded_log_is_that_of_an_unguarded_run_and_keeps_its_fault(twice):
    twice.record("plain", lambda: train(4, "reentrant"))
    twice.record("guarded", lambda: train(4, "reentrant"), guard=True, audit_every=2)
    assert where(samerun.compare(twice.folder / "plain", twice.folder / "guarded")) == IDENTICAL
    log = twice.folder / "struck"
    guarded(lambda: train(4, "reentrant", planted=Fault(3)), generate_log=log, light=True, every=2)
    assert where(twice.shell.run("check struck")) == ("faulty", 3, "forward", "blocks.0.halve")


@long
def test_keep_going_tells_of_the_fault_at_once(shell):
    report = shell.run("record --guard --keep-going", sys.executable, SCRIPT, "7", "checkpoint", "fault")
    assert (report["exit"], report["first"]["step"], report["run"]["steps"]) == (1, 4, 7)
    assert report["stderr"].index("FAULTY at step 4") < report["stderr"].index("weights ")


@long
def test_ranks_are_held_to_each_other_and_keep_their_bits(shell):
    plain = shell.passes("record", *torchrun(SCRIPT, "4", "ddp", "checkpoint"))
    report = shell.passes("record --guard --audit-every 2", *torchrun(SCRIPT, "4", "ddp", "checkpoint"))
    hashes = [sorted(re.findall(r"weights (\w{64})", each["stderr"])) for each in (plain, report)]
    assert len(hashes[0]) == 2 and hashes[0] == hashes[1] and report["guard"]["replica_steps"] == 4
    drifted = shell.run("record --guard", *torchrun(SCRIPT, "9", "ddp", "drift"))
    assert where(drifted) == ("faulty", 4, "optimizer", "head.weight") and drifted["run"]["steps"] < 9
    local = shell.passes(
        "record --guard --local-updates", *torchrun(SCRIPT, "5", "ddp", "drift", "checkpoint")
    )
    assert local["guard"]["replica_steps"] == 0


@long
def test_healthy_shards_pass_and_a_replica_among_them_is_named(shell):
    assert (
        shell.passes("record --guard --audit-every 2", *torchrun(SCRIPT, "2", "fsdp"))["verdict"] == "healthy"
    )
    live = shell.run("record --check-health --generate-log run", *torchrun(SCRIPT, "3", "fsdp", "unreduced"))
    assert where(live) == where(shell.run("check run")) == ("faulty", 1, "optimizer", "head.weight")


@pytest.mark.parametrize(("value", "verdict"), [(1e4, "faulty"), (-3e12, "faulty"), (30.0, "healthy")])
def test_a_huge_activation_is_found_behind_a_norm(twice, value, verdict):
    def plant(step, model):
        def hook(_module, _inputs, output):
            output.data[0, 0, 0] = value
            handle.remove()

        if step == 24:
            handle = model.blocks[0].out.register_forward_hook(hook)

    twice.record("run", lambda: train(27, after_step=plant))
    expected = (25, "forward", "blocks.0.out") if verdict == "faulty" else (None, None, None)
    assert where(twice.shell.run("check run")) == (verdict, *expected)


@pytest.mark.parametrize("spoil", [lambda grad: grad.mul_(1e4), lambda grad: flip(grad, mask=1 << 30)])
def test_a_huge_gradient_is_found_behind_clipping(twice, spoil):
    def run():
        train(27, after_backward=lambda step, model: step == 25 and spoil(model.head.weight.grad))

    twice.record("run", run)
    assert where(twice.shell.run("check run"))[:3] == where(guarded(run))[:3] == ("faulty", 25, "optimizer")


def test_a_machine_that_fails_often_is_not_excused():
    class Often(Fault):
        def strike(self, tensor):
            if next(runs) % 4 == 0:
                tensor.view(-1)[3] += 9
            return tensor

    runs = itertools.count()
    assert where(guarded(lambda: train(3, planted=Often()), audit_every=2))[:2] == ("faulty", 2)


def test_a_mismatch_that_the_job_leaves_unsettled_is_no_pass():
    report = guarded(lambda: train(1, "checkpoint", planted=Fault(1)))
    assert report.exit_code == 2 and "blocks.0.halve was slightly off" in report.text


def test_a_place_that_is_off_twice_and_then_agrees_had_a_fault():
    class Twice(Fault):
        def begin(self, step):
            self.calls = 0 if step <= 2 else None

    assert where(guarded(lambda: train(5, "checkpoint", planted=Twice())))[:2] == ("faulty", 1)


class Counting(nn.Linear):
    """Returns a statistic, and calls a module once more in its first pass than in the recomputation."""

    def __init__(self):
        super().__init__(4, 4)
        self.inner, self.calls = nn.Linear(4, 4), 0

    def forward(self, x):
        self.calls += 1
        if self.calls % 2:
            with torch.no_grad():
                self.inner(x + 1)
        return super().forward(self.inner(x)).prod(-1), torch.tensor(float(self.calls))


def test_statistics_and_extra_calls_raise_no_alarm_and_products_keep_their_bits():
    def run():
        torch.manual_seed(0)
        model, x = Counting(), torch.randn(64, 4, requires_grad=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)[0].mean().backward()
            optimizer.step()
        gradients.append(x.grad)

    gradients = []
    run()
    assert guarded(run, audit_every=1).verdict == "healthy" and torch.equal(*gradients)


def test_an_output_that_is_never_written_excuses_no_other():
    from samerun.guard.blame import is_fault_of_machine

    class Attention:
        name, is_custom = "attention", False

        def again(self):
            return [torch.ones(4), torch.rand(2)]

    call = Attention()
    assert not is_fault_of_machine(call, call.again(), call.again())
    assert is_fault_of_machine(call, [torch.tensor([1.0, 101, 1, 1]), torch.rand(2)], call.again())


@pytest.mark.parametrize("name", ["svdvals", "eigvalsh", "spectral norm", "eigvals"])
def test_an_audit_leaves_operators_alone_that_change_under_a_mode(name):
    spectral = lambda own: torch.linalg.matrix_norm(own, 2)  # noqa: E731
    operator = spectral if name == "spectral norm" else getattr(torch.linalg, name)
    matrices = torch.randn(8, 48, 48, generator=torch.Generator().manual_seed(0))

    def train():
        weight = torch.nn.Parameter(torch.ones(()))
        optimizer, results = torch.optim.SGD([weight], 0.1), []
        for _ in range(2):
            results.append(operator(matrices))
            weight.square().backward()
            optimizer.step()
        return results

    with samerun.record(guard=True, audit_every=1):
        audited = train()
    assert all(map(torch.equal, train(), audited))

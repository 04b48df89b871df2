"""No run passes without evidence, however it ends and whatever it adds."""

import random
import shlex
import sys

import numpy as np
import pytest
import samerun
import torch
from conftest import IDENTICAL, long, where
from torch import nn
from torch.utils.checkpoint import checkpoint

JOB = """
    import multiprocessing, os, signal, sys
    import samerun, torch

    def train():
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(1, 6):
            model(torch.ones(2, 3)).sum().backward()
            optimizer.step()
            if step == 3:
                exec(os.environ.get("AT_3", ""))
        exec(os.environ.get("AT_END", ""))

    exec(os.environ.get("MAIN", "train()"))
"""


def train(steps=6, each_step=lambda step, model: None, **options):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), **options)
    for step in range(1, steps + 1):
        each_step(step, model)
        model(torch.ones(2, 3)).sum().backward()
        optimizer.step()


@long
def test_a_process_that_died_has_not_finished_whatever_the_shell_returns(shell):
    piped = ["sh", "-c", shlex.join(shell.script(JOB)) + " | cat"]
    shell.passes("record --generate-log golden", *piped)
    golden = (shell.folder / "golden").read_bytes()
    for death, complaint in [
        ("os.kill(os.getpid(), signal.SIGKILL)", "died after step 3"),
        ("sys.exit(3)", "exited with code 3"),
        ("os._exit(3)", "exited with code 3"),
    ]:
        report = shell.run("record --generate-log golden --force", *piped, AT_3=death)
        assert report["exit"] == 2 and complaint in report["error"], report
        assert (shell.folder / "golden").read_bytes() == golden
    in_child = (
        "child = multiprocessing.get_context('fork').Process(target=train); child.start(); child.join()"
    )
    assert where(shell.passes("record --compare-log golden", *piped, MAIN=in_child)) == IDENTICAL
    assert shell.run("record --compare-log golden", *piped, MAIN=in_child, AT_END="1 / 0")["exit"] == 2


@long
def test_a_pools_worker_finishes_with_its_task_and_a_thread_that_raises_has_not(shell):
    job = shell.script(JOB)
    shell.passes("record --generate-log golden", *job)
    in_pool = "with multiprocessing.get_context('fork').Pool(1) as pool: pool.apply_async(train).wait()"
    in_thread = "import threading; threading.Thread(target=train).start()"
    for log, main in [("pool", in_pool), ("thread", in_thread)]:
        assert where(shell.passes("record --compare-log golden", *job, MAIN=main)) == IDENTICAL
        assert shell.run(f"record --generate-log {log}", *job, MAIN=main, AT_END="1 / 0")["exit"] == 2


@long
def test_a_value_that_is_added_just_before_a_quick_exit_is_compared(shell):
    job, last_words = shell.script(JOB), "samerun.add('accuracy', {}); os._exit(0)".format
    shell.passes("record --generate-log golden", *job, AT_END=last_words(0.9))
    report = shell.run("record --compare-log golden", *job, AT_END=last_words(0.1))
    assert where(report) == ("diverged", 6, "optimizer", "accuracy")


@long
def test_a_rank_that_never_trains_is_missing_under_slurm_too(shell):
    script = shell.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            weight = torch.ones(2, requires_grad=True)
            weight.sum().backward()
            torch.optim.SGD([weight]).step()
    """)[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", script]
    report = shell.run("record --generate-log log", *torchrun, SLURM_STEP_ID="0", SLURM_NTASKS="1")
    assert report["exit"] == 2 and "only 1 of 2 ranks" in report["error"]


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (lambda number: {"loss": torch.ones(1), "accuracy": number}, "x.accuracy"),
        (lambda number: [torch.ones(1), number], "x[1]"),
        (lambda number: {"loss": torch.ones(1), "scores": np.array([number]), "run": "a"}, "x.scores"),
        (lambda number: {"inner": {"accuracy": number, "best": None}}, "x.inner.accuracy"),
        (lambda number: [2**40, number * 1e-50], "x#float64"),
        (lambda number: np.array([number, 0], ">f8")[::-1], "x"),
        (lambda number: 2**64 + int(number * 10), "x"),
    ],
)
def test_every_number_in_an_added_value_is_compared(twice, value, name):
    def adding(number):
        return lambda: train(each_step=lambda *_: samerun.add("x", value(number)))

    report = twice.compare(adding(0.9), adding(0.8))
    assert where(report) == ("diverged", 1, "forward", name)
    assert ("x.run" in str(report.data["not_compared"])) == (name == "x.scores")


def test_a_value_is_added_in_a_gradient_hook_but_not_again_in_recomputation(twice):
    def hooked(factor):
        def hook(step, model):
            if step == 1:
                model[0].weight.register_hook(lambda gradient: samerun.add("seen", factor * gradient))

        return lambda: train(each_step=hook)

    assert where(twice.compare(hooked(1), hooked(2))) == ("diverged", 1, "backward", "seen")

    def recomputed():
        weight = torch.ones(3, requires_grad=True)
        checkpoint(
            lambda x: samerun.add("inner", x) or x.sin().sin(), weight, use_reentrant=False
        ).sum().backward()
        torch.optim.SGD([weight]).step()

    twice.record("reference", recomputed)
    assert twice.names("custom") == ["inner"]


def test_an_added_value_that_no_step_holds_is_a_gap(twice):
    class Adding(nn.Linear):
        def forward(self, inputs):
            samerun.add("unreached", inputs)
            return super().forward(inputs)

    def run():
        train(each_step=lambda *_: Adding(3, 3)(torch.ones(3)))
        samerun.add("trailing", 1)
        torch.ones(1, requires_grad=True).backward()

    gaps = str(twice.compare(run).data["not_compared"])
    assert "unreached, where" in gaps and "trailing, where" in gaps


@pytest.mark.parametrize("ignore", [(), "clock"])
def test_a_large_added_value_hides_no_change_of_a_small_one(twice, ignore):
    def adding(accuracy, clock):
        def add(step, _):
            samerun.add("clock", 1e12 + clock * step)
            samerun.add("accuracy", accuracy if step == 4 else 0.9)

        return lambda: train(each_step=add)

    assert twice.compare(adding(0.9, 1), adding(0.9, 2), rtol=1e-6, ignore=ignore).passed
    report = twice.compare(adding(0.9, 1), adding(900.0, 2), rtol=1e-6, ignore=ignore)
    assert where(report) == ("diverged", 4, "forward", "accuracy")


class Exit(RuntimeError):
    """What click raises."""

    exit_code = 0


@pytest.mark.parametrize("ending", [SystemExit(0), SystemExit(), Exit()])
def test_a_clean_exit_from_the_block_keeps_the_verdict(tmp_path, ending):
    def run(steps, **logs):
        torch.manual_seed(0)
        with samerun.record(**logs):
            train(steps)
            raise ending

    for logs in [{"generate_log": tmp_path / "log"}, {"compare_log": tmp_path / "log"}]:
        with pytest.raises(type(ending)):
            run(4, **logs)
    with pytest.raises(samerun.CheckFailed, match="lacks step 4"):
        run(3, compare_log=tmp_path / "log")


@long
def test_a_script_that_ignores_the_microbatch_size_has_not_been_tested(shell):
    script = shell.script("""
        import sys, torch
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            (model(torch.ones(8, 64)).sum() * (1 + int(sys.argv[1]) * 2**-23)).backward()
            optimizer.step()
    """)
    report = shell.run("bisect --microbatch-sizes 8,4 --logs .", *script, "{}")
    assert report["exit"] == 2 and "nothing was tested" in report["error"], report


def generator_after(draws):
    generator = np.random.default_rng(0)
    generator.random(draws)
    return generator


VALUES = [
    ("adam", "sgd"),
    (b"\xff\x00", b"\xff\x01"),
    (2**60, 2**60 + 1),
    (2**100, 2**100 + 1),
    (None, "none"),
    (np.arange(6.0).reshape(2, 3), np.arange(6.0).reshape(3, 2)),
    (np.array([1, 2], ">i2"), np.array([1, 3], ">i2")),
    (np.ma.array([1.0, 2], mask=[0, 0]), np.ma.array([1.0, 2], mask=[0, 1])),
    (np.array(["a"]), np.array(["b"])),
    (np.float32(1), np.float32(2)),
    (generator_after(1), generator_after(2)),
    (np.random.RandomState(0).get_state(), np.random.RandomState(1).get_state()),
    (random.Random(0), random.Random(1)),
    (torch.Generator().manual_seed(2**62), torch.Generator().manual_seed(2**62 + 1)),
    (torch.float16, torch.bfloat16),
    (nn.ReLU(), nn.ReLU6()),
    ({(1, 2): 0}, {(1, 3): 0}),
    ({"a", "b"}, {"a", "c"}),
    (torch.tensor([1j]), torch.tensor([1j]).conj()),
    (torch.ones(2).untyped_storage(), torch.zeros(2).untyped_storage()),
]


@pytest.mark.parametrize("protocol", [2, 5])
def test_checkpoints_differ_in_any_value_that_they_hold(shell, protocol):
    for name, side in [("a.pt", 0), ("b.pt", 1)]:
        values = {f"v{index}": pair[side] for index, pair in enumerate(VALUES)}
        torch.save(
            {"weight": torch.ones(2), "hub_token": name} | values,
            shell.folder / name,
            pickle_protocol=protocol,
        )
    shell.passes("compare a.pt a.pt")
    report = shell.run("compare a.pt b.pt")
    differing = {name.partition(".")[0].partition("#")[0] for name in report["tensors"]}
    assert differing == {"hub_token", *values}
    assert "a.pt" not in shell.run("compare a.pt b.pt --ignore v*")["first"]["text"]


def test_numpy_weights_are_checked_and_equal_their_tensors(shell):
    weights = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    torch.save({"weight": weights}, shell.folder / "array.pt")
    torch.save({"weight": torch.arange(6.0).view(2, 3)}, shell.folder / "tensor.pt")
    shell.passes("compare array.pt tensor.pt")
    shell.passes("check array.pt")
    weights[1, 1] = np.nan
    torch.save({"weight": weights, "step": 3}, shell.folder / "array.pt")
    assert shell.run("check array.pt")["tensors"] == ["weight"]


def test_no_array_is_passed_over_in_silence(shell):
    permuted = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    torch.save({"weight": permuted}, shell.folder / "array.pt", pickle_protocol=5)
    torch.save({"weight": torch.tensor(permuted)}, shell.folder / "tensor.pt")
    shell.passes("compare array.pt tensor.pt")
    for value, code in [(np.ma.array([np.nan, 1]), 1), (np.array([(np.nan,)], [("a", "f4")]), 2), ([1.0], 2)]:
        torch.save({"weight": value}, shell.folder / "other.pt")
        assert shell.run("check other.pt")["exit"] == code

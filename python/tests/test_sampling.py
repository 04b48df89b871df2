"""`--light`, `--every` and a window of steps."""

import sys

import pytest
import samerun
from conftest import IDENTICAL, SCRIPTS, long, where

sys.path.insert(0, str(SCRIPTS))
from guarded import flip, train

COMMAND = [sys.executable, str(SCRIPTS / "guarded.py"), "9"]
WAYS = {"full": {}, "light": {"light": True}, "thirds": {"every": 3}, "window": {"window": (5, 7)}}


def compare(twice, reference, run, **options):
    return samerun.compare(twice.folder / reference, twice.folder / run, **options)


def test_each_kind_of_log_agrees_with_each_other(twice):
    for name, options in WAYS.items():
        twice.record(name, lambda: train(10, "reentrant"), **options)
    for reference, options in WAYS.items():
        for run in WAYS:
            assert where(compare(twice, reference, run)) == IDENTICAL, (reference, run)
        with samerun.record(compare_log=twice.folder / reference) as inherited:
            train(10, "reentrant")
        with samerun.record(compare_log=twice.folder / "full", **options) as asked:
            train(10, "reentrant")
        assert inherited.report.data["steps_compared"] == asked.report.data["steps_compared"]
        assert twice.shell.passes(f"check {reference}") and twice.shell.passes(f"show {reference}")
    assert [compare(twice, "full", run).data["steps_compared"] for run in WAYS] == [10, 10, 3, 3]


def test_a_light_step_is_small_and_tells_the_step_of_one_bit(twice):
    def spoil(step, model):
        if step == 4:
            flip(model.head.bias.grad, mask=1 << 4)

    twice.record("full", lambda: train(6))
    twice.record("light", lambda: train(6, after_step=lambda *_: samerun.add("more", 1.0)), light=True)
    lines = (twice.folder / "light").read_bytes().splitlines(keepends=True)
    assert max(map(len, lines[1:])) <= 452
    twice.record("light", lambda: train(6, after_backward=spoil), light=True)
    report = compare(twice, "full", "light")
    assert where(report) == ("diverged", 4, "optimizer", None) and "cannot tell which tensor" in report.text
    assert compare(twice, "full", "light", allow_rounding=True).exit_code == 2


@pytest.mark.parametrize(("struck", "found", "phase"), [(4, 6, "forward"), (10, 11, "final")])
def test_a_fault_in_a_step_that_was_left_out_shows_in_the_next(twice, struck, found, phase):
    def spoil(step, model):
        if step == struck:
            flip(model.head.weight, mask=1 << 20)

    twice.record("reference", lambda: train(10), every=3)
    twice.record("run", lambda: train(10, after_backward=spoil), every=3)
    report = compare(twice, "reference", "run")
    assert where(report)[:3] == ("diverged", found, phase) and f"from step {struck} on" in report.text


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_a_shorter_run_never_passes(twice, options):
    twice.record("long", lambda: train(11), **options)
    twice.record("short", lambda: train(10), **options)
    assert compare(twice, "long", "short").exit_code == compare(twice, "short", "long").exit_code == 2


def test_a_log_without_any_step_is_no_pass(twice):
    with pytest.raises(samerun.CheckFailed, match="none of the steps"):
        twice.record("empty", lambda: train(2), every=3)


@long
def test_the_next_command_finds_the_tensor(shell):
    shell.passes("record --generate-log ref --light --every 3", *COMMAND)
    report = shell.run("record --compare-log ref", *COMMAND, "fault")
    words = report["next"].split(" -- ")[0].removeprefix("samerun ")
    assert (report["first"]["step"], words) == (
        6,
        "record --generate-log full.jsonl --steps 4..6 --num-steps 6",
    )
    shell.passes(words, *COMMAND)
    found = shell.run("record --compare-log full.jsonl", *COMMAND, "fault")
    assert where(found) == ("diverged", 4, "forward", "blocks.0.halve")

"""The explicit interface: `record`, `calibrate`, `add` and `compare`."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from . import _native
from ._report import CheckFailed, Report, parse
from .support import failures

if TYPE_CHECKING:
    from .step.tracker import Tracker

Path = str | os.PathLike[str]
StepOn = Literal["optimizer", "backward", "forward"]
Width = Literal["float64", "float32"]


@dataclass
class Recording:
    """What `record` yields. Its `report` is there once the block has ended."""

    report: Report | None = None


class _Stop(BaseException):
    """Leaves the block early. A training loop's `except Exception` must not catch it."""


def _raise_stop() -> None:
    raise _Stop


def _give_up(reason: str) -> None:
    _warn(f"{reason}. The block goes on unrecorded, and gets no verdict.")


def _warn(text: str) -> None:
    """A Python warning could be set to raise, and a call that works today must keep working."""
    print(f"samerun: warning: {text}", file=sys.stderr)


def _is_clean_exit(error: BaseException) -> bool:
    """absl ends a program with `sys.exit(0)`. click and typer raise an exception that they turn into one."""
    if isinstance(error, SystemExit):
        return error.code in (0, None)
    return type(error).__name__ == "Exit" and getattr(error, "exit_code", None) == 0


def _comparing(
    allow_rounding: bool, steps: str | None, ignore: Sequence[str], keep_going: bool, **more: object
) -> str:
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    return json.dumps(
        {
            "allow_rounding": allow_rounding,
            "steps": steps,
            "ignore": patterns,
            "keep_going": keep_going,
            **more,
        }
    )


@contextmanager
def record(
    generate_log: Path | None = None,
    *,
    compare_log: Path | None = None,
    force: bool = False,
    check_frequency: int | None = None,
    groups: Sequence[str] = (),
    health: bool = False,
    allow_rounding: bool = False,
    steps: str | None = None,
    ignore: Sequence[str] = (),
    keep_going: bool = False,
    allow_drift: bool = False,
    step_on: StepOn | None = None,
    rename: Mapping[str, str] | None = None,
    guard: bool = False,
    audit_every: int | None = None,
    light: bool = False,
    every: int | None = None,
    window: tuple[int, int] | None = None,
    widen: bool | Width = False,
    fixed_dropout: bool = False,
    by_token: bool = False,
    check_sampler: bool = False,
    max_lag: int = 0,
) -> Iterator[Recording]:
    """Records the training inside the block. The arguments are the flags of `samerun record`.

    Raises `CheckFailed` unless the result is a pass, even if the block ends with `sys.exit(0)`.
    A divergence ends the block at its step. A failure of samerun lets it run to its end.
    `window` holds the first and the last step to record. `widen=True` stands for "float64".
    """
    if generate_log is None and compare_log is None and not (guard or check_sampler):
        raise ValueError("give generate_log, compare_log or both, or guard=True or check_sampler=True")
    if max_lag < 0 or (max_lag and not check_sampler) or (check_sampler and compare_log is not None):
        raise ValueError("check_sampler takes no compare_log, and max_lag needs it and must be at least 0")
    if audit_every is not None and (audit_every < 0 or not guard):
        raise ValueError("audit_every needs guard=True, and must be at least 0")
    if (every is not None and every < 1) or (window is not None and not 0 <= window[0] <= window[1]):
        raise ValueError("every must be at least 1, and a window must be like (100, 120)")
    if widen not in (False, True, *get_args(Width)):
        raise ValueError(f"widen must be True, 'float64' or 'float32', not {widen!r}")
    renames = list((rename or {}).items())
    options = _comparing(allow_rounding, steps, ignore, keep_going, allow_drift=allow_drift, rename=renames)
    if compare_log is None and (
        allow_rounding or allow_drift or steps or (ignore and not check_sampler) or (keep_going and not guard)
    ):
        _warn("allow_rounding, allow_drift, steps, ignore and keep_going have no effect without compare_log")
    if compare_log is None and rename:
        _warn("rename has no effect without compare_log")
    if generate_log is None and (force or check_frequency):
        _warn("force and check_frequency have no effect without generate_log")
    sink, from_reference = _native.Sink.local(
        generate_log, force, compare_log, options, guard=guard, checks_sampler=check_sampler
    )
    config = _config(from_reference, check_frequency, groups, health, step_on)
    if guard:
        config["guard"] = {"audit_every": _native.AUDIT_EVERY if audit_every is None else audit_every}
    if check_sampler:
        config["check_sampler"] = {"max_lag": max_lag, "ignore": json.loads(options)["ignore"]}
    first, last = window or (None, None)
    asked = {"light": light or None, "every": every, "first": first, "last": last}
    if sampling := config.get("sampling", {}) | {
        key: value for key, value in asked.items() if value is not None
    }:
        config["sampling"] = sampling
    if compare_log is not None and config.get("step_on") != json.loads(from_reference).get("step_on"):
        raise ValueError(
            "the reference counts its steps otherwise; leave out step_on, or make a new reference"
        )
    widening = {"widen": "float64" if widen is True else widen or None, "fixed_dropout": fixed_dropout}
    settled, notice = sink.settle(json.dumps(config), json.dumps(widening), by_token)
    if notice is not None:
        print(f"samerun: {notice}", file=sys.stderr)
    with _recording(sink, json.loads(settled)) as recording:
        yield recording


def calibrate(
    train: Callable[[], object],
    generate_log: Path,
    *,
    force: bool = False,
    check_frequency: int | None = None,
    groups: Sequence[str] = (),
    health: bool = False,
    step_on: StepOn | None = None,
) -> Report | None:
    """Makes a reference that knows its own rounding noise, as `samerun record --calibrate` does.

    `train` is called four times, and last for the real run. It must seed itself and build its model anew.
    """
    options = _comparing(False, None, (), False)
    _, defaults = _native.Sink.local(generate_log, force, None, options)
    config = _config(defaults, check_frequency, groups, health, step_on)

    def run_twin(log: Path, twin_json: str) -> None:
        twin = json.loads(twin_json)
        sink, _ = _native.Sink.local(log, False, None, options)
        with _recording(sink, config | {"num_steps": None if twin else 1, "health": False}, twin):
            train()

    twins = _native.Twins(run_twin, lambda text: print(f"samerun: {text}", file=sys.stderr))
    with _recording(_native.Sink.local(generate_log, force, None, options, twins)[0], config) as recording:
        train()
    return recording.report


def _config(
    defaults: str, check_frequency: int | None, groups: Sequence[str], health: bool, step_on: StepOn | None
) -> dict[str, Any]:
    if check_frequency is not None and check_frequency < 1:
        raise ValueError(f"check_frequency must be at least 1, not {check_frequency}")
    if step_on not in (None, *get_args(StepOn)):
        raise ValueError(f"step_on must be 'optimizer', 'backward' or 'forward', not {step_on!r}")
    config: dict[str, Any] = json.loads(defaults)
    if step_on == "optimizer":
        config.pop("step_on", None)
    elif step_on is not None:
        config["step_on"] = step_on
    config |= {"num_steps": None, "first_step": None, "determinism": None, "health": health}
    config["check_frequency"] = check_frequency or config["check_frequency"]
    config["groups"] = list(groups) or config["groups"]
    return config


@contextmanager
def _recording(
    sink: _native.Sink, config: dict[str, Any], twin: dict[str, Any] | None = None
) -> Iterator[Recording]:
    from .hooks import installation
    from .probes.twin import Twin
    from .step.tracker import Tracker

    tracker, recording = Tracker(sink, config, _raise_stop, _give_up), Recording()
    perturber = Twin(twin, shares_process=True) if twin else None
    if tracker.first is not None:
        tracker.first.twin = perturber
    failure, clean_exit, pid = None, None, os.getpid()
    try:
        with installation.tracking(tracker), _widened(tracker):
            try:
                yield recording
            except BaseException as error:
                if os.getpid() != pid:
                    raise
                if not _is_clean_exit(error):
                    # The steps before the exception belong in the log, and its own message matters more.
                    with suppress(_Stop):
                        tracker.drain()
                    raise
                clean_exit = error
            if os.getpid() == pid:
                tracker.flush()
    except _Stop:
        pass
    except BaseException as error:
        failure = f"the block raised {failures.quote(error)}{_blame(error, config)}"
        raise
    finally:
        if perturber is not None:
            perturber.restore()
        if os.getpid() == pid:
            rendered = sink.finish(tracker.failure or failure, left_early=clean_exit is not None)
            recording.report = parse(rendered) if rendered else None
        else:
            # A forked child leaves the block too, and the log is its parent's.
            sink.disown()
    if recording.report is not None and not recording.report.passed:
        raise CheckFailed(recording.report)
    if recording.report is not None and recording.report.data["run"]["replaced"]:
        print(f"samerun: {recording.report}", file=sys.stderr)
    if clean_exit is not None:
        raise clean_exit


def _blame(error: BaseException, config: dict[str, Any]) -> str:
    from .widen import blame

    return blame(error, config)


def _widened(tracker: "Tracker") -> AbstractContextManager[object]:
    if "widen" not in tracker.config:
        return nullcontext()
    from .widen import Widening

    widening = Widening(tracker.config, tracker.gaps.note, is_temporary=True)
    tracker.reader.tell(widening.before_reading)
    return widening


def add(name: str, value: object) -> None:
    """Adds a tensor, an array or a number of your own to the step in progress, or a dict or list of them.

    After `optimizer.step()`, that is the next step, which at the end holds nothing else.
    Outside a recording, and inside a module that runs without gradients, this does nothing.
    """
    hooks = sys.modules.get(f"{__package__}.hooks.installation")
    if hooks is not None:
        hooks.add(name, value)


def compare(
    reference: Path,
    run: Path,
    *,
    allow_rounding: bool = False,
    steps: str | None = None,
    ignore: Sequence[str] = (),
    keep_going: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    metrics: Mapping[str, str] | None = None,
    allow_drift: bool = False,
    rename: Mapping[str, str] | None = None,
    step_from: str | None = None,
) -> Report:
    """Compares two logs, as `samerun compare` does. `metrics` maps the reference's names to the run's."""
    pairs = list((metrics or {}).items())
    options = _comparing(
        allow_rounding,
        steps,
        ignore,
        keep_going,
        rtol=rtol,
        atol=atol,
        metrics=pairs,
        allow_drift=allow_drift,
        rename=list((rename or {}).items()),
        step_from=step_from,
    )
    return parse(_native.compare(reference, run, options))

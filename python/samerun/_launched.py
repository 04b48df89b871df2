"""Records a process that runs under `samerun record`."""

import atexit
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any, NoReturn

from . import _native, widen
from .hooks import installation
from .probes.twin import Twin
from .recording import environment
from .step import ongoing
from .step.tracker import Tracker
from .support import failures, flags
from .widen import Widening

_POOL_WORKER = ("multiprocessing.pool", "worker")
_attached: "_Process | None" = None


def attach(invitation_json: str) -> None:
    """Called by the launcher's `sitecustomize.py`, right after torch has loaded."""
    global _attached
    process = _attached = _start(invitation_json)
    # A forked child has steps of its own or none, and must not speak on its parent's connection.
    os.register_at_fork(after_in_child=process.begin_in_child)
    atexit.register(process.end)
    process.watch_quick_exit()
    process.watch_threads()
    process.watch_pool_tasks()


def run_as_worker(train: Callable[[], object], invitation_json: str) -> object:
    """Records one function of a process that lives on, as a worker of Ray does. To stop it is no error."""
    # On a cluster that the command has started, it is attached already.
    process = _attached or _start(invitation_json)
    # The worker's variables count the ranks of its node, while its launcher has those of all.
    environment.LOCAL_COUNTS.clear()
    try:
        result = train()
        process.tracker.flush()
    except BaseException as error:
        if process.was_stopped:
            return None
        process.sink.finish(f"the script raised {failures.quote(error)}")
        raise
    finally:
        ongoing.tracker = None
    process.sink.finish(None)
    return result


def _start(invitation_json: str) -> "_Process":
    invitation = json.loads(invitation_json)
    if invitation["version"] != _native.VERSION:
        raise _native.Error(
            f"its samerun package is {_native.VERSION} and the command is {invitation['version']}; "
            "install the same version of both"
        )
    if strict := invitation["config"]["determinism"]:
        flags.start_strict(**strict)
    process = _Process(invitation_json)
    installation.install(invitation["config"])
    return process


class _Process:
    def __init__(self, invitation_json: str) -> None:
        self.invitation_json, self.invitation = invitation_json, json.loads(invitation_json)
        self.exit_at_once = os._exit
        self.widening: Widening | None = None
        if "widen" in (config := self.invitation["config"]):
            # A forked child stays widened, and has a tracker of its own.
            self.widening = Widening(config, lambda gap: self.tracker.gaps.note(gap), is_temporary=False)
        self.begin()

    def begin_in_child(self) -> None:
        self.sink.disown()
        self.begin()

    def begin(self) -> None:
        self.sink = _native.Sink.launched(self.invitation_json)
        self.tracker = ongoing.tracker = Tracker(
            self.sink, self.invitation["config"], self.stop, self.give_up, Path(self.invitation["folder"])
        )
        if self.invitation["shares_verdict"]:
            self.tracker.delivery.relay_folder = Path(self.invitation["folder"])
        if self.widening is not None:
            self.tracker.reader.tell(self.widening.before_reading)
        self.was_stopped = False
        self.failure: tuple[int, str] | None = None
        probing = self.invitation["probing"]
        if probing["splits"] or probing["trace"]:
            self.tracker.probe(probing)
        if probing["twin"] and self.tracker.first is not None:
            self.tracker.first.twin = Twin(probing["twin"])

    def watch_quick_exit(self) -> None:
        """`os._exit` runs no `atexit`, and it is how the children of `multiprocessing` leave."""

        @functools.wraps(self.exit_at_once)
        def finish_and_exit(status: int) -> NoReturn:
            try:
                # A watchdog that ends a hung job must not be made to wait for its GPU.
                if status == 0:
                    self.tracker.flush()
                if status == 0 and (failure := self.unseen_failure()):
                    self.sink.finish(failure)
                else:
                    self.sink.finish_with_status(status)
                if status == 0:
                    self.await_other_nodes()
            finally:
                self.exit_at_once(status)

        os._exit = finish_and_exit

    def watch_threads(self) -> None:
        """An exception that ends a thread does not show in the exit code."""
        report = threading.excepthook

        @functools.wraps(report)
        def note_and_report(raised: threading.ExceptHookArgs) -> None:
            if ongoing.thread.steps > 0 and raised.exc_type is not SystemExit:
                self.note_failure(f"the training thread raised {failures.quote(raised.exc_value)}")
            report(raised)

        threading.excepthook = note_and_report

    def watch_pool_tasks(self) -> None:
        """A `multiprocessing.Pool` kills its workers once it has their results, which is how they finish."""
        put = SimpleQueue.put

        @functools.wraps(put)
        def rest_and_put(queue: SimpleQueue[Any], obj: Any) -> None:
            caller = sys._getframe(1)
            is_result = (caller.f_globals.get("__name__"), caller.f_code.co_name) == _POOL_WORKER
            if is_result and ongoing.thread.steps > 0:
                match obj:
                    case (_, _, (True, _)):
                        with suppress(SystemExit):
                            self.tracker.flush()
                        self.sink.rest()
                    case _:
                        self.note_failure("the pool's task that trained raised an exception")
            put(queue, obj)

        SimpleQueue.put = rest_and_put  # type: ignore[assignment]

    def note_failure(self, reason: str) -> None:
        self.failure = self.tracker.delivery.count, reason

    def unseen_failure(self) -> str | None:
        """A failure that the exit code does not show, unless the training went on after it."""
        if self.failure is not None and self.tracker.delivery.count <= self.failure[0] + 1:
            return self.failure[1]
        return None

    def stop(self) -> None:
        if self.was_stopped:
            # The script caught the exit and trained on.
            sys.stdout.flush()
            self.exit_at_once(0)
        self.was_stopped = True
        self.sink.finish(None)
        self.await_other_nodes()
        raise SystemExit(0)

    def await_other_nodes(self) -> None:
        if (relay := self.tracker.delivery.relay) is not None:
            relay.wait()

    def give_up(self, reason: str) -> None:
        if ongoing.tracker is self.tracker:
            ongoing.tracker = None
        self.sink.give_up(reason)

    def end(self) -> None:
        with suppress(SystemExit):
            self.tracker.flush()
        self.tracker.untrained.roots.clear()
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if uncaught is not None:
            blame = widen.blame(uncaught, self.invitation["config"])
            reason = f"the script raised {failures.quote(uncaught)}{blame}"
            if blame:
                with (
                    suppress(OSError),
                    open(Path(self.invitation["folder"], "raised"), "x", encoding="utf-8") as mark,
                ):
                    mark.write(reason)
            self.sink.finish(reason)
        elif failure := self.unseen_failure():
            self.sink.finish(failure)
        elif (relay := self.tracker.delivery.relay) is not None and relay.is_in_use():
            # The store is gone by the time that the exit status is known.
            self.sink.finish(None)
        else:
            self.sink.finish_at_exit()
        self.await_other_nodes()

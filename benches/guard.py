"""How well `--guard` works: guard.py [faults|healthy|memory]"""

from __future__ import annotations

import gc
import importlib
import itertools
import json
import random
import re
import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import samerun
import torch
from samerun.guard.audit import Audit
from samerun.guard.reruns import _copy, kind_of

SCRIPT = Path(__file__).resolve().parents[1] / "python/tests/scripts/guarded.py"
sys.path.insert(0, str(SCRIPT.parent))
workload = importlib.import_module("guarded")
SAMERUN = [sys.executable, "-m", "samerun", "--format", "json", "record"]
# The other calls of the faulty operator in a checkpointed step are backward's, which runs only once.
RECOMPUTED_CALLS = (0, 1, 2, 4)
TINY = """
import os, sys, torch
def resident(process):
    return int(open(f"/proc/{process}/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
model, data = torch.nn.Linear(2, 1, bias=False), torch.ones(1, 2)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(1, 1_000_001):
    model.weight.grad = None
    model(data).sin().sum().backward()
    optimizer.step()
    if step % 100_000 == 0:
        job, launcher = resident("self"), resident(os.getppid())
        print(f"step {step}: job {job:.1f} MB, samerun {launcher:.1f} MB", file=sys.stderr)
"""


class Faulty(torch.utils._python_dispatch.TorchDispatchMode):
    """Stands below the audit, where the hardware would, and spoils the result of one operator."""

    def __init__(self, fault: Any) -> None:
        super().__init__()
        self._fault = fault

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        own = result[0] if isinstance(result, tuple) else result
        if (
            kind_of(operator).computes
            and isinstance(own, torch.Tensor)
            and own.is_floating_point()
            and own.numel()
            and not (operator is torch.ops.aten.clone.default and is_the_audits_copy())
        ):
            self._fault.strike(own)
        return result


def is_the_audits_copy() -> bool:
    """Training never reads such a copy, so a fault in it is none of the job's."""
    return any(frame.f_code is _copy.__code__ for frame, _ in traceback.walk_stack(None))


def guarded(run: Callable[[], object], audit_every: int) -> dict[str, Any]:
    with suppress(samerun.CheckFailed), samerun.record(guard=True, audit_every=audit_every) as recording:
        run()
    assert recording.report is not None
    return recording.report.data


def replace_in_audit(**methods: Callable[[Audit], None]) -> None:
    for name, method in methods.items():
        setattr(Audit, name, method)


def faults() -> None:
    """Half strike any operator of an audited step, and half one computation inside a checkpointed block."""
    chance, found = random.Random(0), Counter[tuple[str, bool]]()
    start, stop = Audit.start, Audit.stop
    # Each recording looks through all objects for models, and would otherwise spend its time on torch's own.
    workload.train(1, "checkpoint")
    gc.freeze()
    for seed in range(1000):
        way = ("audited", "checkpoint", "audited", "reentrant")[seed % 4]
        bits = [[0], [chance.randrange(15)], chance.sample(range(15), chance.randint(2, 6))][seed % 3]
        step, call = 2, chance.randrange(200) if way == "audited" else chance.choice(RECOMPUTED_CALLS)
        fault = workload.Fault(step, call, chance.randrange(1 << 20), sum(1 << bit for bit in bits))
        below = Faulty(fault)

        def start_above(audit: Audit, below: Faulty = below) -> None:
            if torch._C._len_torch_dispatch_stack() == 0:
                below.__enter__()
                audit.__enter__()

        def stop_both(audit: Audit, below: Faulty = below) -> None:
            stop(audit)
            if torch._C._len_torch_dispatch_stack():
                below.__exit__(None, None, None)

        replace_in_audit(start=start_above, stop=stop_both)
        options = [way, *chance.choice([[], ["autocast"]])]
        report = guarded(
            lambda: workload.train(step, *options, planted=fault, seed=seed),  # noqa: B023
            step if way == "audited" else 0,
        )
        assert fault.calls > call
        found[way, report["verdict"] == "faulty" and report["first"]["step"] == step] += 1
    replace_in_audit(start=start, stop=stop)
    gc.unfreeze()
    for way in ("audited", "checkpoint", "reentrant"):
        print(f"{way}: {found[way, True]} of {found[way, True] + found[way, False]} faults at their step")


def healthy() -> None:
    """Every 25th step is audited, ten times as often as by default."""
    for checkpointing, precision in itertools.product(("", "checkpoint", "reentrant"), ("", "autocast")):
        hashes: list[str] = []

        def run(options: tuple[str, str] = (checkpointing, precision), hashes: list[str] = hashes) -> None:
            hashes.append(workload.train(1500, *options))

        verdict = guarded(run, 25)["verdict"]
        run()
        way = f"{checkpointing or 'plain'} {precision}"
        print(f"1500 steps, {way}: {verdict}, same bits: {hashes[0] == hashes[1]}")
    ranks = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    job = [*ranks, str(SCRIPT), "1000", "ddp", "checkpoint", "autocast"]
    plain, watched = (
        subprocess.run(words, capture_output=True, text=True)
        for words in (job, [*SAMERUN, "--guard", "--audit-every", "25", "--", *job])
    )
    old, new = (sorted(re.findall(r"weights (\w{64})", each.stderr)) for each in (plain, watched))
    print(
        f"1000 steps, DDP: {json.loads(watched.stdout)['verdict']}, same bits: {len(old) == 2 and old == new}"
    )


def memory() -> None:
    done = subprocess.run([*SAMERUN, "--guard", "--", sys.executable, "-c", TINY], stdout=subprocess.PIPE)
    print(json.loads(done.stdout)["verdict"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ["faults", "healthy", "memory"]:
        {"faults": faults, "healthy": healthy, "memory": memory}[part]()

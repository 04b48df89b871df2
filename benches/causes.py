"""Whether reports name the true cause: causes.py [PART OF A CASE'S NAME ...]

Each case goes through `record`, and then through `bisect` if it has failed.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

SCRIPTS = Path(__file__).resolve().parents[1] / "python/tests/scripts"
PLAIN, TRAINER = "changed.py", "changed_trainer.py"


class Case(NamedTuple):
    script: str
    change: str
    cause: str | None
    """`None` for a harmless change. With `unknown`, only the right line counts as the right cause."""
    lines: tuple[str, ...] = ()
    """Parts of the lines or modules that may be blamed, beside lines that end with the change's name."""
    also_true: str | None = None
    """A cause that is true as well, but is not the root."""
    against: str = "none"


CLIPPING = ("clip_grad_norm_", "clip_grads_with_norm_")
BUGS = [
    *(Case(PLAIN, f"resume-{lost}", "restore") for lost in ("bfloat16", "zeroed", "no-optimizer", "data")),
    *(Case(PLAIN, f"resume-no-{lost}", "restore") for lost in ("scheduler", "generator")),
    Case(PLAIN, "clipping", "gradient-scale"),
    Case(PLAIN, "loss-sum", "gradient-scale"),
    Case(PLAIN, "evaluation", "rng"),
    Case(PLAIN, "shuffled-sample", "rng", also_true="data", against="shuffled"),
    Case(PLAIN, "seed", "init", ("nn.Embedding(", "nn.Linear(")),
    Case(PLAIN, "order", "data"),
    Case(PLAIN, "weight-decay", "hyperparameter"),
    Case(PLAIN, "schedule", "hyperparameter"),
    Case(PLAIN, "bit-flip", "corruption"),
    Case(PLAIN, "embedding-scale", "unknown"),
    Case(PLAIN, "activation", "unknown"),
    Case(PLAIN, "dropout-rate", "unknown", ("layers.2",)),
    Case(PLAIN, "padding-counts", "unknown"),
    Case(PLAIN, "split-dropout", "rng", ("layers.2",)),
    Case(PLAIN, "split-mean", "loss-weighting"),
    Case(PLAIN, "split-pooling", "unknown", ("mix",)),
    *(Case(TRAINER, f"resume-{lost}", "restore") for lost in ("bfloat16", "zeroed", "no-optimizer")),
    Case(TRAINER, "clipping", "gradient-scale", CLIPPING),
    Case(TRAINER, "evaluation", "rng", ("evaluation_loop",)),
    Case(TRAINER, "warm-up", "hyperparameter"),
    Case(TRAINER, "split-dropout", "rng", ("transformer.drop",)),
]
# These were written after the code, which was not tuned on them.
HELD_OUT = [
    *(Case(PLAIN, f"resume-{lost}", "restore") for lost in ("fresh-bias", "step-count")),
    Case(PLAIN, "vocabulary", "data"),
    Case(PLAIN, "temperature", "unknown"),
    Case(PLAIN, "averaged-twice", "gradient-scale"),
    Case(PLAIN, "preview", "rng"),
    Case(PLAIN, "left-in-eval", "unknown", ("layers.2",)),
    Case(TRAINER, "resume-no-generator", "restore"),
    Case(TRAINER, "data-seed", "data"),
    Case(TRAINER, "beta", "hyperparameter"),
]
HARMLESS = [
    *(Case(PLAIN, name, None) for name in ("resume", "logging", "own-generator", "forked-evaluation")),
    *(Case(PLAIN, name, None) for name in ("checkpointing", "foreach", "split")),
    *(Case(TRAINER, name, None) for name in ("resume", "logging", "checkpointing")),
]


def samerun(folder: Path, *words: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "samerun", "--format", "json", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def job(script: str, *arguments: str) -> list[str]:
    return [sys.executable, str(SCRIPTS / script), *arguments]


def reports(case: Case, folder: Path) -> list[dict[str, Any]]:
    bisect, changed = ["bisect", "--logs", "logs"], job(case.script, case.change)
    if case.change.startswith("split"):
        return [samerun(folder, *bisect, "--microbatch-sizes", "4,2", "--", *changed, "{}")]
    flags = ["--allow", "rounding"] if case.cause is None else []
    flags += ["--steps", "5.."] if case.change.startswith("resume") else []
    recorded = samerun(folder, "record", "--compare-log", f"{case.against}.jsonl", *flags, "--", *changed)
    if case.cause is None or recorded["passed"]:
        return [recorded]
    # A copy, since the reference writes the checkpoint that other cases read.
    against = shlex.join(job(case.script, case.against.replace("none", "unchanged")))
    return [recorded, samerun(folder, *bisect, "--against", against, "--", *changed)]


def score(case: Case, found: list[dict[str, Any]]) -> str:
    if case.cause is None:
        return "right" if found[0]["passed"] else "FALSE"
    if any(report["cause"] is None or report["passed"] for report in found):
        return "FALSE"
    kinds, search = {report["cause"]["kind"] for report in found}, found[-1]["bisect"]
    blamed = search["operator"] or search["draw"] or search["layer"]
    is_blamed_rightly = any(part in json.dumps(blamed) for part in (f"# {case.change}", *case.lines))
    if kinds - {case.cause, case.also_true, "unknown"} or (blamed and not is_blamed_rightly):
        return "FALSE"
    has_cause = case.cause in kinds - {"unknown"} or is_blamed_rightly
    return "right" if has_cause else "unknown"


def run(case: Case, root: Path) -> str:
    found = reports(case, root / case.script)
    result, last = score(case, found), found[-1]
    print(f"{result:8}{case.script:20}{case.change:22}{(last['cause'] or {}).get('kind')}", flush=True)
    if result != "right":
        print(json.dumps([[each[key] for key in ("first", "cause", "error", "bisect")] for each in found]))
    return result


def main() -> int:
    groups = {"Bugs": BUGS, "Held-out bugs": HELD_OUT, "Harmless changes": HARMLESS}
    for title, cases in groups.items():
        parts = sys.argv[1:] or [""]
        groups[title] = [
            case for case in cases if any(part in f"{title} {case.script} {case.change}" for part in parts)
        ]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        root, has_false = Path(name), False
        for script, against in {
            (case.script, own)
            for cases in groups.values()
            for case in cases
            for own in (case.against, "none")
        }:
            (root / script).mkdir(exist_ok=True)
            samerun(
                root / script, "record", "--generate-log", f"{against}.jsonl", "--", *job(script, against)
            )
        for title, cases in groups.items():
            results = list(pool.map(lambda case: run(case, root), cases))
            counts = ", ".join(
                f"{results.count(each)} {each.lower()}" for each in ("right", "unknown", "FALSE")
            )
            print(f"{title}: {counts}, of {len(results)}")
            has_false |= "FALSE" in results
    return int(has_false)


if __name__ == "__main__":
    sys.exit(main())

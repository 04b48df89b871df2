"""The figures of docs/tokens.md: tokens.py [healthy|causes|cost|growth]..."""

import copy
import functools
import importlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import samerun
import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "python/tests/scripts"))
arranged: Any = importlib.import_module("arranged")

DISTILGPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "widened": torch.bfloat16}
TRAINING = ("left", "packed", "halves", "single")
INFERENCE = (*TRAINING, "chunks", "generate")
SEED = 800
Work = Callable[[], object]


@functools.cache
def loaded(name: str) -> Any:
    if "/" not in name:
        return arranged.tiny(name, num_hidden_layers=4, **({"head_dim": 8} if name == "qwen3" else {}))
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def fresh(name: str, precision: str) -> Any:
    return copy.deepcopy(loaded(name)).to(PRECISIONS[precision])


def reports(
    old: Work, runs: dict[str, Work], precision: str, **options: Any
) -> Iterator[tuple[str, samerun.Report]]:
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):
        for name, work in {"reference": old, **runs}.items():
            torch.manual_seed(0)
            with samerun.record(Path(folder, name), by_token=True, widen=precision == "widened", **options):
                work()
            if name != "reference":
                yield (
                    name,
                    samerun.compare(Path(folder, "reference"), Path(folder, name), allow_rounding=True),
                )


def healthy() -> None:
    for precision in PRECISIONS:
        verdicts: Counter[str | None] = Counter()
        for seed, name in enumerate(("llama", "gpt2", "qwen3", DISTILGPT2, SMOLLM), start=SEED):
            texts = arranged.documents(seed, vocabulary=loaded(name).config.vocab_size)

            def run(
                way: str,
                trains: bool,
                name: str = name,
                seed: int = seed,
                texts: Any = texts,
                precision: str = precision,
            ) -> None:
                model = fresh(name, precision)
                arranged.train(model, way, 1 if "/" in name else 3, seed) if trains else arranged.infer(
                    model, way, texts
                )

            for trains, ways in ((True, TRAINING), (False, INFERENCE)):
                runs: dict[str, Work] = {way: functools.partial(run, way, trains) for way in ways}
                old = functools.partial(run, "right", trains)
                for way, report in reports(
                    old, runs, precision, step_on="optimizer" if trains else "forward"
                ):
                    verdicts[report.verdict] += 1
                    if not report.passed:
                        print(
                            f"{name}, {way}, {'training' if trains else 'inference'}:",
                            *report.text.split("\n")[:2],
                            flush=True,
                        )
        print(f"{precision}: {dict(verdicts)}", flush=True)


def causes() -> None:
    texts = arranged.documents(SEED, vocabulary=50_000)
    for precision in ("widened", "bfloat16"):

        def run(
            way: str, spoil: Callable[[Any], object] = lambda _: None, precision: str = precision, **more: Any
        ) -> None:
            spoil(model := fresh(DISTILGPT2, precision))
            arranged.infer(model, way, texts, **more)

        runs: dict[str, Work] = {
            "stale weight": lambda: run(
                "generate", lambda own: own.transformer.h[3].mlp.c_fc.weight.data[0].add_(0.01)
            ),
            "positions count padding": lambda: run("counting"),
            "attention leaks": lambda: run("leaking"),
            "stale cache": lambda: run(
                "chunks", spoil_cache=lambda cache: cache.layers[2].values[:, :, -1].zero_()
            ),
            "dropout left on": lambda: run("generate", lambda own: own.transformer.h[1].mlp.dropout.train()),
        }
        for name, report in reports(lambda: run("right"), runs, precision, step_on="forward"):
            print(f"{precision}, {name}:", *report.text.split("\n")[:2], flush=True)

        def experts(way: str, top_k: int, precision: str = precision) -> None:
            model = arranged.tiny("mixtral", num_local_experts=4, experts_implementation="eager").to(
                PRECISIONS[precision]
            )
            model.model.layers[1].mlp.gate.top_k = top_k
            arranged.infer(model, way, arranged.documents(SEED))

        for _, report in reports(
            lambda: experts("right", 2),
            {"routes": lambda: experts("generate", 1)},
            precision,
            step_on="forward",
        ):
            print(f"{precision}, other routes:", *report.text.split("\n")[:2], flush=True)
    for precision in ("float32", "widened"):

        def with_head(way: str, is_narrow: bool) -> None:
            model = fresh(DISTILGPT2, "float32")
            model.lm_head.register_forward_hook(
                lambda *given: given[2].bfloat16().float() if is_narrow else None
            )
            arranged.infer(model, way, texts)

        narrow: dict[str, Work] = {"head": lambda: with_head("generate", True)}
        for _, report in reports(lambda: with_head("right", False), narrow, precision, step_on="forward"):
            print(f"{precision}, 16-bit head:", *report.text.split("\n")[:2], flush=True)


def cost() -> None:
    script = [sys.executable, str(Path(__file__).with_name("widen_worker.py"))]
    with tempfile.TemporaryDirectory() as folder:
        seconds, sizes = [], []
        for flags in ([], ["--by-token"]):
            log, result = Path(folder, f"log{len(flags)}"), Path(folder, "result")
            recording = [sys.executable, "-m", "samerun", "record", *flags, f"--generate-log={log}", "--"]
            subprocess.run([*recording, *script, str(result)], check=True, capture_output=True)
            seconds.append(statistics.median(json.loads(result.read_text())["seconds"]))
            sizes.append(
                max(len(line) for line in log.read_bytes().splitlines() if line.startswith(b'{"type":"step"'))
            )
    print(f"distilgpt2: {seconds[1] / seconds[0]:.2f}x a step, {(sizes[1] - sizes[0]) / 1000:.0f} KB more")


def growth() -> None:
    """Records and compares, with ten times the tokens in a batch and with ten times the decoding steps."""
    model = arranged.tiny(vocab_size=5000)

    @torch.no_grad()
    def run(ids: torch.Tensor, decodes: bool) -> None:
        for part in ids.split(8) if decodes else [ids]:
            cache = None
            for piece in part.split(1, 1) if decodes else [part]:
                cache = model(piece, cache=cache).past_key_values

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    # A process's peak never falls, so the smaller case comes first.
    for name, rows, decodes in (("decoding steps", 16, True), ("tokens", 64, False)):
        seconds = []
        for factor in (1, 10):
            run(ids := torch.randint(1, 5000, (rows * factor, 32)), False)
            unrecorded, started = peak(), time.perf_counter()
            runs: dict[str, Work] = {"run": functools.partial(run, ids.flip(0), decodes)}
            compared = reports(functools.partial(run, ids, False), runs, "float32", step_on="forward")
            assert all(report.passed for _, report in compared)
            seconds.append(time.perf_counter() - started)
        time_ratio, memory_ratio = seconds[1] / seconds[0], peak() / unrecorded
        print(f"10x the {name}: time {time_ratio:.1f}x, in {memory_ratio:.2f}x the model's own peak memory")


if __name__ == "__main__":
    parts = {"healthy": healthy, "causes": causes, "cost": cost, "growth": growth}
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for part in sys.argv[1:] or parts:
        parts[part]()

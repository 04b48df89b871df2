"""--by-token, on small models of transformers."""

import pytest
import samerun
import torch
import transformers
from conftest import long, torchrun, where
from scripts.arranged import documents, infer, padded, tiny, train
from torch import nn

TEXTS = documents(5)


def compare(twice, old, new, allow=True, **options):
    for name, run in (("reference", old), ("run", new)):
        twice.record(name, run, by_token=True, **options)
    return samerun.compare(twice.folder / "reference", twice.folder / "run", allow_rounding=allow)


def inferences(twice, old, new, **options):
    return compare(twice, old, new, step_on="forward", **options)


@pytest.mark.parametrize("way", ["left", "packed", "halves"])
def test_another_arrangement_trains_the_same(twice, way):
    report = compare(
        twice, lambda: train(tiny(), "right"), lambda: train(tiny(), way), allow=False, widen=True
    )
    assert report.verdict == "equivalent", report
    assert report.data["tokens"]["paired"] == report.data["tokens"]["total"] > 100


def test_the_same_arrangement_keeps_its_bits_and_recording_changes_none(twice):
    assert compare(twice, *[lambda: train(tiny(), "left")] * 2).verdict == "identical"
    twice.record("plain", lambda: train(tiny(), "left"))
    assert samerun.compare(twice.folder / "plain", twice.folder / "run").verdict == "identical"


@pytest.mark.parametrize("autocast", [False, True])
def test_packing_passes_as_rounding_and_a_leak_is_named(twice, autocast):
    old, packed, leaking = (
        lambda way=way: train(tiny(), way, autocast=autocast) for way in ("right", "packed", "leaking")
    )
    assert compare(twice, old, packed).passed
    assert not samerun.compare(twice.folder / "reference", twice.folder / "run").passed
    report = compare(twice, old, leaking)
    assert where(report) == ("diverged", 1, "forward", "model.layers.0.self_attn.o_proj")
    assert "only after a document's border" in str(report)
    assert report.data["first"]["token"]["position"] == 0


@pytest.mark.parametrize(
    "edit",
    [
        lambda texts: [texts[0][:-1], *texts[1:]],
        lambda texts: [[*texts[0][:-1], 1], *texts[1:]],
        lambda texts: [[*texts[0], 1], *texts[1:]],
    ],
)
def test_one_other_token_is_other_data(twice, edit):
    report = compare(
        twice,
        lambda: train(tiny(), "right", autocast=True),
        lambda: train(tiny(), "packed", autocast=True, edit=edit),
    )
    assert (*where(report)[:3], report.data["cause"]["kind"]) == ("diverged", 1, "data", "data")


def test_a_later_fault_is_found_by_the_gradients_and_named_by_the_rows(twice):
    def spoilt():
        model, calls = tiny(), iter([1.0, 1.0, 1.5])
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *given: given[2] * next(calls))
        train(model, "packed", steps=3)

    report = compare(twice, lambda: train(tiny(), "right", steps=3), spoilt)
    assert where(report) == ("diverged", 3, "forward", "model.layers.1.mlp.up_proj")


@pytest.mark.parametrize("way", ["generate", "chunks", "single", "packed"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_inference_is_the_same_however_it_is_cut(twice, kind, way):
    report = inferences(
        twice, lambda: infer(tiny(kind), "right", TEXTS), lambda: infer(tiny(kind), way, TEXTS), widen=True
    )
    assert (report.verdict, report.data["steps_compared"]) == ("equivalent", 1), report
    assert report.data["tokens"]["paired"] >= sum(map(len, TEXTS)) - len(TEXTS)


def test_a_model_that_is_gone_before_its_step_ends_is_judged_by_its_own_dtype(twice):
    old, new = (lambda way=way: infer(tiny().bfloat16(), way, TEXTS) for way in ("right", "generate"))
    assert inferences(twice, old, new).passed


def test_the_reference_may_be_the_one_that_decodes(twice):
    report = inferences(
        twice, lambda: infer(tiny(), "generate", TEXTS), lambda: infer(tiny(), "right", TEXTS)
    )
    assert (report.passed, report.data["steps_compared"]) == (True, 6), report


def test_positions_that_count_the_padding(twice):
    report = inferences(
        twice, lambda: infer(tiny("gpt2"), "right", TEXTS), lambda: infer(tiny("gpt2"), "counting", TEXTS)
    )
    assert where(report) == ("diverged", 1, "forward", "transformer.wpe")
    assert "only in padded sequences" in str(report)


def test_a_stale_cache_shows_once_decoding_began_in_the_step_of_the_reference(twice):
    later = documents(6)

    def run():
        infer(model := tiny(), "decoding", TEXTS)
        infer(model, "decoding", later, lambda cache: cache.layers[1].values[:, :, -1].zero_())

    report = inferences(
        twice, lambda: [infer(model, "right", texts) for model in [tiny()] for texts in (TEXTS, later)], run
    )
    assert where(report) == ("diverged", 2, "forward", "model.layers.1.self_attn.o_proj")
    assert "only once decoding began" in str(report)


def test_a_shared_prefix_is_computed_once(twice):
    prefix = documents(9)[0]

    @torch.no_grad()
    def shared():
        model = tiny()
        cache = model(torch.tensor([prefix])).past_key_values
        for text in TEXTS:
            model(
                torch.tensor([text]),
                position_ids=len(prefix) + torch.arange(len(text))[None],
                cache=cache,
            )
            cache.crop(-len(text))

    report = inferences(
        twice, lambda: infer(tiny(), "right", [prefix + text for text in TEXTS]), shared, widen=True
    )
    assert report.verdict == "equivalent", report


def test_tokens_that_the_run_lacks_give_no_pass(twice):
    report = inferences(
        twice, lambda: infer(tiny(), "right", TEXTS), lambda: infer(tiny(), "generate", TEXTS[1:])
    )
    assert report.exit_code == 2
    assert "could not be paired" in report.data["error"]
    report = inferences(
        twice, lambda: infer(tiny(), "right", TEXTS), lambda: infer(tiny(), "left", documents(6))
    )
    assert (report.exit_code, report.data["cause"]["kind"]) == (1, "data")


def test_a_result_that_the_run_lacks_gives_no_pass(twice):
    def without_head():
        infer((model := tiny()).model, "left", TEXTS)
        return model

    twice.record("reference", lambda: infer(tiny(), "right", TEXTS), by_token=True, step_on="forward")
    twice.record("run", without_head, by_token=True, step_on="forward")
    report = samerun.compare(
        twice.folder / "reference", twice.folder / "run", allow_rounding=True, ignore=["lm_head"]
    )
    assert not report.passed, report


def test_a_classifier_that_pools_the_padding_is_found(twice):
    class Classifier(nn.Module):
        def __init__(self, pools_padding):
            super().__init__()
            self.embed, self.head, self.pools_padding = nn.Embedding(200, 16), nn.Linear(16, 3), pools_padding

        def forward(self, input_ids, attention_mask, position_ids):
            weights = (attention_mask + self.pools_padding).clamp_max(1)[..., None]
            return self.head((self.embed(input_ids) * weights).sum(1) / weights.sum(1))

    def singly():
        model = Classifier(False)
        return [model(**padded([text])) for text in TEXTS]

    assert inferences(twice, singly, lambda: Classifier(False)(**padded(TEXTS))).passed
    assert where(inferences(twice, singly, lambda: Classifier(True)(**padded(TEXTS))))[::3] == (
        "diverged",
        "output",
    )


def test_many_tokens_keep_the_log_small_and_a_fault_in_one_is_still_found_when_widened(twice):
    ids = torch.randint(5000, (64, 64), generator=torch.Generator().manual_seed(0))

    def run(size, spoils=False):
        model = nn.Sequential(nn.Embedding(5000, 8), *(nn.Linear(8, 8) for _ in range(20)))
        if spoils:
            model[9].register_forward_hook(
                lambda *given: (
                    given[2].index_fill(1, torch.tensor([7]), 0.0) if given[1][0].size(0) == 1 else None
                )
            )
        for part in ids.split(size):
            model(part)

    assert inferences(twice, lambda: run(64), lambda: run(21), widen=True).verdict == "equivalent"
    assert max(map(len, (twice.folder / "reference").read_bytes().splitlines())) < 200_000
    assert inferences(twice, lambda: run(64), lambda: run(21, spoils=True), widen=True).verdict == "diverged"


@pytest.mark.parametrize("factor", [1.0, 1.001])
def test_a_small_vocabulary_has_more_tokens_of_each_id_than_fit(twice, factor):
    ids = torch.randint(2, 6, (48, 64), generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def run(size, factor):
        model = tiny("gpt2")
        model.transformer.h[1].mlp.c_fc.register_forward_hook(lambda *given: given[2] * factor)
        for part in ids.split(size):
            model(part, attention_mask=torch.ones_like(part))

    report = inferences(twice, lambda: run(48, 1.0), lambda: run(5, factor))
    assert report.passed if factor == 1 else where(report)[::3] == ("diverged", "transformer.h.1.mlp.c_fc"), (
        report
    )


def test_experts_are_equivalent_in_any_arrangement(twice):
    model = lambda: tiny("mixtral", num_local_experts=4, experts_implementation="eager")  # noqa: E731
    report = inferences(
        twice, lambda: infer(model(), "right", TEXTS), lambda: infer(model(), "generate", TEXTS), widen=True
    )
    assert report.verdict == "equivalent", report


def test_continuous_batching_is_a_teacher_forced_pass(twice):
    prompts, texts = [text[:6] for text in TEXTS], []

    def batching():
        config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
        paging = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, block_size=16)
        results = tiny().generate_batch(
            prompts, config, continuous_batching_config=paging, progress_bar=False
        )
        texts.extend(each.prompt_ids + each.generated_tokens for each in results.values())

    twice.record("run", batching, by_token=True, step_on="forward")
    twice.record("reference", lambda: infer(tiny(), "right", texts), by_token=True, step_on="forward")
    report = samerun.compare(twice.folder / "reference", twice.folder / "run", allow_rounding=True)
    assert report.passed, report
    assert report.data["tokens"]["paired"] == sum(map(len, texts)) - len(texts)


def test_a_model_without_ids_gets_an_error(twice):
    with pytest.raises(samerun.CheckFailed, match="embeds integer ids"):
        twice.record("run", lambda: nn.Linear(2, 2)(torch.ones(2)), by_token=True, step_on="forward")
    twice.record("plain", lambda: infer(tiny(), "right", TEXTS), step_on="forward")
    with (
        pytest.raises(samerun.Error, match="without by_token=True"),
        samerun.record(compare_log=twice.folder / "plain", by_token=True),
    ):
        pass


SPREAD = """
    import os, sys, torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    rank, ranks = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    if "spoilt" in sys.argv and rank == 1:
        model[2] = nn.Softsign()
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for ids in torch.randint(1, 99, (2, 4, 8)):
        ids = ids[rank::ranks].reshape(1, -1) if "flat" in sys.argv else ids[rank::ranks]
        if "inference" in sys.argv:
            for part in ids.flatten().split(5) if "pieces" in sys.argv else [ids]:
                model(part)
            continue
        model(ids).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@long
def test_rows_compare_across_ranks(shell):
    script = shell.script(SPREAD)
    shell.passes("record --by-token --generate-log one", *script)
    assert (
        shell.passes("record --compare-log one --allow rounding", *torchrun(script[1], "flat"))["tokens"][
            "paired"
        ]
        == 64
    )
    report = shell.run("record --compare-log one --allow rounding", *torchrun(script[1], "spoilt"))
    assert where(report) == ("diverged", 1, "forward", "2")


@long
@pytest.mark.parametrize(("old", "new"), [("", "flat"), ("inference", "inference pieces")])
def test_verify_goes_by_token_when_the_inputs_differ(tmp_path, monkeypatch, shell, old, new):
    monkeypatch.chdir(tmp_path)
    command = " ".join(shell.script(SPREAD))
    report = samerun.verify(f"{command} {old}", f"{command} {new}")
    assert (report.passed, report.data["verify"]["accuracy"]["answer"]) == (True, "yes"), report


def test_a_result_without_rows_gives_no_pass(twice):
    with_loss = lambda side: tiny()(**padded(TEXTS, side), labels=padded(TEXTS, side)["input_ids"])  # noqa: E731
    report = inferences(twice, lambda: with_loss("left"), lambda: with_loss("right"))
    assert (report.exit_code, "no rows to pair for output.loss" in report.data["error"]) == (2, True)


def test_an_encoder_with_a_pooler_is_the_same_in_any_batch(twice):
    def run(size):
        config = transformers.BertConfig(
            vocab_size=200, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        model = transformers.BertForSequenceClassification(config).eval()
        return [model(**padded(TEXTS[start : start + size])) for start in range(0, 4, size)]

    assert inferences(twice, lambda: run(4), lambda: run(1), widen=True).verdict == "equivalent"

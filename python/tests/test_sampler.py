"""`--check-sampler`, which holds what a job samples to what it then trains on."""

import json
import sys

import pytest
import samerun
import torch
from conftest import SCRIPTS, long, where
from scripts.arranged import documents, padded, tiny, train


def sample_and_train(sampler=None, synchronise=None, epochs=1, edit=lambda ids: ids):
    policy = tiny()
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    for step in range(3):
        if synchronise is not None:
            synchronise(step, policy.state_dict())
        prompts = padded([text[:-5] for text in documents(step)], "left")
        ids = (sampler or policy).generate(
            prompts["input_ids"],
            attention_mask=prompts["attention_mask"],
            max_new_tokens=5,
            do_sample=True,
            suppress_tokens=[0],
        )
        batch = padded([edit([each for each in row if each]) for row in ids.tolist()])
        with torch.no_grad():
            tiny(initializer_range=0.2)(**batch)
        for _ in range(epochs):
            policy(**batch).logits.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def checked(run, **options):
    try:
        with samerun.record(check_sampler=True, **options) as recording:
            run()
    except samerun.CheckFailed as failed:
        return failed.report
    return recording.report


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_model_that_samples_for_itself_is_healthy(epochs):
    report = checked(lambda: sample_and_train(epochs=epochs))
    tally = report.data["sampler"]
    assert (report.verdict, tally["steps"], tally["weights_proved"]) == ("healthy", 3, 21), report
    assert 0 < tally["mean_mismatch"] < 1e-5


def test_a_sampler_in_bfloat16_is_proved_and_a_stale_weight_dated():
    sampler = tiny().bfloat16()
    report = checked(lambda: sample_and_train(sampler, lambda _, weights: sampler.load_state_dict(weights)))
    assert report.verdict == "healthy", report
    assert 1e-4 < report.data["sampler"]["mean_mismatch"] < 0.1

    def forgetting(step, weights):
        sampler.load_state_dict(
            {name: each for name, each in weights.items() if step < 2 or "1.mlp.up" not in name}, strict=False
        )

    report = checked(lambda: sample_and_train(sampler, forgetting))
    assert where(report) == ("faulty", 3, "state", "model.layers.1.mlp.up_proj.weight")
    assert "from after step 1" in str(report)


def test_a_uniform_lag_is_reported_and_can_be_allowed():
    def lagging():
        sampler, versions = tiny(), []

        def synchronise(_, weights):
            versions.append({name: each.clone() for name, each in weights.items()})
            sampler.load_state_dict(versions[-2:][0])

        sample_and_train(sampler, synchronise)

    report = checked(lagging)
    assert (*where(report)[:2], report.data["cause"]["kind"]) == ("faulty", 2, "stale-weights")
    assert checked(lagging, max_lag=1).data["sampler"]["largest_lag"] == 1


def test_a_trainer_may_take_a_part_of_the_samples_but_not_other_ones():
    def run(choose):
        policy = tiny(vocab_size=20)
        optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
        drawn = []
        for _ in range(3):
            drawn.append(
                policy.generate(
                    torch.randint(1, 20, (16, 4)), max_new_tokens=4, do_sample=True, suppress_tokens=[0]
                )
            )
            policy(choose(drawn)).logits.square().mean().backward()
            optimizer.step()

    assert checked(lambda: run(lambda drawn: drawn[-1][:4])).verdict == "healthy"
    assert not checked(lambda: run(lambda drawn: drawn[0])).passed


def test_dropout_in_the_sampler_is_named():
    sampler = tiny(attention_dropout=0.2).train()
    report = checked(lambda: sample_and_train(sampler, lambda _, weights: sampler.load_state_dict(weights)))
    assert where(report) == ("faulty", 1, "forward", "model.layers.0.self_attn.o_proj")


def test_a_job_that_trains_on_other_tokens_or_samples_nothing_gets_no_pass():
    assert (
        "could not be paired" in checked(lambda: sample_and_train(edit=lambda ids: [1, *ids])).data["error"]
    )
    assert "had just decoded" in checked(lambda: train(tiny(), "right")).data["error"]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("healthy", ("healthy", None, None, None)),
        pytest.param("forgets", ("faulty", 3, "state", "layers.1.attention.qkv_proj.weight"), marks=long),
        pytest.param("epsilon", ("faulty", 1, "forward", "layers.1.norm"), marks=long),
        pytest.param("lags", ("faulty", 2, "state", None), marks=long),
    ],
)
def test_an_engine_in_another_process(shell, mode, expected):
    report = shell.run(
        "record --check-sampler --generate-log log", sys.executable, str(SCRIPTS / "engine.py"), mode
    )
    assert where(report) == expected, json.dumps(report)
    assert mode != "healthy" or (
        report["sampler"]["weights_proved"],
        report["sampler"]["mean_mismatch"] > 0,
    ) == (9, True)
    assert where(shell.run("check log")) == expected


@pytest.mark.frameworks
def test_the_grpo_trainer_of_trl(shell):
    command = [sys.executable, str(SCRIPTS / "with_trl.py")]
    report = shell.passes("record --check-sampler", *command, "HuggingFaceTB/SmolLM2-135M")
    assert (report["sampler"]["steps"], report["sampler"]["mean_mismatch"] < 1e-3) == (3, True)
    # It pads on the left and gives the trainer no positions, which matters where they are absolute.
    report = shell.run("record --check-sampler", *command, "distilbert/distilgpt2")
    assert where(report) == ("faulty", 1, "forward", "transformer.wpe")

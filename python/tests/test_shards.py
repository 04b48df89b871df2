"""FSDP1's flat shards, offloaded shards, and weights that are wrapped for fp8."""

from types import SimpleNamespace

import pytest
import torch
from conftest import long, torchrun, where
from samerun.recording.gradients import ParameterGradients
from torch import nn

FLAT = """
    import sys, torch
    from torch import nn
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 7)), nn.LayerNorm(7), nn.Linear(7, 3))
    if "single" not in sys.argv:
        torch.distributed.init_process_group("gloo")
        strategy = ShardingStrategy.NO_SHARD if "whole" in sys.argv else ShardingStrategy.FULL_SHARD
        model = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params="original" in sys.argv,
            sharding_strategy=strategy, auto_wrap_policy=ModuleWrapPolicy({nn.Sequential}),
        )
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.randn(3, 4, 5):
        model(batch).square().mean().backward()
        if "drifts" in sys.argv:
            next(model.parameters()).data[0] += torch.distributed.get_rank()
        optimizer.step()
        optimizer.zero_grad()
"""


@long
@pytest.mark.parametrize("kind", ["flat", "original", "whole"])
def test_fsdp1_is_one_process(shell, kind):
    script = shell.script(FLAT)
    shell.passes("record --generate-log one", *script, "single")
    shell.passes("record --compare-log one --allow rounding --generate-log two", *torchrun(script[1], kind))
    tensors = shell.passes("show two --step 1")["tensors"]
    assert any(each["role"] == "gradient" for each in tensors)
    assert shell.passes("check two")["verdict"] == "healthy"


@long
def test_the_replicas_of_fsdp1_are_held_to_each_other(shell):
    report = shell.run("record --guard", *torchrun(shell.script(FLAT)[1], "whole", "drifts"))
    assert where(report)[:2] == ("faulty", 1)


def test_an_offloaded_shard_gets_no_hook_and_is_read_when_backward_has_ended():
    class Shard(nn.Parameter):
        device_mesh = SimpleNamespace(device_type="cuda")

    read, shard = [], Shard(torch.ones(2))
    gradients = ParameterGradients.__new__(ParameterGradients)
    tape = SimpleNamespace(
        parameters=lambda only_read: {}, parameter_gradients=lambda _, own: read.extend(own)
    )
    vars(gradients).update(_tape=tape, _hook=print, _handles={}, waiting={})
    gradients.begin_backward([shard])
    shard.sum().backward()
    assert not shard._post_accumulate_grad_hooks
    gradients.end_backward()
    assert read == [shard.grad]


FLOAT8 = """
    import sys, torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from torchao import float8
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 64, bias=False), nn.Linear(64, 16, bias=False))
    if "plain" not in sys.argv:
        config = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
        float8.convert_to_float8_training(model, config=config)
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(3, 16, 128):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if "precomputed" in sys.argv:
            float8.precompute_float8_dynamic_scale_for_fsdp(model)
"""


@pytest.mark.frameworks
def test_a_precomputed_fp8_scale_is_no_part_of_its_weight_and_fp8_is_the_recorded_precision(shell):
    script = shell.script(FLOAT8)[1]
    shell.passes("record --generate-log ref", *torchrun(script, ranks=1))
    shell.passes("record --compare-log ref --allow rounding", *torchrun(script, "precomputed", ranks=1))
    shell.passes("record --generate-log plain", *torchrun(script, "plain", ranks=1))
    report = shell.run("compare plain ref --allow rounding")
    assert (where(report)[::3], "float8" in report["first"]["text"]) == (("diverged", "compute_dtype"), True)

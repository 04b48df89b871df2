"""Runs torch's own samples of its operators with and without an audit, and lists those that differ."""

import importlib
import itertools
import warnings
from typing import Any

import torch
from samerun.guard.audit import Audit
from samerun.guard.reruns import have_same_bits
from samerun.guard.tally import Tally
from samerun.torch_compat import tree_leaves

SAMPLES = 8


def results(operator: Any, sample: Any, is_audited: bool) -> list[torch.Tensor]:
    torch.manual_seed(0)
    given = sample.transform(
        lambda each: (
            each.detach().clone().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each
        )
    )
    audit = Audit(Tally(), set(), lambda _: "", lambda _: None)
    if is_audited:
        audit.start()
    try:
        outputs = [
            each
            for each in tree_leaves(operator(given.input, *given.args, **given.kwargs))
            if torch.is_tensor(each)
        ]
        inputs = [
            each
            for each in tree_leaves((given.input, given.args))
            if torch.is_tensor(each) and each.requires_grad
        ]
        if losses := [(each * torch.rand_like(each)).sum().real for each in outputs if each.requires_grad]:
            outputs += [
                each for each in torch.autograd.grad(losses, inputs, allow_unused=True) if each is not None
            ]
    finally:
        audit.stop()
    return [each.detach().to_dense().contiguous() for each in outputs]


def differs(operator: Any, sample: Any) -> bool:
    """An operator that fails here, or gives other bits each time, says nothing."""
    try:
        plain, again = results(operator, sample, False), results(operator, sample, False)
        is_repeatable = have_same_bits(plain, again)
    except Exception:
        return False
    return is_repeatable and not have_same_bits(plain, results(operator, sample, True))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    operators = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    operators = [
        each
        for each in operators
        if torch.float32 in each.supported_dtypes("cpu") and "empty" not in each.name
    ]
    changed = set()
    for operator, has_gradient in itertools.product(operators, (False, True)):
        samples = operator.sample_inputs(
            "cpu", torch.float32, requires_grad=has_gradient and operator.supports_autograd
        )
        largest = sorted(
            itertools.islice(samples, 60),
            key=lambda own: -sum(each.numel() for each in tree_leaves(own.input) if torch.is_tensor(each)),
        )
        if any(differs(operator, sample) for sample in largest[:SAMPLES]):
            changed.add(f"{operator.name} {'with' if has_gradient else 'without'} gradients")
    print(f"{len(operators)} operators, of which an audit changes {len(changed)}", *sorted(changed), sep="\n")

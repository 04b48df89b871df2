"""A widened script must mean what the real one does, so each case must give the same results both ways."""

import copy
import ctypes
import io
import pickle
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from samerun.widen import Widening
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

CASES = {}
NOT_ON_OLDEST_TORCH = {
    "attention_of_every_kind": "it lets no dispatch mode see flex_attention",
    "products_that_take_no_float64": "it lacks these products on a CPU",
}


def case(function=None, narrow=None):
    """`narrow` is what the case must be reported to have left narrow."""
    if function is None:
        return lambda function: case(function, narrow)
    CASES[function.__name__] = function, narrow
    return function


def shares(one, other):
    before = other.clone()
    one.add_(1)
    return not torch.equal(before, other)


@case
def casts_copy_exactly_where_the_dtype_changes():
    single, half = torch.randn(4), torch.randn(4).bfloat16()
    casts = [
        lambda x: x.float(),
        lambda x: x.bfloat16(),
        lambda x: x.double(),
        lambda x: x.to(torch.float32),
        lambda x: x.to("cpu", dtype=torch.bfloat16),
        lambda x: x.to(single),
        lambda x: x.type_as(half),
        lambda x: x.type(torch.float32),
        lambda x: x.type("torch.FloatTensor"),
        lambda x: x.type(torch.BFloat16Tensor),
        lambda x: torch.as_tensor(x, dtype=torch.float32),
    ]
    return [(cast(x).dtype, shares(cast(x), x)) for cast in casts for x in (single, half)]


@case
def the_script_sees_its_own_dtypes():
    half, whole = torch.ones(2, 2, dtype=torch.float16), torch.ones(2, 2, dtype=torch.int64)
    tensors = [half, half + 1, half * torch.tensor(2.0), half + torch.ones(2), whole / 2, half.T, half.sum()]
    tensors += [half.new_zeros(2), torch.zeros_like(half), torch.zeros(2, dtype=torch.float64) + half]
    tensors += [half.to(torch.float8_e4m3fn), torch.fft.rfft(torch.ones(4)), copy.deepcopy(half)]
    tensors += [torch.tensor([0.1]), torch.tensor(np.ones(2)), torch.FloatTensor([0.1]), torch.Tensor([1])]
    questions = [half.type(), torch.result_type(half, 2.0), isinstance(half, torch.HalfTensor)]
    return [each.dtype for each in tensors], questions, torch.finfo(half.dtype).eps, torch.get_default_dtype()


@case
def autocast_lowers_products_and_raises_losses():
    x, layer, norm = torch.randn(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
        results = [y, y + x, x @ x, norm(y), norm(x), y.softmax(-1), F.cross_entropy(y, torch.arange(4))]
        results += [F.mse_loss(y, y), F.scaled_dot_product_attention(x[None], x[None], x[None])]
        results += [nn.Conv1d(4, 4, 1)(x), torch.cat([y, y]), layer(x.double().float())]
    return [each.dtype for each in results]


@case
def gradients_and_recomputation_have_their_dtypes():
    layer, seen = nn.Linear(4, 4).bfloat16(), []

    def block(x):
        y = layer(x)
        seen.append(y.dtype)
        return y.tanh()

    checkpoint(block, torch.randn(2, 4).bfloat16(), use_reentrant=False).sum().backward()
    return seen, layer.weight.grad.dtype, shares(layer.weight.grad.float(), layer.weight.grad)


@case
def a_module_is_cast_by_any_spelling():
    half = torch.ones(1).half()
    layers = [nn.Linear(2, 2).to(*each) for each in ([torch.bfloat16], ["cpu", torch.half], [half], ["cpu"])]
    tensors = [half.to(float), torch.ones(2).to(tensor=half), torch.zeros(2, dtype=float)]
    shapes = [torch.FloatTensor(np.int64(3)).shape, torch.FloatTensor(size=(2, 1)).shape]
    return [layer.weight for layer in layers], tensors, shares(half.to(float), half), shapes


@case
def gradients_have_their_dtypes_inside_backward():
    x, seen = torch.randn(4).bfloat16().requires_grad_(), []

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return (2 * x).half()

        @staticmethod
        def backward(_, gradient):
            seen.append(gradient.dtype)
            return 2 * gradient

    x.register_hook(lambda gradient: seen.append(gradient.dtype))
    return torch.autograd.grad(Doubled.apply(x).float().square().sum(), x), seen


@case
def attention_of_every_kind():
    x = torch.randn(1, 2, 16, 16, requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        by_module = nn.MultiheadAttention(16, 2)(x[0], x[0], x[0], need_weights=False)[0]
    with torch.no_grad():
        flexible = flex_attention(
            *[x.detach()] * 3, lambda score, _, __, query, key: score + (query - key) / 3
        )
    return by_module, flexible, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@case
def a_default_dtype_is_kept():
    torch.set_default_dtype(torch.bfloat16)
    try:
        return nn.Linear(20, 20).weight, torch.get_default_dtype()
    finally:
        torch.set_default_dtype(torch.float32)


@case
def draws_are_those_of_the_real_run():
    chances, half = torch.rand(40), torch.empty(40, dtype=torch.bfloat16)
    draws = [torch.randn(size) for size in (3, 16, 50)] + [torch.randn(20, dtype=torch.float64)]
    draws += [torch.randn_like(half), torch.rand_like(chances), half.clone().uniform_(-1, 1)]
    draws += [torch.normal(chances, 2.0), torch.normal(1.0, chances), torch.normal(0, 1, (30,))]
    draws += [torch.bernoulli(chances), torch.multinomial(chances, 1), torch.multinomial(chances, 9, True)]
    draws += [F.dropout(chances), F.gumbel_softmax(chances), nn.init.trunc_normal_(torch.empty(30), std=0.1)]
    draws += [torch.empty(6, 6).T.normal_(), nn.init.orthogonal_(torch.empty(6, 6)), torch.poisson(chances)]
    draws += [torch.randn(20, generator=torch.Generator().manual_seed(1)), torch.randint(9, (5,))]
    draws += [torch.distributions.Beta(0.4, 0.4).sample([5])]
    return draws, torch.native_dropout(chances, 0.3, True)


@case
def defaults_that_depend_on_the_dtype():
    small, infinite = torch.full((4,), 1e-4), torch.tensor([torch.inf])
    return nn.RMSNorm(4)(small), F.rms_norm(small.bfloat16(), [4]), infinite.half().nan_to_num()


@case
def arrays_and_tensors_share_their_memory():
    single, double = np.zeros(4, np.float32), np.zeros(4)
    shared, converted = torch.from_numpy(single), torch.as_tensor(double, dtype=torch.float32)
    copied = [torch.tensor(single), torch.Tensor(double)]
    single[1] = double[1] = 5
    sums = [each.sum() for each in (shared, converted, *copied)]
    shared[2:] += 3
    shared.numpy()[0] = 7
    return sums, single.tolist(), shared.tolist(), torch.frombuffer(bytearray(8), dtype=torch.float32) + 1


@case
def what_is_saved_loads_again():
    layer, file = nn.Linear(3, 3).bfloat16(), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    stored = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    return [
        each["weight"].bfloat16() for each in (torch.load(file), stored, pickle.loads(pickle.dumps(stored)))
    ]


def saved(**options):
    torch.manual_seed(1)
    weight, file = torch.randn(3, 3).bfloat16(), io.BytesIO()
    torch.save(
        {"weight": weight, "row": weight[1], "parameter": nn.Parameter(weight.float())}, file, **options
    )
    return file.getvalue()


CHECKPOINTS = [saved(), saved(_use_new_zipfile_serialization=False)]
SAFETENSORS = safetensors.torch.save({"weight": torch.arange(4.0).half()})


@case
def narrow_checkpoints_load():
    loaded = [torch.load(io.BytesIO(each)) for each in CHECKPOINTS]
    return loaded, shares(loaded[0]["row"], loaded[0]["weight"]), safetensors.torch.load(SAFETENSORS)


@case
def threads_and_workers_are_widened_too():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.randn(20).half() / 3))
    thread.start()
    thread.join()
    rows = [(np.full(2, row / 3, np.float32), torch.tensor(row / 3).half()) for row in range(4)]
    return made, list(DataLoader(rows, 2, num_workers=1))


@case
def scalers_and_fused_optimizers():
    weights = []
    for kind in (torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
        for is_fused in (True, False):
            layer, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", 1000, growth_interval=2)
            optimizer = kind(layer.parameters(), 0.1, fused=is_fused)
            for step in range(4):
                optimizer.zero_grad()
                scaler.scale(
                    layer(torch.randn(4)).square().sum() * (torch.inf if step == 1 else 1)
                ).backward()
                scaler.step(optimizer)
                scaler.update()
            weights.append((layer.weight, scaler.get_scale()))
    return weights


@case
def products_that_take_no_float64():
    left, right, ends = torch.randn(16, 16), torch.randn(2, 16, 16), torch.tensor([8, 16], dtype=torch.int32)
    ones = torch.ones(16, 16).to(torch.float8_e4m3fn)
    scaled = torch._scaled_mm(ones, ones.T, torch.tensor(2.0), torch.tensor(3.0), out_dtype=torch.float32)
    shapes = [(left, right), (right, left), (left, left)]
    return scaled, [torch._grouped_mm(*pair, ends) for pair in shapes], torch._grouped_mm(right, right)


@case
def transforms_and_scripted_code():
    x = torch.randn(3, 3)
    traced = torch.jit.trace(nn.Linear(3, 3), x, check_trace=False)
    sparse = torch.sparse.mm(torch.eye(3).to_sparse(), x)
    return torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x), traced(x), sparse


@case
def bytes_that_are_only_read():
    return torch.tensor([0.75]).view(torch.int32), torch.ones(2).bfloat16().view(torch.uint8)


@case(narrow="a view of a float's bytes")
def bytes_that_are_written():
    x = torch.tensor([1.0, 3.0])
    x.view(torch.int32)[0] ^= 1 << 22
    return x + 0, (x.view(torch.int32) & -(1 << 23)).view(torch.float32)


@case(narrow="a kernel outside torch")
def a_kernel_gets_the_bytes_of_the_real_run():
    x, result = torch.randn(5), torch.zeros(5)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), 4 * len(x))
    return result * 2


@case(narrow="an array of NumPy")
def a_layer_computes_in_numpy():
    def forward(x):
        return torch.from_numpy(np.tanh(x.numpy().astype(np.float32)))

    return forward(torch.randn(5))


@torch.library.custom_op("samerun_tests::picky", mutates_args=())
def picky(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.float32
    return x / 3


@torch.library.custom_op("samerun_tests::casting", mutates_args=())
def casting(x: torch.Tensor) -> torch.Tensor:
    return (x.float() / 3).to(x.dtype)


@case(narrow="the operator samerun_tests::picky")
def an_operator_refuses():
    return picky(torch.randn(5))


def described(value):
    if isinstance(value, torch.Tensor):
        return {"dtype": value.dtype, "values": value.detach().double().numpy().copy(), "tensor": value}
    if isinstance(value, dict | list | tuple):
        return [described(each) for each in (value.values() if isinstance(value, dict) else value)]
    return value


def assert_alike(real, widened, stored):
    if isinstance(real, dict):
        assert widened["dtype"] == real["dtype"]
        is_float = real["dtype"].is_floating_point
        rounding = 8 * torch.finfo(real["dtype"]).eps if is_float else 0
        np.testing.assert_allclose(
            widened["values"], real["values"], rounding, rounding * np.abs(real["values"]).max()
        )
        assert not is_float or widened["tensor"].element_size() >= stored.itemsize
    elif isinstance(real, list):
        for pair in zip(real, widened, strict=True):
            assert_alike(*pair, stored)
    else:
        assert widened == real


def run_widened(function, width="float64"):
    gaps = []
    torch.manual_seed(0)
    with Widening({"widen": width}, gaps.append, is_temporary=False):
        return function(), gaps


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_a_widened_script_means_the_same(name):
    if name in NOT_ON_OLDEST_TORCH and torch.__version__ < "2.7":
        pytest.skip(NOT_ON_OLDEST_TORCH[name])
    function, narrow = CASES[name]
    torch.manual_seed(0)
    real = described(function())
    widened, gaps = run_widened(lambda: described(function()))
    assert_alike(real, widened, torch.float64)
    assert {gap.subject.partition(" at test_widen_meaning.py:")[0] for gap in gaps} == {narrow} - {None}
    if narrow is None:
        assert_alike(real, run_widened(lambda: described(function()), "float32")[0], torch.float32)


def test_no_way_to_a_float_rounds_it():
    def thirds():
        third = torch.ones(1) / 3
        with torch.autocast("cpu", torch.bfloat16):
            product = third[None] @ torch.ones(1, 1)
        narrow = [third.bfloat16(), third.half().float(), third.to(torch.float8_e5m2), product]
        narrow += [
            torch.tensor([1 / 3], dtype=torch.half),
            torch.FloatTensor([1 / 3]),
            casting(torch.ones(1)),
        ]
        narrow += [torch.from_numpy(np.ones(1, np.float32)) / 3, torch.full([1], 1 / 3, dtype=torch.bfloat16)]
        return [index for index, each in enumerate(narrow) if each.item() != 1 / 3]

    assert run_widened(thirds) == ([], [])


def test_a_bias_of_keys_has_no_gradient_even_in_a_saturated_head():
    def gradient():
        bias, (queries, keys) = torch.zeros(2, 1, 4, requires_grad=True), torch.randn(2, 2, 6, 4)
        scores = queries @ (keys + bias).mT + torch.tensor([0, 18.0])[:, None, None] * torch.eye(6)
        (scores.softmax(-1) * torch.randn(2, 6, 6)).sum().backward()
        return bias.grad.count_nonzero().item()

    assert run_widened(gradient)[0] == 0


def test_only_a_sum_that_cancels_becomes_zero():
    def sums():
        cancelling = torch.tensor([0.1, 0.2, -0.3])
        table = nn.Embedding(1, 1)
        (table(torch.zeros(3, dtype=torch.long))[:, 0] * cancelling).sum().backward()
        zeros = [cancelling.sum(), cancelling @ torch.ones(3), table.weight.grad]
        return [each.item() for each in zeros], (cancelling.abs() * 1e-30).sum().item()

    assert 0.1 + 0.2 - 0.3 != 0
    assert run_widened(sums)[0] == ([0, 0, 0], pytest.approx(6e-31, rel=1e-12, abs=0))

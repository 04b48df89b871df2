"""Gets at a tensor's bytes without disturbing the run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import torch_compat
from .._native import Error
from ..support import gaps
from . import cuda_graphs

Result = TypeVar("Result")

DTYPES = {
    getattr(torch, name): name
    for name in (
        *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    )
    if hasattr(torch, name)
}
# A sparse gradient is made dense, so that an element can be named. An adjacency matrix is too large.
_LARGEST_DENSE_MATRIX = 1 << 24


class Unreadable(Exception):
    """The tensor has no bytes that can be read now."""

    def __init__(self, gap: gaps.Gap) -> None:
        super().__init__(gap)
        self.gap = gap


def is_pretend(value: object) -> bool:
    """Meta and fake tensors stand in for real ones while a script counts operations or infers shapes."""
    if not issubclass(type(value), Tensor):
        return False
    with torch_compat.DisableTorchFunction():
        return issubclass(type(value), torch_compat.FakeTensor) or value.is_meta  # type: ignore[attr-defined]


def are_pretend(values: Iterable[object]) -> bool:
    """Whether there are tensors among these, and none has data."""
    pretended = (is_pretend(each) for each in values if issubclass(type(each), Tensor))
    return next(pretended, False) and all(pretended)


def gradient_of(parameter: Tensor) -> Tensor | None:
    with torch_compat.DisableTorchFunction():
        return parameter.grad


@contextmanager
def unseen() -> Iterator[None]:
    """The script's own modes must not see samerun's operators: some count them."""
    with torch_compat.DisableTorchFunction(), torch_compat.DisableDispatchModes(), torch.no_grad():
        yield


def on_host(tensor: Tensor) -> Tensor:
    """A plain and contiguous CPU tensor, which the native module reads in place. It copies once at most."""
    with unseen():
        return plain(tensor).contiguous().cpu()


def read_on_host(read: Callable[[Tensor], Result | None], tensor: Tensor) -> Result:
    """Reads what `on_host` gave. To leave that out could pass a run that differs, so it is an error."""
    with unseen():
        if result := read(tensor):
            return result
    raise Error(
        f"torch gives no memory for a {tensor.dtype} tensor of shape {list(tensor.shape)}; "
        "record the script without functionalization and such transforms"
    )


def _has_memory(tensor: Tensor) -> bool:
    """FSDP frees a parameter's storage while the tensor lives on."""
    try:
        return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0
    except (NotImplementedError, RuntimeError):
        return False


def unwrapped(tensor: Any, note: gaps.Note | None = None) -> Tensor:
    """A DTensor's local shard, and likewise the data inside other wrapper subclasses."""
    if hasattr(type(tensor), "trigger_wait"):
        return unwrapped(tensor.trigger_wait(), note)
    if hasattr(type(tensor), "__tensor_flatten__"):
        # To flatten torchao's fp8 weight asks whether its scale is zero, which waits for the GPU.
        if (weight := torch_compat.weight_for_float8(tensor)) is not None:
            return unwrapped(weight, note)
        held = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        inner = [each for each in held if isinstance(each, Tensor)]
        first = unwrapped(inner[0], note)
        if len(inner) == 1:
            return first
        # One fingerprint has one dtype, and scales come and go, so those of quantised weights are left out.
        parts = [unwrapped(each, note) for each in inner]
        alike = [
            each
            for each in parts
            if (each.dtype, each.device) == (first.dtype, first.device) and each.dim() == first.dim()
        ]
        if note is not None and len(alike) < len(parts):
            note(gaps.Gap("tensor-subclass", type(tensor).__name__))
        return first if len(alike) == 1 else torch.cat([each.reshape(-1) for each in alike])
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
        raise Unreadable(gaps.Gap("tensor-subclass", type(tensor).__name__))
    return tensor  # type: ignore[no-any-return]


def plain(tensor: Tensor) -> Tensor:
    """Its data as a strided tensor of a known dtype, on its own device unless it is sparse."""
    tensor = unwrapped(tensor)
    if tensor.is_meta:
        raise Unreadable(gaps.META_TENSOR)
    if tensor.is_cuda:
        with torch.cuda.device(tensor.device):
            if cuda_graphs.is_capturing():
                raise Unreadable(gaps.CUDA_GRAPH)
    tensor = tensor.detach()
    if torch_compat.is_zero_tensor(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    elif tensor.is_quantized:
        tensor = tensor.int_repr()
    elif tensor.is_nested:
        tensor = tensor.contiguous().values()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout is not torch.strided:
        tensor = _from_sparse(tensor.cpu())
    if not _has_memory(tensor):
        raise Unreadable(gaps.FREED_STORAGE)
    if tensor.dtype not in DTYPES:
        tensor = tensor.view(torch.uint8)
    return tensor.resolve_conj().resolve_neg()


def _from_sparse(tensor: Tensor) -> Tensor:
    if tensor.dense_dim() > 0 or tensor.numel() <= _LARGEST_DENSE_MATRIX:
        return tensor.to_dense()
    entries = tensor.to_sparse_coo().coalesce()
    return torch.cat([part.reshape(-1).view(torch.uint8) for part in (entries.indices(), entries.values())])

"""Memory that must stay narrow, since NumPy, a view of its bytes or a kernel outside torch can reach it.

The script's tensor is wide all the same, and the narrow memory becomes its *mirror*. What torch writes to
the tensor is rounded into the mirror. What others write there is copied back before the tensor is next read.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .dtypes import Dtypes, NoteNarrow, is_wrapper, storage_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mirror(NamedTuple):
    storage: Callable[[], torch.UntypedStorage | None]
    """Gives None once nothing else can reach the memory."""
    dtype: torch.dtype
    lent_to: str | None = None
    """What has been given the rounded values to compute with. Data that comes from outside was never wide."""


class Memory:
    def __init__(self, dtypes: Dtypes, note_narrow: NoteNarrow) -> None:
        self._dtypes, self._note_narrow = dtypes, note_narrow
        self._mirrored: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.originals: list[tuple[Tensor, Tensor]] | None = None
        """If it is a list, it gets each tensor that was widened in place, with its data from before."""

    @property
    def has_mirrors(self) -> bool:
        return bool(self._mirrored)

    def adopt(self, tensor: Tensor) -> None:
        """Widens, in place, a tensor that was made where no operator was seen, as by `torch.load`."""
        if not self._dtypes.is_narrow(tensor.dtype) or is_wrapper(type(tensor)):
            return
        narrow, storage = tensor.detach(), storage_of(tensor)
        if storage is None:
            tensor.data = narrow.to(self._dtypes.widened(narrow.dtype))
        else:
            # Tied weights and other views of one storage go on sharing their memory.
            if not hasattr(storage, "widened"):
                storage.widened = self._wide_copy(narrow).untyped_storage()
            tensor.data = _view_like(narrow, storage.widened, self._dtypes.widened(narrow.dtype))
        if self.originals is not None:
            self.originals.append((tensor, narrow))
        if tensor.is_leaf and tensor.grad is not None:
            self.adopt(tensor.grad)

    def restore(self) -> None:
        """Gives each adopted tensor its own memory back, with what has been written to it since."""
        for tensor, narrow in self.originals or ():
            vars(storage_of(narrow) or self).pop("widened", None)
            if tensor.shape == narrow.shape and not torch.equal(tensor.to(narrow), narrow):
                narrow.copy_(tensor.detach())
            tensor.data = narrow if tensor.shape == narrow.shape else tensor.to(narrow.dtype)
            if tensor.is_leaf and tensor.grad is not None:
                tensor.grad.data = tensor.grad.to(narrow.dtype)

    def over(self, narrow: Tensor, owner: Tensor | None = None) -> Tensor:
        """A wide tensor that stays in step with this narrow one: for good, or while its `owner` lives."""
        if not self._dtypes.is_narrow(narrow.dtype):
            self._dtypes.mark(narrow, narrow.dtype)
            return narrow
        wide = self._wide_copy(narrow)
        holder = (lambda: narrow) if owner is None else weakref.ref(owner)
        storage = lambda: None if (held := holder()) is None else held.untyped_storage()  # noqa: E731
        self._attach(wide, Mirror(storage, narrow.dtype))
        return _view_like(narrow, wide.untyped_storage(), wide.dtype)

    def lend(self, tensor: Tensor, borrower: str) -> Tensor:
        """The tensor as the real run stores it."""
        storage = tensor.untyped_storage()
        mirror = getattr(storage, "mirror", None)
        if mirror is None or mirror.storage() is None:
            rounded = _flat(storage, tensor.dtype).to(self._dtypes.nominal(tensor))
            mirror = Mirror(rounded.untyped_storage, rounded.dtype)
        self._attach(tensor, mirror._replace(lent_to=borrower))
        return _view_like(tensor, mirror.storage(), mirror.dtype)

    def before_reading(self, tensor: Tensor) -> None:
        if (spans := _spans(tensor)) is None:
            return
        wide, narrow, lent_to = spans
        # Bits are compared, since a NaN equals nothing.
        bits = _INTEGERS[narrow.element_size()]
        is_changed = wide.to(narrow.dtype).view(bits) != narrow.view(bits)
        if is_changed.any():
            wide.copy_(torch.where(is_changed, narrow.to(wide.dtype), wide))
            if lent_to is not None:
                self._note_narrow(lent_to, narrow.dtype)

    def after_writing(self, tensor: Tensor) -> None:
        if (spans := _spans(tensor)) is not None:
            spans[1].copy_(spans[0])

    def _wide_copy(self, narrow: Tensor) -> Tensor:
        wide = _flat(narrow.untyped_storage(), narrow.dtype).to(self._dtypes.widened(narrow.dtype))
        self._dtypes.mark(wide, narrow.dtype)
        return wide

    def _attach(self, wide: Tensor, mirror: Mirror) -> None:
        storage = storage_of(wide)
        storage.mirror = mirror
        self._mirrored.add(storage)


def mirror_of(tensor: Tensor) -> Tensor | None:
    """The tensor as it is in the array or the buffer that it was made from."""
    if _spans(tensor) is None or (mirror := storage_of(tensor).mirror).lent_to is not None:
        return None
    return _view_like(tensor, mirror.storage(), mirror.dtype)


def _flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _view_like(tensor: Tensor, storage: torch.UntypedStorage | None, dtype: torch.dtype) -> Tensor:
    assert storage is not None
    return _flat(storage, dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _spans(tensor: Tensor) -> tuple[Tensor, Tensor, str | None] | None:
    """The stretch of memory that the tensor covers, wide and in its mirror, and who has borrowed that."""
    storage = None if is_wrapper(type(tensor)) else storage_of(tensor)
    mirror = getattr(storage, "mirror", None)
    if mirror is None or tensor.numel() == 0 or not tensor.is_floating_point():
        return None
    if (narrow := mirror.storage()) is None:
        return None
    start = tensor.storage_offset()
    end = start + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    wide, narrow = _flat(storage, tensor.dtype)[start:end], _flat(narrow, mirror.dtype)[start:end]  # type: ignore[arg-type]
    # A tensor that has been resized has outgrown its mirror.
    return (wide, narrow, mirror.lent_to) if wide.shape == narrow.shape else None

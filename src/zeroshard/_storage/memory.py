"""Raw memory: getting it, and cutting it up."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_OWN_MAPPING_BYTES = 1 << 20


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised flat tensor that is meant to live long.

    A large one on the CPU gets a mapping of its own: huge pages make it quick to touch and to sweep, and unlike
    malloc's heap it goes back to the system when freed.
    """
    if device.type != "cpu" or numel * dtype.itemsize < _OWN_MAPPING_BYTES or sys.platform != "linux":
        return torch.empty(numel, dtype=dtype, device=device)
    pages = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def carve(buffer: Tensor, offset: int, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A tensor over part of `buffer`'s memory, with a storage of its own that keeps `buffer`'s alive.

    Unlike a view, it is saved and copied without the rest of the buffer, and counts its own writes.
    """
    dtype = dtype or buffer.dtype
    start = (buffer.storage_offset() + offset) * buffer.itemsize
    storage = buffer.untyped_storage()[start : start + math.prod(shape) * dtype.itemsize]
    return torch.empty(0, dtype=dtype, device=buffer.device).set_(storage, 0, tuple(shape))  # type: ignore[call-overload, no-any-return]

"""Raw memory: getting it, cutting it up, and working on it unseen by the user's modes."""

import functools
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from zeroshard._torch_private import NoGrad, in_any_mode, out_of_all_modes

HOST = torch.device("cpu")
_ALIGNMENT_BYTES = 64
_OWN_MAPPING_BYTES = 1 << 20
_FINGERPRINT_WORDS = 1 << 19


def plain() -> AbstractContextManager[None]:
    """For our own tensor code: no autograd, and none of the modes or transforms that the user's code may be in."""
    return out_of_all_modes() if in_any_mode() else NoGrad()


def aligned(nbytes: int) -> int:
    """The room that a tensor of this size takes in a block that it shares with others."""
    return -(-nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised flat tensor. A large one on the CPU is mapped, so that it goes back to the system when freed."""
    if device.type != "cpu" or numel * dtype.itemsize < _OWN_MAPPING_BYTES or sys.platform != "linux":
        return torch.empty(numel, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE), dtype=dtype)


def carve(buffer: Tensor, offset: int, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A tensor over part of `buffer`'s memory, with a storage of its own that keeps `buffer`'s alive.

    Unlike a view, it is saved and copied without the rest of the buffer, and counts its own writes.
    """
    dtype = dtype or buffer.dtype
    start = (buffer.storage_offset() + offset) * buffer.itemsize
    storage = buffer.untyped_storage()[start : start + math.prod(shape) * dtype.itemsize]
    return torch.empty(0, dtype=dtype, device=buffer.device).set_(storage, 0, tuple(shape))  # type: ignore[call-overload, no-any-return]


def fingerprint(tensor: Tensor) -> Tensor:
    """A number that changes when any bit of the tensor does, computed on the tensor's device."""
    data = tensor.detach().resolve_conj().contiguous().view(-1)
    words = data.view(torch.int16 if data.itemsize > 1 else torch.int8)
    factors = _odd_factors(tensor.device, min(_FINGERPRINT_WORDS, 1 << len(words).bit_length()))
    sums = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in words.split(len(factors))])
    return (sums * factors[-len(sums) :]).sum()


def release_constants() -> None:
    _odd_factors.cache_clear()


@functools.cache
def _odd_factors(device: torch.device, count: int) -> Tensor:
    generator = torch.Generator(HOST).manual_seed(0)
    return (torch.randint(1 << 62, (count,), generator=generator, device=HOST) | 1).to(device)

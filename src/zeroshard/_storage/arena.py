"""Tensors in a sparse, mapped file that has no name, so that not even a killed job leaves it behind."""

import mmap
import os
import threading
import weakref
from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from zeroshard._errors import StorageError


class Arena:
    """Takes over `descriptor`. Only what is allocated takes up space; `capacity` is just an address range."""

    def __init__(self, descriptor: int, capacity: int, name: str) -> None:
        self.descriptor = descriptor
        self.name = name
        weakref.finalize(self, os.close, descriptor)
        try:
            os.ftruncate(descriptor, capacity)
            self._pages = mmap.mmap(descriptor, capacity)
        except OSError as error:
            raise StorageError(f"Cannot make {name}: {error.strerror}.") from error
        self._base = torch.frombuffer(self._pages, dtype=torch.uint8, count=1).data_ptr()
        self._end = 0
        self._holes: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by length
        self._process = os.getpid()
        self._lock = threading.Lock()

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        if numel == 0:
            return torch.empty(0, dtype=dtype)
        length = -(-numel * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            if self._holes[length]:
                offset = self._holes[length].pop()
            else:
                offset, self._end = self._end, self._end + length
        if self._end > len(self._pages):
            raise StorageError(f"{self.name} has outgrown the {len(self._pages):,} bytes that were planned for it.")
        try:
            # Space is claimed now, since running out of it at a later write to the mapping would be a SIGBUS.
            os.posix_fallocate(self.descriptor, offset, length)
        except OSError as error:
            raise StorageError(f"Cannot add {length:,} bytes to {self.name}: {error.strerror}.") from error
        tensor = torch.frombuffer(self._pages, dtype=dtype, count=numel, offset=offset)
        weakref.finalize(tensor.untyped_storage(), self._free, offset, length).atexit = False
        return tensor

    def offset_of(self, tensor: Tensor) -> int | None:
        """Where the tensor starts in the file, or None if it lies elsewhere."""
        offset = tensor.data_ptr() - self._base
        return offset if 0 <= offset < len(self._pages) else None

    def advise(self, tensor: Tensor, advice: int) -> None:
        """`madvise` on the pages of a tensor, if it is one of this arena's."""
        offset = self.offset_of(tensor)
        if offset is not None and tensor.numel():
            lead = offset % mmap.PAGESIZE
            self._pages.madvise(advice, offset - lead, lead + tensor.nbytes)

    def _free(self, offset: int, length: int) -> None:
        if os.getpid() != self._process:  # a forked data loader shares these pages with its parent
            return
        with suppress(OSError):  # a file system without holes: the space is still reused
            self._pages.madvise(mmap.MADV_REMOVE, offset, length)
        self._holes[length].append(offset)

"""The three tiers in which long-lived state can rest. In each it is an ordinary tensor, so one engine serves all."""

import errno
import logging
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from zeroshard._engine.device.arena import Arena
from zeroshard._engine.device.heap import trim_large_heap
from zeroshard._engine.device.memory import HOST, aligned, allocate
from zeroshard._errors import StorageError

_log = logging.getLogger("zeroshard")
# Linux 5.14 has these, and Python's mmap does not name them.
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_NOTHING = nullcontext()


class Tier:
    """The compute device's own memory, and the base of the other two."""

    offloaded = False
    paged = False  # whether only what is inside `using` should be resident
    slack = 0  # bytes that are taken, but that no tensor will use

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised flat tensor."""
        return allocate(numel, dtype, self.device)

    def allocate_stationary(self, numel: int, dtype: torch.dtype) -> Tensor:
        """As `allocate`, for what is never copied to or from the device."""
        return self.allocate(numel, dtype)

    def release(self) -> None:
        """Nothing more will be allocated. The memory goes with its last tensor."""

    def in_file(self, tensor: Tensor) -> bool:
        return False

    def read_ahead(self, tensor: Tensor) -> None:
        """`tensor` will be needed soon. Does not wait."""

    def using(self, *tensors: Tensor, write: bool) -> AbstractContextManager[None]:
        """A context in which the tensors are resident. They stay valid outside it."""
        return _NOTHING


def pinned_blocks(sizes: Sequence[int]) -> list[int]:
    """PyTorch rounds a pinned block up to a power of two. These are such blocks, for tensors of these sizes."""
    if not (sizes := [aligned(nbytes) for nbytes in sizes if nbytes]):
        return []
    whole = 1 << (sum(sizes) - 1).bit_length()
    free, rest = whole // 2, []
    for nbytes in sizes:
        if nbytes <= free:
            free -= nbytes
        else:
            rest.append(nbytes)
    return min([whole], [whole // 2, *pinned_blocks(rest)], key=sum) if len(rest) < len(sizes) else [whole]


class PinnedTier(Tier):
    """Host memory, pinned so that copies to and from the device run beside its kernels."""

    offloaded = True

    def __init__(self, expected: Sequence[int]) -> None:
        """`expected` is the bytes that `allocate` will be asked for, in turn."""
        super().__init__(HOST)
        self._planned = pinned_blocks(expected)
        self._free: list[Tensor] = []  # what is left of each block
        self._pin = True

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        if not (nbytes := aligned(numel * dtype.itemsize)):
            return super().allocate(numel, dtype)
        while (block := next((i for i, free in enumerate(self._free) if len(free) >= nbytes), None)) is None:
            self._free.append(self._new_block((self._planned or pinned_blocks([nbytes])).pop(0)))
        taken, self._free[block] = self._free[block].tensor_split([nbytes])
        self.slack = sum(map(len, self._free))
        return taken.view(dtype)[:numel].data

    def allocate_stationary(self, numel: int, dtype: torch.dtype) -> Tensor:
        return super().allocate(numel, dtype)

    def release(self) -> None:
        self._free.clear()

    def _new_block(self, nbytes: int) -> Tensor:
        if self._pin:
            try:
                return torch.empty(nbytes, dtype=torch.uint8, device=HOST, pin_memory=True)
            except RuntimeError as error:
                self._pin = False
                _log.warning("Cannot pin host memory, so offloaded state is pageable and copies are slower: %s", error)
        return super().allocate(nbytes, torch.uint8)


class FileTier(Tier):
    """A mapped file. The kernel reads ahead and writes behind; only the unit at work is resident."""

    offloaded = paged = True

    def __init__(self, directory: Path, capacity: int) -> None:
        super().__init__(HOST)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory) as file:
                descriptor = os.dup(file.fileno())
        except OSError as error:
            raise StorageError(f"Cannot make an offload file in {directory}: {error.strerror}.") from error
        self._arena = Arena(descriptor, capacity, f"the offload file of process {os.getpid()} in {directory}")

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._arena.allocate(numel, dtype)

    def in_file(self, tensor: Tensor) -> bool:
        return self._arena.offset_of(tensor) is not None

    def read_ahead(self, tensor: Tensor) -> None:
        self._arena.advise(tensor, mmap.MADV_WILLNEED)

    @contextmanager
    def using(self, *tensors: Tensor, write: bool) -> Iterator[None]:
        # Mapping all pages in one call is faster than faulting, and reports a bad disk where a fault would kill.
        try:
            for tensor in tensors:
                self._arena.advise(tensor, _MADV_POPULATE_WRITE if write else _MADV_POPULATE_READ)
        except OSError as error:
            if error.errno != errno.EINVAL:  # an older kernel, which maps the pages as they are touched
                action = "write" if write else "read"
                raise StorageError(f"Cannot {action} {self._arena.name}: the disk is full or failing.") from error
        try:
            yield
        finally:
            for tensor in tensors:
                self._arena.advise(tensor, mmap.MADV_DONTNEED)
            if write:
                trim_large_heap()  # memory is short, and what was written has often come from the heap


def choose_tier(own: Tier, directory: str | Path | None, expected: Sequence[int], capacity: int) -> Tier:
    """Where offloaded state rests. With no directory there is nothing to offload to from a CPU."""
    if directory is not None:
        return FileTier(Path(directory).expanduser(), capacity)
    return own if own.device == HOST else PinnedTier(expected)

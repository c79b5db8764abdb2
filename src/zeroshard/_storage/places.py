"""The three places where long-lived state can rest. In each it is an ordinary tensor, so one engine serves all."""

import errno
import logging
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from zeroshard._errors import StorageError
from zeroshard._storage.arena import Arena
from zeroshard._storage.memory import allocate

_log = logging.getLogger("zeroshard")
_CPU = torch.device("cpu")
# Linux 5.14 has these, and Python's mmap does not name them.
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23


class Place:
    """The compute device's own memory, and the base of the other two."""

    offloaded = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised flat tensor."""
        return allocate(numel, dtype, self.device)

    def allocate_stationary(self, numel: int, dtype: torch.dtype) -> Tensor:
        """As `allocate`, for what is never copied to or from the device."""
        return self.allocate(numel, dtype)

    def read_ahead(self, tensor: Tensor) -> None:
        """`tensor` will be needed soon. Does not wait."""

    def wake(self, tensor: Tensor, *, write: bool) -> None:
        """`tensor` is needed now."""

    def rest(self, tensor: Tensor) -> None:
        """`tensor` is not needed for a while. It stays valid."""

    def using(self, *tensors: Tensor, write: bool) -> AbstractContextManager[None]:
        """A context that wakes the tensors, and then lets them rest."""
        return nullcontext()


class HostPlace(Place):
    """Host memory, pinned so that copies to and from the device run beside its kernels."""

    offloaded = True

    def __init__(self) -> None:
        super().__init__(_CPU)
        self._pin = True

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        if self._pin:
            try:
                return torch.empty(numel, dtype=dtype, device=_CPU, pin_memory=True)
            except RuntimeError as error:
                self._pin = False
                _log.warning("Cannot pin host memory, so offloaded state is pageable and copies are slower: %s", error)
        return super().allocate(numel, dtype)

    def allocate_stationary(self, numel: int, dtype: torch.dtype) -> Tensor:
        return super().allocate(numel, dtype)  # PyTorch rounds pinned blocks up to a power of two


class FilePlace(Place):
    """A mapped file. The kernel reads ahead and writes behind; only the unit at work is resident."""

    offloaded = True

    def __init__(self, directory: Path, capacity: int) -> None:
        super().__init__(_CPU)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory) as file:
                descriptor = os.dup(file.fileno())
        except OSError as error:
            raise StorageError(f"Cannot make an offload file in {directory}: {error.strerror}.") from error
        self._arena = Arena(descriptor, capacity, f"the offload file of process {os.getpid()} in {directory}")

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._arena.allocate(numel, dtype)

    def read_ahead(self, tensor: Tensor) -> None:
        self._arena.advise(tensor, mmap.MADV_WILLNEED)

    def wake(self, tensor: Tensor, *, write: bool) -> None:
        # Mapping all pages in one call is faster than faulting, and reports a bad disk where a fault would kill.
        try:
            self._arena.advise(tensor, _MADV_POPULATE_WRITE if write else _MADV_POPULATE_READ)
        except OSError as error:
            if error.errno != errno.EINVAL:  # an older kernel, which maps the pages as they are touched
                action = "write" if write else "read"
                raise StorageError(f"Cannot {action} {self._arena.name}: the disk is full or failing.") from error

    def rest(self, tensor: Tensor) -> None:
        self._arena.advise(tensor, mmap.MADV_DONTNEED)

    @contextmanager
    def using(self, *tensors: Tensor, write: bool) -> Iterator[None]:
        for tensor in tensors:
            self.wake(tensor, write=write)
        try:
            yield
        finally:
            for tensor in tensors:
                self.rest(tensor)


def choose_place(device: torch.device, offload: bool, directory: str | Path | None, capacity: int) -> Place:
    """Where state rests. With no directory there is nothing to offload to from a CPU."""
    if offload and directory is not None:
        return FilePlace(Path(directory).expanduser(), capacity)
    return HostPlace() if offload and device.type != "cpu" else Place(device)

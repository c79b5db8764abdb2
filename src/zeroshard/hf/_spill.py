"""Moving tensors out of memory into temporary files, of which the ranks of one host keep one copy between them.

The files have no names, so a killed job leaves no data behind. A process that writes a tensor announces it with a
symbolic link, named by a hash of the bytes, that leads to its open file under `/proc`. Another that has the same bytes
maps that file. No rank ever waits for another to arrive, so one may load a model alone, or before the others.
"""

import fcntl
import mmap
import os
import stat
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from torch import Tensor, UntypedStorage

from zeroshard import StorageError

_FILE_BYTES = 1 << 31  # PyTorch maps a file from its start, and Linux refuses a mapping that is larger than memory
_LEAST_SHARED_BYTES = 1 << 20


class Spill:
    def __init__(self) -> None:
        self._file: _File | None = None
        self._given: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._given

    def mapped(self, tensor: Tensor) -> Tensor:
        """An equal tensor that rests in a file. Writing to it changes only this process's view."""
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        try:
            storage = self._store(data)
        except OSError as error:
            raise StorageError(
                f"Cannot keep {data.numel():,} bytes of weights in {tempfile.gettempdir()}: {error.strerror}. "
                "Choose another folder with the variable TMPDIR."
            ) from error
        self._given.add(storage)
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage).view(tensor.shape)

    def _store(self, data: Tensor) -> UntypedStorage:
        if self._file is None or self._file.size >= _FILE_BYTES:
            self._file = _File()
        if data.numel() < _LEAST_SHARED_BYTES:
            return self._file.append(data)
        link = Path(tempfile.gettempdir(), f"zeroshard-{os.getuid()}-{xxhash.xxh3_128_hexdigest(data.numpy().data)}")
        with suppress(FileExistsError):
            return self._file.append(data, link)
        if (storage := _follow(link, data)) is not None:
            return storage
        with suppress(FileExistsError, FileNotFoundError, PermissionError):
            link.unlink()  # its writer has gone
            return self._file.append(data, link)
        return self._file.append(data)


class _File:
    """It stays open, and its links stay, for as long as this process has a tensor in it."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        self._links: list[Path] = []
        self.size = 0
        weakref.finalize(self, _close, self._descriptor, self._links)

    def append(self, data: Tensor, link: Path | None = None) -> UntypedStorage:
        """Raises `FileExistsError`, with nothing written, if the link is taken."""
        offset = self.size
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)  # whoever follows the link waits until the bytes are there
        try:
            if link is not None:
                link.symlink_to(f"/proc/{os.getpid()}/fd/{self._descriptor}/{offset}")
                self._links.append(link)
            with open(self._descriptor, "wb", closefd=False) as file:
                file.seek(offset)
                file.write(data.numpy().data)
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self.size += -(-data.numel() // mmap.PAGESIZE) * mmap.PAGESIZE
        storage = _map(self._descriptor, offset, data.numel())
        _FILE_OF[storage] = self
        return storage


_FILE_OF: weakref.WeakKeyDictionary[UntypedStorage, _File] = weakref.WeakKeyDictionary()


def _follow(link: Path, data: Tensor) -> UntypedStorage | None:
    """The bytes that the link leads to, if they are `data`. A link that a killed job left may lead anywhere."""
    with suppress(OSError, ValueError):
        target = link.readlink()
        offset, status = int(target.name), target.parent.stat()
        nameless = stat.S_ISREG(status.st_mode) and status.st_nlink == 0
        if not nameless or {status.st_uid, link.lstat().st_uid} != {os.getuid()}:
            return None
        with target.parent.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # waits for the writer
            fcntl.flock(file, fcntl.LOCK_UN)
            if not 0 <= offset <= os.fstat(file.fileno()).st_size - data.numel():
                return None
            # The pages that are compared stay resident until they are unmapped, so the result is mapped anew.
            found = torch.empty(0, dtype=torch.uint8, device="cpu").set_(_map(file.fileno(), offset, data.numel()))
            if torch.equal(found, data):
                return _map(file.fileno(), offset, data.numel())
    return None


def _map(descriptor: int, offset: int, length: int) -> UntypedStorage:
    whole = UntypedStorage.from_file(f"/dev/fd/{descriptor}", shared=False, nbytes=offset + length)
    part: UntypedStorage = whole[offset:]
    return part


def _close(descriptor: int, links: list[Path]) -> None:
    for link in links:
        link.unlink(missing_ok=True)
    os.close(descriptor)

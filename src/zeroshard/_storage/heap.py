"""glibc's heap, which holds PyTorch's temporaries on a CPU. With another C library these calls do nothing."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGE_HEAP_BYTES = 1 << 28


class _Usage(ctypes.Structure):
    """`struct mallinfo2`."""

    _fields_ = (("others", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("top", ctypes.c_size_t))


def trim_heap() -> None:
    """Return the heap's free pages to the system."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


def trim_large_heap() -> None:
    """As `trim_heap`, if so much is free that it is worth the page faults. For state on disk, when memory is short."""
    if _GLIBC is not None and hasattr(_GLIBC, "mallinfo2"):  # since glibc 2.33
        _GLIBC.mallinfo2.restype = _Usage
        if _GLIBC.mallinfo2().free > _LARGE_HEAP_BYTES:
            trim_heap()


def spare_heap() -> None:
    """Keep large tensors off the heap until `reuse_heap`.

    A first step makes many small things that last. Lying between its freed gradients, they would cut the heap into
    holes, each too small for the aligned block that it held, and later steps would spread over hundreds of megabytes.
    """
    if _GLIBC is not None:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 1 << 18)


def reuse_heap() -> None:
    """Let the heap hold all that it can, and keep a step's worth of it, so that steps take no page faults."""
    if _GLIBC is not None:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 1 << 25)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 1 << 28)


class Trimmer:
    """Trims after the first step, and after each whose tensors had other shapes than the one before.

    Equal steps reuse the same holes, so trimming between them would only cost page faults. Others leave ever more.
    """

    def __init__(self) -> None:
        self.shapes: set[tuple[int, ...]] = set()  # add those of the running step
        self._before: set[tuple[int, ...]] | None = None

    def after_step(self) -> None:
        if self._before is None or (self.shapes and self.shapes != self._before):
            trim_heap()
            self._before = self.shapes
        self.shapes = set()

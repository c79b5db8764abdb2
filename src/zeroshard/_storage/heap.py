"""glibc's heap, which holds PyTorch's temporaries on a CPU. With another C library these calls do nothing."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def trim_heap() -> None:
    """Return the heap's free pages to the system."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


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

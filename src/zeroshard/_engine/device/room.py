"""How much more memory this process could take."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_CGROUPS = Path("/sys/fs/cgroup")
# In versions 2 and 1: the files of the limit and of the use, and the entry of `memory.stat` for cache that may go.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes(device: torch.device) -> int:
    """On an accelerator, its allocator's idle cache counts as free. A host's other processes share what is left."""
    if device.type == "cpu":
        return max(min(_host_rooms() if sys.platform == "linux" else (), default=_half_of_the_host()), 0)
    stats = torch.accelerator.memory_stats(device)
    reserved, allocated = (int(stats.get(f"{name}_bytes.all.current", 0)) for name in ("reserved", "allocated"))
    free, total = torch.accelerator.get_memory_info(device)
    share = torch.cuda.get_per_process_memory_fraction(device) if device.type == "cuda" else 1.0
    return min(free + reserved, int(share * total)) - allocated


def _half_of_the_host() -> int:
    """Where the system does not tell what is free."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _host_rooms() -> Iterator[int]:
    """What is left under each limit that can be read."""
    import resource

    with suppress(OSError, KeyError):
        yield _table(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        with suppress(OSError):
            yield limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for folder in _own_cgroups():
        for most, used, cache in _CGROUP_FILES:
            with suppress(OSError, KeyError, ValueError):  # no limit reads as "max"
                room = int((folder / most).read_text()) - int((folder / used).read_text())
                yield room + _table(folder / "memory.stat")[cache]


def _own_cgroups() -> Iterator[Path]:
    """This process's and those above it: a scheduler limits the job's, and a container shows its own at the top."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("", "memory"):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controller / each for each in (own, *own.parents))


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}

"""A job's memory, read from /proc by another process."""

from dataclasses import dataclass

MIB = 2**20


def read_bytes(pid: int, file: str, *fields: str) -> list[int]:
    """Fields of a /proc file that counts in kB. A process that has just died has none, and reads as 0."""
    with open(f"/proc/{pid}/{file}", "rb", buffering=0) as stream:
        text = stream.read(8192).decode()
    return [1024 * int(text.partition(f"\n{field}:")[2].partition("kB")[0] or 0) for field in fields]


@dataclass
class Peak:
    """The highest readings while it was sampled, in bytes."""

    pids: list[int]
    private: int = 0
    """All ranks' private pages at one moment."""
    with_files: int = 0
    """The same, plus their mapped files. Libraries count once for each rank."""
    shared: int = 0
    """Shared memory, counted once."""
    growth: int = 0
    """The most that one rank's private pages rose above their first reading."""

    def __post_init__(self) -> None:
        self.first = [read_bytes(pid, "status", "RssAnon")[0] for pid in self.pids]

    def sample(self) -> None:
        """Read the kernel's counters, which takes microseconds and no lock that the ranks need."""
        readings = [read_bytes(pid, "status", "RssAnon", "RssFile", "RssShmem") for pid in self.pids]
        private, files, shared = zip(*readings, strict=True)
        self.private = max(self.private, sum(private))
        self.with_files = max(self.with_files, sum(private) + sum(files))
        self.shared = max(self.shared, *shared)
        self.growth = max(self.growth, *(now - first for now, first in zip(private, self.first, strict=True)))

    def finish(self) -> None:
        """Add up each rank's share of the shared pages. This walks page tables, so it waits until timing is over."""
        self.sample()
        if self.shared:
            self.shared = max(self.shared, sum(read_bytes(pid, "smaps_rollup", "Pss_Shmem")[0] for pid in self.pids))

    @property
    def total(self) -> int:
        return self.private + self.shared

    @property
    def resident(self) -> int:
        return self.with_files + self.shared

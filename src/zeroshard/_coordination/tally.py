"""How many collectives the user's code has issued on this rank, which tells whether it is ahead of another."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from zeroshard._torch_private import collective_counts


class Tally:
    def __init__(self) -> None:
        self._baseline = collective_counts()  # those that do not count as the user's
        self._lock = threading.RLock()

    def restart(self) -> None:
        """Count from here. gloo counts sends too, which would leave ranks unequal for good.

        Call it inside a meeting that all ranks reach with no collective half issued.
        """
        self._baseline = collective_counts()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        with self._lock:
            before = collective_counts()
            yield
            for group, count in collective_counts().items():
                self._baseline[group] = self._baseline.get(group, 0) + count - before.get(group, 0)

    def read(self, *, wait: bool) -> dict[str, int]:
        """By process group. The service thread must not wait for a launch, and then knows of none."""
        if not self._lock.acquire(blocking=wait):
            return {}
        try:
            return {group: count - self._baseline.get(group, 0) for group, count in collective_counts().items()}
        finally:
            self._lock.release()

"""Uneven data."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch.distributed as dist

from zeroshard._config import OverlapConfig
from zeroshard._coordination import coordinator_for

Batch = TypeVar("Batch")


def lockstep(batches: Iterable[Batch], *, process_group: dist.ProcessGroup | None = None) -> Iterator[Batch | None]:
    """Yield this rank's batches, then None until every rank has run out. Given None, call `skip_backward`."""
    group = process_group or (dist.group.WORLD if dist.is_initialized() else None)
    if group is None:
        yield from batches
        return
    coordinator = coordinator_for(group)

    def anyone_has(more: bool) -> bool:
        timeout = coordinator.timeout or OverlapConfig().sync_timeout_secs
        return any(coordinator.meet("lockstep()", more, timeout=timeout))

    for batch in batches:
        anyone_has(True)
        yield batch
    while anyone_has(False):
        yield None

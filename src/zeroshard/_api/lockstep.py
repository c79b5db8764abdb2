"""Uneven data."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch.distributed as dist
from torch import nn

from zeroshard._config import OverlapConfig
from zeroshard._engine import context_for, sharded_of
from zeroshard._engine.attach.backward import finish

Batch = TypeVar("Batch")


def lockstep(batches: Iterable[Batch], *, process_group: dist.ProcessGroup | None = None) -> Iterator[Batch | None]:
    """Yield this rank's batches, then None until every rank has run out. Given None, call `skip_backward`."""
    group = process_group or (dist.group.WORLD if dist.is_initialized() else None)
    if group is None:
        yield from batches
        return
    session = context_for(group, OverlapConfig().sync_timeout_secs).session

    def anyone_has(more: bool) -> bool:
        return any(session.meet("lockstep()", more))

    for batch in batches:
        anyone_has(True)
        yield batch
    while anyone_has(False):
        yield None


def skip_backward(model: nn.Module) -> None:
    """Stand in for forward and backward on a rank that has no batch. It then clips and steps as usual.

    The rank adds zero to the sum of gradients, which is still divided by the number of ranks.
    """
    (backward := sharded_of(model).engine.backward).lifetime.check()
    if backward.syncing:
        finish(backward.session)

"""Blocks that run collectives, as tensor parallelism's do. Each is recomputed by all its ranks, or by none."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from zeroshard._engine.attach.contexts import noting_groups
from zeroshard._engine.device import HOST, plain
from zeroshard._torch_private import serves_cpu


class Partners:
    """Those ranks may be another shard group's, and a rank may turn frugal alone. So they ask once for each forward."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._groups: dict[int, list[dist.ProcessGroup]] = {}  # of each block that has run
        self._agreed: dict[tuple[dist.ProcessGroup, ...], int] = {}  # in this forward pass
        self._last = -1

    @contextmanager
    def deciding(self, block: int, wanted: int) -> Iterator[bool]:
        """A context for one call, which says whether to recompute it. This rank wants that of `wanted` blocks."""
        if block <= self._last:
            self._agreed.clear()
        self._last, known = block, block in self._groups
        groups = self._groups.setdefault(block, [])
        recomputed = not known or block < self._most(tuple(group for group in groups if group.size() > 1), wanted)
        with noting_groups(groups):
            yield recomputed

    def _most(self, groups: tuple[dist.ProcessGroup, ...], wanted: int) -> int:
        if groups and groups not in self._agreed:
            for group in groups:
                with plain():
                    count = torch.tensor([wanted], device=HOST if serves_cpu(group) else self._device)
                    dist.all_reduce(count, dist.ReduceOp.MAX, group)
                    wanted = int(count)
            self._agreed[groups] = wanted
        return self._agreed.get(groups, wanted)

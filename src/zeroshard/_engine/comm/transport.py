"""What every transport offers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from zeroshard._engine.device import Device, Pool

# Takes the ranks' parts of this rank's range, which are valid only during the call. It may overwrite the first.
Consume = Callable[[list[Tensor]], None]


@dataclass(frozen=True)
class Peers:
    """The ranks that a transport joins. Within it they are known by their position in `ranks`."""

    ranks: tuple[int, ...]  # as the model's process group numbers them
    rank: int
    one_host: bool

    @functools.cached_property
    def size(self) -> int:
        return len(self.ranks)

    @functools.cached_property
    def others(self) -> list[int]:
        """They start after this rank, so that ranks do not all address one peer first."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]


class Transport:
    """That of a group of one rank, and the base of the others.

    All ranks of the group make the same calls in the same order, inside jobs of `Device.launch`. So a call is
    finished in the order of its stream when it returns.
    """

    name = "none"
    _least_pooled = 1 << 20  # bytes

    def __init__(self, peers: Peers, device: Device, *, retain: bool) -> None:
        self.peers = peers
        self.device = device
        self.pool = Pool(self.allocate, self._least_pooled if retain and not device.caches else math.inf)
        self.bytes_sent = 0

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Long-lived memory that this transport sends from at no extra cost."""
        return self.device.allocate(numel, dtype)

    def share(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        """One buffer that all ranks of the group address, if they can. All must ask."""
        return self.allocate(numel, dtype) if self.peers.size == 1 else None

    def gather(self, cuts: Sequence[int], buffer: Tensor) -> None:
        """Fill the other ranks' ranges of `buffer` with theirs."""

    def gather_from(self, cuts: Sequence[int], buffer: Tensor, own: Tensor) -> None:
        """As `gather`, which others may call in its place. `own` is this rank's range, of the same dtype and device."""
        buffer[cuts[self.peers.rank] : cuts[self.peers.rank + 1]].copy_(own)
        self.gather(cuts, buffer)

    def exchange(self, cuts: Sequence[int], buffer: Tensor, consume: Consume) -> None:
        """Hand each rank its range of every rank's `buffer`: its own first, then by rank."""
        consume([buffer])

    def reduce(self, cuts: Sequence[int], buffer: Tensor, target: Tensor, *, add: bool) -> None:
        """Set `target` to this rank's range of the mean of the buffers, or add that. `buffer` may be overwritten."""
        self.exchange(cuts, buffer, lambda parts: accumulate(target, parts, 1 / self.peers.size, add=add))


def ranges(buffer: Tensor, cuts: Sequence[int]) -> tuple[Tensor, ...]:
    """Each rank's range of a flat buffer."""
    return buffer.split_with_sizes([stop - start for start, stop in pairwise(cuts)])


def accumulate(target: Tensor, parts: list[Tensor], scale: float, *, add: bool) -> None:
    """Set `target` to the scaled sum of `parts`, or add that to it. The first part may be overwritten.

    Without `add`, either of the first two parts may be `target`.
    """
    total, *rest = parts
    if rest or total.dtype != target.dtype:
        total = widened(total)
    into = total if add or total.dtype != target.dtype else target
    for part in rest:
        total = torch.add(total, part, out=into)
    if add:
        target.add_(total, alpha=scale)
    else:
        torch.mul(total, scale, out=target)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

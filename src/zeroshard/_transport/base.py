"""What every transport offers."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from zeroshard._coordination import Coordinator
from zeroshard._storage import Pool, allocate
from zeroshard._transport.lane import Lane

# Receives the parts of this rank's range, to be summed in the order given. It may run on another thread.
Deliver = Callable[[list[Tensor]], None]


class Pending:
    """A transfer in flight. It keeps its buffers alive until it has been waited for."""

    def __init__(self, finish: Callable[[], None] | None = None, done: Callable[[], bool] = lambda: False) -> None:
        self._finish = finish
        self._done = done

    def done(self) -> bool:
        """Whether `wait` is known to cost nothing."""
        return self._finish is None or self._done()

    def wait(self) -> None:
        """On an accelerator this makes the current stream wait, not the host."""
        finish, self._finish, self._done = self._finish, None, lambda: True
        if finish is not None:
            finish()

    def finish_in(self, lane: Lane) -> "Pending":
        """The same transfer, whose last steps are enqueued now, in `lane`. Its buffers live until it is waited for."""
        held = self._finish
        with lane.beside_compute():
            self.wait()
        return Pending.of(lane, held)

    @staticmethod
    def of(lane: Lane, held: object) -> "Pending":
        """The work that is in `lane` now, which uses `held`."""
        mark = lane.mark()
        return Pending() if mark is None else Pending(lambda held=held: lane.rejoin(mark))  # type: ignore[misc]

    def around(self, wait: Callable[[Callable[[], None]], None]) -> "Pending":
        """The same transfer, waited for by calling `wait` with this one's way of waiting."""
        return Pending(lambda: wait(self.wait), self.done)


@dataclass(frozen=True)
class Peers:
    """The ranks that a transport joins. Within it they are known by their position in `members`."""

    coordinator: Coordinator
    members: tuple[int, ...]  # as the coordinator numbers them
    timeout: float

    @property
    def rank(self) -> int:
        return self.members.index(self.coordinator.rank)

    @property
    def size(self) -> int:
        return len(self.members)

    @cached_property
    def one_host(self) -> bool:
        return len({self.coordinator.hosts[member] for member in self.members}) == 1


@dataclass(frozen=True)
class Transfer:
    """One gather or reduction, described alike on every rank that takes part."""

    cuts: Sequence[int]
    dtype: torch.dtype
    askers: Sequence[int]  # who takes the gathered buffer, or gives to the sum; never empty
    tag: int  # tells it from others in flight


class Transport(ABC):
    """Every rank of the group makes the same calls in the same order."""

    name = "network"
    # Whether a launch blocks until the peers launch too. Such a transport gains nothing by skipping a vote.
    blocking = False
    any_thread = False  # whether a thread other than the user's may launch and wait, one at a time

    def __init__(self, peers: Peers, device: torch.device, *, retain: bool) -> None:
        self.peers = peers
        self.rank = peers.rank
        self.device = device
        self.pool = Pool(device, self.allocate, retain=retain)
        self.bytes_sent = 0

    @property
    def overlaps(self) -> bool:
        """Whether transfers run beside compute. Between CPU ranks of one host they are work for the same cores."""
        return not (self.any_thread and self.peers.one_host)

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Long-lived memory that this transport sends from at no extra cost."""
        return allocate(numel, dtype, self.device)

    def share(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        """One buffer that all ranks of the group address, if they can. It never needs gathering. A meeting."""
        return None

    @abstractmethod
    def gather(self, transfer: Transfer, shard: Tensor, out: Tensor | None) -> Pending:
        """Fill the askers' `out` with every rank's `shard`, which may rest off the device or be its range of `out`."""

    @abstractmethod
    def scatter(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver) -> Pending:
        """Hand each rank its range of every asker's `buffer`: its own first, then by rank."""

    def reduce(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver, landing: Tensor | None) -> Pending:
        """As `scatter`, but parts may arrive already summed, and `buffer` may be overwritten.

        `landing` is memory like this rank's range, in which a part may arrive.
        """
        return self.scatter(transfer, buffer, deliver)

    def _others(self, ranks: Sequence[int] | None = None) -> list[int]:
        """`ranks`, or all, without this one. They start after it, so that ranks do not all address one peer first."""
        size = self.peers.size
        others = (rank for rank in (range(size) if ranks is None else ranks) if rank != self.rank)
        return sorted(others, key=lambda rank: (rank - self.rank) % size)

    def _place_own(self, transfer: Transfer, shard: Tensor, out: Tensor) -> Tensor:
        """Put `shard` in its range of `out`, and return that range."""
        own = out[transfer.cuts[self.rank] : transfer.cuts[self.rank + 1]]
        if own.data_ptr() != shard.data_ptr():
            own.copy_(shard, non_blocking=True)
        return own


def tag_of(key: object) -> int:
    """A transfer's tag: equal on all ranks for equal keys, and below those of the side path."""
    return zlib.crc32(repr(key).encode()) >> 3


def ranges(buffer: Tensor, cuts: Sequence[int]) -> tuple[Tensor, ...]:
    """Each rank's range of a flat buffer."""
    return buffer.split_with_sizes([stop - start for start, stop in pairwise(cuts)])


def sum_into(target: Tensor, parts: list[Tensor], *, add: bool) -> None:
    """Set `target` to the sum of `parts`, or add that sum to it: the same bits wherever `target` rests.

    The first of several parts may be overwritten. Without `add`, one of the parts may be `target` itself.
    """
    total, *rest = parts
    if rest:
        total = total.to(torch.promote_types(total.dtype, torch.float32))
        for part in rest[:-1]:
            total += part
        if not add and (target.dtype, target.device) == (total.dtype, total.device):
            torch.add(total, rest[-1], out=target)
            return
        total += rest[-1]
    if not add:
        target.copy_(total, non_blocking=True)
    elif target.device == total.device:
        target += total.to(target.dtype)
    else:  # on the device, in stream order
        target.copy_(target.to(total.device, non_blocking=True).add_(total.to(target.dtype)), non_blocking=True)

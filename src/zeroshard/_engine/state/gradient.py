"""One unit's gradient on one rank: what this rank has yet to send, and its range of the mean over the ranks."""

import functools
import threading
from collections.abc import Iterable
from enum import Enum, auto

import torch
from torch import Tensor

from zeroshard._engine.device import Tier
from zeroshard._engine.state.member import Member
from zeroshard._torch_private import foreach_copy, foreach_zero


class Sum:
    """A running sum that is laid out like the shard. Clearing a member only marks it, since others may still read."""

    def __init__(self, members: list[Member], tensor: Tensor, tier: Tier) -> None:
        self.tensor = tensor
        self.tier = tier
        self.cleared = set(range(len(members)))  # members that count as zero, whatever their memory holds
        self.norms: Tensor | None = None  # of `parts`, if they were taken on the way off the device
        self._members = members

    @functools.cached_property
    def parts(self) -> list[Tensor]:
        """This rank's part of each member."""
        return [member.in_shard(self.tensor) for member in self._members]

    @property
    def empty(self) -> bool:
        return len(self.cleared) == len(self._members)

    @property
    def nbytes(self) -> int:
        return min(self.tensor.nbytes, self.tensor.untyped_storage().nbytes())

    def reserve(self) -> None:
        if self.nbytes < self.tensor.nbytes:
            self.tensor.untyped_storage().resize_(self.tensor.nbytes)

    def claim(self, *, reserve: bool = True) -> list[Member] | None:
        """Before something is added. Returns the members to zero first, or None if all may be overwritten."""
        if reserve:
            self.reserve()
        zeroed = None if self.empty else [self._members[index] for index in self.cleared]
        self.cleared, self.norms = set(), None
        return zeroed

    def values(self) -> Tensor:
        """The tensor, with real zeros."""
        if self.cleared:
            zeroed = self.claim()
            with self.tier.using(self.tensor, write=True):
                foreach_zero([self.tensor] if zeroed is None else [self.parts[member.index] for member in zeroed])
        return self.tensor

    def vacate(self) -> None:
        """Give the memory up until the next `reserve`. Views of it stay valid."""
        if self.empty and (storage := self.tensor.untyped_storage()).resizable():
            storage.resize_(0)


class Phase(Enum):
    FINAL = auto()  # `total` is the whole story, and `present` is equal on all ranks
    ACCUMULATING = auto()  # gradients are arriving here or on other ranks, until the next meeting finalizes them


class Gradient:
    """The training thread changes it. The side path's thread only adds to `inbox`, and both hold `lock` for that."""

    def __init__(self, members: list[Member]) -> None:
        self.phase = Phase.FINAL
        self.present: set[int] = set()  # members whose `.grad` is not None on any rank, when last finalized
        self.used: set[int] = set()  # members that this rank has had a gradient for since then
        self.unstepped: set[int] = set()  # members that any rank has used since they were last stepped
        self.spoiled: set[int] = set()  # members that hold part of an abandoned pass, until the user clears them

        self.arrived: dict[int, Tensor] = {}  # from autograd, and in no flat buffer yet
        self.assigned: dict[int, Tensor] = {}  # what the user put in `.grad`; it counts as this rank's gradient
        self.local: Tensor | None = None  # stage 1's flat buffer; `total` lies inside it for as long as it can
        self.filled: set[int] = set()  # members with values in `local` that have not been sent
        self.total: Sum | None = None
        self.inbox: Sum | None = None  # on the host: what came over the side path
        self.averaged = True  # whether `total` is equal in all shard groups

        self.reductions = 0  # since it was final
        self.discarded = 0  # how many of those had come when the user last cleared a gradient
        self.lock = threading.RLock()
        self._in_local: list[Tensor] = []
        self._members = members

    @property
    def inside_local(self) -> bool:
        if self.local is None or self.total is None:
            return False
        return 0 <= self.total.tensor.data_ptr() - self.local.data_ptr() < self.local.nbytes

    def is_zero(self, member: Member) -> bool:
        return self.total is None or member.index in self.total.cleared

    def values(self) -> Tensor:
        """`total`'s tensor, with real zeros for the present members. The caller may write to it."""
        assert self.total is not None
        if self.total.cleared & self.present:
            self.total.values()
            self._clear_absent()
        self.total.norms = None
        return self.total.tensor

    def clear(self, indices: set[int]) -> None:
        """Mark these members' gradients as zero."""
        with self.lock:
            self.discarded = self.reductions
            self.filled -= indices
            for held in filter(None, (self.arrived, self.assigned)):
                for index in indices:
                    held.pop(index, None)
            for running in filter(None, (self.total, self.inbox)):
                running.cleared |= indices
            self.spoiled -= indices

    def add(self, index: int, values: Tensor, dtype: torch.dtype) -> None:
        """One more of this rank's gradients for a member. Several are summed in `dtype`."""
        earlier = self.arrived.get(index)
        self.arrived[index] = values if earlier is None else earlier.to(dtype) + values
        self.used.add(index)

    def copy_in(self, buffer: Tensor, filled: set[int]) -> None:
        """Move what has arrived into a flat buffer, in one kernel. It is added where `filled` says there are values."""
        arrived, self.arrived = self.arrived, {}
        for index in filled.intersection(arrived):
            self._members[index].in_whole(buffer).add_(arrived.pop(index))
        if arrived:
            foreach_copy([self._place(index, buffer) for index in arrived], list(arrived.values()))
            filled.update(arrived)

    def _place(self, index: int, buffer: Tensor) -> Tensor:
        if buffer is not self.local:
            return self._members[index].in_whole(buffer)
        self._in_local = self._in_local or [member.in_whole(buffer) for member in self._members]
        return self._in_local[index]

    def zero_gaps(self, buffer: Tensor, filled: Iterable[int]) -> None:
        """Zero the padding, and the members that have no values."""
        gaps, end = [], 0
        for index in sorted(filled):
            member = self._members[index]
            if member.offset > end:
                gaps.append(buffer[end : member.offset])
            end = member.offset + member.numel
        if end < len(buffer):
            gaps.append(buffer[end:])
        if gaps:
            foreach_zero(gaps)

    def finalize(self, used: set[int]) -> None:
        """`used` is what any rank has used."""
        assert not (self.arrived or self.filled or self.inbox)
        self.present |= used
        self.unstepped |= used
        self.phase, self.used, self.averaged = Phase.FINAL, set(), True
        self.reductions = self.discarded = 0
        self._clear_absent()

    def _clear_absent(self) -> None:
        """So that the sum is empty once the user has cleared all that `.grad` shows."""
        if self.total is not None and len(self.present) < len(self._members):
            self.total.cleared |= set(range(len(self._members))) - self.present

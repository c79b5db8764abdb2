"""One unit's weights on one rank."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import torch
from torch import Tensor

from zeroshard._engine.device import HOST, Tier, carve
from zeroshard._engine.state.gradient import Gradient
from zeroshard._engine.state.member import Member
from zeroshard._engine.state.policy import Residence, Tiers, shard_dtype
from zeroshard._plan import Layout

_NOTHING = torch.empty(0, device=HOST)


class Unit:
    def __init__(
        self,
        index: int,
        layout: Layout,
        rank: int,
        device: torch.device,
        tiers: Tiers,
        residence: Residence,
        whole: Tensor | None,
    ) -> None:
        """`whole` is the flat buffer of a unit that is not `SHARDED`."""
        self.index = index
        self.layout = layout
        self.name, self.kind, self.size = layout.name, layout.kind, layout.size
        self.rank = rank
        self.start, self.stop = layout.cuts[rank : rank + 2]
        self.members = [Member(layout, entry, rank, device, (index, i)) for i, entry in enumerate(layout.entries)]
        self.offsets = [member.offset for member in self.members]
        more = len(self.members) - 1
        self.description = self.members[0].name + (f" and {more} more" if more else "")
        self.tiers = tiers
        self.residence = residence
        self.whole = _NOTHING if whole is None else whole
        if whole is None:
            dtype = shard_dtype(self.kind, residence, tiers.parameters is tiers.optimizer)
            self.shard = tiers.parameters.allocate(self.stop - self.start, dtype)
        else:
            self.shard = carve(whole, self.start, (self.stop - self.start,))
        self.master: Tensor | None = None  # master weights, unless `shard` has their dtype
        self.fingerprint: Tensor | None = None  # of the range of `whole` that was made from offloaded master weights
        self.update: Future[None] | None = None  # a step on the host that may still be running
        self.gradient = Gradient(self.members)
        self._resting = residence, self.whole

    def fill(self, values: Tensor) -> None:
        """Take the first values, a whole flat buffer in the exact dtype."""
        own = values[self.start : self.stop]
        with self.tiers.parameters.using(self.shard, write=True):
            self.shard.copy_(own)
        if self.kind.has_master:
            self.ensure_master(own)
        if self.residence is Residence.WHOLE:
            self.whole.copy_(values)

    def ensure_master(self, values: Tensor | None = None) -> None:
        """A unit that was frozen at first has no master weights until this is called."""
        if self.master is None and self.shard.dtype != self.kind.exact:
            self.master = self.tiers.optimizer.allocate(self.stop - self.start, self.kind.exact)
            with self.tiers.optimizer.using(self.master, write=True):
                self.master.copy_(self.shard if values is None else values)

    def move_weights(self, tiers: Tiers) -> None:
        """Let the shard and the master weights rest in other tiers. Nothing of the unit's may be in flight."""
        (exact, rests), residence = self.exact(), self._resting[0]

        def placed(tier: Tier, dtype: torch.dtype) -> Tensor:
            if tier is rests and dtype == exact.dtype:
                return exact
            return tier.allocate(len(exact), dtype).copy_(exact)

        shard = self.shard
        if residence is Residence.SHARDED:
            shard = placed(tiers.parameters, shard_dtype(self.kind, residence, tiers.parameters is tiers.optimizer))
        master = None if shard.dtype == exact.dtype else placed(tiers.optimizer, exact.dtype)
        self.shard, self.master, self.tiers, self.fingerprint = shard, master, tiers, None

    def exact(self) -> tuple[Tensor, Tier]:
        """This rank's range of the values that the optimizer updates, and where it rests."""
        return (self.shard, self.tiers.parameters) if self.master is None else (self.master, self.tiers.optimizer)

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        """The exact range, to be written inside a meeting that then publishes the unit."""
        exact, tier = self.exact()
        with tier.using(exact, write=True):
            yield exact

    def take_edits(self) -> None:
        """Bring the exact range up to date with what the user wrote to ordinary parameters."""
        own, self.fingerprint = self.whole[self.start : self.stop], None
        with self.editing() as exact:
            if exact.data_ptr() != own.data_ptr():
                keep_edits(exact, own)

    def become_whole(self, whole: Tensor) -> None:
        assert self.residence is not Residence.WHOLE
        self.residence, self.whole = Residence.WHOLE, whole

    def rest(self) -> None:
        """Undo `become_whole`."""
        assert self.residence is Residence.WHOLE
        (self.residence, self.whole), self.fingerprint = self._resting, None

    def release(self) -> None:
        self.whole = self.shard = _NOTHING
        self.master = self.fingerprint = None
        self.tiers.parameters.release()
        self.tiers.optimizer.release()
        self._resting = self.residence, _NOTHING
        self.gradient = Gradient(self.members)


def keep_edits(exact: Tensor, seen: Tensor) -> Tensor:
    """Overwrite `exact` where `seen`, which may have been rounded from it, has been changed since."""
    seen = seen.to(exact.device)
    if exact.dtype == seen.dtype:
        return exact.copy_(seen)
    return torch.where(exact.to(seen.dtype) == seen, exact, seen, out=exact)

"""Gathering flat buffers: the few that are held at a time, and prefetching the next.

Nothing is ever freed here, only let go of: a buffer lives for as long as anything refers to it, so a weight that a
module kept, or a view that autograd saved, can never dangle.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from zeroshard._engine.device import Stream, Work, plain
from zeroshard._engine.runtime.offers import Offers
from zeroshard._engine.runtime.side import SidePath
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.schedule import Ask, Key, Response
from zeroshard._engine.state import Residence, Unit
from zeroshard._torch_private import label

_MOST_PREFETCHED = 4
_CAST_AT_ONCE = 1 << 22  # elements

# The last two units that had to be gathered, which tell forward from backward, and whether autograd has recorded.
_Trail = tuple[Unit | None, Unit | None, bool]
_NO_TRAIL: _Trail = (None, None, False)


@dataclass(slots=True)
class _Gather:
    buffer: Tensor
    work: Work


class Unsharder:
    def __init__(self, units: list[Unit], transfers: Transfers, offers: Offers, side: SidePath) -> None:
        self._transfers, self._offers, self._side = transfers, offers, side
        self._session, self._policy = transfers.context.session, transfers.policy
        self._largest = max(unit.size for unit in units)
        self._neighbours = {unit: {unit} for unit in units}
        self._coming: dict[Unit, _Gather] = {}
        self._held: dict[Unit, Tensor] = {}
        self._other: tuple[Key, Tensor] | None = None  # the last buffer that was read and is not of parameters
        self._next: dict[_Trail, Unit] = {}  # what followed the last time
        self._trail = _NO_TRAIL
        self._announced: Unit | None = None

    def used_together(self, units: set[Unit]) -> None:
        for unit in units:
            self._neighbours[unit] |= units

    def parameters(self, unit: Unit) -> Tensor:
        """The unit's flat buffer of parameters. Any rank may ask, alone."""
        if unit.residence is not Residence.SHARDED:
            if self._policy.strict and unit.residence is Residence.SHARED and unit is not self._announced:
                self._announced = unit  # no gather is needed, but the user's promise is still checked
                request = self._transfers.request(Ask.GATHER, ("use", unit.index), f"reading {unit.description}")
                self._session.transfer(request, lambda response: None)
            return unit.whole
        if unit not in self._held:
            recording = torch.is_grad_enabled()
            if self._policy.reshard_after_forward or not recording:
                # The small sites between large ones share a unit, which is kept so that each need not gather it anew.
                keep = self._neighbours[unit] | set([other for other in self._held if other.layout.merged][-1:])
                self._held = {other: buffer for other, buffer in self._held.items() if other in keep}
            with plain():
                self._held[unit] = self._gather_with_next(unit, recording)
        return self._held[unit]

    def read(self, subject: Key, what: str, patience: float | None = None) -> Tensor:
        """Any other buffer that the owners' offers make. Any rank may ask, alone."""
        if self._other is None or self._other[0] != subject:
            self._other = None
            with plain():
                self._other = subject, self._arrived(self._start(subject, what, patience))
        return self._other[1]

    def read_together(self, subject: Key, what: str) -> Tensor:
        """As `read`, for all ranks at once: inside a meeting, or as a bystander."""
        return self._arrived(self._launch(subject, what, self._buffer(subject)))

    def publish(self, unit: Unit) -> Work:
        """Inside a meeting: bring all that was made from the unit's exact values up to date with them."""
        exact, tier = unit.exact()
        gathers = unit.residence is Residence.WHOLE
        if exact is unit.shard and not gathers:
            return Work(None)

        def job() -> None:
            with tier.using(exact, write=False), unit.tiers.parameters.using(unit.shard, write=True):
                if exact is not unit.shard:
                    _copy(unit.shard, exact)
                if gathers and (own := unit.whole[unit.start : unit.stop]).data_ptr() != unit.shard.data_ptr():
                    _copy(own, unit.shard)
            if gathers:
                self._transfers.route(unit).gather(unit.layout.cuts, unit.whole)

        with label("gather", unit.name):
            return self._transfers.launch(Stream.GATHER, f"the new values of {unit.description}", job)

    def let_go(self, unit: Unit) -> None:
        """Backward is done with the unit."""
        self._held.pop(unit, None)

    def rest(self) -> None:
        """Let go of everything."""
        self._abandon(set(self._coming))
        self._held, self._other, self._announced = {}, None, None
        if self._trail != _NO_TRAIL:
            self._next.pop(self._trail, None)
            self._trail = _NO_TRAIL

    def _gather_with_next(self, unit: Unit, recording: bool) -> Tensor:
        learning = self._trail not in self._next and self._trail != _NO_TRAIL
        self._next[self._trail] = unit
        self._trail = (self._trail[1], unit, recording or self._trail[2])
        ahead = self._predict() if self._policy.overlap else []
        self._abandon(set(self._coming) - {unit, *ahead})
        for wanted in (unit, *ahead):
            if wanted not in self._coming:
                with label("gather", wanted.name):
                    self._coming[wanted] = self._start(("parameter", wanted.index), wanted.description)
        if learning and self._policy.overlap:
            self._session.untypical()
        return self._arrived(self._coming.pop(unit))

    def _predict(self) -> list[Unit]:
        """The units that came next the last time, up to and including the first sizeable one."""
        ahead: list[Unit] = []
        trail = self._trail
        while len(ahead) < _MOST_PREFETCHED and (unit := self._next.get(trail)) is not None:
            if unit.residence is not Residence.SHARDED or unit in self._held or unit in ahead:
                break
            ahead.append(unit)
            if unit.size * 8 >= self._largest:
                break
            trail = (trail[1], unit, trail[2])
        return ahead

    def _start(self, subject: Key, what: str, patience: float | None = None) -> _Gather:
        buffer = self._buffer(subject)  # first, so that running out of memory leaves the ranks in step

        def launch(response: Response) -> _Gather:
            if not response.side:
                return self._launch(subject, what, buffer)
            self._side.gather(response, buffer)
            return _Gather(buffer, Work(None))

        request = self._transfers.request(Ask.GATHER, subject, f"reading {what}", patience=patience)
        return self._session.transfer(request, launch)

    def _buffer(self, subject: Key) -> Tensor:
        cuts, dtype = self._offers.outline(subject)
        return self._offers.route(subject).pool.take(cuts[-1], dtype)

    def _launch(self, subject: Key, what: str, buffer: Tensor) -> _Gather:
        transport, (cuts, _) = self._offers.route(subject), self._offers.outline(subject)
        own, tier = self._offers.own(subject)

        def job() -> None:
            with tier.using(own, write=False):
                _copy(buffer[cuts[transport.peers.rank] : cuts[transport.peers.rank + 1]], own)
            transport.gather(cuts, buffer)

        return _Gather(buffer, self._transfers.launch(Stream.GATHER, f"a gather of {what}", job, buffer, own))

    def _arrived(self, gather: _Gather) -> Tensor:
        self._transfers.wait(gather.work)
        return gather.buffer

    def _abandon(self, units: set[Unit]) -> None:
        for unit in sorted(units, key=lambda unit: unit.index):
            self._arrived(self._coming.pop(unit))


def _copy(target: Tensor, source: Tensor) -> None:
    """A cast is left to the device. The host would make it in pageable memory, and wait for the copy."""
    if source.dtype == target.dtype or source.device == target.device or not source.is_cpu:
        target.copy_(source, non_blocking=True)
        return
    for into, part in zip(target.split(_CAST_AT_ONCE), source.split(_CAST_AT_ONCE), strict=True):
        into.copy_(part.to(target.device, non_blocking=True))

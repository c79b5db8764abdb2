"""Gathering flat buffers: the few that are held at a time, and prefetching the next.

Nothing is ever freed here, only let go of: a buffer lives for as long as anything refers to it, so a weight that a
module kept, or a view that autograd saved, can never dangle.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from zeroshard._engine.device import Cause, Stream, Work, plain
from zeroshard._engine.runtime.habit import Habit
from zeroshard._engine.runtime.offers import Offers
from zeroshard._engine.runtime.side import SidePath
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.schedule import Ask, Key, Response
from zeroshard._engine.state import Residence, Unit
from zeroshard._torch_private import in_backward, label

_Result = TypeVar("_Result")

_MOST_PREFETCHED = 4  # for each sizeable unit
_CAST_AT_ONCE = 1 << 22  # elements


@dataclass(slots=True)
class _Gather:
    buffer: Tensor
    work: Work


class Keeper(Protocol):
    """What decides, inside `generate`, which units are in `Unsharder.retained`."""

    def gathered(self, unit: Unit, buffer: Tensor) -> None: ...

    def news(self, unit: Unit) -> dict[Unit, int]:
        """What the other ranks must hear before the unit is gathered: how often some units have had no room."""

    def hear(self, losses: dict[Unit, int]) -> None:
        """Another rank's `news`. Called on another thread."""

    def retrying(self, action: Callable[[], _Result]) -> _Result:
        """Call `action` again, with a unit less, for as long as it runs out of memory."""


class Unsharder:
    def __init__(self, units: list[Unit], transfers: Transfers, offers: Offers, side: SidePath) -> None:
        self._units, self._transfers, self._offers, self._side = units, transfers, offers, side
        self._session, self._policy = transfers.context.session, transfers.policy
        # These two may be set between steps, alike on all ranks.
        self.kept: set[Unit] = set()  # the units that stay gathered from a training pass until they change
        self.prefetch = 1  # how many sizeable units are gathered ahead
        self.keeper: Keeper | None = None
        self.retained: dict[Unit, Tensor] = {}  # the units that stay gathered from one pass to the next
        self.ceiling: int | None = None  # the bytes of the device that a keeper must stay within
        self._staying: dict[Unit, Tensor] = {}  # of those in `kept`
        self._largest = max(unit.size for unit in units)
        self._neighbours = {unit: {unit} for unit in units}
        self._coming: dict[Unit, _Gather] = {}
        self._held: dict[Unit, Tensor] = {}
        self._other: tuple[Key, Tensor] | None = None  # the last buffer that was read and is not of parameters
        self._habits: defaultdict[Hashable, Habit] = defaultdict(Habit)
        self._habit = self._habits[None]
        self._reads = Habit()  # between passes, as a `state_dict()` makes them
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
        if self._reads.begun and self._in_pass():
            self._end_reads()
        if unit not in self._held:
            recording = torch.is_grad_enabled()
            if self._policy.reshard_after_forward or not recording:
                # The small sites between large ones share a unit, which is kept so that each need not gather it anew.
                keep = self._neighbours[unit] | set([other for other in self._held if other.layout.merged][-1:])
                self._held = {other: buffer for other, buffer in self._held.items() if other in keep}
            if unit in self._staying:
                return self._staying[unit]
            with plain():
                self._held[unit] = self._retained_or_gathered(unit, recording)
            if unit in self.kept and self._habit.recording and not self._reads.begun:
                self._staying[unit] = self._held[unit]
        return self._held[unit]

    def read(self, subject: Key, what: str, patience: float | None = None) -> Tensor:
        """Any other buffer that the owners' offers make. Any rank may ask, alone."""
        if self._other is None or self._other[0] != subject:
            self._other = None
            self._other = subject, self.read_afresh(subject, what, patience)
        return self._other[1]

    def read_afresh(self, subject: Key, what: str, patience: float | None = None) -> Tensor:
        """As `read`, but the buffer is the caller's alone."""
        with plain():
            return self._arrived(self._start(subject, what, patience))

    def read_together(self, subject: Key, what: str) -> Tensor:
        """As `read`, for all ranks at once: inside a meeting, or as a bystander."""
        return self._arrived(self._launch(subject, what, self._buffer(subject)))

    def overhear(self, subject: Key) -> None:
        """On the server thread: what `_tell` has sent."""
        if subject[0] == "lost" and (keeper := self.keeper) is not None:
            keeper.hear({self._units[index]: count for index, count in json.loads(subject[1])})

    def publish(self, unit: Unit) -> Work:
        """Inside a meeting: bring all that was made from the unit's exact values up to date with them."""
        self._staying.pop(unit, None)
        exact, tier = unit.exact()
        gathers = unit.residence is Residence.WHOLE
        if exact is unit.shard and not gathers:
            return Work(None)

        def job() -> None:
            copying = self._transfers.device.waits.copying(Cause.GATHERS, tier.offloaded)
            with copying, tier.using(exact, write=False), unit.tiers.parameters.using(unit.shard, write=True):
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

    def held_bytes(self) -> int:
        """Of all the gathered units that it holds or awaits."""
        coming = {unit: gather.buffer for unit, gather in self._coming.items()}
        return sum(buffer.nbytes for buffer in (coming | self._held | self._staying | self.retained).values())

    def drop_prefetched(self) -> bool:
        """For want of memory. Returns whether there was anything."""
        coming = set(self._coming)
        self._abandon(coming)
        return bool(coming)

    def empty(self) -> None:
        """Let go of everything."""
        self._staying.clear()
        self.rest()

    def rest(self) -> None:
        """Let go of all but the kept units. One that the host is stepping is out of date without being published."""
        self._staying = {u: buffer for u, buffer in self._staying.items() if u in self.kept and u.update is None}
        self.retained.clear()
        self.end_forward()

    def follow(self, order: Hashable) -> None:
        """From here on, prefetch by what followed in passes of this name. None is that of all ordinary passes."""
        self._habit = self._habits[order]
        self._habit.restart()

    def end_forward(self) -> None:
        """As `rest`, but what is retained stays too."""
        self._abandon(set(self._coming))
        self._held, self._other, self._announced = {}, None, None
        self._habit.end()
        self._reads.end()

    def _in_pass(self) -> bool:
        return self._session.in_pass or in_backward()

    def _end_reads(self) -> None:
        """A pass must not find what they have left, or it would differ from its record, and from other ranks'."""
        self._reads.end()
        self._abandon(set(self._coming))
        if self._policy.reshard_after_forward or not self._habit.begun:
            self._held = {}

    def _retained_or_gathered(self, unit: Unit, recording: bool) -> Tensor:
        if self.keeper is None:
            self.retained.clear()  # a `generate` that yields has been left unfinished
            return self._gather_with_next(unit, recording)
        if (buffer := self.retained.get(unit)) is not None:
            self._session.spared()
            return buffer
        if losses := self.keeper.news(unit):
            self._tell(losses)
        self.keeper.gathered(unit, buffer := self._gather_with_next(unit, recording))
        return buffer

    def _tell(self, losses: dict[Unit, int]) -> None:
        """A fetch waits for no rank, and every rank's server hears of it."""
        text = json.dumps([(unit.index, count) for unit, count in losses.items()])
        self._session.transfer(self._transfers.request(Ask.FETCH, ("lost", text), "generating"), lambda response: None)

    def _gather_with_next(self, unit: Unit, recording: bool) -> Tensor:
        habit = self._habit if self._in_pass() else self._reads
        learning = habit.arrive(unit, recording)
        ahead = self._predict(habit) if self._policy.overlap else []
        self._abandon(set(self._coming) - {unit, *ahead})
        for wanted in (unit, *ahead, unit):  # again, since starting the others may have dropped it
            if wanted not in self._coming:
                with label("gather", wanted.name):
                    self._coming[wanted] = self._start(("parameter", wanted.index), wanted.description)
        if learning and self._policy.overlap and self.prefetch:
            self._session.untypical()
        return self._arrived(self._coming.pop(unit))

    def _predict(self, habit: Habit) -> list[Unit]:
        """The units that came next the last time, up to and including the last of `prefetch` sizeable ones."""
        ahead, sizeable = list[Unit](), 0
        for unit in islice(habit.ahead(), _MOST_PREFETCHED * self.prefetch):
            there = any(unit in found for found in (self._held, self._staying, self.retained, ahead))
            if there or unit.residence is not Residence.SHARDED:
                break
            ahead.append(unit)
            if (sizeable := sizeable + (unit.size * 8 >= self._largest)) == self.prefetch:
                break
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
        return self._with_room(functools.partial(self._offers.route(subject).pool.take, cuts[-1], dtype))

    def _with_room(self, action: Callable[[], _Result]) -> _Result:
        return action() if self.keeper is None else self.keeper.retrying(action)

    def _launch(self, subject: Key, what: str, buffer: Tensor) -> _Gather:
        transport, (cuts, _) = self._offers.route(subject), self._offers.outline(subject)
        own, tier = self._offers.own(subject)

        def job() -> None:
            if (own.dtype, own.device) == (buffer.dtype, buffer.device) and not tier.offloaded:
                return transport.gather_from(cuts, buffer, own)
            target = buffer[cuts[transport.peers.rank] : cuts[transport.peers.rank + 1]]
            with self._transfers.device.waits.copying(Cause.GATHERS, tier.offloaded), tier.using(own, write=False):
                self._with_room(functools.partial(_copy, target, own))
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

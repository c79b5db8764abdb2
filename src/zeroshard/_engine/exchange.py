"""An engine's transfers: its own, and this rank's part in what other ranks want."""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zeroshard._coordination import Ask, Verdict
from zeroshard._engine.modes import plain
from zeroshard._engine.side_path import SidePath
from zeroshard._engine.sources import Offer, offer
from zeroshard._engine.voting import Voter
from zeroshard._storage import HostPlace
from zeroshard._torch_private import label
from zeroshard._transport import Lane, Pending, Reducer, Transfer, tag_of

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.unit import Unit

_WARM_UP_STEPS = 2
IN_FLIGHT_BYTES = 1 << 25
_FENCE = -1  # in a reduction's key, in place of a unit: nothing is sent


class Exchange:
    """The engine's `Client` of the coordinator. A key starts with the engine's number; see `sources` for the rest."""

    def __init__(self, engine: "Engine", reducer: Reducer) -> None:
        self.side = SidePath(engine)
        self.engine = engine
        self.any_thread = reducer.transport.any_thread
        self._coordinator = engine.coordinator
        self._reducer = reducer
        self._transport = reducer.transport
        self._overlap = engine.config.overlap
        self._voter = Voter(engine)
        # For sums that go to pinned memory. A copy to a file would block the host, so that waits until it must.
        self._download = Lane(engine.device) if isinstance(engine.optimizer_place, HostPlace) else None
        self._reductions: deque[tuple[Unit, Pending]] = deque()  # only the user's thread touches it
        self._seeds = (0, 0)  # the engine's step, and how many seeds were drawn in it
        self._fenced = True
        self._warm_up_steps = _WARM_UP_STEPS if self._transport.overlaps else 0
        self._transport.pool.relieve = self._relieve

    def gather(self, source: list[Any], what: str, *, ahead: bool = False) -> Callable[[], Tensor]:
        """Start to bring together what the owners offer for `source`. Any rank may, alone. Call the result once."""
        arrived: list[Tensor] = []

        def launch(verdict: Verdict) -> Pending:
            # Not sooner: a reduction that the deputy had to finish first has left its buffer free.
            arrived.append(out := self._transport.pool.take(own.cuts[-1], own.tensor.dtype))
            if not verdict.side:
                return self._launch_gather(verdict, own, out)
            self.engine.timed(lambda: self.side.gather(verdict, own, out))
            return Pending()

        def arrive() -> Tensor:
            pending.wait()
            return arrived.pop()

        with label("gather", what):
            own = offer(self.engine, source)
            want = self._voter.want(Ask.GATHER, source, f"reading {what}")
            pending = self._voter.transfer(want, launch, what, ahead=ahead)
        return arrive

    def announce(self, unit: "Unit") -> None:
        """A unit that needs no gather is used. Under the user's promise that is still checked."""
        if not self._overlap.detect_unused_parameters:
            want = self._voter.want(Ask.GATHER, ["parameter", unit.index], f"reading {describe(unit)}")
            self._voter.vote(want)

    def fetch(self, source: list[Any], what: str) -> list[Any]:
        """What each owner has for `source`, of any size, on the CPU. Any rank may, alone."""
        want = self._voter.want(Ask.FETCH, source, f"reading {what}", promise=False)
        return self.side.fetch(self._coordinator.ask(want))

    def publish(self, unit: "Unit") -> Pending:
        """Inside a meeting, so with no vote: bring the ordinary parameters up to date with the shards."""
        if unit.whole is None:
            return Pending()
        key = [self.engine.number, "parameter", unit.index]
        with label("gather", unit.name):
            launched = self._launch_gather(Verdict(Ask.GATHER, key), offer(self.engine, key[1:]), unit.whole)
        return self._voter.awaited(launched, unit.name)

    def staging(self, unit: "Unit") -> Tensor:
        """A flat buffer in which to collect the unit's gradients."""
        # One large reduction keeps the link busy by itself, and each further one would hold a buffer of its size.
        while len(self._reductions) > 1 and sum(_nbytes(other) for other, _ in self._reductions) > IN_FLIGHT_BYTES:
            self._finish_oldest()
        return self._transport.pool.take(unit.size, unit.kind.reduce)

    def reclaim(self, unit: "Unit") -> None:
        """Wait until nobody reads stage 1's flat buffer: no reduction, and no rank looking at the last gradient."""
        if not self._fenced and unit.gradient.in_place:
            self._fenced = True
            self._voter.vote(self._voter.want(Ask.REDUCE, [_FENCE], "starting a backward pass", promise=False))
        while any(other is unit for other, _ in self._reductions):
            self._finish_oldest()

    def reduce(self, unit: "Unit") -> None:
        """Start to add this rank's gradients for the unit, if it has any, to their owners' sums."""
        buffer = unit.gradient.seal()
        if buffer is None:
            return

        def launch(verdict: Verdict) -> Pending:
            if verdict.side:
                self.engine.timed(lambda: self.side.reduce(verdict, buffer))
            return Pending() if verdict.side or verdict.void else self._launch_reduce(verdict, buffer)

        with label("reduce", unit.name):
            if self.any_thread:
                self._limit(self._overlap.max_pending_syncs - 1)
            doing = f"in backward, reducing the gradients of {describe(unit)}"
            want = self._voter.want(Ask.REDUCE, [unit.index], doing)
            self._reductions.append((unit, self._voter.transfer(want, launch, unit.name, ahead=True)))

    def drain(self) -> None:
        """Finish all reductions. Offloaded state may then be used by the host."""
        self._limit(0)
        self.engine.downloads.finish()

    def settled(self) -> None:
        """From here on any rank may read the gradients."""
        self._fenced = False

    def next_seed(self) -> int:
        """For rounding. It depends only on the rank and the place in the run, so a resumed run draws the same."""
        step = self.engine.steps
        self._seeds = (step, self._seeds[1] + 1 if self._seeds[0] == step else 1)
        return zlib.crc32(repr((self._coordinator.rank, self._seeds)).encode())

    def join(self, verdict: Verdict) -> None:
        if verdict.key[1] == _FENCE or not self.side.askers(verdict):
            return
        with plain():
            if verdict.ask == Ask.GATHER:
                self._launch_gather(verdict, offer(self.engine, verdict.key[1:]), None).wait()
            elif self.any_thread:
                self._launch_reduce(verdict, None).wait()
            else:
                unit, launched = self.engine.units[verdict.key[1]], self._launch_reduce(verdict, None)
                self._reductions.append((unit, self._voter.awaited(launched, unit.name)))

    def stand_in(self, verdict: Verdict) -> None:
        if verdict.key[1] != _FENCE:
            with plain():
                self.side.serve(verdict)

    def all_cleared(self, turn: int) -> None:
        self.engine.vacancy.all_cleared(turn)

    def release(self) -> None:
        self.engine.release()

    def _launch_gather(self, verdict: Verdict, own: Offer, out: Tensor | None) -> Pending:
        own.place.wake(own.tensor, write=False)
        launched = self._transport.gather(self._transfer(verdict, own.cuts, own.tensor.dtype), own.tensor, out)

        def then_rest(wait: Callable[[], None]) -> None:
            wait()
            own.place.rest(own.tensor)

        return launched.around(then_rest)

    def _launch_reduce(self, verdict: Verdict, buffer: Tensor | None) -> Pending:
        unit = self.engine.units[verdict.key[1]]
        if not self.any_thread:  # only now, since this rank may have joined others' reductions during its vote
            self._limit(self._overlap.max_pending_syncs - 1)
        transfer = self._transfer(verdict, unit.layout.cuts, unit.kind.reduce)
        deliver, landing = unit.gradient.receiver(giving=buffer is not None)
        launched = self._reducer.reduce(transfer, buffer, deliver, self.next_seed(), landing)
        return launched if self._download is None else launched.finish_in(self._download)

    def _transfer(self, verdict: Verdict, cuts: Sequence[int], dtype: torch.dtype) -> Transfer:
        return Transfer(cuts, dtype, self.side.askers(verdict), tag_of(verdict.key))

    def _limit(self, most: int) -> None:
        while len(self._reductions) > most:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        """Always the oldest: the order in which reductions are added must not depend on timing."""
        self._reductions.popleft()[1].wait()

    def _relieve(self) -> bool:
        """The pool is short of a buffer. It grows to what the link needs while warming up; after that we wait."""
        if self._coordinator.on_deputy or not self._reductions:
            return False
        if self._reductions[0][1].done() or self.engine.warm_steps >= self._warm_up_steps:
            self._finish_oldest()
            return True
        return False


def _nbytes(unit: "Unit") -> int:
    return unit.size * unit.kind.reduce.itemsize


def describe(unit: "Unit") -> str:
    """The unit's parameters, for a message."""
    more = len(unit.members) - 1
    return unit.members[0].name + (f" and {more} more" if more else "")

"""An engine's transfers: the vote before each, the launch, and this rank's part in what other ranks want."""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zeroshard._coordination import Ask, Verdict, Want
from zeroshard._engine.modes import plain
from zeroshard._engine.side_path import SidePath
from zeroshard._engine.sources import Offer, offer
from zeroshard._torch_private import label
from zeroshard._transport import Pending, Reducer, Transfer

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.unit import Unit

# How long a gather waits for an absent rank. On a CPU the side path is about as fast as the main one.
_PATIENCE_SECS = {"cpu": 0.5}
_ACCELERATOR_PATIENCE_SECS = 5.0
_WARM_UP_STEPS = 2
IN_FLIGHT_BYTES = 1 << 25
_FENCE = -1  # in a reduction's key, in place of a unit: nothing is sent


class Exchange:
    """The engine's `Client` of the coordinator. A key starts with the engine's number; see `sources` for the rest."""

    def __init__(self, engine: "Engine", reducer: Reducer) -> None:
        self.side = SidePath(engine)
        self.engine = engine
        self._coordinator = engine.coordinator
        self._reducer = reducer
        self._transport = reducer.transport
        self._overlap = engine.config.overlap
        self._patience = _PATIENCE_SECS.get(engine.device.type, _ACCELERATOR_PATIENCE_SECS)
        self._reductions: deque[tuple[Unit, Pending]] = deque()
        self._seeds = (0, 0)  # the engine's step, and how many seeds were drawn in it
        self._fenced = True
        self._transport.pool.relieve = self._relieve

    def gather(self, source: list[Any], what: str) -> tuple[Tensor, Pending]:
        """Start to bring together what the owners offer for `source`. Any rank may, alone."""
        key = [self.engine.number, *source]
        with label("gather", what):
            own = offer(self.engine, source)
            out = self._transport.pool.take(own.cuts[-1], own.tensor.dtype)
            verdict, confirm = self._vote(Ask.GATHER, key, f"reading {what}")
            if verdict.side:
                self.engine.timed(lambda: self.side.gather(verdict, own, out))
                return out, Pending()
            pending = self._awaited(self._launch_gather(verdict, own, out), what, confirm)
        if not self._overlap.enabled:
            pending.wait()
        return out, pending

    def announce(self, unit: "Unit") -> None:
        """A unit that needs no gather is used. Under the user's promise that is still checked."""
        if not self._overlap.detect_unused_parameters:
            self._vote(Ask.GATHER, [self.engine.number, "parameter", unit.index], f"reading {describe(unit)}")

    def fetch(self, source: list[Any], what: str) -> list[Any]:
        """What each owner has for `source`, of any size, on the CPU. Any rank may, alone."""
        want = Want(Ask.FETCH, [self.engine.number, *source], f"reading {what}", self._overlap.sync_timeout_secs)
        return self.side.fetch(self._coordinator.ask(want))

    def publish(self, unit: "Unit") -> Pending:
        """Inside a meeting, so with no vote: bring the ordinary parameters up to date with the shards."""
        if unit.whole is None:
            return Pending()
        key = [self.engine.number, "parameter", unit.index]
        with label("gather", unit.name):
            launched = self._launch_gather(Verdict(Ask.GATHER, key), offer(self.engine, key[1:]), unit.whole)
            pending = self._awaited(launched, unit.name)
        if not self._overlap.enabled:
            pending.wait()
        return pending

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
            self._vote(Ask.REDUCE, [self.engine.number, _FENCE], "starting a backward pass", promise=False)
        while any(other is unit for other, _ in self._reductions):
            self._finish_oldest()

    def reduce(self, unit: "Unit") -> None:
        """Start to add this rank's gradients for the unit, if it has any, to their owners' sums."""
        buffer = unit.gradient.seal()
        if buffer is None:
            return
        with label("reduce", unit.name):
            doing = f"in backward, reducing the gradients of {describe(unit)}"
            verdict, confirm = self._vote(Ask.REDUCE, [self.engine.number, unit.index], doing)
            if verdict.side:
                self.engine.timed(lambda: self.side.reduce(verdict, buffer))
            unit.gradient.sent()
            if not (verdict.side or verdict.void):
                self._launch_reduce(verdict, buffer, confirm)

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
        with plain():
            if verdict.ask == Ask.GATHER:
                if self.side.askers(verdict):
                    self._launch_gather(verdict, offer(self.engine, verdict.key[1:]), None).wait()
            elif verdict.key[1] != _FENCE and self.side.askers(verdict):
                self._launch_reduce(verdict, None)

    def stand_in(self, verdict: Verdict) -> None:
        if verdict.key[1] != _FENCE:
            with plain():
                self.side.serve(verdict)

    def release(self) -> None:
        self.engine.release()

    def _vote(self, ask: Ask, key: list[Any], doing: str, promise: bool = True) -> tuple[Verdict, Callable[[], None]]:
        """The verdict, and what to call before the transfer's result is used."""
        coordinator, timeout = self._coordinator, self._overlap.sync_timeout_secs
        promised = promise and not self._overlap.detect_unused_parameters
        want = Want(ask, key, doing, timeout, self._patience, promised)
        if not promised:
            return self.engine.timed(lambda: coordinator.ask(want)), lambda: None
        ticket = coordinator.tell(want)

        def confirm() -> None:
            coordinator.confirm(ticket, timeout)

        if self._transport.blocking:
            self.engine.timed(confirm)
        return Verdict(ask, key), confirm

    def _launch_gather(self, verdict: Verdict, own: Offer, out: Tensor | None) -> Pending:
        own.place.wake(own.tensor, write=False)
        launched = self._transport.gather(self._transfer(verdict, own.cuts, own.tensor.dtype), own.tensor, out)

        def then_rest(wait: Callable[[], None]) -> None:
            wait()
            own.place.rest(own.tensor)

        return launched.around(then_rest)

    def _launch_reduce(
        self, verdict: Verdict, buffer: Tensor | None, confirm: Callable[[], None] = lambda: None
    ) -> None:
        unit = self.engine.units[verdict.key[1]]
        self._limit(self._overlap.max_pending_syncs - 1)
        transfer = self._transfer(verdict, unit.layout.cuts, unit.kind.reduce)
        launched = self._reducer.reduce(transfer, buffer, unit.gradient.receiver(), self.next_seed())
        self._reductions.append((unit, self._awaited(launched, unit.name, confirm)))
        if not self._overlap.enabled:
            self._finish_oldest()

    def _transfer(self, verdict: Verdict, cuts: Sequence[int], dtype: torch.dtype) -> Transfer:
        tag = zlib.crc32(repr(verdict.key).encode()) >> 3
        return Transfer(cuts, dtype, self.side.askers(verdict), tag)

    def _awaited(self, pending: Pending, what: str, confirm: Callable[[], None] = lambda: None) -> Pending:
        def labelled(wait: Callable[[], None]) -> None:
            with label("wait", what):
                self.engine.timed(confirm)
                self.engine.timed(wait)

        return pending.around(labelled)

    def _limit(self, most: int) -> None:
        while len(self._reductions) > most:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        """Always the oldest: the order in which reductions are added must not depend on timing."""
        self._reductions.popleft()[1].wait()

    def _relieve(self) -> bool:
        """The pool is short of a buffer. It grows to what the link needs while warming up; after that we wait."""
        if self._reductions and (self._reductions[0][1].done() or self.engine.warm_steps >= _WARM_UP_STEPS):
            self._finish_oldest()
            return True
        return False


def _nbytes(unit: "Unit") -> int:
    return unit.size * unit.kind.reduce.itemsize


def describe(unit: "Unit") -> str:
    """The unit's parameters, for a message."""
    more = len(unit.members) - 1
    return unit.members[0].name + (f" and {more} more" if more else "")

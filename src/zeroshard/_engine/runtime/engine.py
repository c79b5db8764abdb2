"""One sharded model on one rank. It builds the parts, and gives each only those below it. None refers to it."""

from zeroshard._engine.device import plain
from zeroshard._engine.runtime.backward import Backward
from zeroshard._engine.runtime.lifetime import Life, Lifetime
from zeroshard._engine.runtime.meetings import Meetings
from zeroshard._engine.runtime.offers import Offers
from zeroshard._engine.runtime.reductions import Reductions, Surface
from zeroshard._engine.runtime.side import SidePath
from zeroshard._engine.runtime.stepper import Stepper
from zeroshard._engine.runtime.store import Store
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.runtime.unsharder import Unsharder
from zeroshard._engine.schedule import Key, Response
from zeroshard._engine.state import OptimizerShards, Unit


class Engine:
    """The facade for the layers above, and the session's `Client`."""

    def __init__(self, units: list[Unit], transfers: Transfers, bits: int | None, surface: Surface) -> None:
        self.units, self.transfers, self.transports = units, transfers, transfers.transports
        self.session, self.device, self.policy = transfers.context.session, transfers.device, transfers.policy
        self.names, self._surface = self.session.names, surface
        self.optimizers: list[OptimizerShards] = []
        offers = Offers(units, self.optimizers, transfers)
        self.lifetime = lifetime = Lifetime()
        self.side = SidePath(transfers, offers)
        self.unsharder = unsharder = Unsharder(units, transfers, offers, self.side)
        self.reductions = reductions = Reductions(units, transfers, self.side, surface, bits)
        self.stepper = Stepper(transfers, unsharder, surface)
        self.meetings = meetings = Meetings(units, transfers, lifetime, unsharder, reductions, self.stepper)
        self.store = Store(units, self.optimizers, transfers, lifetime, meetings, unsharder, self.stepper, self.side)
        self.backward = Backward(self.session, lifetime, units, transfers, meetings, unsharder, reductions, surface)
        self.meeting, self.writing, self.await_updates = meetings.meeting, meetings.writing, meetings.await_updates
        self.check_alive, self.vacate, self.broadcast = lifetime.check, self.backward.vacate, self.store.broadcast

    @property
    def released(self) -> bool:
        return self.lifetime.state is Life.RELEASED

    @property
    def asleep(self) -> bool:
        return self.lifetime.state is Life.ASLEEP

    @asleep.setter
    def asleep(self, asleep: bool) -> None:
        self.lifetime.state = Life.ASLEEP if asleep else Life.AWAKE

    def release_idle(self) -> int:
        """Give idle memory back, and return the bytes that are known."""
        self.reductions.drain()
        self.unsharder.empty()
        return sum(transport.pool.release_idle() for transport in self.transports) + self.device.release_cache()

    # What the session needs.

    def join(self, key: Key, *, void: bool) -> None:
        with plain():
            if key[1] == "reduce":
                self.reductions.join(self.units[key[2]], key[3], void=void)
            elif key[1] not in ("fence", "use"):
                self.unsharder.read_together(key[1:], "what another rank needs")

    def serve(self, response: Response) -> None:
        with plain():
            if response.key[1] == "reduce":
                self.reductions.serve(response, self.units[response.key[2]])
            elif response.key[1] == "fetch" and self.side.readers(response):
                self.side.serve_fetch(response, self.store.described(response.key[1:]))
            elif response.key[1] == "lost":
                self.unsharder.overhear(response.key[1:])
            elif response.key[1] not in ("fence", "use", "fetch"):
                self.side.serve_gather(response)

    def all_announced(self, turn: int) -> None:
        self.backward.cleared = turn

    def release(self) -> None:
        """Free the memory now: the engine's objects form cycles, which the garbage collector is slow to find."""
        self.lifetime.state = Life.RELEASED
        self.device.bind_thread()
        self.await_updates()
        self.unsharder.empty()
        self.reductions.drain()
        self.stepper.release()
        for shards in self.optimizers:
            shards.states.clear()
        self._surface.release()
        for unit in self.units:
            unit.release()
        for transport in self.transports:
            transport.pool.release_idle()

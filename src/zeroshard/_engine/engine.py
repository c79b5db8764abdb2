"""One sharded model on one rank: its parts, and the few verbs that everything above it uses."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._config import Config
from zeroshard._coordination import Meeting
from zeroshard._engine import backward
from zeroshard._engine.buffers import Buffers
from zeroshard._engine.cache import Cache
from zeroshard._engine.edits import keep_edits
from zeroshard._engine.exchange import Exchange
from zeroshard._engine.modes import Downloads, plain
from zeroshard._engine.optimizer_state import OptimizerState
from zeroshard._engine.registry import MEMBERS
from zeroshard._engine.settling import settled_meeting
from zeroshard._engine.unit import Member, Unit
from zeroshard._engine.vacancy import Vacancy
from zeroshard._errors import UnsupportedError
from zeroshard._plan import Scope
from zeroshard._storage import Place, Pool, Trimmer, trim_heap
from zeroshard._transport import Reducer


class Lease:
    """Held by what the user can reach: modules, and views of stand-ins. When all ranks' have died, the engine goes."""


class Engine:
    """It holds no module, or the model could never be collected. Made by `assemble`."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        reducer: Reducer,
        replicas: Reducer | None,
        parameter_place: Place,
        optimizer_place: Place,
    ) -> None:
        self.model = weakref.ref(model)
        self.config = config
        self.transport = reducer.transport  # within this rank's shard group
        self.replicas = replicas  # among the ranks that own the same ranges in the other groups
        self.coordinator = self.transport.peers.coordinator
        self.number = self.coordinator.next_number()
        self.device = self.transport.device
        self.parameter_place = parameter_place
        self.optimizer_place = optimizer_place  # also of master weights and gradient shards
        self.offloaded = parameter_place.offloaded or optimizer_place.offloaded

        self.tends_heap = self.device.type == "cpu" and config.memory.memory_defragmentation is not False
        self.trimmer = Trimmer()

        self.units: list[Unit] = []
        self.largest_unit = 0
        self.optimizers: list[OptimizerState] = []
        self.declared_scope: Scope | None = None  # for optimizers that come later
        self.lease: weakref.ref[Lease] | None = None
        self.buffers = Buffers(model, self.coordinator.group, self.device)
        self.downloads = Downloads(self.device, self.offloaded)
        self.vacancy = Vacancy(self)
        self.exchange = Exchange(self, reducer)
        self.cache = Cache(self)

        self.syncing = True  # False inside no_sync()
        self.released = False
        self.steps = 0  # optimizer steps of the whole run; checkpoints keep it, since it seeds compression
        self.warm_steps = 0  # those since the pools were last empty
        self.used: set[Member] = set()  # by any rank, since the last step
        self.unused: tuple[str, ...] = ()  # the trainable parameters that no rank used for the last step
        self.waited = 0.0

    @property
    def members(self) -> list[Member]:
        return [member for unit in self.units for member in unit.members]

    @property
    def pools(self) -> list[Pool]:
        return [self.transport.pool, *([self.replicas.transport.pool] if self.replicas else [])]

    @property
    def bytes_sent(self) -> int:
        across = self.replicas.transport.bytes_sent if self.replicas else 0
        return self.transport.bytes_sent + across + self.exchange.side.bytes_sent + self.buffers.bytes_sent

    def meeting(self, call: str, note: Any = None, *, transfers: bool = True) -> AbstractContextManager[Meeting]:
        """Only inside one may shards, gradients and optimizer state be changed. See `Coordinator.meeting`."""
        self.check_alive()
        backward.recover()
        return settled_meeting([self], call, note, transfers)

    @contextmanager
    def writing(self, call: str, units: Sequence[Unit], note: Any = None) -> Iterator[Meeting]:
        """A meeting in which these units are written to, through `Unit.editing`."""
        with self.meeting(call, note) as meeting:
            for unit in units:
                unit.absorb()
            yield meeting
            for pending in [self.exchange.publish(unit) for unit in units]:
                pending.wait()

    def exact_copy(self, member: Member) -> Tensor:
        """The whole parameter, at full precision, as a new CPU tensor. Any rank may ask, alone."""
        unit = member.unit
        with plain():
            if unit.master is not None:
                exact = member.in_whole(self.cache.other("exact", unit)).to("cpu", copy=True)
                return exact if unit.whole is None else keep_edits(exact, member.parameter.detach())
            seen = member.in_whole(self.cache.parameters(unit)) if unit.whole is None else member.parameter.detach()
            return seen.to("cpu", unit.kind.exact, copy=True)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside are no meetings, so each rank may run any number. Stage 1 sends nothing for them."""
        syncing, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = syncing

    def timed(self, wait: Callable[[], Any]) -> Any:
        """Call `wait`, and count its time as waiting for other ranks."""
        if self.coordinator.on_deputy:
            return wait()
        start, before = time.perf_counter(), self.waited
        try:
            return wait()
        finally:
            self.waited = before + time.perf_counter() - start

    def release_idle(self) -> int:
        """Give the pools' free buffers back, and return their bytes."""
        self.exchange.drain()
        self.cache.rest()
        self.warm_steps = 0
        return sum(pool.release_idle() for pool in self.pools)

    def check_alive(self, member: Member | None = None) -> None:
        if self.released:
            raise UnsupportedError(
                f"The sharded model{f' of {member.name}' if member else ''} has been deleted, and its shards with it. "
                "Keep a reference to the model, or take a copy with state_dict() or clone() first."
            )

    def release(self) -> None:
        """Free the memory now: the engine's objects form cycles, which the garbage collector is slow to find."""
        self.released = True
        self.cache = Cache(self)
        for state in self.optimizers:
            state.release()
        self.optimizers = []
        for unit in self.units:
            unit.release()
            for member in unit.members:
                MEMBERS.pop(id(member.parameter), None)
        for pool in self.pools:
            pool.release_idle()
        if self.device == torch.device("cpu"):
            trim_heap()

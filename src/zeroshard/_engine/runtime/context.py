"""What all the models of one set of processes share. Process groups may come and go meanwhile."""

import functools
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import torch.distributed as dist

from zeroshard._engine.comm import Peers, Wire, subgroup
from zeroshard._engine.device import Worker, finish
from zeroshard._engine.schedule import Card, Session
from zeroshard._torch_private import is_destroyed, store_of


class Context:
    def __init__(self, session: Session, cards: list[Card]) -> None:
        self.session = session
        self.hosts = [card.host for card in cards]
        self.wire = Wire()
        # An error in a transfer or in a step that has been left running cannot be undone.
        self.transfers, self.side, self.steps = (Worker(name, session.give_up) for name in ("transfer", "side", "step"))
        self._cards = cards
        self._connected = session.size == 1
        self._subgroups: dict[tuple[Any, ...], dist.ProcessGroup] = {}

    def connect(self, group: dist.ProcessGroup, timeout: float) -> None:
        """A meeting, the first time."""
        if not self._connected:
            store = dist.PrefixStore(f"zeroshard/{self._cards[0].process[:8]}", store_of(group))  # type: ignore[attr-defined]
            address = self._cards[self.session.rank].addresses[0] if len(set(self.hosts)) > 1 else "127.0.0.1"
            with self.session.meeting("shard()", None, timeout, transfers=True):
                self.aside(functools.partial(self.wire.connect, group, store, address), "gloo to connect", timeout)
            self._connected = True

    def peers(self, ranks: Sequence[int]) -> Peers:
        return Peers(tuple(ranks), ranks.index(self.session.rank), len({self.hosts[rank] for rank in ranks}) == 1)

    def subgroup(self, parent: dist.ProcessGroup, peers: Peers, timeout: float) -> dist.ProcessGroup:
        """Inside a meeting. It is kept for later models, since each costs threads and device memory."""
        key = peers.ranks, dist.get_backend(parent), timeout
        meet = functools.partial(self.session.meet, "shard()", timeout=timeout)
        if any(meet(key not in self._subgroups or is_destroyed(self._subgroups[key]))):
            self._subgroups[key] = subgroup(parent, peers, meet, timeout)
        return self._subgroups[key]

    def aside(self, job: Callable[[], object], what: str, timeout: float) -> None:
        """Run a job that blocks on other ranks, and that has no deadline of its own."""
        self.finish(self.side.submit(job), what, timeout)

    def finish(self, future: futures.Future[None], what: str, timeout: float) -> None:
        finish(future, functools.partial(self.session.wait, timeout=timeout), what)

    def end(self) -> None:
        """At exit."""
        self.session.end()
        if self.session.failure is not None:
            self.wire.break_off()
        for worker in (self.transfers, self.side, self.steps):
            worker.close(1.0 if self.session.failure else self.session.timeout)

"""The tree that carries messages between the ranks and the coordinator.

The first of every few ranks of a host runs a relay for them, and the relays form a tree with rank 0 at its root. Equal
messages are merged on the way up, so no process has more than 2 * FAN_OUT peers, however many ranks there are.
"""

import json
import math
import selectors
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from zeroshard._engine.schedule import reports
from zeroshard._engine.schedule.coordinator import Coordinator
from zeroshard._engine.schedule.protocol import Channel, Down, Message, Packet, Up, encode

FAN_OUT = 8
_LINGER_SECS = 0.05  # how long a message waits for those of the other ranks below
_ROOT_LINGER_SECS = 0.01  # less, since holding it there saves no traffic


class Tree:
    def __init__(self, hosts: Sequence[str]) -> None:
        ranks: dict[str, list[int]] = {}
        for rank, host in enumerate(hosts):
            ranks.setdefault(host, []).append(rank)
        self.leader_of = {rank: own[i - i % FAN_OUT] for own in ranks.values() for i, rank in enumerate(own)}
        self.leaders = sorted(set(self.leader_of.values()))
        above = {leader: self.leaders[max(i - 1, 0) // FAN_OUT] for i, leader in enumerate(self.leaders)}
        # The next other rank on the way to rank 0. That is its own parent.
        self.parents = [above.get(rank, self.leader_of[rank]) for rank in range(len(hosts))]
        self.below = [1 << rank for rank in range(len(hosts))]
        for rank in range(len(hosts) - 1, 0, -1):
            self.below[self.parents[rank]] |= self.below[rank]

    def relays_of(self, rank: int) -> list[int]:
        """The ranks whose relays pass this rank's messages on, in order."""
        path = [self.leader_of[rank]]
        while path[-1]:
            path.append(self.parents[path[-1]])
        return path


@dataclass
class Branch:
    """A connection to a thread of a rank, or to a relay below."""

    channel: Channel
    rank: int
    ranks: int  # that are reached through it
    thread: Down | None  # None for a relay


class Relay:
    def __init__(self, rank: int, names: list[int], tree: Tree, branches: list[Branch], parent: Channel | None) -> None:
        self._rank, self._parent = rank, parent
        self._below, self._parent_name = tree.below[rank], names[tree.parents[rank]]
        # This process may exit as soon as it hears of a failure, so it is told last.
        self._branches = sorted(branches, key=lambda branch: (branch.rank == rank, branch.thread == Down.MAIN))
        self._coordinator = Coordinator(names, tree.parents, self._respond) if parent is None else None
        self._linger = _ROOT_LINGER_SECS if parent is None else _LINGER_SECS
        self._held: dict[tuple[int, bytes], int] = {}  # the ranks that have sent each message
        self._asking = 0  # the ranks that wait for a response, so that the last to come is never held
        self._telling = 0  # the ranks with any other message that is held
        self._due = math.inf
        self._over = False

    def run(self, missing: dict[int, str]) -> None:
        """Until the last message has passed. `missing` says what has become of ranks that never connected."""
        with selectors.DefaultSelector() as selector:
            for branch in self._branches:
                selector.register(branch.channel.socket, selectors.EVENT_READ, branch)
            if self._parent is not None:
                selector.register(self._parent.socket, selectors.EVENT_READ, None)
            for rank, reason in missing.items():
                self._up((1 << rank, Up.HURRY, encode({"failed": reason})))
            while not self._over:
                for key, _ in selector.select(None if self._due == math.inf else self._due - time.monotonic()):
                    if not self._read(key.data):
                        selector.unregister(key.fileobj)
                if time.monotonic() >= self._due:
                    self._flush()

    def _read(self, branch: Branch | None) -> bool:
        """From the branch, or else from the parent. Returns whether that connection is still open."""
        channel = self._parent if branch is None else branch.channel
        assert channel is not None
        try:
            packets = channel.receive()
        except OSError:
            if branch is None:
                self._respond(self._below, Down.LAST, {"fail": f"Rank {self._parent_name} {reports.DIED}"})
            else:
                self._up((1 << branch.rank, Up.HURRY, encode({"failed": reports.DIED})))
            return False
        for packet in packets:
            self._down(packet) if branch is None else self._up(packet)
        return True

    def _up(self, packet: Packet) -> None:
        ranks, way, message = packet
        if way == Up.ASK:
            self._asking |= ranks
        else:
            if ranks & self._telling:  # a monitor's messages keep their order
                self._flush()
            self._telling |= ranks
        if way == Up.ECHO:
            self._respond(ranks, Down.MONITOR, {"echo": self._rank})
        self._held[way, message] = self._held.get((way, message), 0) | ranks
        if way >= Up.HURRY or self._asking | self._telling == self._below:
            self._flush()
        else:
            self._due = min(self._due, time.monotonic() + self._linger)

    def _flush(self) -> None:
        held, now = self._held, time.monotonic()
        self._held, self._telling, self._due = {}, 0, math.inf
        if self._coordinator is not None:
            for (_, message), ranks in held.items():
                self._coordinator.receive(ranks, json.loads(message), now)
            self._due = self._coordinator.decide(now)
        elif self._parent is not None:
            with suppress(OSError):  # a dead rank shows when its connection is read
                self._parent.send(*((ranks, way, message) for (way, message), ranks in held.items()))

    def _respond(self, ranks: int, way: Down, message: Message) -> None:
        self._down((ranks, way, encode(message)))

    def _down(self, packet: Packet) -> None:
        ranks, way, message = packet
        if way == Down.MAIN:
            self._asking &= ~ranks
        for branch in self._branches:
            if branch.ranks & ranks and (branch.thread in (None, way) or way == Down.LAST):
                with suppress(OSError):
                    branch.channel.send((branch.ranks & ranks, way, message))
        self._over |= way == Down.LAST

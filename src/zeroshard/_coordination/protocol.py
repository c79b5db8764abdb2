"""The messages between ranks and the arbiter, and the connection that carries them as lines of JSON."""

import json
import socket
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

Message = dict[str, Any]


class Ask(StrEnum):
    GATHER = "gather"  # read the owners' ranges: together if all ranks are parked, else over the side path
    FETCH = "fetch"  # read something of unknown size, always over the side path
    REDUCE = "reduce"  # add to the owners' ranges; never decided by a timer, since that would change sums
    MEET = "meet"  # wait for all ranks to make the same call, and trade notes
    END = "end"  # the program is over; be served until all have ended


@dataclass
class Want:
    ask: Ask
    key: list[Any]  # equal keys are one transfer or meeting; a transfer's starts with its client's number
    doing: str  # for reports: completes "rank 3 is ..."
    timeout: float = 600.0
    patience: float = 0.0  # how long a gather waits for absent ranks before it takes the side path
    promised: bool = False  # the rank has not waited for the verdict: the user promised that all ranks agree
    aside: bool = False  # the user has destroyed the process group, so only the side path is left
    note: Any = None
    counts: dict[str, int] = field(default_factory=dict)  # collectives of the user's, by process group
    failed: bool = False  # `doing` tells of an exception: if the others do not come, it is the cause
    abandoned: int = 0  # backward passes that ended in an exception since the last meeting


@dataclass
class Sighting:
    """How far a rank that is away has got, as its service thread sees it."""

    counts: dict[str, int]
    abandoned: int
    asked: int  # its wants so far
    where: str = ""  # the line of the user's code
    in_collective: bool = False


@dataclass
class Verdict:
    ask: Ask
    key: list[Any]
    ranks: list[int] | None = None  # those whose want this answers; None is all
    side: int = 0  # the serial number of the side transfer, or 0; at a meeting, that of the last one
    void: bool = False  # a reduction of a pass that other ranks abandoned: nothing is sent
    notes: list[Any] = field(default_factory=list)  # a meeting's distinct notes
    authors: list[int] = field(default_factory=list)  # each rank's index into them; empty if there is one
    error: str | None = None

    def answers(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks


def enqueued(counts: dict[str, int]) -> dict[str, int]:
    """The counts of NCCL's groups. Its collectives return at once, so only these show one that a rank has missed."""
    return {group: count for group, count in counts.items() if group.endswith("/nccl")}


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Channel:
    """One end of a connection."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unread = bytearray()

    def send(self, message: Message) -> None:
        self.socket.sendall(encode(message))

    def receive(self) -> list[Message]:
        """Read once, and return the messages that are now whole. Raises ConnectionError at the end of the stream."""
        data = self.socket.recv(1 << 16)
        if not data:
            raise ConnectionError("the connection was closed")
        self._unread += data
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

"""The messages between the ranks and the coordinator, and the connections that carry them.

A set of ranks is a bit mask, so that equal messages of many ranks travel as one.
"""

import json
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any

Message = dict[str, Any]
Key = tuple[Any, ...]  # equal keys are one transfer or meeting; a transfer's starts with its client's number
# How many collectives the user's code has issued since the last step. A key is the mask of their ranks in hex,
# followed by `ON_DEVICE` for those that return before they have run.
Counts = dict[str, int]
ON_DEVICE = "+"


class Ask(StrEnum):
    GATHER = "gather"  # read the owners' ranges: together if all ranks are waiting, else over the side path
    FETCH = "fetch"  # read something of unknown size, always over the side path
    REDUCE = "reduce"  # add to the owners' ranges
    MEET = "meet"  # wait for all ranks to make the same call, and trade notes
    SKIP = "skip"  # pass a group's mark in a grant with no collective; granted if the whole group asks
    END = "end"  # the program is over; serve the others until all have ended


@dataclass
class Request:
    ask: Ask
    key: Key
    doing: str  # for reports: completes "rank 3 is ..."
    timeout: float = 600.0
    # How long to wait for absent ranks before taking the side path. Without one the request is *firm*: no timer
    # has a say in its response. All that leads to a sum is firm, so that timing never changes a number.
    patience: float | None = None
    strict: bool = False  # the user has promised that all ranks make the same requests
    aside: bool = False  # the user has destroyed the process group, so only the side path is left
    offer: str = ""  # the digest of the transfers that the rank expects to follow this one
    served: int = 0  # the gathers that the rank has had since the last meeting
    note: Any = None
    failed: bool = False  # `doing` tells of an exception: if the others do not come, it is the cause
    counts: Counts = field(default_factory=dict)
    abandoned: int = 0  # backward passes that ended in an exception since the last meeting


@dataclass
class Sighting:
    """How far a rank has got, as its monitor sees it."""

    meetings: int = 0
    counts: Counts = field(default_factory=dict)
    abandoned: int = 0
    launches: int = 0
    waiting: str = ""  # the transfer that it waits for
    where: str = ""  # the line of the user's code
    blocked: bool = False  # it may be inside a collective of the user's
    finished: bool = False  # its program is over, but another thread keeps the process alive


@dataclass
class Response:
    ask: Ask
    key: Key
    ranks: int  # those whose request this answers
    side: int = 0  # the serial number of the side transfer, or 0
    after: int = 0  # that of the last one, which each rank must have served before it goes on with all
    meetings: int = 0  # those that a rank must have left before it serves this side transfer
    firm: bool = False
    granted: bool = False  # all ranks made the same offer, and must now launch it
    void: bool = False  # a reduction of a pass that other ranks abandoned: nothing is sent
    grouped: bool = False  # at a meeting: the ranks' busiest groups divide them
    notes: list[tuple[int, Any]] = field(default_factory=list)  # a meeting's distinct notes, with their ranks
    error: str | None = None

    def __post_init__(self) -> None:
        self.key = tuple(self.key)


class Up(IntEnum):
    ASK = 0  # a request. A relay holds it until all ranks below wait too, or briefly, and merges equal ones
    TELL = 1  # likewise for what a monitor says
    HURRY = 2
    ECHO = 3  # each relay also tells the sender that it has passed it on


class Down(IntEnum):
    MAIN = 0  # to the thread that runs the user's code
    MONITOR = 1
    LAST = 2  # to both threads; nothing follows


Packet = tuple[int, int, bytes]  # ranks, an `Up` or a `Down`, and a message as JSON


def mask_of(indices: Iterable[int]) -> int:
    return sum(1 << index for index in indices)


def ranks_in(mask: int) -> list[int]:
    return [index for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]


def members_of(group: str) -> int:
    """The ranks of a key of `Counts`."""
    return int(group.removesuffix(ON_DEVICE), 16)


def busiest_group(counts: Counts, everyone: int) -> int:
    """The ranks, fewer than all, among which one has issued the most collectives. 0 if there are none."""
    groups = [(count, members_of(group)) for group, count in counts.items()]
    return max((each for each in groups if each[1] != everyone), default=(0, 0))[1]


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


class Channel:
    """One end of a connection. A packet is a line."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unread = bytearray()

    def send(self, *packets: Packet) -> None:
        self.socket.sendall(b"".join(b"%x %d %s\n" % packet for packet in packets))

    def receive(self) -> list[Packet]:
        """Read once, and return the packets that are now whole. Raises ConnectionError at the end of the stream."""
        data = self.socket.recv(1 << 16)
        if not data:
            raise ConnectionError("the connection was closed")
        self._unread += data
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        fields = (bytes(line).split(b" ", 2) for line in lines)
        return [(int(ranks, 16), int(way), message) for ranks, way, message in fields]

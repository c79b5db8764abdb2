"""The arbiter's thread on rank 0, and how ranks connect to it."""

import hmac
import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from zeroshard._coordination.arbiter import Arbiter, Thread
from zeroshard._coordination.protocol import Ask, Channel, Message, Sighting, Want, encode
from zeroshard._errors import RankError

_CONNECT_SECS = 120.0
_THREADS: tuple[Thread, Thread] = ("main", "service")
_LOOPBACK = "127.0.0.1"


class Hub:
    """Listens only until every rank has connected, and admits only those that know `token`."""

    def __init__(self, names: list[int], token: str, one_host: bool) -> None:
        both = not one_host and socket.has_dualstack_ipv6()
        self._listener = socket.create_server(
            (_LOOPBACK if one_host else "", 0),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=2 * len(names),
        )
        self.port: int = self._listener.getsockname()[1]
        self.hosts = [_LOOPBACK] if one_host else _own_addresses()
        self._token = token
        self._size = len(names)
        self._channels: dict[tuple[int, Thread], Channel] = {}
        self._arbiter = Arbiter(names, self._send)
        threading.Thread(target=self._run, name="zeroshard-arbiter", daemon=True).start()

    def _run(self) -> None:
        try:
            self._admit()
            self._serve()
        finally:
            for channel in self._channels.values():
                with suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_WR)

    def _admit(self) -> None:
        with self._listener:
            while len(self._channels) < 2 * self._size:
                connection, _ = self._listener.accept()
                try:
                    connection.settimeout(5)
                    token, rank, thread = connection.recv(len(self._token) + 9, socket.MSG_WAITALL).decode().split()
                    if not hmac.compare_digest(token.encode(), self._token.encode()):
                        raise ValueError("a stranger")
                except (OSError, ValueError):
                    connection.close()
                else:
                    self._channels[int(rank), _THREADS[int(thread)]] = _tuned(connection)
                    connection.sendall(b"!")

    def _serve(self) -> None:
        selector = selectors.DefaultSelector()
        for (rank, _), channel in self._channels.items():
            selector.register(channel.socket, selectors.EVENT_READ, (rank, channel))
        due = math.inf
        while not self._arbiter.over:
            ready = selector.select(None if due == math.inf else max(due - time.monotonic(), 0))
            now = time.monotonic()
            for key, _ in ready:
                rank, channel = key.data
                try:
                    for message in channel.receive():
                        self._pass_on(rank, message, now)
                except OSError:
                    self._arbiter.lost(rank, "died: it was killed, crashed, ran out of memory or lost its network.")
            # Deciding looks at every rank. With many, doing so for each arrival would take quadratic time.
            if self._arbiter.complete or (self._arbiter.urgent and self._size <= 16) or now >= due:
                self._arbiter.decide(now)
                due = math.inf
            due = min(due, self._arbiter.next_look(now))

    def _pass_on(self, rank: int, message: Message, now: float) -> None:
        match message:
            case {"want": fields}:
                self._arbiter.want(rank, Want(**fields | {"ask": Ask(fields["ask"])}), now)
            case {"seen": fields}:
                self._arbiter.seen(rank, Sighting(**fields), now)
            case {"dropped": client}:
                self._arbiter.dropped(rank, client)
            case {"cleared": [client, turn]}:
                self._arbiter.cleared(rank, client, turn)
            case {"raised": text}:
                self._arbiter.lost(rank, f"failed with {text}")

    def _send(self, ranks: Iterable[int], thread: Thread, message: Message) -> None:
        data = encode(message)
        for rank in ranks:
            with suppress(OSError):  # a dead rank shows when its connection is read
                self._channels[rank, thread].socket.sendall(data)


def connect(hosts: list[str], port: int, token: str, rank: int) -> tuple[Channel, Channel]:
    """A rank's two connections: one for the thread that runs the user's code, and one for its service thread."""

    def dial(host: str, thread: int) -> Channel:
        connection = socket.create_connection((host, port), timeout=10)
        connection.settimeout(_CONNECT_SECS)
        connection.sendall(f"{token} {rank:06d} {thread}".encode())
        if connection.recv(1) != b"!":
            raise ConnectionError("another program answered")
        return _tuned(connection)

    errors = []
    for host in hosts:
        try:
            return dial(host, 0), dial(host, 1)
        except OSError as error:
            errors.append(f"{host}: {error}")
    raise RankError(f"Cannot reach rank 0 on port {port} ({'; '.join(errors)}). Is a firewall between the hosts?")


def _own_addresses() -> list[str]:
    """Those by which other hosts may know this one: its address on the route to torchrun's master, and its name."""
    addresses = []
    if master := os.environ.get("MASTER_ADDR"):
        with suppress(OSError):
            family, _, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # sends nothing
                addresses.append(probe.getsockname()[0])
        addresses.append(master)
    return [*addresses, socket.gethostname()]


def _tuned(connection: socket.socket) -> Channel:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that loses power closes nothing. Its kernel's silence is noticed in half a minute, however busy it is.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 5)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    # A forked data loader would keep the connection open after its parent was killed.
    os.register_at_fork(after_in_child=connection.close)
    return Channel(connection)

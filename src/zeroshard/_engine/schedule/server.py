"""The thread on which a rank serves the others, whatever the user's code is doing."""

import threading
from collections.abc import Callable
from typing import Protocol

from zeroshard._engine.device import Worker
from zeroshard._engine.schedule.protocol import Key, Message, Response

DROPPED = "dropped"  # the announcement that a rank has no more use for a client

# Waits until `ready(seconds)` is true. The text says for what, and the number for how long, if not as long as usual.
Wait = Callable[[Callable[[float], bool], str, float | None], None]


class Client(Protocol):
    """What a sharded model does for other ranks."""

    def join(self, key: Key, *, void: bool) -> None:
        """Launch a transfer that only others want. `void` says that its result must be thrown away."""

    def serve(self, response: Response) -> None:
        """Play the owner's part in a side transfer. Called on the server's thread, so it launches nothing."""

    def all_announced(self, turn: int) -> None:
        """All ranks have called `announce` alike. Called on the server's thread."""

    def release(self) -> None:
        """No rank needs this model any more. Called on the server's thread."""


class Server:
    def __init__(self, clients: dict[int, Client], wait: Wait, worker: Worker) -> None:
        self._clients, self._wait, self._worker = clients, wait, worker
        self._served = self._meetings = 0  # the last side transfer that it has served, and meeting that the rank left
        self._changed = threading.Condition()

    def handle(self, message: Message) -> None:
        """Does not wait."""
        if "serve" in message:
            self._worker.submit(lambda: self._serve(Response(**message["serve"])))
        else:
            self._worker.submit(lambda: self.all_announced(*message["all"]))

    def left(self, meetings: int) -> None:
        """The rank is past so many meetings, so readers that are too may be served."""
        with self._changed:
            self._meetings = meetings
            self._changed.notify_all()

    def await_served(self, serial: int, timeout: float) -> None:
        """Wait until this rank has played its part in the side transfers up to `serial`."""
        self._await(lambda: self._served >= serial, "its own part in a side transfer", timeout)

    def all_announced(self, number: int, event: str, turn: int) -> None:
        if event == DROPPED:
            self._clients.pop(number).release()
        elif (client := self._clients.get(number)) is not None:
            client.all_announced(turn)

    def close(self, seconds: float) -> None:
        self._worker.close(seconds)

    def _serve(self, response: Response) -> None:
        self._await(lambda: self._meetings >= response.meetings, "the end of a meeting", None)
        self._clients[response.key[0]].serve(response)
        with self._changed:
            self._served = response.side
            self._changed.notify_all()

    def _await(self, condition: Callable[[], bool], what: str, timeout: float | None) -> None:
        def ready(seconds: float) -> bool:
            with self._changed:
                return self._changed.wait_for(condition, seconds)

        if not ready(0):
            self._wait(ready, what, timeout)

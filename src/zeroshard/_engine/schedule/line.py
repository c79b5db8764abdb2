"""A rank's line to the coordinator: sending a request, waiting with a deadline, and failing."""

import json
import math
import select
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from zeroshard._engine.schedule.joining import Link
from zeroshard._engine.schedule.monitor import Monitor, Watched
from zeroshard._engine.schedule.protocol import Ask, Message, Request, Response, Up, encode
from zeroshard._errors import RankError, ZeroShardError

_POLL_SECS = 0.2
_BLAME_SECS = 2.0


class Line:
    def __init__(self, link: Link, watched: Watched) -> None:
        self.rounds = 0  # the requests that this rank has waited for
        self.monitor = Monitor(link, watched)
        self._channel, self._bit = link.main, 1 << watched.rank
        self._poll = select.poll()
        self._poll.register(link.main.socket, select.POLLIN)
        self._unread: deque[Message] = deque()
        self._alone = False  # whether its last response was for fewer than all, so that the next is likely to be

    def send(self, request: Request) -> None:
        self.rounds += 1
        way = Up.HURRY if self._alone or request.ask == Ask.SKIP else Up.ASK
        with suppress(OSError):  # the monitor names the rank that has gone
            self._channel.send((self._bit, way, encode({"request": vars(request)})))

    def receive(self, what: str, timeout: float) -> Response | None:
        """The next response, or None once all ranks have ended."""

        def arrived(seconds: float) -> bool:
            if not self._unread and self._poll.poll(seconds * 1000):
                try:
                    self._unread += (json.loads(data) for _, _, data in self._channel.receive())
                except OSError:
                    self.monitor.check(_POLL_SECS)
            return bool(self._unread)

        self.wait(arrived, what, timeout)
        message = self._unread.popleft()
        if "fail" in message:
            self.monitor.check(_BLAME_SECS)  # it gets the same message, once it has acted on those before
            self.monitor.fail(message["fail"])
            self.monitor.check(_BLAME_SECS)
        if "bye" in message:
            return None
        response = Response(**message["response"])
        self._alone = bool(response.side)
        return response

    def wait(self, ready: Callable[[float], bool], what: str, timeout: float) -> None:
        """Until `ready`, which may block for the seconds that it is given. Serving another rank restarts the time.

        With no `what`, the others may take as long as they like, provided that they are well.
        """
        start = time.monotonic()
        while not ready(_POLL_SECS):
            self.monitor.check()
            if (waited := time.monotonic() - max(start, self.monitor.heard)) > timeout:
                if what:
                    self.monitor.overdue(what, waited)
                else:
                    self.monitor.suspicion, start = (0.0, timeout), time.monotonic()

    def suspect(self, timeout: float | None) -> None:
        """A device may be waiting for a transfer where no wait of ours can see it. None says that it is not."""
        self.monitor.suspicion = (math.inf, 0.0) if timeout is None else (time.monotonic() + timeout / 2, timeout / 2)

    def give_up(self, error: BaseException) -> RankError:
        """This rank is out of step for good. Tells the others, unless the error only follows from their failure."""
        with suppress(RankError):
            if isinstance(error, RuntimeError | OSError) and not isinstance(error, ZeroShardError):
                self.monitor.check(_BLAME_SECS)  # a broken connection's error gives at best an address
            self.monitor.check()
            self.monitor.give_up(error)
            self.monitor.check()
        return RankError(self.monitor.failure)


def fatal_exception() -> BaseException | None:
    """At exit: the exception that has ended the program, if any."""
    error = sys.exception() or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # torch.multiprocessing turns an exception into sys.exit(1)
        return (error.__context__ or error) if error.code else None
    return error

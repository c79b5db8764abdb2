"""The thread that answers for a rank while it is in the user's code, keeps its deadlines, and hears of failures."""

import json
import logging
import math
import os
import re
import select
import sys
import threading
import time
from contextlib import suppress
from typing import Protocol

from zeroshard._engine.schedule import reports
from zeroshard._engine.schedule.joining import Link
from zeroshard._engine.schedule.protocol import Message, Sighting, Up, encode
from zeroshard._errors import RankError

_log = logging.getLogger("zeroshard")
_TICK_SECS = 0.5
_ANSWER_SECS = 1.5  # that a live monitor has for an answer, once another rank's wait is overdue
# After a failure the user's thread has this long to come by and raise. It may be stuck in a collective for good.
EXIT_SECS = 5.0


class Watched(Protocol):
    """What a monitor needs of its rank. It calls these on its own thread, so they must not wait."""

    rank: int
    names: list[int]

    def needs_others(self) -> bool: ...

    def sight(self) -> Sighting: ...

    def handle(self, message: Message) -> None: ...


class Monitor:
    def __init__(self, link: Link, watched: Watched) -> None:
        self.failure: str | None = None
        self.known: str | None = None  # a failure with this text in it shows in this rank's own traceback
        self.missed = False  # the others have been told that this rank ended too soon
        self.heard = 0.0  # when another rank was last served
        # When to find out whether all ranks are well, though no wait of ours is overdue, and how long they may take.
        self.suspicion = math.inf, 0.0
        self._link, self._watched, self._names = link, watched, watched.names
        self._failed = threading.Event()
        self._noticed = False
        self._verdict_due = math.inf
        self._echoes: set[int] = set()
        self.thread = threading.Thread(target=self._run, name="zeroshard-monitor", daemon=True)
        self.thread.start()

    def send(self, message: Message, way: Up = Up.TELL) -> None:
        """Takes no lock, so that a finalizer may call it. These messages are small enough to be written at once."""
        with suppress(OSError):
            self._link.monitor.send((1 << self._watched.rank, way, encode(message)))

    def overdue(self, what: str, waited: float, patience: float = _ANSWER_SECS) -> None:
        """Have the coordinator name the culprit. If it does not, that is the first relay that is silent."""
        if (due := time.monotonic() + patience + 2 * _ANSWER_SECS) < self._verdict_due:
            self._verdict_due, self._echoes = due, set()
            self.send({"overdue": [what, waited, patience]}, Up.ECHO)

    def give_up(self, error: BaseException) -> None:
        """This rank cannot go on. Returns when the others have been told, or cannot be."""
        self._report(error)
        if not self._failed.wait(2 * _ANSWER_SECS):
            self.fail(f"Rank {self._names[self._watched.rank]} failed with {self.known}")

    def fail(self, text: str) -> None:
        if self.failure is None:
            self.failure = text
            if self._watched.needs_others() and (self.known is None or self.known not in text):
                _log.error("%s", text)  # at once, since torchrun kills the other ranks moments after one has died
            self._failed.set()

    def check(self, wait: float = 0.0) -> None:
        """Raise the failure, if there is one or one is reported within `wait` seconds."""
        if self._failed.wait(wait) if wait else self._failed.is_set():
            self._noticed |= not threading.current_thread().name.startswith("zeroshard-")
            raise RankError(self.failure)

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self._link.monitor.socket, select.POLLIN)
        try:
            while self.failure is None:
                for _, _, data in self._link.monitor.receive() if poll.poll(_TICK_SECS * 1000) else ():
                    if "bye" in (message := json.loads(data)):
                        return
                    self._take(message)
                self._tick()
        except OSError:
            self.fail(f"Rank {self._names[self._link.relays[0]]} {reports.DIED}")
        except Exception as error:  # without its monitor, a rank would keep no deadline
            self._report(error)
            self.fail(f"This rank's monitor failed with {self.known}")
        time.sleep(EXIT_SECS)
        if self._watched.needs_others() and (not self._noticed or self._watched.sight().finished):
            _log.error("Exiting, since this rank cannot go on without the others.")
            os._exit(1)

    def _take(self, message: Message) -> None:
        match message:
            case {"probe": _}:
                way = Up.HURRY if len(self._link.relays) == 1 else Up.TELL
                self.send({"seen": vars(self._watched.sight())}, way)
            case {"echo": relay}:
                self._echoes.add(relay)
            case {"well": _}:
                self._verdict_due = math.inf
            case {"missed": _}:
                self.missed = True
            case {"warn": text}:
                _log.warning("%s", text)
            case {"fail": text}:
                self.fail(text)
            case _:
                self.heard = time.monotonic()
                self._watched.handle(message)

    def _tick(self) -> None:
        now, (due, patience) = time.monotonic(), self.suspicion
        if now > due:
            self.suspicion = math.inf, 0.0
            self.overdue("", 2 * patience, patience)
        if now > self._verdict_due:
            silent = next((relay for relay in self._link.relays if relay not in self._echoes), 0)
            self.fail(reports.frozen([self._names[silent]]))
        # Python waits for the user's other threads and executors, and runs their exit handlers, before it runs ours.
        if getattr(threading, "_SHUTTING_DOWN", not threading.main_thread().is_alive()):
            if (error := getattr(sys, "last_value", None)) is not None:
                self._report(error)
            elif (seen := self._watched.sight()).finished:
                self.send({"seen": vars(seen)})

    def _report(self, error: BaseException) -> None:
        """An error that already blames a rank is passed on as it is, so that this one is not blamed in its place."""
        blames = isinstance(error, RankError) and re.search(r"[Rr]anks? \d", str(error))
        self.known = str(error) if blames else reports.describe_error(error)
        self.send({"pass on": self.known} if blames else {"failed": f"failed with {self.known}"}, Up.HURRY)

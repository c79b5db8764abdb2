"""The thread that stands in for a rank while it is in the user's code, and that watches for failures."""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from zeroshard._coordination.protocol import Channel, Message, Sighting, Verdict
from zeroshard._coordination.reports import users_line
from zeroshard._errors import RankError

if TYPE_CHECKING:
    from zeroshard._coordination.coordinator import Client

_log = logging.getLogger("zeroshard")
_DISTRIBUTED = str(Path(torch.distributed.__file__).parent)
# After a failure the user's thread has this long to come by and raise. It may be stuck in a collective for good.
_EXIT_SECS = 5.0


class Service:
    def __init__(self, channel: Channel, clients: "dict[int, Client]", progress: Callable[[], Sighting]) -> None:
        self.failure: str | None = None
        self.printed: str | None = None  # a failure with this text in it is known from this rank's own traceback
        self.heard = 0.0
        self._channel = channel
        self._clients = clients
        self._progress = progress
        self._user_thread = threading.get_ident()
        self._changed = threading.Condition()
        self._served = 0
        self._noticed = False
        self.thread = threading.Thread(target=self._run, name="zeroshard-service", daemon=True)
        self.thread.start()

    def send(self, message: Message) -> None:
        """Takes no lock, so that a finalizer may call it. These messages are small enough to be written at once."""
        with suppress(OSError):
            self._channel.send(message)

    def fail(self, text: str) -> None:
        with self._changed:
            if self.failure is not None:
                return
            if self._clients and (self.printed is None or self.printed not in text):
                # Said at once, since torchrun kills the other ranks moments after one has died.
                _log.error("%s", text)
            self.failure = text
            self._changed.notify_all()

    def check(self, wait: float = 0.0) -> None:
        """Raise the failure, if there is one or one is reported within `wait` seconds."""
        if wait:
            with self._changed:
                self._changed.wait_for(lambda: self.failure, wait)
        if self.failure is not None:
            self._noticed |= not threading.current_thread().name.startswith("zeroshard-")
            raise RankError(self.failure)

    def await_serial(self, serial: int) -> None:
        if self._served < serial:
            with self._changed:
                self._changed.wait_for(lambda: self._served >= serial or self.failure)
            self.check()

    def _run(self) -> None:
        try:
            while self.failure is None:
                for message in self._channel.receive():
                    self.heard = time.monotonic()
                    if "bye" in message:
                        return
                    try:
                        self._handle(message)
                    except Exception as error:  # the other ranks would wait for this thread for ever
                        self.send({"raised": f"{type(error).__name__}: {error}, while serving another rank."})
        except OSError:
            self.fail("Rank 0 died: it was killed, crashed, ran out of memory or lost its network.")
        time.sleep(_EXIT_SECS)
        if self._clients and not self._noticed:
            _log.error("Exiting, since this rank cannot go on without the others.")
            os._exit(1)

    def _handle(self, message: Message) -> None:
        match message:
            case {"serve": fields}:
                self._serve(Verdict(**fields))
            case {"probe": _}:
                self._say_where()
            case {"release": number}:
                self._clients.pop(number).release()
            case {"cleared": [number, turn]}:
                self._clients[number].all_cleared(turn)
            case {"warn": text}:
                _log.warning("%s", text)
            case {"fail": text}:
                self.fail(text)

    def _serve(self, verdict: Verdict) -> None:
        self._clients[verdict.key[0]].stand_in(verdict)
        with self._changed:
            self._served = verdict.side
            self._changed.notify_all()

    def _say_where(self) -> None:
        sighting = self._progress()
        frame = sys._current_frames().get(self._user_thread)
        sighting.where = users_line(traceback.walk_stack(frame)) if frame else ""
        in_distributed = frame is not None and frame.f_code.co_filename.startswith(_DISTRIBUTED)
        # On an accelerator a collective returns at once, and the thread blocks in whatever next needs its result.
        sighting.in_collective = in_distributed or torch.cuda.is_initialized()
        self.send({"seen": vars(sighting)})

"""A rank's side of the agreement: asking, meeting, and ending."""

import math
import multiprocessing.util
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch.distributed as dist

from zeroshard._coordination.joining import introduce, join
from zeroshard._coordination.protocol import Ask, Message, Sighting, Verdict, Want, enqueued
from zeroshard._coordination.reports import LATE, describe_error
from zeroshard._coordination.service import Service
from zeroshard._coordination.tally import Tally
from zeroshard._coordination.wire import Wire
from zeroshard._coordination.worker import Worker
from zeroshard._errors import RankError, ZeroShardError
from zeroshard._torch_private import abort_groups, collective_counts, is_destroyed, store_of

_POLL_SECS = 0.2
_GRACE_SECS = 5.0


class Client(Protocol):
    """What a sharded model does for other ranks."""

    any_thread: bool  # whether the deputy may launch its transfers

    def join(self, verdict: Verdict) -> None:
        """Take part in a transfer that only others want. Called on the thread that is parked."""

    def stand_in(self, verdict: Verdict) -> None:
        """Play the owner's part in a side transfer. Called on the service thread, so it launches nothing."""

    def all_cleared(self, turn: int) -> None:
        """All ranks have called `report_cleared` with this turn. Called on the service thread."""

    def release(self) -> None:
        """No rank needs this model any more."""


@dataclass
class Meeting:
    notes: list[Any]  # what each rank brought
    result: Any = None  # set it inside the meeting...
    results: list[Any] | None = None  # ...and find every rank's here afterwards


@dataclass
class _Blame:
    """A class, since it surrounds every vote and a generator costs several times as much."""

    service: Callable[[], Service | None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        broken = isinstance(error, RuntimeError | OSError) and not isinstance(error, ZeroShardError)
        if broken and (service := self.service()) is not None:
            service.check(wait=2.0)


class Coordinator:
    """One for each process group that models are sharded over. It lives until the process ends."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.names: list[int] = dist.get_process_group_ranks(group)
        self.clients: dict[int, Client] = {}
        self.abandoned = 0
        self.waited = 0.0  # seconds that this rank has spent waiting for others
        self.timeout: float | None = None  # that of the latest model, for meetings that belong to none
        self._lock = threading.RLock()
        self._wanted = self._asked = self._answered = self._meetings = 0
        self._deputy = Worker("deputy")
        self._unread: deque[Message] = deque()
        self._service: Service | None = None
        self._blame = _Blame(lambda: self._service)

        self.hosts, token = introduce(group)
        self.tally = Tally()  # before the service thread, which may be probed at once
        if self.size > 1:
            self._channel, service = join(group, self.names, self.hosts, token)
            self._poll = select.poll()
            self._poll.register(self._channel.socket, select.POLLIN)
            self._service = Service(service, self.clients, self._progress)
            # Unlike atexit, this also runs in ranks that `multiprocessing` started, and never in their children.
            multiprocessing.util.Finalize(None, self._end, exitpriority=0)
        store = dist.PrefixStore(f"zeroshard/{token[:8]}", store_of(group))  # type: ignore[attr-defined]
        self.wire = Wire(group, store, self.blame)

    @property
    def failure(self) -> str | None:
        """Why the ranks cannot go on, once that is known. Safe from any thread."""
        return self._service.failure if self._service is not None else None

    def next_number(self) -> int:
        """A number for a new client, the same on every rank if it is taken right after a meeting."""
        return self._meetings

    def ask(self, want: Want) -> Verdict:
        """Wait for the verdict on `want`, and meanwhile take part in what other ranks want."""
        self.await_deputy()
        with self._lock:
            return self.confirm(self.tell(want), want.timeout) or Verdict(want.ask, want.key, notes=[want.note])

    def tell(self, want: Want) -> int:
        """Send `want` without waiting. Returns a ticket for `confirm`."""
        if self._service is None:
            return 0
        self._service.check()
        if not self.on_deputy:
            self.await_deputy()
            self._stamp(want)
        with self._lock, self._blame:
            self._asked += 1
            self._channel.send({"want": vars(want)})
            return self._asked

    @property
    def may_defer(self) -> bool:
        """Not beside a model on an accelerator: a parked deputy would have to join its transfers."""
        return self._service is not None and all(client.any_thread for client in list(self.clients.values()))

    @property
    def on_deputy(self) -> bool:
        return self._deputy.is_current

    def defer(self, want: Want, job: Callable[[], None]) -> Future[None]:
        """Have the deputy run `job`, which asks for `want`. The arbiter sees the wants that it would without one."""

        def run() -> None:
            try:
                job()
            except Exception as error:
                # The others may be inside the transfer, while the user's thread waits for a later one.
                if self._service is not None and not isinstance(error, RankError):
                    self._service.send({"raised": describe_error(error)})
                raise

        self._stamp(want)
        return self._deputy.submit(run)

    def await_deputy(self) -> None:
        """Wait until it has nothing to do. A job's error is for whoever holds its future."""
        last = self._deputy.last
        if last is not None and not last.done() and not self.on_deputy:
            start = time.perf_counter()
            self.await_until(lambda seconds: bool(wait([last], seconds).done), math.inf)
            self.waited += time.perf_counter() - start

    def confirm(self, ticket: int, timeout: float) -> Verdict | None:
        """Wait until the want with this ticket has its verdict. Returns that verdict, unless it was read earlier."""
        verdict = None
        if self._answered >= ticket:
            return None
        with self._lock:
            start, before = time.perf_counter(), self.waited
            while self._answered < ticket:
                verdict = Verdict(**self._receive(timeout)["verdict"])
                if not verdict.answers(self.rank):
                    self.clients[verdict.key[0]].join(verdict)
                    continue
                self._answered += 1
                if verdict.error is not None:
                    self.abandoned = 0
                    raise RankError(verdict.error)
            if not self.on_deputy:
                self.waited = before + time.perf_counter() - start
        return verdict

    def meet(self, call: str, note: Any = None, *, timeout: float) -> list[Any]:
        """Wait for all ranks to come to `call`, and return their notes, which are anything that JSON can hold."""
        doing = f"at {call}" if call.startswith("the ") else f"in {call}"
        return self._meet(Want(Ask.MEET, [call], doing, timeout, note=note))

    def _meet(self, want: Want) -> list[Any]:
        verdict = self.ask(want)
        self.abandoned = 0
        self._meetings += 1
        self.await_side(verdict.side)
        return [verdict.notes[author] for author in verdict.authors] or verdict.notes * self.size

    @contextmanager
    def meeting(self, call: str, note: Any = None, *, timeout: float, transfers: bool = False) -> Iterator[Meeting]:
        """A stretch that all ranks enter and leave together, so that no lone reader sees it half done.

        An exception on one rank becomes a RankError on the others. `transfers` says that those may then be stuck in a
        transfer with it, so that they are not waited for long.
        """
        meeting = Meeting(self.meet(call, note, timeout=timeout))
        end = f"the end of {call}"
        try:
            yield meeting
        except Exception as error:
            if self._service is not None and self._service.failure is None:
                text = describe_error(error)
                with suppress(RankError):
                    patience = _GRACE_SECS if transfers else timeout
                    doing = f"failed in {call} with {text}"
                    self._meet(Want(Ask.MEET, [end], doing, patience, note=[text, None], failed=True))
                    self._require_equal_launches(f"Rank {self.names[self.rank]} {doing}", timeout)
            raise
        endings = self.meet(end, [None, meeting.result], timeout=timeout)
        for rank, (failure, _) in enumerate(endings):
            if failure is not None:
                text = f"Rank {self.names[rank]} failed in {call} with {failure}"
                self._require_equal_launches(text, timeout)
                raise RankError(text)
        meeting.results = [result for _, result in endings]

    def _require_equal_launches(self, failure: str, timeout: float) -> None:
        """After a failure in a meeting. If a rank has missed a launch on the device, none may catch it and go on."""
        note = enqueued(collective_counts())
        everyones = self._meet(Want(Ask.MEET, ["a failure"], "after a failure", timeout, note=note, failed=True))
        first: dict[str, int] = {}
        if any(first.setdefault(group, count) != count for counts in everyones for group, count in counts.items()):
            assert self._service is not None
            self._service.fail(failure)
            # The answer wakes the service thread, which ends a rank that hangs.
            self._service.send({"raised": f"RankError: {failure}"})
            abort_groups()
            self._service.check()

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Collectives issued inside are not the user's, though on the user's group: they put no rank ahead."""
        with self.tally.uncounted(), self._blame:
            yield

    def drop(self, number: int) -> None:
        """This rank has no more use for a client. Safe in a finalizer."""
        if self._service is None:
            self.clients.pop(number).release()
        else:
            self._deputy.after_all(partial(self._service.send, {"dropped": number}))

    def report_cleared(self, number: int, turn: int) -> None:
        """This rank will not read what the client's reductions up to `turn` have summed. Does not wait."""
        if self._service is None:
            self.clients[number].all_cleared(turn)
        else:
            self._service.send({"cleared": [number, turn]})

    def await_side(self, serial: int) -> None:
        """Wait until this rank's service thread has played its part in the side transfers up to `serial`."""
        if self._service is not None:
            self._service.await_serial(serial)

    def await_future(self, future: Future[None], timeout: float) -> None:
        self.await_until(lambda seconds: future.done() or bool(wait([future], seconds).done), timeout)
        if future.exception() is not None and self._service is not None:
            self._service.check()  # it must know that this thread has heard
        future.result()

    def await_until(self, ready: Callable[[float], bool], timeout: float) -> None:
        """Wait for a transfer, but not for a rank that has failed. `ready` may block for the seconds it is given."""
        deadline = time.monotonic() + timeout
        while not ready(_POLL_SECS):
            if self._service is not None:
                if time.monotonic() > deadline:
                    self._service.send({"raised": f"a transfer that did not end within {timeout:.0f} s. {LATE}"})
                self._service.check()

    def blame(self) -> AbstractContextManager[None]:
        """Turn a broken connection's error, which gives at best an address, into one that names the rank."""
        return self._blame

    def _stamp(self, want: Want) -> None:
        """Note how far the user's code has got."""
        self._wanted += 1
        want.counts, want.abandoned, want.aside = self.tally.read(wait=True), self.abandoned, is_destroyed(self.group)

    def _progress(self) -> Sighting:
        """For the service thread. The arbiter ignores a sighting unless it has had just as many wants."""
        wanted, counts, abandoned = self._wanted, self.tally.read(wait=False), self.abandoned
        return Sighting(counts, abandoned, asked=wanted if wanted == self._wanted else -1)

    def _receive(self, timeout: float) -> Message:
        assert self._service is not None
        start = time.monotonic()
        while not self._unread:
            self._service.check()
            if self._poll.poll(_POLL_SECS * 1000):
                with self._blame:
                    self._unread += self._channel.receive()
                continue
            # The arbiter keeps the time, unless it is rank 0 itself that is frozen.
            if time.monotonic() - max(start, self._service.heard) > timeout + _GRACE_SECS:
                self._service.fail(f"Rank {self.names[0]} has not answered for {timeout:.0f} s: it is frozen.")
        message = self._unread.popleft()
        if "fail" in message:
            self._service.fail(message["fail"])
            self._service.check()
        return message

    def _end(self) -> None:
        """At exit: pass on the exception that ended this rank, or else serve until all ranks have ended."""
        assert self._service is not None
        if self._service.failure is not None:
            return
        error = _fatal_exception()
        try:
            if error is None:
                self.tell(Want(Ask.END, [], "at the end of its program"))
            else:
                # Another error, such as a broken connection's, may only follow from another rank's failure.
                self._service.printed = "" if isinstance(error, ZeroShardError) else describe_error(error)
                self._service.send({"raised": describe_error(error)})
            with self._lock:  # the deputy may be waiting for a verdict
                while "bye" not in self._receive(math.inf):
                    pass
            # It may still be freeing a model, and a thread that is inside PyTorch when Python ends aborts the process.
            self._service.thread.join()
        except (RankError, OSError):
            if error is None and self.clients:
                sys.stdout.flush()
                os._exit(1)  # an exit handler has no other way to change the exit status


_COORDINATORS: dict[dist.ProcessGroup, Coordinator] = {}


def coordinator_for(group: dist.ProcessGroup) -> Coordinator:
    """The group's coordinator. The first call for a group must be made by all its ranks."""
    if group not in _COORDINATORS:
        _COORDINATORS[group] = Coordinator(group)
    return _COORDINATORS[group]


def any_failure() -> bool:
    return any(coordinator.failure for coordinator in _COORDINATORS.values())


def _fatal_exception() -> BaseException | None:
    error = sys.exception() or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # torch.multiprocessing turns an exception into sys.exit(1)
        return (error.__context__ or error) if error.code else None
    return error

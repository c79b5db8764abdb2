"""A rank's rounds with the coordinator, for transfers and for meetings."""

import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import OutOfMemoryError

from zeroshard._engine.device import Worker
from zeroshard._engine.schedule import reports
from zeroshard._engine.schedule.joining import Link
from zeroshard._engine.schedule.line import Line, fatal_exception
from zeroshard._engine.schedule.order import Order
from zeroshard._engine.schedule.passes import Break
from zeroshard._engine.schedule.protocol import ON_DEVICE, Ask, Key, Message, Request, Response, Sighting, ranks_in
from zeroshard._engine.schedule.server import DROPPED, Client, Server
from zeroshard._errors import RankError, UnsupportedError
from zeroshard._torch_private import abort_groups

_Result = TypeVar("_Result")

_FAILED_SECS = 5.0  # how long a rank that has failed in a meeting waits for ranks that may be stuck in its transfers


@dataclass
class Meeting:
    notes: list[Any]  # what each rank brought; equal notes are one object
    result: Any = None  # set it inside the meeting...
    results: list[Any] | None = None  # ...and find every rank's here afterwards


class Session:
    """One for each set of processes that models are sharded over. It lives until the process ends."""

    def __init__(self, rank: int, names: list[int], link: Link | None, others: "list[Session]") -> None:
        """`others` are all sessions of this process, and may include this one. A lone rank needs no link."""
        self.rank, self.names, self.size = rank, names, len(names)
        self.clients: dict[int, Client] = {}
        self.timeout = 600.0  # that of the latest model, for waits that belong to none
        self.recover: Callable[[], None] = lambda: None  # ends a pass that an exception has left open
        self.thread = threading.get_ident()  # the one that runs the user's loop
        self.meetings = 0
        self.launches = 0  # equal on all ranks whenever they meet
        self.issued = 0  # the collectives that those launches have made
        self.waited = 0.0
        self.waited_for_ranks = 0.0  # the part of `waited` that was spent in rounds
        self.exchanging = False  # inside a request or a launch, where nothing else may begin
        self.in_meeting: str | None = None
        self._others = others
        self._order = Order(self.size, self._join_granted, self._may_skip)
        self._waiting = self._interrupted = ""
        self._postponed = False  # the last catch-up ran out of memory, and can be tried again
        self._dropped: list[int] = []
        self._living: set[int] = set()
        self.server = Server(self.clients, self.wait, Worker("server", self.give_up))
        self.line = None if link is None else Line(link, self)

    @property
    def failure(self) -> str | None:
        """Why the ranks cannot go on, once that is known. Safe from any thread."""
        return None if self.line is None else self.line.monitor.failure

    @property
    def in_pass(self) -> bool:
        return self._order.recorder.current is not None

    def admit(self, number: int, client: Client) -> None:
        self.clients[number] = client
        self._living.add(number)

    def begin_pass(self, kind: Hashable, label: Hashable = None) -> bool:
        """Returns whether this is the outermost pass, which the caller must then end."""
        if self.in_pass:
            return False
        self._order.recorder.begin(kind, label)
        if kind == "train":
            self.thread = threading.get_ident()
        return True

    def end_pass(self, *, whole: bool = True, abandoned: bool = False) -> None:
        """`abandoned` is for a backward pass that an exception has ended."""
        self._order.end_pass(whole=whole, abandoned=abandoned)
        if not self.exchanging:
            # An exception holds the pass's activations. If they leave no room, the next call catches up.
            with nullcontext() if whole and not abandoned else suppress(OutOfMemoryError):
                self.catch_up()

    def untypical(self) -> None:
        """The next pass will not be like this one."""
        if (current := self._order.recorder.current) is not None:
            current.typical = False

    def forget_passes(self, number: int) -> None:
        """This client's next passes will not be like its last, so this rank offers none of their records."""
        self._order.recorder.forget(number)

    def spared(self) -> None:
        """This rank had no need of a gather. It counts as served, so that the counts still tell which is behind."""
        self._order.served += 1

    def transfer(self, request: Request, launch: Callable[[Response], _Result]) -> _Result:
        """Call `launch` once the transfer has its place in the order that all ranks keep. Any rank may, alone."""
        self.recover()
        (order := self._order).want(request)
        self._cut_others()
        with self._exchange():
            if self.failure is None and order.reach(request.key):
                order.grant.advance()
                return launch(Response(request.ask, request.key, 1 << self.rank))
            run = order.offer(request, self._living)
            if (response := self._ask(request)).granted:
                order.granted(run, request)
            return launch(response)

    @contextmanager
    def users_collective(self, ranks: int, *, on_device: bool, single: bool) -> Iterator[None]:
        """Around the launch of a collective of the user's among these ranks. A send or a batch is not `single`."""
        self.recover()
        order = self._order
        self.catch_up(kind := order.expect_collective(ranks, single=single))
        if ranks:
            order.count(ranks, on_device=on_device)
        yield
        if order.grant.at(kind):
            order.pass_mark()
            if order.grant.within is not order.recorder.current:
                self.catch_up()

    def catch_up(self, before: Break = Break.CUT) -> None:
        """Launch what other ranks may be waiting for."""
        if self._order.grant.entries and self.failure is None:
            with self._exchange():
                self._order.reach(before)

    def meet(self, call: str, note: Any = None, *, timeout: float | None = None, restart: bool = False) -> list[Any]:
        """Wait for all ranks to come to `call`, and return their notes, which are anything that JSON can hold.

        `restart` counts the user's collectives from here on, which mends a count that has gone wrong.
        """
        notes = self._meet(_request(call, note, timeout or self.timeout), restart)
        self.server.left(self.meetings)
        return notes

    @contextmanager
    def meeting(
        self,
        call: str,
        note: Any,
        timeout: float,
        *,
        transfers: bool = False,
        restart: bool = False,
        brief: bool = False,
    ) -> Iterator[Meeting]:
        """A stretch that all ranks enter and leave together, so that no lone reader sees it half done.

        An exception on one rank becomes a RankError on the others. `transfers` says that those may then be stuck in a
        transfer with it, so that they are not waited for long.

        A `brief` one has no second round. Instead each rank serves no reader until it has left, and any exception but
        a RankError is fatal. It makes no request, and writes to no weights, which other ranks may read in place.
        """
        self.check_free(call)
        notes = self._meet(_request(call, note, timeout), restart)
        if brief:
            try:
                with self._exchange():
                    yield Meeting(notes)
            finally:
                self.server.left(self.meetings)
            return
        self.thread = threading.get_ident()
        self.server.left(self.meetings)
        with self.agreeing(call, timeout, transfers=transfers) as meeting:
            meeting.notes = notes
            yield meeting

    @contextmanager
    def agreeing(self, call: str, timeout: float, *, transfers: bool = False) -> Iterator[Meeting]:
        """The second half of a meeting, which may also stand inside another: all ranks learn how it went on each."""
        meeting, end, outer = Meeting([]), f"the end of {call}", self.in_meeting
        try:
            self.in_meeting = call
            yield meeting
        except Exception as error:
            if self.failure is not None:
                raise
            doing = f"failed in {call} with {reports.describe_error(error)}"
            ending = Request(Ask.MEET, (end,), doing, _FAILED_SECS if transfers else timeout, failed=True)
            ending.note = [doing, self.launches, None]
            with suppress(RankError):
                self._failure_in(self._meet(ending))
            raise
        except BaseException as error:
            self.give_up(error)
            raise
        finally:
            self.in_meeting = outer
            self.server.left(self.meetings)
        endings = self.meet(end, [None, self.launches, meeting.result], timeout=timeout)
        if failure := self._failure_in(endings):
            raise RankError(failure)
        meeting.results = [result for _, _, result in endings]

    def check_free(self, call: str) -> None:
        """Before all that changes or saves state. A signal handler can come at any moment."""
        if self.in_meeting or self.exchanging or self._interrupted:
            raise UnsupportedError(
                f"{call} cannot begin, since {self.in_meeting or self._interrupted or 'a transfer'} is half done. In a "
                "signal handler, only set a flag, and let the loop save once optimizer.step() has returned."
            )

    def wait(self, ready: Callable[[float], bool], what: str, timeout: float | None) -> None:
        """Wait for a transfer, but not for a rank that has failed. `ready` may block for the seconds it is given."""
        start, ours = time.perf_counter(), threading.current_thread().name.startswith("zeroshard-")
        self._waiting, timeout = self._waiting if ours else what, timeout or self.timeout
        try:
            if self.line is not None:
                self.line.wait(ready, what, timeout)
            elif not ready(timeout):
                raise RankError(f"Waited {timeout:.0f} s for {what}. {reports.LATE}")
        finally:
            if not ours:
                self._waiting, self.waited = "", self.waited + time.perf_counter() - start

    def announce(self, number: int, event: str, turn: int) -> None:
        """Once all ranks have, their clients hear of it. Does not wait, and is safe in a finalizer."""
        if self.line is None:
            self.server.all_announced(number, event, turn)
        else:
            self.line.monitor.send({"announce": [number, event, turn]})

    def drop(self, number: int) -> None:
        """This rank has no more use for a client, which serves until no rank has. Safe in a finalizer."""
        self._living.discard(number)
        self._dropped.append(number)
        self._announce_dropped()

    def give_up(self, error: BaseException) -> BaseException:
        """After an error that leaves this rank out of step. Returns what to raise in its place."""
        if self.line is None:
            return error
        if not isinstance(error, Exception):
            self._interrupted = f"{self.in_meeting or 'a transfer'}, which {type(error).__name__} has interrupted,"
        failure = self.line.give_up(error)
        return failure if isinstance(error, Exception) and self.line.monitor.known is None else error

    def end(self) -> None:
        """At exit: pass on the exception that ended this rank, or else serve until all ranks have ended."""
        if self.line is None or self.failure is not None:
            return
        try:
            if (error := fatal_exception()) is not None:
                self.line.give_up(error)
                return
            self.recover()
            self.catch_up()
            self.line.send(Request(Ask.END, (), "at the end of its program", counts=self._order.counts))
            self.line.receive("", self.timeout)
            self.line.monitor.thread.join(_FAILED_SECS)
        except RankError:
            if self.clients and not self.line.monitor.missed:  # a rank that left early keeps its own status
                sys.stdout.flush()
                os._exit(1)  # an exit handler has no other way to change the status
        finally:
            self.server.close(_FAILED_SECS)

    def needs_others(self) -> bool:
        return bool(self.clients or self.in_meeting)

    def sight(self) -> Sighting:
        meetings, counts = self.meetings, self._order.counts
        where, blocked, finished = reports.whereabouts(self.thread)
        # On a device a collective returns at once, and the thread blocks in whatever next needs its result.
        blocked |= any(group.endswith(ON_DEVICE) for group in counts)
        return Sighting(meetings, counts, self._order.abandoned, self.launches, self._waiting, where, blocked, finished)

    def handle(self, message: Message) -> None:
        self.server.handle(message)

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        """Around requests and launches. After any error but the coordinator's, the ranks are out of step."""
        if self.exchanging or self._interrupted:
            self.check_free("A use of the sharded model")
        try:
            self.exchanging, self._postponed = True, False
            yield
        except RankError:
            raise
        except BaseException as error:
            if self._postponed or (replaced := self.give_up(error)) is error:
                raise
            raise replaced from error
        finally:
            self.exchanging = False
            if self._dropped:
                self._announce_dropped()

    def _join_granted(self, key: Key) -> None:
        issued, grant = self.issued, self._order.grant
        try:
            self.clients[key[0]].join(key, void=grant.void)
        except OutOfMemoryError:
            self._postponed = grant.failed and self.issued == issued
            raise

    def _may_skip(self, group: int) -> bool:
        request = Request(Ask.SKIP, (group,), "leaving out a collective of its group", self.timeout, aside=True)
        return self._ask(request).granted

    def _cut_others(self) -> None:
        """A rank that waits here may be keeping those of another session waiting."""
        for other in self._others:
            if other is not self and self.size > 1:
                other._order.recorder.add(Break.CUT)
                other.catch_up()

    def _ask(self, request: Request) -> Response:
        """One round. Meanwhile this rank takes part in what others want."""
        if self.line is None:
            return Response(request.ask, request.key, 1, notes=[(1, request.note)])
        self.line.monitor.check()
        request.counts, request.abandoned = self._order.counts, self._order.abandoned
        start, before = time.perf_counter(), self.waited
        self.line.suspect(None)
        self.line.send(request)
        while response := self.line.receive(request.doing, request.timeout):
            self.server.await_served(response.after, request.timeout)
            self._order.hear(response)
            if response.ranks >> self.rank & 1:
                break
            self.clients[response.key[0]].join(response.key, void=False)
        assert response is not None
        seconds = time.perf_counter() - start
        self.waited, self.waited_for_ranks = before + seconds, self.waited_for_ranks + seconds
        self.line.suspect(request.timeout)
        if response.error is not None:
            self._order.abandoned = 0
            raise RankError(response.error)
        return response

    def _meet(self, request: Request, restart: bool = False) -> list[Any]:
        self.recover()
        self._order.recorder.add(Break.CUT)
        self._cut_others()
        with self._exchange():
            if self.failure is None:
                self._order.reach(Break.CUT)
            self._order.met(response := self._ask(request), restart=restart)
            self.meetings += 1
        (_, first), *others = response.notes
        notes = [first] * self.size
        for ranks, note in others:
            for rank in ranks_in(ranks):
                notes[rank] = note
        return notes

    def _failure_in(self, endings: list[Any]) -> str | None:
        """If a rank has also missed a launch, none may catch the error and go on."""
        if all(ending is endings[0] for ending in endings) and endings[0][0] is None:
            return None
        rank, doing = next(((rank, doing) for rank, (doing, _, _) in enumerate(endings) if doing), (0, None))
        failure = doing and f"Rank {self.names[rank]} {doing}"
        if failure and self.line is not None and len({launches for _, launches, _ in endings}) > 1:
            self.line.monitor.fail(failure)
            abort_groups()
            self.line.monitor.check()
        return failure

    def _announce_dropped(self) -> None:
        """Not while a grant may still name the client."""
        while self._dropped and not (self.exchanging or self._order.grant.entries):
            self.forget_passes(number := self._dropped.pop())
            self.announce(number, DROPPED, 0)


def _request(call: str, note: Any, timeout: float) -> Request:
    return Request(Ask.MEET, (call,), f"at {call}" if call.startswith("the ") else f"in {call}", timeout, note=note)

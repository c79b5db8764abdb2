"""How long a step's computation stood still, and for what.

An accelerator's host does not stop for a transfer, so its clock says nothing. Events on the stream mark each wait, and
are read only when someone asks.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

_MOST_SPANS = 4096  # a model that only runs forward never ends a step


class Cause(Enum):
    GATHERS = auto()
    REDUCTIONS = auto()
    OFFLOAD = auto()
    RANKS = auto()


class _HostEvent:
    """The part of `torch.Event` that is used here."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end._time - self._time) * 1000


_Span = tuple[Cause, Any, Any]  # from one event to another


@dataclass
class _Step:
    waits: list[_Span] = field(default_factory=list)
    copies: list[_Span] = field(default_factory=list)  # where transfers of that cause moved offloaded state
    seconds: dict[Cause, float] = field(default_factory=lambda: dict.fromkeys(Cause, 0.0))  # of those that were read

    def read(self, count: int) -> None:
        """Turn the first `count` waits into seconds. Their events must be done."""
        waits, self.waits = self.waits[:count], self.waits[count:]
        if not waits:
            return

        def times(span: _Span) -> tuple[float, float]:
            return waits[0][1].elapsed_time(span[1]) / 1000, waits[0][1].elapsed_time(span[2]) / 1000

        # Transfers of one cause take turns, so their copies are in order of time, as the waits are.
        copies: dict[Cause, list[tuple[float, float]]] = {cause: [] for cause in Cause}
        done = [span for span in self.copies[:] if span[2].query()]
        for span in reversed(done):
            copies[span[0]].append(times(span))
        for span in waits:
            (start, end), pending, copying = times(span), copies[span[0]], 0.0
            while pending and pending[-1][0] < end:
                copying += max(min(pending[-1][1], end) - max(pending[-1][0], start), 0.0)
                if pending[-1][1] > end:
                    break
                pending.pop()
            self.seconds[span[0]] += max(end - start - copying, 0.0)
            self.seconds[Cause.OFFLOAD] += copying
        past = {id(span) for span in done if times(span)[1] <= end}
        self.copies = [span for span in self.copies if id(span) not in past]


class Waits:
    def __init__(self, where: torch.device) -> None:
        self._now: Callable[[], Any] = _HostEvent if where.type == "cpu" else lambda: _record(where)
        self._running, self._last = _Step(), _Step()
        self._waiting = False
        self._for_ranks = 0.0

    @contextmanager
    def waiting(self, cause: Cause) -> Iterator[None]:
        """Around a wait of the user's computation. One inside another, or on a thread of ours, does not count."""
        if self._waiting or threading.current_thread().name.startswith("zeroshard-"):
            yield
            return
        start, self._waiting = self._now(), True
        try:
            yield
        finally:
            self._waiting = False
        (waits := self._running.waits).append((cause, start, self._now()))
        if len(waits) % _MOST_SPANS == 0 and waits[len(waits) // 2][2].query():
            self._running.read(len(waits) // 2)

    @contextmanager
    def copying(self, cause: Cause, offloaded: bool) -> Iterator[None]:
        """Inside a transfer's job, around its copy of state. If that is `offloaded`, so is a wait for it counted."""
        start = self._now() if offloaded else None
        yield
        if offloaded:
            self._running.copies.append((cause, start, self._now()))

    def begin_step(self, for_ranks: float) -> None:
        """`for_ranks` is the seconds that this process has waited for other ranks in all."""
        self._running, self._for_ranks = _Step(), for_ranks

    def end_step(self, for_ranks: float) -> None:
        self._last = self._running
        self._last.seconds[Cause.RANKS] = for_ranks - self._for_ranks
        self.begin_step(for_ranks)

    def last_step(self, synchronize: Callable[[Any], None]) -> dict[Cause, float]:
        """Seconds. `synchronize` waits for an event."""
        step = self._last
        for _, _, end in step.waits:
            if not end.query():
                synchronize(end)
        step.read(len(step.waits))
        return dict(step.seconds)


def _record(where: torch.device) -> torch.Event:
    event = torch.Event(where, enable_timing=True)
    event.record(torch.accelerator.current_stream(where.index))
    return event

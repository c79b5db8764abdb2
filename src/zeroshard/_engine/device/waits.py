"""How long a step's computation stood still, and for what.

An accelerator's host does not stop for a transfer, so its clock says nothing. Events on the stream mark each wait, and
are read only when someone asks.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch

_NOTHING = nullcontext()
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
        self._where, self._on_host = where, where.type == "cpu"
        self._running, self._last = _Step(), _Step()
        self._open: tuple[Cause, Any, torch.Stream | None] | None = None  # the wait that has begun
        self._spare: list[Any] = []  # the events of an earlier step, since making one costs as much as recording it
        self._for_ranks = 0.0

    def waiting(self, cause: Cause, stream: torch.Stream | None = None) -> AbstractContextManager[None]:
        """Around a wait of the user's computation. One inside another, or on a thread of ours, does not count.

        A caller that knows the compute stream passes it, which is quicker.
        """
        if self._open is not None or (stream is None and threading.current_thread().name.startswith("zeroshard-")):
            return _NOTHING
        self._open = cause, self._now(stream), stream
        return self

    def __enter__(self) -> None:
        """`waiting` has begun it."""

    def __exit__(self, failure: object, *_: object) -> None:
        begun, self._open, waits = self._open, None, self._running.waits
        if begun is not None and failure is None:
            waits.append((begun[0], begun[1], self._now(begun[2])))
            if len(waits) % _MOST_SPANS == 0 and waits[len(waits) // 2][2].query():
                self._running.read(len(waits) // 2)

    def copying(self, cause: Cause, offloaded: bool) -> AbstractContextManager[None]:
        """Inside a transfer's job, around its copy of state. If that is `offloaded`, so is a wait for it counted."""
        return self._copying(cause) if offloaded else _NOTHING

    def begin_step(self, for_ranks: float) -> None:
        """`for_ranks` is the seconds that this process has waited for other ranks in all."""
        self._running, self._for_ranks = _Step(), for_ranks

    def end_step(self, for_ranks: float) -> None:
        self._spare = [event for span in self._last.waits for event in span[1:] if not self._on_host]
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

    @contextmanager
    def _copying(self, cause: Cause) -> Iterator[None]:
        start = self._now(None)
        yield
        self._running.copies.append((cause, start, self._now(None)))

    def _now(self, stream: torch.Stream | None) -> Any:
        if self._on_host:
            return _HostEvent()
        event = self._spare.pop() if self._spare else torch.Event(self._where, enable_timing=True)
        event.record(stream or torch.accelerator.current_stream(self._where.index))
        return event

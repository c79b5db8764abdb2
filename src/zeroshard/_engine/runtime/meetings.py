"""One model's meetings. Only inside one may shards, gradients and optimizer state be changed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from zeroshard._engine.device import plain
from zeroshard._engine.runtime.lifetime import Lifetime
from zeroshard._engine.runtime.reductions import Reductions, Usage
from zeroshard._engine.runtime.stepper import Stepper
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.runtime.unsharder import Unsharder
from zeroshard._engine.schedule import Meeting
from zeroshard._engine.state import Unit


@dataclass(eq=False)
class Meetings:
    _units: list[Unit]
    _transfers: Transfers
    _lifetime: Lifetime
    _unsharder: Unsharder
    _reductions: Reductions
    _stepper: Stepper
    explain: Callable[[BaseException], None] = lambda error: None  # adds a note to an out-of-memory error
    turn: int = 0  # how often gradients have been finalized: equal on all ranks

    @contextmanager
    def meeting(
        self, call: str, note: Any = None, *, transfers: bool = True, restart: bool = False, brief: bool = False
    ) -> Iterator[Meeting]:
        """As `Session.meeting`. Inside it the gradients are final, and nothing is in flight."""
        session, timeout = self._transfers.context.session, self._transfers.policy.timeout
        self._lifetime.check()
        session.check_free(call)
        with plain():
            notes = [self.flush(), note]
            with session.meeting(call, notes, timeout, transfers=transfers, restart=restart, brief=brief) as meeting:
                usages, meeting.notes = map(list, zip(*meeting.notes, strict=True))
                self.finalize(usages)
                try:
                    yield meeting
                except torch.OutOfMemoryError as error:
                    self.explain(error)
                    raise
                self._unsharder.rest()
                self._transfers.written = self._transfers.device.mark()

    @contextmanager
    def writing(self, call: str, units: Sequence[Unit], note: Any = None, *, brief: bool = False) -> Iterator[Meeting]:
        """A meeting in which these units' exact values are written to, through `Unit.editing`."""
        with self.meeting(call, note, brief=brief) as meeting:
            self._stepper.take_edits(units)
            try:
                yield meeting
            finally:
                self._stepper.await_copies()
            self._stepper.publish(units)

    def flush(self) -> Usage:
        """Before a meeting: send what this rank still holds. Returns its part of the note."""
        (session := self._transfers.context.session).recover()
        session.catch_up()
        usage = self._reductions.flush()
        self._unsharder.rest()
        return usage

    def finalize(self, usages: list[Usage]) -> None:
        """At the start of one, with each rank's result of `flush`."""
        transfers = self._transfers
        self.turn += self._reductions.finalize(usages)
        transfers.written = transfers.device.mark()
        # The host may now use what the device was copying.
        if transfers.policy.offload_parameters or transfers.policy.offload_optimizer:
            self.await_updates()
            transfers.device.synchronize(transfers.written)

    def count_step(self) -> None:
        self._reductions.steps += 1
        self._transfers.device.waits.end_step(self._transfers.context.session.waited_for_ranks)

    def await_updates(self) -> None:
        """Wait for steps that still run on the host."""
        for unit in self._units:
            self._transfers.await_update(unit)
            unit.update = None

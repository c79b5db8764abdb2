"""The vote before a transfer, and which thread waits for it.

On an accelerator the user's thread votes and launches, as NCCL needs, and the host's lead over the device hides the
wait. A CPU has no such lead, so there the deputy votes and transfers, and no rank stops for a slower one at each unit.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from zeroshard._coordination import Ask, Verdict, Want
from zeroshard._torch_private import label
from zeroshard._transport import Pending

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine

# How long a gather waits for an absent rank. On a CPU the side path is about as fast as the main one.
_PATIENCE_SECS = {"cpu": 0.5}
_ACCELERATOR_PATIENCE_SECS = 5.0


class Voter:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._coordinator = engine.coordinator
        self._transport = engine.transport
        self._overlap = engine.config.overlap
        self._patience = _PATIENCE_SECS.get(engine.device.type, _ACCELERATOR_PATIENCE_SECS)

    def want(self, ask: Ask, subject: list[Any], doing: str, *, promise: bool = True) -> Want:
        promised = promise and not self._overlap.detect_unused_parameters
        key = [self._engine.number, *subject]
        return Want(ask, key, doing, self._overlap.sync_timeout_secs, self._patience, promised)

    def vote(self, want: Want) -> tuple[Verdict, Callable[[], None]]:
        """The verdict, and what to call before the transfer's result is used."""
        coordinator = self._coordinator
        if not want.promised:
            return self._engine.timed(lambda: coordinator.ask(want)), lambda: None
        ticket = coordinator.tell(want)

        def confirm() -> None:
            self._engine.timed(lambda: coordinator.confirm(ticket, want.timeout))

        if self._transport.blocking:
            confirm()
        return Verdict(want.ask, want.key), confirm

    def transfer(self, want: Want, launch: Callable[[Verdict], Pending], what: str, *, ahead: bool) -> Pending:
        """Vote, and launch. `ahead` says that the result is not needed yet."""
        coordinator = self._coordinator

        def start() -> Pending:
            verdict, confirm = self.vote(want)

            def confirmed(wait: Callable[[], None]) -> None:
                confirm()
                wait()

            return launch(verdict).around(confirmed)

        if self._transport.any_thread and ahead and self._overlap.enabled and coordinator.may_defer:

            def job() -> None:
                with torch.no_grad():
                    start().wait()

            future = coordinator.defer(want, job)
            # The deputy's own waits have their limits.
            return self.awaited(Pending(lambda: coordinator.await_future(future, math.inf), future.done), what)
        pending = self.awaited(start(), what)
        if self._transport.any_thread:  # the deputy may use the transport next
            pending.wait()
        return pending

    def awaited(self, pending: Pending, what: str) -> Pending:
        """The same transfer, with the wait for it counted and labelled. Without overlap, that wait is now."""

        def labelled(wait: Callable[[], None]) -> None:
            with label("wait", what):
                self._engine.timed(wait)

        pending = pending.around(labelled)
        if not self._overlap.enabled:
            pending.wait()
        return pending

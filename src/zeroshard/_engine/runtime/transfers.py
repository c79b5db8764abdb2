"""One model's way to the other ranks: asking for a transfer's turn, and launching it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from zeroshard._engine.comm import Transport, broadcast
from zeroshard._engine.device import Cause, Device, Stream, Work
from zeroshard._engine.runtime.context import Context
from zeroshard._engine.schedule import Ask, Key, Request
from zeroshard._engine.state import Policy, Unit
from zeroshard._torch_private import is_destroyed, label


@dataclass
class Transfers:
    number: int  # the model's, among the session's clients
    context: Context
    group: dist.ProcessGroup
    device: Device
    routes: list[Transport]  # by `Kind.route`; the first joins this rank's whole shard group
    across: Transport | None  # to the ranks in this one's place in the other shard groups
    policy: Policy
    # Whether this thread is in a backward pass that adds to gradients, so that all ranks must come anyway.
    accumulating: Callable[[], bool]
    written: Work  # all state, as of the last meeting
    broadcast_bytes: int = 0

    @property
    def transports(self) -> list[Transport]:
        return self.routes if self.across is None else [*self.routes, self.across]

    def route(self, unit: Unit) -> Transport:
        return self.routes[unit.kind.route]

    def first_with(self, unit: Unit) -> int:
        """The first of all the ranks whose unit has the same values as this rank's."""
        return self.route(unit).peers.ranks[0] % self.routes[0].peers.size

    def request(self, ask: Ask, subject: Key, doing: str, *, patience: float | None = None) -> Request:
        request = Request(ask, (self.number, *subject), doing, self.policy.timeout, aside=is_destroyed(self.group))
        request.strict = self.policy.strict and ask != Ask.FETCH
        if ask == Ask.GATHER and not (self.accumulating() or request.strict):
            request.patience = min(patience or self.device.patience, self.policy.timeout / 2)
        return request

    def launch(self, stream: Stream, what: str, job: Callable[[], object], *buffers: Tensor) -> Work:
        """All ranks launch the same jobs in the same order: in a transfer's turn, or inside a meeting."""
        work = self.device.launch(stream, what, job, *buffers)
        self.context.session.launches += 1
        if not self.policy.overlap:
            self.wait(work)
        return work

    def wait(self, work: Work) -> None:
        with label("wait", work.what):
            self.device.wait(work)

    def broadcast(self, buffer: Tensor, what: str, unit: Unit | None = None) -> None:
        """Inside a meeting: give all ranks, of all shard groups, the bytes of rank 0 or of the `first_with` a unit."""
        session = self.context.session

        def spread() -> None:
            for transport in filter(None, (self.across, None if unit is None else self.route(unit))):
                transport.gather([0] + [len(buffer)] * transport.peers.size, buffer)

        if unit is not None and unit.kind.route:
            self.wait(self.launch(Stream.GATHER, what, spread, buffer))
        elif session.size > 1 and buffer.numel():
            self.broadcast_bytes += 0 if session.rank else buffer.nbytes * (session.size - 1)
            self.wait(self.launch(Stream.GATHER, what, lambda: broadcast(buffer, self.group), buffer))

    def await_update(self, unit: Unit) -> None:
        """Before any use of a unit's shards, on any thread."""
        if (update := unit.update) is not None:
            with nullcontext() if update.done() else self.device.waits.waiting(Cause.OFFLOAD):
                self.context.finish(update, f"the step of {unit.description}", self.policy.timeout)

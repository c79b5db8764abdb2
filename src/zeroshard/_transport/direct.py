"""CPU ranks over the network. Sends between pairs are several times faster than gloo's own collectives."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from zeroshard._transport.base import Deliver, Pending, Transfer, Transport, ranges


class DirectTransport(Transport):
    any_thread = True

    def gather(self, transfer: Transfer, shard: Tensor, out: Tensor | None) -> Pending:
        receives = []
        if out is not None:
            shard = self._place_own(transfer, shard, out)
            parts = ranges(out, transfer.cuts)
            receives = [(rank, parts[rank]) for rank in self._others()]
        sends = [(rank, shard) for rank in self._others(transfer.askers)]
        return self._start(transfer, sends, receives, lambda: None)

    def scatter(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver) -> Pending:
        return self.reduce(transfer, buffer, deliver, None)

    def reduce(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver, landing: Tensor | None) -> Pending:
        numel = transfer.cuts[self.rank + 1] - transfer.cuts[self.rank]
        givers = sorted(self._others(transfer.askers))
        parts, sends = [landing] if givers and landing is not None else [], []
        more = len(givers) - len(parts)
        parts += self.pool.take(numel * more, transfer.dtype).view(more, numel)
        receives = list(zip(givers, parts, strict=True))
        if buffer is not None:
            outgoing = ranges(buffer, transfer.cuts)
            parts.insert(0, outgoing[self.rank])
            sends = [(rank, outgoing[rank]) for rank in self._others()]
        return self._start(transfer, sends, receives, lambda: deliver(parts))

    def _start(
        self,
        transfer: Transfer,
        sends: list[tuple[int, Tensor]],
        receives: list[tuple[int, Tensor]],
        then: Callable[[], None],
    ) -> Pending:
        coordinator, members = self.peers.coordinator, self.peers.members
        self.bytes_sent += sum(tensor.nbytes for _, tensor in sends)
        works: list[Any] = coordinator.wire.start(
            transfer.tag,
            [(members[rank], tensor) for rank, tensor in sends],
            [(members[rank], tensor) for rank, tensor in receives],
        )

        def complete() -> None:
            coordinator.wire.finish(works)
            then()

        future = coordinator.wire.behind(complete)
        return Pending(lambda: coordinator.await_future(future, self.peers.timeout), future.done)

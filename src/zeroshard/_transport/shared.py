"""CPU ranks of one host. They signal addresses to each other, and read the bytes in place."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zeroshard._transport.base import Deliver, Peers, Pending, Transfer, Transport, ranges
from zeroshard._transport.segment import Neighbour, Segment

_RECEIPT = -1  # any other signal is an address


class SharedTransport(Transport):
    """A transfer is done in the call that launches it: the copy is the work, and a CPU has no engine to do it aside."""

    name = "shared_memory"
    blocking = any_thread = True

    def __init__(self, peers: Peers, segment: Segment, neighbours: list[Neighbour], *, retain: bool) -> None:
        super().__init__(peers, torch.device("cpu"), retain=retain)
        self._segment = segment
        self._neighbours = neighbours
        self._addresses: list[deque[int]] = [deque() for _ in neighbours]
        self._lent = [0] * peers.size  # how often each rank has been given something to read
        self._receipts = [0] * peers.size

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._segment.arena.allocate(numel, dtype)

    def share(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        buffer = self.allocate(numel, dtype) if self.rank == 0 else None
        addresses = self._trade_addresses(buffer)
        return buffer if buffer is not None else self._at(0, addresses[0], 0, numel, dtype)

    def gather(self, transfer: Transfer, shard: Tensor, out: Tensor | None) -> Pending:
        own = shard if out is None else self._place_own(transfer, shard, out)
        own = self._exposed(own)
        addresses = self._trade_addresses(own)
        if out is not None:
            parts = ranges(out, transfer.cuts)
            for rank in self._others():
                parts[rank].copy_(self._at(rank, addresses[rank], 0, parts[rank].numel(), transfer.dtype))
        readers = self._others(transfer.askers)
        self.bytes_sent += own.nbytes * len(readers)
        return self._trade_receipts(own, readers, self._others() if out is not None else [])

    def scatter(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver) -> Pending:
        start, stop = transfer.cuts[self.rank], transfer.cuts[self.rank + 1]
        buffer = None if buffer is None else self._exposed(buffer)
        addresses = self._trade_addresses(buffer)
        givers = sorted(self._others(transfer.askers))
        parts = [self._at(rank, addresses[rank], start, stop - start, transfer.dtype) for rank in givers]
        if buffer is not None:
            parts.insert(0, buffer[start:stop])
            self.bytes_sent += buffer.nbytes - parts[0].nbytes
        deliver(parts)
        return self._trade_receipts(buffer, self._others() if buffer is not None else [], givers)

    def _exposed(self, tensor: Tensor) -> Tensor:
        if self._segment.arena.offset_of(tensor) is None:
            return self.pool.take(tensor.numel(), tensor.dtype).copy_(tensor)
        return tensor

    def _at(self, rank: int, address: int, start: int, numel: int, dtype: torch.dtype) -> Tensor:
        if numel == 0:
            return torch.empty(0, dtype=dtype)
        pages = self._neighbours[rank].pages
        return torch.frombuffer(pages, dtype=dtype, count=numel, offset=address + start * dtype.itemsize)

    def _trade_addresses(self, tensor: Tensor | None) -> dict[int, int]:
        """The other ranks' addresses. Hearing one also shows that its rank has finished writing there."""
        others = self._others()
        self._signal(others, 0 if tensor is None else self._segment.arena.offset_of(tensor) or 0)
        self._await(lambda: all(self._addresses[rank] for rank in others))
        return {rank: self._addresses[rank].popleft() for rank in others}

    def _trade_receipts(self, lent: Tensor | None, readers: Sequence[int], writers: Sequence[int]) -> Pending:
        """Tell `writers` that their memory has been read. `lent` is held until `readers` have said the same."""
        self._signal(writers, _RECEIPT)
        for rank in readers:
            self._lent[rank] += 1
        due = [(rank, self._lent[rank]) for rank in readers]

        def finish(lent: Tensor | None = lent) -> None:
            self._await(lambda: all(self._receipts[rank] >= count for rank, count in due))

        return Pending(finish)

    def _signal(self, ranks: Sequence[int], number: int) -> None:
        with self.peers.coordinator.blame():
            for rank in ranks:
                self._neighbours[rank].signal(self.rank, number)

    def _await(self, heard: Callable[[], bool]) -> None:
        def listen(seconds: float) -> bool:
            for rank, number in self._segment.listen(seconds):
                if number == _RECEIPT:
                    self._receipts[rank] += 1
                else:
                    self._addresses[rank].append(number)
            return heard()

        if not heard():
            self.peers.coordinator.await_until(listen, self.peers.timeout)

"""CPU ranks of one host. They send each other addresses, and read the bytes in place."""

import mmap
import os
import secrets
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zeroshard._storage import Arena
from zeroshard._transport.base import Deliver, Peers, Pending, Transfer, Transport, ranges

_ADDRESS, _RECEIPT = 1 << 29, (1 << 29) + 1  # tags, above those of transfers


class Segment:
    """This rank's shared memory. It is a memfd: no limit of /dev/shm applies, and it goes with the process."""

    def __init__(self, capacity: int) -> None:
        self.arena = Arena(os.memfd_create("zeroshard"), capacity, "the shared memory of this rank")
        self._proof = self.arena.allocate(1, torch.int64).fill_(secrets.randbits(62))
        self.card = [f"/proc/{os.getpid()}/fd/{self.arena.descriptor}", self._proof.item()]

    @staticmethod
    def open(card: list[Any]) -> mmap.mmap:
        """Map another rank's segment. Raises OSError if that path is not its, as between containers."""
        path, proof = card
        if not os.readlink(path).startswith("/memfd:zeroshard"):
            raise OSError("the ranks do not see each other's processes")
        with open(path, "r+b") as file:
            pages = mmap.mmap(file.fileno(), 0)
        if torch.frombuffer(pages, dtype=torch.int64, count=1).item() != proof:
            raise OSError("the ranks do not see each other's processes")
        return pages


class SharedTransport(Transport):
    """A transfer is done in the call that launches it: the copy is the work, and a CPU has no engine to do it aside."""

    name = "shared_memory"
    blocking = True

    def __init__(self, peers: Peers, segment: Segment, maps: list[mmap.mmap], *, retain: bool) -> None:
        super().__init__(peers, torch.device("cpu"), retain=retain)
        self._segment = segment
        self._maps = maps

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
        return torch.frombuffer(self._maps[rank], dtype=dtype, count=numel, offset=address + start * dtype.itemsize)

    def _trade_addresses(self, tensor: Tensor | None) -> list[int]:
        """Every rank's address. Hearing it also shows that the rank has finished writing there."""
        wire, members = self.peers.coordinator.wire, self.peers.members
        address = 0 if tensor is None else self._segment.arena.offset_of(tensor) or 0
        table = torch.full((self.peers.size, 1), address, device="cpu")
        sends = [(members[rank], table[self.rank]) for rank in self._others()]
        with self.peers.coordinator.waiting():
            wire.finish(wire.start(_ADDRESS, sends, [(members[rank], table[rank]) for rank in self._others()]))
        return table.flatten().tolist()

    def _trade_receipts(self, lent: Tensor | None, readers: Sequence[int], writers: Sequence[int]) -> Pending:
        """Tell `writers` that their memory has been read. `lent` is held until `readers` have said the same."""
        wire, members = self.peers.coordinator.wire, self.peers.members
        receipts = torch.zeros(self.peers.size, 1, device="cpu")
        works = wire.start(
            _RECEIPT,
            [(members[rank], receipts[self.rank]) for rank in writers],
            [(members[rank], receipts[rank]) for rank in readers],
        )

        def finish(lent: Tensor | None = lent) -> None:
            wire.finish(works)

        # The peers began to read when this rank did, so waiting for them costs less than a second buffer.
        return Pending(finish, done=lambda: True)

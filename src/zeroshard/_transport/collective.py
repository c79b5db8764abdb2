"""Accelerators, through the backend's own collectives: NCCL's on CUDA.

The backend runs each collective on a stream of its own, after what the current stream holds at the launch, and keeps
the tensors alive until `wait`, which makes the then current stream wait. So nothing here waits on the host.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeroshard._transport.base import Deliver, Peers, Pending, Transfer, Transport, ranges
from zeroshard._transport.lane import Lane

# PyTorch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class CollectiveTransport(Transport):
    """A collective involves every rank, so one that did not ask brings a scratch buffer, or zeros."""

    def __init__(self, peers: Peers, group: dist.ProcessGroup, device: torch.device, *, retain: bool) -> None:
        super().__init__(peers, device, retain=retain)
        self._group = group
        self._upload = Lane(device)  # for a shard that is offloaded

    def gather(self, transfer: Transfer, shard: Tensor, out: Tensor | None) -> Pending:
        whole = self.pool.take(transfer.cuts[-1], transfer.dtype) if out is None else out
        with self._upload.beside_compute(), self.peers.coordinator.launching():
            own = self._place_own(transfer, shard, whole).view(torch.uint8)  # NCCL lacks some dtypes, such as int16
            if _equal(transfer):
                works = [_all_gather(whole.view(torch.uint8), own, self._group, async_op=True)]
            else:
                works = [
                    dist.broadcast(part.view(torch.uint8), group=self._group, group_src=rank, async_op=True)
                    for rank, part in enumerate(ranges(whole, transfer.cuts))
                    if part.numel()
                ]
        self.bytes_sent += own.nbytes * (self.peers.size - 1)
        return self._pending(works, whole, lambda: None)

    def reduce(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver, landing: Tensor | None) -> Pending:
        whole = self.pool.take(transfer.cuts[-1], transfer.dtype).zero_() if buffer is None else buffer
        parts = ranges(whole, transfer.cuts)
        own = parts[self.rank]
        with self.peers.coordinator.launching():
            if _equal(transfer):  # in place, which NCCL allows when the output is the rank's own range of the input
                works = [_reduce_scatter(_real(own), _real(whole), group=self._group, async_op=True)]
            else:
                works = [
                    dist.reduce(_real(part), group=self._group, group_dst=rank, async_op=True)
                    for rank, part in enumerate(parts)
                    if part.numel()
                ]
        self.bytes_sent += whole.nbytes - own.nbytes
        return self._pending(works, whole, lambda: deliver([own]))

    def scatter(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver) -> Pending:
        sizes = [stop - start for start, stop in pairwise(transfer.cuts)]
        numel, askers = sizes[self.rank], sorted(transfer.askers)
        inbox = self.pool.take(numel * len(askers), transfer.dtype)
        outgoing = inbox.new_empty(0) if buffer is None else buffer
        with self.peers.coordinator.launching():
            work = dist.all_to_all_single(
                inbox,
                outgoing,
                [numel * (rank in askers) for rank in range(self.peers.size)],
                [size * (buffer is not None) for size in sizes],
                self._group,
                async_op=True,
            )
        self.bytes_sent += max(outgoing.numel() - numel, 0) * outgoing.itemsize
        parts = dict(zip(askers, inbox.view(len(askers), numel), strict=True))
        order = sorted(askers, key=lambda rank: rank != self.rank)
        return self._pending([work], outgoing, lambda: deliver([parts[rank] for rank in order]))

    def _pending(self, works: list[Any], held: Tensor, then: Callable[[], None]) -> Pending:
        def finish(held: Tensor = held) -> None:
            with self.peers.coordinator.blame():
                while works:
                    works.pop(0).wait()
            then()

        return Pending(finish)


def _equal(transfer: Transfer) -> bool:
    return len({stop - start for start, stop in pairwise(transfer.cuts)}) == 1


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor

"""Accelerators, through the backend's own collectives: NCCL's on CUDA. Each keeps the current stream's order."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeroshard._engine.comm.transport import Consume, Peers, Transport, accumulate, ranges
from zeroshard._engine.device import Device
from zeroshard._torch_private import backend_of

# PyTorch 2.13 renamed both. The backend's own methods are quicker, but newer releases' flight recorder misses those.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_NATIVE = (torch.float32, torch.bfloat16, torch.float16)  # others travel as bytes, since NCCL lacks some


class CollectiveTransport(Transport):
    """It works in place, which NCCL allows when a rank's part is its own range of the whole."""

    name = "network"

    def __init__(self, peers: Peers, group: dist.ProcessGroup, device: Device, *, retain: bool) -> None:
        super().__init__(peers, device, retain=retain)
        self._group = group
        # NCCL and XCCL average, and make one launch of a list of unequal tensors. gloo does neither.
        self._is_gloo = backend_of(group, device.where).name() == "gloo"

    def gather(self, cuts: Sequence[int], buffer: Tensor) -> None:
        if _equal(cuts):
            return self.gather_from(cuts, buffer, buffer[cuts[self.peers.rank] : cuts[self.peers.rank + 1]])
        parts = ranges(buffer.view(torch.uint8), [cut * buffer.itemsize for cut in cuts])
        own = parts[self.peers.rank]
        self.bytes_sent += own.nbytes * (self.peers.size - 1)
        if not self._is_gloo:
            dist.all_gather(list(parts), own, self._group)
            return
        for owner, part in enumerate(parts):
            dist.broadcast(part, group=self._group, group_src=owner)

    def gather_from(self, cuts: Sequence[int], buffer: Tensor, own: Tensor) -> None:
        if not _equal(cuts):
            return super().gather_from(cuts, buffer, own)
        self.bytes_sent += own.nbytes * (self.peers.size - 1)
        if buffer.dtype not in _NATIVE:
            buffer, own = buffer.view(torch.uint8), own.view(torch.uint8)
        _all_gather(buffer, own, self._group)

    def reduce(self, cuts: Sequence[int], buffer: Tensor, target: Tensor, *, add: bool) -> None:
        own = buffer[cuts[self.peers.rank] : cuts[self.peers.rank + 1]]
        self.bytes_sent += buffer.nbytes - own.nbytes
        mean = own if add or target.dtype != buffer.dtype or self._is_gloo else target
        options: dict[str, Any] = {"group": self._group, "op": dist.ReduceOp.AVG}
        if self._is_gloo or self.peers.size == 1:
            buffer.div_(self.peers.size)
            options["op"] = dist.ReduceOp.SUM
        if _equal(cuts):
            _reduce_scatter(_real(mean), _real(buffer), **options)
        elif not self._is_gloo:
            dist.reduce_scatter(_real(mean := own), list(map(_real, ranges(buffer, cuts))), **options)
        else:
            for owner, part in enumerate(ranges(buffer, cuts)):
                dist.reduce(_real(part), group_dst=owner, **options)
        if mean is not target:
            accumulate(target, [mean], 1.0, add=add)

    def exchange(self, cuts: Sequence[int], buffer: Tensor, consume: Consume) -> None:
        rank, size = self.peers.rank, self.peers.size
        sizes = [stop - start for start, stop in pairwise(cuts)]
        inbox = buffer.new_empty(size, sizes[rank])
        dist.all_to_all_single(inbox.view(-1), buffer, [sizes[rank]] * size, sizes, self._group)
        self.bytes_sent += buffer.nbytes - inbox[rank].nbytes
        consume([inbox[rank], *(inbox[other] for other in sorted(self.peers.others))])


def broadcast(buffer: Tensor, group: dist.ProcessGroup) -> None:
    """Give all ranks of the user's group rank 0's bytes."""
    dist.broadcast(buffer.view(torch.uint8), group=group, group_src=0)


def _equal(cuts: Sequence[int]) -> bool:
    return cuts[1] > 0 and tuple(cuts) == tuple(range(0, cuts[1] * len(cuts), cuts[1]))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor

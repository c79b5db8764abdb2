"""Summing gradients over a transport, compressed if that was asked for and they cross a network."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from zeroshard._plan import equal_cuts
from zeroshard._transport.base import Deliver, Pending, Transfer, Transport, ranges, sum_into
from zeroshard._transport.compression import Compressor


class Reducer:
    def __init__(self, transport: Transport, bits: int | None) -> None:
        self.transport = transport
        self.compressed = bits is not None and transport.name == "network"
        self._compressor = Compressor(bits or 8, transport.device)

    def reduce(
        self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver, seed: int, landing: Tensor | None = None
    ) -> Pending:
        """As `Transport.reduce`. `seed` decides the rounding."""
        if not self._compresses(transfer.dtype):
            return self.transport.reduce(transfer, buffer, deliver, landing)
        rank, pool, compressor = self.transport.rank, self.transport.pool, self._compressor
        coded_transfer = self._coded(transfer)
        total = pool.take(transfer.cuts[rank + 1] - transfer.cuts[rank], torch.float32)
        coded = None
        if buffer is None:
            total.zero_()
        else:
            coded = pool.take(coded_transfer.cuts[-1], torch.uint8)
            compressor.seed(seed)
            pairs = zip(ranges(buffer, transfer.cuts), ranges(coded, coded_transfer.cuts), strict=True)
            for owner, (values, target) in enumerate(pairs):
                if owner == rank:
                    total.copy_(values)  # this range crosses no network, so it stays exact
                else:
                    compressor.encode(values, target)
        own = int(buffer is not None)

        def decode(parts: list[Tensor]) -> None:
            for part in parts[own:]:
                compressor.decode(part, total, add=True)
            deliver([total])

        return self.transport.scatter(coded_transfer, coded, decode)

    def average(self, tensor: Tensor, dtype: torch.dtype, tag: int, seed: int) -> Pending:
        """Set `tensor` to its mean over the group, summed in `dtype`: the same bits on every rank.

        The second half of the work is launched by `wait`, so all ranks must wait in one order.
        """
        transport, size = self.transport, self.transport.peers.size
        transfer = Transfer(equal_cuts(tensor.numel(), size), dtype, range(size), tag)
        buffer = transport.pool.take(transfer.cuts[-1], dtype)
        buffer[: tensor.numel()].copy_(tensor, non_blocking=True).div_(size)
        buffer[tensor.numel() :] = 0
        own = ranges(buffer, transfer.cuts)[transport.rank]
        summing = self.reduce(transfer, buffer, lambda parts: sum_into(own, parts, add=False), seed)

        def spread() -> None:
            summing.wait()
            if self._compresses(dtype):
                self._gather_coded(transfer, buffer, seed + 1)
            else:
                transport.gather(transfer, own, buffer).wait()
            tensor.copy_(buffer[: tensor.numel()], non_blocking=True)

        return Pending(spread)

    def _gather_coded(self, transfer: Transfer, buffer: Tensor, seed: int) -> None:
        """The owner too takes the rounded values, or replicas would drift apart."""
        coded_transfer, rank = self._coded(transfer), self.transport.rank
        coded = self.transport.pool.take(coded_transfer.cuts[-1], torch.uint8)
        parts, coded_parts = ranges(buffer, transfer.cuts), ranges(coded, coded_transfer.cuts)
        self._compressor.seed(seed)
        self._compressor.encode(parts[rank], coded_parts[rank])
        self.transport.gather(coded_transfer, coded_parts[rank], coded).wait()
        for source, target in zip(coded_parts, parts, strict=True):
            self._compressor.decode(source, target, add=False)

    def _compresses(self, dtype: torch.dtype) -> bool:
        return self.compressed and dtype.is_floating_point

    def _coded(self, transfer: Transfer) -> Transfer:
        sizes = (self._compressor.coded_bytes(stop - start) for start, stop in pairwise(transfer.cuts))
        return replace(transfer, cuts=[0, *accumulate(sizes)], dtype=torch.uint8)

"""A group of one rank, whose shard is the whole. All that can be in flight is a copy of offloaded state."""

import torch
from torch import Tensor

from zeroshard._transport.base import Deliver, Peers, Pending, Transfer, Transport
from zeroshard._transport.lane import Lane


class LoneTransport(Transport):
    name = "none"

    def __init__(self, peers: Peers, device: torch.device, *, retain: bool) -> None:
        super().__init__(peers, device, retain=retain)
        self._upload, self._download = Lane(device), Lane(device)

    def share(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        return self.allocate(numel, dtype)

    def gather(self, transfer: Transfer, shard: Tensor, out: Tensor | None) -> Pending:
        if out is not None:
            with self._upload.beside_compute():
                self._place_own(transfer, shard, out)
        return Pending.of(self._upload, out)

    def scatter(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver) -> Pending:
        if buffer is not None:
            with self._download.beside_compute():
                deliver([buffer])
        return Pending.of(self._download, buffer)

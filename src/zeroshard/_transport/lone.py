"""A group of one rank, whose shard is the whole."""

import torch
from torch import Tensor

from zeroshard._transport.base import Deliver, Pending, Transfer, Transport


class LoneTransport(Transport):
    name = "none"

    def share(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        return self.allocate(numel, dtype)

    def gather(self, transfer: Transfer, shard: Tensor, out: Tensor | None) -> Pending:
        if out is not None:
            self._place_own(transfer, shard, out)
        return Pending()

    def scatter(self, transfer: Transfer, buffer: Tensor | None, deliver: Deliver) -> Pending:
        if buffer is not None:
            deliver([buffer])
        return Pending()

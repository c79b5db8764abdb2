"""CPU ranks over the network. Sends between pairs are several times faster than gloo's own collectives."""

from collections.abc import Sequence

from torch import Tensor

from zeroshard._engine.comm.transport import Consume, Peers, Transport, ranges
from zeroshard._engine.comm.wire import Wire
from zeroshard._engine.device import Device

_TAG = 0  # one serves all, since two ranks run their common transfers one at a time and in one order


class DirectTransport(Transport):
    name = "network"

    def __init__(self, peers: Peers, wire: Wire, device: Device, *, retain: bool) -> None:
        super().__init__(peers, device, retain=retain)
        self._wire = wire

    def gather(self, cuts: Sequence[int], buffer: Tensor) -> None:
        parts, others = ranges(buffer, cuts), self.peers.others
        self._move(dict.fromkeys(others, parts[self.peers.rank]), {rank: parts[rank] for rank in others})

    def exchange(self, cuts: Sequence[int], buffer: Tensor, consume: Consume) -> None:
        parts, others = ranges(buffer, cuts), sorted(self.peers.others)
        own = parts[self.peers.rank]
        inbox = self.pool.take(len(others) * len(own), buffer.dtype).view(len(others), len(own)).unbind()
        self._move({rank: parts[rank] for rank in self.peers.others}, dict(zip(others, inbox, strict=True)))
        consume([own, *inbox])

    def _move(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        ranks = self.peers.ranks
        self.bytes_sent += sum(tensor.nbytes for tensor in sends.values())
        self._wire.move(
            _TAG,
            [(ranks[rank], tensor) for rank, tensor in sends.items()],
            [(ranks[rank], tensor) for rank, tensor in receives.items()],
        )

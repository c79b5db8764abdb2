"""CPU ranks over the network. Sends between pairs are several times faster than gloo's own collectives."""

from collections.abc import Sequence

from torch import Tensor

from zeroshard._engine.comm.transport import Consume, Peers, Transport, accumulate, ranges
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
        consume(self._trade(cuts, buffer, []))

    def reduce(self, cuts: Sequence[int], buffer: Tensor, target: Tensor, *, add: bool) -> None:
        """A target that holds nothing yet receives one peer's part, which then needs no memory."""
        inside = 0 <= target.data_ptr() - buffer.data_ptr() < buffer.nbytes
        free = not (add or inside) and target.dtype == buffer.dtype
        accumulate(target, self._trade(cuts, buffer, [target] if free else []), 1 / self.peers.size, add=add)

    def _trade(self, cuts: Sequence[int], buffer: Tensor, room: list[Tensor]) -> list[Tensor]:
        """Each rank's part of this one's range, its own first. The others arrive in `room`, as far as it goes."""
        parts, others = ranges(buffer, cuts), self.peers.others
        own, room = parts[self.peers.rank], room[: len(others)]
        rows = len(others) - len(room)
        inbox = [*room, *self.pool.take(rows * len(own), buffer.dtype).view(rows, len(own)).unbind()] if rows else room
        self._move({rank: parts[rank] for rank in others}, dict(zip(sorted(others), inbox, strict=True)))
        return [own, *inbox]

    def _move(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        ranks = self.peers.ranks
        self.bytes_sent += sum(tensor.nbytes for tensor in sends.values())
        self._wire.move(
            _TAG,
            [(ranks[rank], tensor) for rank, tensor in sends.items()],
            [(ranks[rank], tensor) for rank, tensor in receives.items()],
        )

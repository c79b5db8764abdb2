"""Transfers that some ranks cannot come to. They go through host memory, and the owners' service threads serve them."""

import io
import logging
import queue
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zeroshard._coordination import Ask, Verdict
from zeroshard._engine.sources import Offer, offer
from zeroshard._transport import ranges

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine

_log = logging.getLogger("zeroshard")
_TAGS = 1 << 30  # above those of the transports


class SidePath:
    """Ranks are numbered within the shard group here."""

    def __init__(self, engine: "Engine") -> None:
        self.bytes_sent = 0
        self._engine = engine
        self._wire = engine.coordinator.wire
        self._peers = engine.transport.peers
        self._rank = self._peers.rank
        self._others = [rank for rank in range(self._peers.size) if rank != self._rank]
        self._handed: queue.SimpleQueue[Tensor] = queue.SimpleQueue()  # gloo cannot send to oneself
        self._warned = engine.device.type == "cpu"

    def askers(self, verdict: Verdict) -> list[int]:
        """Those in this rank's shard group."""
        askers = set(self._peers.members if verdict.ranks is None else verdict.ranks)
        return [rank for rank, member in enumerate(self._peers.members) if member in askers]

    def gather(self, verdict: Verdict, own: Offer, out: Tensor) -> None:
        self._warn()
        host = out if out.is_cpu else torch.empty_like(out, device="cpu")
        parts = ranges(host, own.cuts)
        # Before any copy from the device: its stream may be stuck behind a collective, and the senders must not wait.
        self._move(verdict, receives=[(rank, parts[rank]) for rank in self._others])
        with own.place.using(own.tensor, write=False):
            parts[self._rank].copy_(own.tensor)
        out.copy_(host)

    def reduce(self, verdict: Verdict, buffer: Tensor) -> None:
        self._warn()
        parts = ranges(buffer.cpu(), self._engine.units[verdict.key[1]].layout.cuts)
        self._handed.put(parts[self._rank])
        self._move(verdict, sends=[(rank, parts[rank]) for rank in self._others])
        self._engine.coordinator.await_side(verdict.side)

    def fetch(self, verdict: Verdict) -> list[Any]:
        answers = [self._answer(verdict)]
        for rank in self._others:
            size = torch.zeros(1, dtype=torch.int64, device="cpu")
            self._move(verdict, receives=[(rank, size)])
            data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            self._move(verdict, receives=[(rank, data)])
            answers.append(torch.load(io.BytesIO(data.numpy().data), weights_only=True))
        return answers

    def serve(self, verdict: Verdict) -> None:
        """On the service thread: this rank's part as an owner."""
        askers = self.askers(verdict)
        readers = [rank for rank in askers if rank != self._rank]
        if verdict.ask == Ask.REDUCE and askers:
            self._receive_gradients(verdict, askers)
        elif verdict.ask == Ask.GATHER and readers:
            own = offer(self._engine, verdict.key[1:], self._engine.downloads.to_host)
            with own.place.using(own.tensor, write=False):
                self._move(verdict, sends=[(rank, own.tensor) for rank in readers])
        elif verdict.ask == Ask.FETCH and readers:
            file = io.BytesIO()
            torch.save(self._answer(verdict), file)
            data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
            for message in (torch.tensor([len(data)], device="cpu"), data):
                self._move(verdict, sends=[(rank, message) for rank in readers])

    def _receive_gradients(self, verdict: Verdict, givers: list[int]) -> None:
        unit = self._engine.units[verdict.key[1]]
        part = torch.empty(unit.stop - unit.start, dtype=unit.kind.reduce, device="cpu")
        turns = iter(givers)

        def next_part() -> list[Tensor]:
            if (giver := next(turns)) == self._rank:
                return [self._handed.get()]
            self._move(verdict, receives=[(giver, part)])
            return [part]

        unit.gradient.receive_aside(next_part, len(givers))

    def _answer(self, verdict: Verdict) -> Any:
        _, _, optimizer, unit = verdict.key
        return self._engine.optimizers[optimizer].on_host(self._engine.units[unit])

    def _move(
        self, verdict: Verdict, sends: Iterable[tuple[int, Tensor]] = (), receives: Iterable[tuple[int, Tensor]] = ()
    ) -> None:
        members = self._peers.members
        outgoing = [(members[rank], tensor) for rank, tensor in sends]
        incoming = [(members[rank], tensor) for rank, tensor in receives]
        self.bytes_sent += sum(tensor.nbytes for _, tensor in outgoing)
        self._wire.finish(self._wire.start(_TAGS + verdict.side % _TAGS, outgoing, incoming))

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "This rank needs sharded state while another is busy elsewhere, so it goes through host memory, which "
                "is slow. To evaluate or generate on one rank, put all ranks inside `with zeroshard.gathered(model):`."
            )

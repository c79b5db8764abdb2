"""The side path: transfers that some ranks cannot come to. They go through host memory, and threads serve them."""

import io
import logging
import queue
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from zeroshard._engine.comm import Peers, ranges
from zeroshard._engine.device import HOST
from zeroshard._engine.runtime.offers import Offers
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.schedule import Response
from zeroshard._engine.state import Unit

_log = logging.getLogger("zeroshard")
_TAGS = 1 << 29  # above that of the transports
_WHAT = "a transfer through host memory, which `with zeroshard.gathered(model):` on all ranks would spare"

_Messages = Iterable[tuple[int, Tensor]]


class SidePath:
    """Ranks are numbered among the owners here. The `serve` methods run on the session's server thread."""

    def __init__(self, transfers: Transfers, offers: Offers) -> None:
        self.bytes_sent = 0
        self._transfers, self._offers, self._device = transfers, offers, transfers.device
        self._handed: queue.SimpleQueue[Tensor] = queue.SimpleQueue()  # gloo cannot send to oneself
        self._warned = transfers.device.is_host

    def gather(self, response: Response, out: Tensor) -> None:
        self._warn()
        subject, owners = response.key[1:], self._owners(response)
        cuts, _ = self._offers.outline(subject)
        host = out if out.is_cpu else self._device.staging(len(out), out.dtype)
        # Before any use of the device: it may be stuck behind a collective, and the senders must not wait.
        self._await(response, receives=[(other, ranges(host, cuts)[other]) for other in owners.others])
        out.copy_(host, non_blocking=True)
        own, tier = self._offers.own(subject)
        with tier.using(own, write=False):
            ranges(out, cuts)[owners.rank].copy_(own, non_blocking=True)

    def reduce(self, response: Response, unit: Unit, buffer: Tensor) -> None:
        self._warn()
        parts = ranges(self._device.to_host(buffer, self._device.mark()), unit.layout.cuts)
        self._handed.put(parts[(owners := self._owners(response)).rank])
        self._await(response, sends=[(rank, parts[rank]) for rank in owners.others])
        self._await(response, receives=[(rank, _receipt()) for rank in owners.others], receipts=True)
        self._transfers.context.session.server.await_served(response.side, self._transfers.policy.timeout)

    def fetch(self, response: Response) -> list[Any]:
        """The other owners' answers."""
        answers = []
        for rank in sorted(self._owners(response).others):
            self._await(response, receives=[(rank, size := torch.zeros(1, dtype=torch.int64, device=HOST))])
            self._await(response, receives=[(rank, data := torch.empty(int(size), dtype=torch.uint8, device=HOST))])
            # They come from ranks of this job, and optimizers keep objects of any class.
            answers.append(torch.load(io.BytesIO(data.numpy().data), weights_only=False))
        return answers

    def readers(self, response: Response) -> list[int]:
        owners = self._owners(response)
        return [rank for rank in owners.others if response.ranks >> owners.ranks[rank] & 1]

    def download(self, tensor: Tensor) -> Tensor:
        return self._device.to_host(tensor, self._transfers.written)

    def serve_gather(self, response: Response) -> None:
        if readers := self.readers(response):
            own, tier = self._offers.own(response.key[1:], self.download)
            with tier.using(own, write=False):
                values = own.to(self._offers.outline(response.key[1:])[1])
                self._move(response, sends=[(rank, values) for rank in readers])

    def serve_fetch(self, response: Response, answer: Any) -> None:
        torch.save(answer, file := io.BytesIO())
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        for message in (torch.tensor([len(data)], device=HOST), data):
            self._move(response, sends=[(rank, message) for rank in self.readers(response)])

    def serve_reduce(self, response: Response, unit: Unit) -> Iterator[Tensor]:
        """This rank's range of each giver's buffer, in the order of their ranks. Each is valid until the next."""
        part = torch.empty(unit.stop - unit.start, dtype=unit.kind.reduce, device=HOST)
        for rank, member in enumerate((owners := self._owners(response)).ranks):
            if response.ranks >> member & 1 and rank == owners.rank:
                yield self._handed.get()
            elif response.ranks >> member & 1:
                self._move(response, receives=[(rank, part)])
                yield part

    def confirm(self, response: Response) -> None:
        """The givers may go on. After a barrier of the user's, every owner thus has all that was sent before it."""
        self._move(response, sends=[(rank, _receipt()) for rank in self.readers(response)], receipts=True)

    def _owners(self, response: Response) -> Peers:
        return self._offers.route(response.key[1:]).peers

    def _await(self, response: Response, **messages: Any) -> None:
        self._transfers.context.aside(lambda: self._move(response, **messages), _WHAT, self._transfers.policy.timeout)

    def _move(
        self, response: Response, sends: _Messages = (), receives: _Messages = (), receipts: bool = False
    ) -> None:
        ranks = self._owners(response).ranks
        outgoing = [(ranks[rank], tensor) for rank, tensor in sends]
        incoming = [(ranks[rank], tensor) for rank, tensor in receives]
        self.bytes_sent += 0 if receipts else sum(tensor.nbytes for _, tensor in outgoing)
        self._transfers.context.wire.move(_TAGS + (2 * response.side + receipts) % _TAGS, outgoing, incoming)

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                "This rank needs sharded state while another is busy elsewhere, so it goes through host memory, which "
                "is slow. To evaluate or generate on one rank, put all ranks inside `with zeroshard.gathered(model):`."
            )


def _receipt() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device=HOST)

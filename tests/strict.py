"""A transport that shows on a CPU what would break on NCCL.

It wraps the transport that accelerators use, here over the user's own gloo group, or the one that CPUs use. The real
transfer runs on copies, so that the engine's buffers can be treated as harshly as a stream might:

- Nothing is finished before it is waited for.
- Fresh buffers, and those that a transfer may write to, hold NaN.
- No buffer of a transfer may change while it is in flight.
- Only the thread that runs the user's code may launch or wait.
- Any two ranks launch their common transfers in one order, each after equally many collectives of any kind.
"""

import contextlib
import functools
import threading
from dataclasses import dataclass
from itertools import combinations, zip_longest
from unittest import mock

import torch
import torch.distributed as dist

from zeroshard._engine import assembly
from zeroshard._torch_private import collective_counts
from zeroshard._transport import Pending, Transport, ranges
from zeroshard._transport.choice import process_group
from zeroshard._transport.collective import CollectiveTransport
from zeroshard._transport.direct import DirectTransport

KINDS = ("collective", "direct")


@dataclass(frozen=True)
class Launch:
    ranks: tuple
    what: tuple
    counts: dict  # the collectives that this rank had issued before, by process group


class Record:
    """What one rank's strict transports did."""

    def __init__(self):
        self.events = []  # "gather", "reduce", "wait gather", "wait reduce", and whatever a test appends
        self.launches = []
        self.faults = []
        self._thread = threading.get_ident()
        self._before = collective_counts()

    def launch(self, event, peers, transfer):
        self.note(event)
        ranks = tuple(peers.coordinator.names[member] for member in peers.members)
        what = (event, transfer.tag, list(transfer.cuts), str(transfer.dtype), list(transfer.askers))
        counts = {group: count - self._before.get(group, 0) for group, count in collective_counts().items()}
        self.launches.append(Launch(ranks, what, counts))

    def note(self, event):
        self.events.append(event)
        if threading.get_ident() != self._thread:
            self.faults.append(f"{event} on the thread {threading.current_thread().name}")

    def in_flight(self, kind, before=None):
        """How many transfers of a kind were in flight ahead of each event, or of each that equals `before`."""
        count, counts = 0, []
        for event in [*self.events, None]:
            if before in (None, event):
                counts.append(count)
            count += (event == kind) - (event == f"wait {kind}")
        return counts


def check(records):
    """Assert that the launch rules were kept, given every rank's record."""
    for rank, record in enumerate(records):
        assert not record.faults, f"Rank {rank}: {record.faults[0]}"
    for pair in combinations(range(len(records)), 2):
        common = ([launch for launch in records[rank].launches if {*pair} <= {*launch.ranks}] for rank in pair)
        for ours, theirs in zip_longest(*common):
            alike = ours and theirs and (ours.ranks, ours.what) == (theirs.ranks, theirs.what)
            assert alike, f"Ranks {pair} launched in different orders: {ours} and {theirs}"
            level = all(theirs.counts.get(group, count) == count for group, count in ours.counts.items())
            assert level, f"Ranks {pair} launched on different sides of a collective: {ours} and {theirs}"


class StrictTransport(Transport):
    def __init__(self, inner, record):
        super().__init__(inner.peers, inner.device, retain=False)
        self.pool, take = inner.pool, inner.pool.take
        self.pool.take = lambda numel, dtype: _poison(take(numel, dtype))
        self._inner = inner
        self._record = record

    def allocate(self, numel, dtype):
        return _poison(super().allocate(numel, dtype))

    def gather(self, transfer, shard, out):
        self._record.launch("gather", self.peers, transfer)
        result = None if out is None else _poison(torch.empty_like(out))
        pending = self._inner.gather(transfer, shard.clone(), result)
        for rank, part in enumerate(() if out is None else ranges(out, transfer.cuts)):
            if rank != self.rank or part.data_ptr() != shard.data_ptr():
                _poison(part)
        return self._late("gather", pending, [shard, out], lambda: out is None or out.data.copy_(result))

    def scatter(self, transfer, buffer, deliver):
        return self._send(self._inner.scatter, transfer, buffer, deliver, overwrite=False)

    def reduce(self, transfer, buffer, deliver, landing):
        if landing is not None:
            _poison(landing)
        return self._send(
            functools.partial(self._inner.reduce, landing=None), transfer, buffer, deliver, overwrite=True
        )

    def _send(self, launch, transfer, buffer, deliver, overwrite):
        self._record.launch("reduce", self.peers, transfer)
        parts = []
        pending = launch(transfer, None if buffer is None else buffer.clone(), parts.extend)
        if overwrite and buffer is not None:
            _poison(buffer)
        return self._late("reduce", pending, [buffer], lambda: deliver(parts))

    def _late(self, kind, pending, buffers, then):
        self.bytes_sent = self._inner.bytes_sent
        watched = [(buffer, _bytes(buffer).clone()) for buffer in buffers if buffer is not None]

        def finish():
            self._record.note(f"wait {kind}")
            pending.wait()
            if not all(torch.equal(_bytes(buffer), before) for buffer, before in watched):
                self._record.faults.append(f"a buffer was written to while its {kind} was in flight")
            then()

        return Pending(finish)


@contextlib.contextmanager
def installed(kind="collective"):
    """Models that are sharded inside get strict transports. Yields this rank's record."""
    record = Record()

    def strict(peers, device, *_, retain, **__):
        if kind == "direct":
            return StrictTransport(DirectTransport(peers, device, retain=retain), record)
        group = process_group(peers.coordinator, peers.members)
        return StrictTransport(CollectiveTransport(peers, group, device, retain=retain), record)

    with mock.patch.multiple(assembly, open_transport=strict, over_network=strict):
        yield record


def strictly(job, loop, kind, *args):
    """A loop for `compare`, which runs `loop` over a strict transport. That finds the record in `job.record`."""
    if not job.sharded:
        return loop(job, *args)
    with installed(kind) as job.record:
        result = loop(job, *args)
    records = [None] * job.size
    dist.all_gather_object(records, job.record)
    check(records)
    return result


def _bytes(tensor):
    return tensor.data.view(torch.uint8) if tensor.numel() else torch.empty(0, dtype=torch.uint8)


def _poison(tensor):
    """All ones is a NaN in every floating-point format."""
    _bytes(tensor).fill_(0xFF)
    return tensor

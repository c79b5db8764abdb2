"""Gradients on their way from this rank to the owners' sums, and the meeting that finalizes those."""

import zlib
from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from zeroshard._engine.comm import Reducer, chunk_columns, reduce_in_chunks, take_mean
from zeroshard._engine.device import HOST, Cause, Stream, Tier, Work, carve
from zeroshard._engine.runtime.side import SidePath
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.schedule import Ask, Response, mask_of, ranks_in, reports
from zeroshard._engine.state import Phase, Sum, Unit
from zeroshard._errors import RankError
from zeroshard._torch_private import foreach_zero, label

# One large reduction keeps the link busy by itself, and each further one would hold a buffer of its size.
IN_FLIGHT_BYTES = 1 << 24

Usage = dict[str, Any]  # for each unit that is not final: the mask of the members used, and `Gradient.discarded`


class Surface(Protocol):
    """The parameter objects, as far as the engine must keep up with them."""

    def notice(self, unit: Unit) -> None:
        """Tell the unit's gradient what the user has done to `.grad`."""

    def show(self, unit: Unit) -> None:
        """Make `.grad` show the unit's gradient."""

    def reattach(self, unit: Unit) -> None:
        """Bring ordinary parameters that were given other memory back into the unit's."""

    def release(self) -> None:
        """The model is gone."""


@dataclass(slots=True)
class _Reduction:
    unit: Unit
    work: Work
    nbytes: int  # of the pool's, as they travel
    staged: Tensor | None = None  # the sum on its way to a file, which the device cannot write
    packed: Tensor | None = None  # the 16-bit buffer that holds the sum, whose shard has no memory yet


class Reductions:
    def __init__(
        self, units: list[Unit], transfers: Transfers, side: SidePath, surface: Surface, bits: int | None
    ) -> None:
        """`bits` are those of compression, if any."""
        self.steps = 0  # of the whole run; checkpoints keep it, since it seeds compression
        self._units, self._transfers, self._side, self._surface = units, transfers, side, surface
        self.reducers = [Reducer(transport, bits) for transport in transfers.transports]
        self._replicas = self.reducers[len(transfers.routes) :]
        self._session, self._policy, self._device = transfers.context.session, transfers.policy, transfers.device
        self._pool = transfers.routes[0].pool
        self._columns: dict[Unit, int] = {}  # of the units that are reduced in chunks, which must never change
        policy, widths = self._policy, zip(units, chunk_columns([unit.layout for unit in units]), strict=True)
        if self._device.caches and not (policy.whole_gradients or policy.step_on_device or self._replicas or bits):
            self._columns = {unit: width for unit, width in widths if width and not unit.tiers.optimizer.offloaded}
        self._compressing = any(reducer.compressed for reducer in self.reducers)
        self._in_flight: deque[_Reduction] = deque()
        self._homes: dict[Unit, Sum] = {}  # stage 1's sums inside `local`, while that is in other use
        self._seeds = (0, 0)  # the step, and how many seeds were drawn in it
        self._fenced = True  # whether all ranks are known to be done with reading the last gradients

    def begin(self, unit: Unit) -> None:
        """Gradients are about to be added, here or by another rank."""
        with unit.gradient.lock:
            self._surface.notice(unit)
            unit.gradient.phase = Phase.ACCUMULATING
            self._surface.show(unit)

    def complete(self, unit: Unit, *, syncing: bool) -> None:
        """Send what this rank has for the unit. Inside `no_sync()`, stage 1 keeps it."""
        gradient = unit.gradient
        while gradient.assigned:
            index, values = gradient.assigned.popitem()
            values = values.detach().to_dense() if type(values) is Tensor else values.detach().clone()
            gradient.add(index, values, unit.kind.reduce)
        if not (gradient.arrived or gradient.filled):
            return
        with label("reduce", unit.name):
            total = self._total(unit)
            if not self._packs(unit):
                total.reserve()
            if syncing or not self._policy.whole_gradients:
                return self._reduce(unit, averaged=syncing and bool(self._replicas))
            if not self._fenced and gradient.inside_local:
                self._fenced = True
                request = self._transfers.request(Ask.REDUCE, ("fence",), "starting a backward pass")
                self._session.transfer(request, lambda response: None)
            self._fill_local(unit)

    def join(self, unit: Unit, averaged: bool, *, void: bool) -> None:
        """Take part with zeros."""
        if not void:
            self.begin(unit)
        buffer = self._staging(unit, unit.kind.compute if unit in self._columns else unit.kind.reduce)
        self._launch(unit, buffer.zero_(), averaged, self._room(unit), void=void)

    def serve(self, response: Response, unit: Unit) -> None:
        """On the server thread: add what came over the side path to the inbox."""
        dtype, gradient = torch.promote_types(unit.kind.exact, torch.float32), unit.gradient
        received = torch.zeros(unit.stop - unit.start, dtype=dtype, device=HOST)
        for part in self._side.serve_reduce(response, unit):
            received += part
        with gradient.lock:
            self.begin(unit)
            gradient.reductions += 1
            gradient.inbox = gradient.inbox or Sum(unit.members, torch.empty_like(received), Tier(HOST))
            gradient.inbox.values().add_(received, alpha=1 / self._transfers.route(unit).peers.size)
        self._side.confirm(response)

    def abandon(self) -> None:
        """A backward pass has ended in an exception, at a different point on each rank."""
        for unit in self._units:
            with (gradient := unit.gradient).lock:
                gradient.reductions = gradient.discarded = 0
                gradient.spoiled |= gradient.used if self._session.size > 1 else set()
                self._surface.notice(unit)

    def drain(self, most: int = 0) -> None:
        """Always the oldest first, so that what is held does not depend on timing."""
        while len(self._in_flight) > most:
            reduction, total = self._in_flight[0], self._total(self._in_flight[0].unit)
            self._transfers.wait(reduction.work)
            if reduction.packed is not None:
                total.reserve()
                take_mean(total.tensor, reduction.packed)
            elif reduction.staged is not None:
                with self._device.waits.waiting(Cause.OFFLOAD):
                    self._device.synchronize(reduction.work)
                    with total.tier.using(total.tensor, write=True):
                        total.tensor.copy_(reduction.staged)
            self._in_flight.popleft()  # only now, so that running out of memory loses nothing

    def flush(self) -> Usage:
        """Before a meeting: send what this rank still holds. Returns its part of the note."""
        unfinished = [unit for unit in reversed(self._units) if unit.gradient.phase is Phase.ACCUMULATING]
        for unit in unfinished:
            self._surface.notice(unit)
            self.complete(unit, syncing=True)
        return {str(unit.index): [f"{mask_of(unit.gradient.used):x}", unit.gradient.discarded] for unit in unfinished}

    def finalize(self, usages: list[Usage]) -> bool:
        """Inside a meeting, with each rank's result of `flush`: set `.grad` alike on all. Says if any changed."""
        distinct = list({id(usage): usage for usage in usages}.values())
        named = {int(index) for usage in distinct for index in usage}
        units = [unit for unit in self._units if unit.index in named or not unit.gradient.averaged]
        for unit in units:
            if unit.gradient.phase is Phase.FINAL:  # or else `flush` or `begin` has just looked
                self._surface.notice(unit)
            self._take_inbox(unit)
            if not unit.gradient.averaged:
                self._launch(unit, None, averaged=True)
        self.drain()
        for unit in units:
            gradient, masks = unit.gradient, [int(usage.get(str(unit.index), "0")[0], 16) for usage in distinct]
            if (home := self._homes.pop(unit, None)) is not None and gradient.total is not None:
                home.tensor.copy_(gradient.total.tensor)
                home.cleared, gradient.total = gradient.total.cleared, home
            self._total(unit)
            gradient.finalize({index for mask in masks for index in ranks_in(mask)})
            self._surface.show(unit)
        self._fenced &= not units
        if len(distinct) > 1:
            self._require_agreement(usages, units)
        return bool(units)

    def _packs(self, unit: Unit) -> bool:
        """Whether what has arrived can wait in 16 bits until its chunk's turn."""
        arrived = unit.gradient.arrived.values()
        return unit in self._columns and all(values.dtype == unit.kind.compute for values in arrived)

    def _reduce(self, unit: Unit, averaged: bool) -> None:
        gradient, buffer, room = unit.gradient, None, None
        if not self._policy.whole_gradients:
            buffer = self._staging(unit, unit.kind.compute if self._packs(unit) else unit.kind.reduce)
            room = self._room(unit)
            gradient.copy_in(buffer, filled := set[int]())
            gradient.zero_gaps(buffer, filled)

        def launch(response: Response) -> None:
            # Only now is it certain that no rank still reads the last gradient, which lies in `local`.
            values = self._seal_local(unit) if buffer is None else buffer
            if response.side:
                self._side.reduce(response, unit, values.to(unit.kind.reduce))
            elif not response.void:
                self._launch(unit, values, averaged, room)

        doing = f"in backward, reducing the gradients of {unit.description}"
        self._session.transfer(self._transfers.request(Ask.REDUCE, ("reduce", unit.index, averaged), doing), launch)

    def _launch(
        self, unit: Unit, buffer: Tensor | None, averaged: bool, room: Tensor | None = None, *, void: bool = False
    ) -> None:
        """Add the mean of the group's buffers, if any, to the sum. `averaged` then takes its mean across the groups."""
        gradient, where, seed = unit.gradient, self._device.where, self._next_seed() if self._compressing else 0
        self.drain(self._policy.most_reductions - 1)
        self._transfers.await_update(unit)
        if void:
            total = Sum(unit.members, self._pool.take(unit.stop - unit.start, unit.kind.gradient), Tier(where))
        else:
            total = self._spill(unit) if gradient.filled and gradient.inside_local else self._total(unit)
        resting, reducer = total.tensor, self.reducers[unit.kind.route]
        if staged := total.tier.paged and resting.device != where:
            self._finish(unit)
            resting = self._device.staging(len(resting), resting.dtype)
            with total.tier.using(total.tensor, write=False):
                resting = resting if total.empty else resting.copy_(total.tensor)
        values = resting  # the sum, on the device
        if resting.device != where and total.empty and buffer is not None and buffer.dtype == resting.dtype:
            values = buffer[unit.start : unit.stop]
        elif resting.device != where:
            values = torch.empty_like(resting, device=where)
        packed = buffer if room is not None and not total.nbytes else None
        with gradient.lock:  # after all allocations, so that running out of memory changes nothing
            zeroed = total.claim(reserve=packed is None)
            gradient.reductions += not void
            gradient.averaged = averaged or not self._replicas

        def job() -> None:
            add = zeroed is not None
            with (Tier(where) if staged else total.tier).using(resting, write=True):
                if values is not resting and add:
                    with self._device.waits.copying(Cause.REDUCTIONS, True):
                        values.copy_(resting, non_blocking=True)
                if zeroed or (not add and buffer is None):
                    foreach_zero([member.in_shard(values) for member in zeroed] if zeroed else [values])
                if buffer is not None and room is not None:
                    reduce_in_chunks(reducer.transport, buffer, room, values if packed is None else None, add=add)
                elif buffer is not None:
                    reducer.reduce(unit.layout.cuts, buffer, values, seed, add=add)
                if averaged:  # what was there before the pass is equal in all groups, so the mean leaves it as it is
                    self._replicas[0].average(values, torch.promote_types(unit.kind.reduce, values.dtype), seed + 1)
                if values is not resting:  # clipping would otherwise sweep the host's memory for the norms
                    norms = self._device.norms([member.in_shard(values) for member in unit.members], 2)
                    total.norms = norms.to(HOST, non_blocking=True)
                    with self._device.waits.copying(Cause.REDUCTIONS, True):
                        resting.copy_(values, non_blocking=True)

        buffers = [tensor for tensor in (resting, values, buffer, room) if tensor is not None]
        work = self._transfers.launch(Stream.REDUCE, f"the reduction of {unit.description}", job, *buffers)
        nbytes = 0 if buffer is None or buffer is gradient.local else unit.size * unit.kind.reduce.itemsize
        self._in_flight.append(_Reduction(unit, work, nbytes, resting if staged else None, packed))

    def _staging(self, unit: Unit, dtype: torch.dtype) -> Tensor:
        while sum(reduction.nbytes for reduction in self._in_flight) > IN_FLIGHT_BYTES:
            self.drain(len(self._in_flight) - 1)
        self.drain(self._policy.most_reductions - 1)
        if unit in self._columns:  # an earlier sum may be waiting in its buffer
            self._finish(unit)
        return self._transfers.route(unit).pool.take(unit.size, dtype)

    def _room(self, unit: Unit) -> Tensor | None:
        """For one chunk of the unit, if it is reduced in chunks."""
        columns = self._columns.get(unit, 0) * self._transfers.route(unit).peers.size
        return self._pool.take(columns, unit.kind.reduce) if columns else None

    def _finish(self, unit: Unit) -> None:
        while any(reduction.unit is unit for reduction in self._in_flight):
            self.drain(len(self._in_flight) - 1)

    def _fill_local(self, unit: Unit) -> Tensor:
        gradient = unit.gradient
        self._finish(unit)
        if gradient.inside_local and not self._total(unit).empty:
            self._spill(unit)
        assert gradient.local is not None
        gradient.copy_in(gradient.local, gradient.filled)
        return gradient.local

    def _seal_local(self, unit: Unit) -> Tensor:
        gradient, local = unit.gradient, self._fill_local(unit)
        gradient.zero_gaps(local, gradient.filled)
        gradient.filled = set()
        return local if local.dtype == unit.kind.reduce else self._staging(unit, unit.kind.reduce).copy_(local)

    def _spill(self, unit: Unit) -> Sum:
        """Move the sum out of `local` until the next meeting."""
        home = self._homes[unit] = self._total(unit)
        spilt = Sum(unit.members, self._pool.take(len(home.tensor), home.tensor.dtype).copy_(home.tensor), home.tier)
        with unit.gradient.lock:
            spilt.cleared, unit.gradient.total = home.cleared, spilt
        return spilt

    def _total(self, unit: Unit) -> Sum:
        gradient, tier, owned = unit.gradient, unit.tiers.optimizer, unit.stop - unit.start
        if gradient.total is None:
            if self._policy.whole_gradients:
                gradient.local = self._transfers.route(unit).allocate(unit.size, unit.kind.gradient)
            inside = None if gradient.local is None or tier.offloaded else carve(gradient.local, unit.start, (owned,))
            tensor = tier.allocate(owned, unit.kind.gradient) if inside is None else inside
            gradient.total = Sum(unit.members, tensor, tier)
        return gradient.total

    def _take_inbox(self, unit: Unit) -> None:
        gradient = unit.gradient
        if (inbox := gradient.inbox) is not None:
            gradient.inbox, gradient.averaged, total = None, not self._replicas, self._total(unit)
            self.drain()
            self._transfers.await_update(unit)
            if total.tier.offloaded:
                self._device.synchronize(self._device.mark())
            values, total.norms = total.values(), None
            with total.tier.using(values, write=True):
                values.add_(inbox.values().to(values.device))

    def _next_seed(self) -> int:
        """For rounding. It depends only on the rank and the place in the run, so a resumed run draws the same."""
        self._seeds = (self.steps, self._seeds[1] + 1 if self._seeds[0] == self.steps else 1)
        return zlib.crc32(repr((self._session.rank, self._seeds)).encode())

    def _require_agreement(self, usages: list[Usage], units: list[Unit]) -> None:
        size = self._transfers.routes[0].peers.size
        for unit in units:
            masks, discards = zip(*(usage.get(str(unit.index), ("0", 0)) for usage in usages), strict=True)
            if self._policy.strict and len(set(masks)) > 1:
                some = sorted({index for mask in masks for index in ranks_in(int(mask, 16) ^ int(masks[0], 16))})
                names = ", ".join(unit.members[index].name for index in some[:8])
                raise RankError(f"Only some ranks used {names}.\n{reports.BROKEN_PROMISE}")
            # A shard mixes all ranks' gradients, so all must clear it after the same reductions.
            if odd := [rank for rank, count in enumerate(discards) if count != discards[rank - rank % size]]:
                raise RankError(
                    f"Rank {self._session.names[odd[0]]} cleared the gradient of {unit.members[0].name} at another "
                    "point than its peers, while gradients were being added to it, so the sum is wrong. Call "
                    "zero_grad() right after step(). To drop passes made inside no_sync(), call dist.barrier() first."
                )

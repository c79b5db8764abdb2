"""Updating the shards: staging them where the optimizer runs, cutting them to pieces, and publishing the result.

All calls are made inside a meeting.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from zeroshard._engine.device import HOST, Cause, Stream, Work, fingerprint
from zeroshard._engine.runtime.reductions import Surface
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.runtime.unsharder import Unsharder
from zeroshard._engine.runtime.visit import Visit
from zeroshard._engine.state import Member, OptimizerShards, Residence, Unit
from zeroshard._torch_private import foreach_copy, label

BATCH_ELEMENTS = 1 << 23

Pieces = dict[Member, Tensor]  # what an optimizer updates in place of each parameter, with its gradient in `.grad`


@dataclass(slots=True)
class _Staged:
    unit: Unit
    values: Tensor  # the exact range, or a copy of it on the optimizer's device
    work: Work
    visit: Visit | None = None


class Stepper:
    def __init__(self, transfers: Transfers, unsharder: Unsharder, surface: Surface) -> None:
        self._transfers, self._unsharder, self._surface = transfers, unsharder, surface
        self._device = transfers.device
        self._cut: dict[Unit, tuple[Tensor, Tensor, Pieces]] = {}  # with the values and gradients that they are of
        self._returning = Work(None)

    def take_edits(self, units: Sequence[Unit]) -> None:
        """Take in what the user wrote to ordinary parameters. `p.data` moves no version counter, so we must look."""
        whole = [unit for unit in units if unit.residence is Residence.WHOLE]
        for unit in whole:
            self._surface.reattach(unit)
        # Comparing with master weights on the host would take longer than the step, so the device looks first.
        known = {unit: unit.fingerprint for unit in whole if unit.fingerprint is not None}
        same = torch.stack([_fingerprint(unit).eq(before) for unit, before in known.items()]).tolist() if known else []
        unchanged = {unit for unit, equal in zip(known, same, strict=True) if equal}
        for unit in whole:
            if unit not in unchanged:
                unit.take_edits()

    @contextmanager
    def through_device(self, parts: list[Tensor]) -> Iterator[list[Tensor]]:
        """Copies of pinned tensors, to be written to. Both ways of the link are faster than a sweep of the host's."""
        copies = [part.to(self._device.where, non_blocking=True) for part in parts]
        yield copies
        self._transfers.wait(self._returning)
        job = functools.partial(foreach_copy, parts, copies, non_blocking=True)
        self._returning = self._device.launch(Stream.REDUCE, "a copy of state to the host", job, *copies)
        self._returning.cause = Cause.OFFLOAD

    def await_copies(self) -> None:
        self._device.synchronize(self._returning)
        self._returning = Work(None)

    def publish(self, units: Sequence[Unit]) -> None:
        self._finish(units, [self._unsharder.publish(unit) for unit in units])

    def in_batches(
        self, shards: OptimizerShards, units: list[Unit], prepare: Callable[[Pieces], Callable[[], object]]
    ) -> None:
        """For an optimizer that can step some units at a time: `prepare` gives the job that steps those pieces.

        Batches let transfers overlap the step, and bound what is staged, cast or newly made at one time.
        """
        self._prepare(units)
        lagging = dict.fromkeys(unit for unit in units if self._may_lag(unit, shards))
        for batch in _batches(list(lagging)):
            pieces = {m: piece for unit in batch for m, piece in self._pieces(unit, unit.shard, keep=True).items()}
            job = functools.partial(self._step_on_host, shards, batch, prepare(pieces))
            update = self._transfers.context.steps.submit(job)
            for unit in batch:
                unit.update = update
        units = [unit for unit in units if unit not in lagging]
        batches, published = _batches(units), list[Work]()
        staged = [self._stage(unit, [shards]) for unit in batches[0]] if batches else []
        for batch, following in zip(batches, [*batches[1:], []], strict=False):
            current, staged = staged, [self._stage(unit, [shards]) for unit in following]
            with label("step", ", ".join(unit.name for unit in batch)):
                self._step_batch(shards, current, prepare)
            published += [self._unsharder.publish(unit) for unit in batch]
        self._finish(units, published)
        shards.stateful.update(unit.index for unit in units)

    @contextmanager
    def at_once(self, states: list[OptimizerShards], units: list[Unit]) -> Iterator[Pieces]:
        """For an optimizer that must be called once: this rank's pieces of all the units."""
        self._prepare(units)
        with self._opened(states, [self._stage(unit, states) for unit in units], keep=False) as pieces:
            yield pieces
        self.publish(units)

    @contextmanager
    def whole(self, units: list[Unit]) -> Iterator[Pieces]:
        """For an optimizer that couples tensors: every rank steps all of them, and keeps its own range."""
        self._prepare(units)
        pieces: Pieces = {}
        for unit in units:
            values, gradient = self._unsharder.read_together(("exact", unit.index), unit.description), unit.gradient
            pieces |= {member: member.carved_from(values).requires_grad_() for member in unit.members}
            if gradient.present:
                gradient.values()
                gradients = self._unsharder.read_together(("gradient", unit.index), unit.description).to(values.dtype)
                for member in (unit.members[index] for index in gradient.present):
                    pieces[member].grad = member.carved_from(gradients)
        yield pieces
        for unit in units:
            with unit.editing() as exact:
                for member in unit.members:
                    member.in_shard(exact).copy_(member.part_of(pieces[member].detach()))
        self.publish(units)

    def release(self) -> None:
        self._cut.clear()

    def _prepare(self, units: list[Unit]) -> None:
        for unit in units:
            unit.ensure_master()
        self.take_edits(units)

    def _may_lag(self, unit: Unit, shards: OptimizerShards) -> bool:
        """Whether the step can go on beside the next forward pass, whose gathers then wait for it unit by unit."""
        tier = unit.tiers.optimizer
        on_host = unit.tiers.parameters is tier and unit.tiers.stepping != self._device.where and not tier.paged
        plain = unit.residence is Residence.SHARDED and unit.master is None and unit.kind.gradient == unit.kind.exact
        return on_host and plain and self._transfers.policy.overlap and unit.index in shards.stateful

    def _step_on_host(self, shards: OptimizerShards, units: list[Unit], job: Callable[[], object]) -> None:
        self._device.bind_thread()
        with self._device.host_cores(), torch.no_grad():
            job()
            for unit in units:
                shards.pack(unit)

    def _step_batch(
        self, shards: OptimizerShards, batch: list[_Staged], prepare: Callable[[Pieces], Callable[[], object]]
    ) -> None:
        """What was staged is let go of, so that no more than two batches are ever on the device."""
        with self._opened([shards], batch, keep=True) as pieces:
            prepare(pieces)()
        batch.clear()

    def _stage(self, unit: Unit, states: list[OptimizerShards]) -> _Staged:
        """Set the unit's state on its way to where it is stepped."""
        exact, tier = unit.exact()
        tier.read_ahead(exact)
        if unit.tiers.optimizer.paged and unit.gradient.total is not None:
            for tensor in (unit.gradient.total.tensor, *_arrays(unit, states)):
                unit.tiers.optimizer.read_ahead(tensor)
        if _visits(unit):
            visit = Visit(self._transfers, unit, states)
            return _Staged(unit, visit.values, Work(None), visit)
        if exact.device == unit.tiers.stepping:
            return _Staged(unit, exact, Work(None))
        values = self._device.staging(len(exact), exact.dtype).copy_(exact, non_blocking=True)
        return _Staged(unit, values, self._device.mark(f"a copy of {unit.description} to the host"))

    @contextmanager
    def _opened(self, states: list[OptimizerShards], batch: list[_Staged], *, keep: bool) -> Iterator[Pieces]:
        pieces: Pieces = {}
        with ExitStack() as stack:
            if any(each.unit.tiers.optimizer.offloaded and each.visit is None for each in batch):
                stack.enter_context(self._device.waits.waiting(Cause.OFFLOAD))
                stack.enter_context(self._device.host_cores())
            for staged in batch:
                unit, tier, total = staged.unit, staged.unit.tiers.optimizer, staged.unit.gradient.total
                self._device.synchronize(staged.work)
                stack.enter_context(unit.editing())
                if tier.paged and total is not None:
                    stack.enter_context(tier.using(total.tensor, write=False))
                    stack.enter_context(tier.using(*_arrays(unit, states), write=True))
                gradients = None if staged.visit is None else stack.enter_context(staged.visit.staying())
                pieces |= self._pieces(unit, staged.values, gradients, keep=keep)
            yield pieces
            for staged in batch:
                for member in () if keep else (member for member in staged.unit.members if member.owned):
                    if pieces[member].data_ptr() != (own := member.in_shard(staged.values)).data_ptr():
                        own.copy_(pieces[member].reshape(-1))  # the optimizer has assigned to `p.data`
                if staged.visit is None and staged.values is not (exact := staged.unit.exact()[0]):
                    exact.copy_(staged.values, non_blocking=True)
        for shards, staged in product(states, batch):
            shards.pack(staged.unit)

    def _pieces(self, unit: Unit, values: Tensor, copied: Tensor | None = None, *, keep: bool) -> Pieces:
        """With `keep`, the optimizer only updates them in place, and is given only those that have a gradient.

        `copied` stands in for the gradient shard.
        """
        gradient = unit.gradient
        stored = copied if copied is not None else gradient.values() if gradient.present else values
        if keep and (cut := self._cut.get(unit)) is not None and cut[0] is values and cut[1] is stored:
            return cut[2]
        pieces, gradients = {}, stored.to(values.dtype)
        for member in unit.members:
            if member.owned:
                piece = pieces[member] = member.in_shard(values).view(member.piece_shape).detach().requires_grad_()
                if keep or member.index in gradient.present:
                    piece.grad = member.in_shard(gradients).view(member.piece_shape)
        if keep and values is unit.exact()[0] and gradients is stored and copied is None:
            self._cut[unit] = values, stored, pieces
        return pieces

    def _finish(self, units: Sequence[Unit], published: list[Work]) -> None:
        for unit, work in zip(units, published, strict=True):
            self._transfers.wait(work)
            apart = unit.residence is Residence.WHOLE and unit.exact()[0].device != unit.whole.device
            unit.fingerprint = _fingerprint(unit) if apart and unit.stop > unit.start else None


def _fingerprint(unit: Unit) -> Tensor:
    return fingerprint(unit.whole[unit.start : unit.stop])


def _visits(unit: Unit) -> bool:
    return unit.tiers.offloaded and unit.tiers.stepping != HOST


def _arrays(unit: Unit, states: list[OptimizerShards]) -> list[Tensor]:
    return [tensor for shards in states for tensor in shards.tensors(unit)]


def _batches(units: list[Unit]) -> list[list[Unit]]:
    """Runs of units that are stepped in one place, large enough to hide the cost of a call of the optimizer.

    A unit that visits the device comes alone, since memory is short.
    """
    batches: list[list[Unit]] = []
    room = 0
    for unit in units:
        last = batches[-1][-1] if batches else None
        if not last or unit.size > room or last.tiers.stepping != unit.tiers.stepping or _visits(last) or _visits(unit):
            batches.append([])
            room = BATCH_ELEMENTS
        batches[-1].append(unit)
        room -= unit.size
    return batches

"""One sharded model on one rank: the facade over its parts. Nothing below refers to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from zeroshard._engine.device import Tier, plain
from zeroshard._engine.runtime.offers import Offers, listed
from zeroshard._engine.runtime.reductions import Reductions, Surface, Usage
from zeroshard._engine.runtime.side import SidePath
from zeroshard._engine.runtime.stepper import Stepper
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.runtime.unsharder import Unsharder
from zeroshard._engine.schedule import GRACE_SECS, Ask, Key, Meeting, Response
from zeroshard._engine.state import GRADIENT, PARAMETER, Field, Member, OptimizerShards, Phase, Residence, Unit
from zeroshard._errors import RankError, UnsupportedError
from zeroshard._torch_private import in_backward

_CLEARED = "cleared"


class Engine:
    """It is the session's `Client`, and the stand-ins' `Store`."""

    def __init__(self, units: list[Unit], transfers: Transfers, bits: int | None, surface: Surface) -> None:
        self.units, self.transfers, self.tiers = units, transfers, units[0].tiers
        self.session, self.device, self.policy = transfers.context.session, transfers.device, transfers.policy
        self.names, self.shard_group = self.session.names, transfers.routes[0].peers.ranks
        self.transports = transfers.transports
        self.optimizers: list[OptimizerShards] = []
        offers = Offers(units, self.optimizers, transfers)
        self.side = SidePath(transfers, offers)
        self.unsharder = Unsharder(units, transfers, offers, self.side)
        self.reductions = Reductions(units, transfers, self.side, surface, bits)
        self.stepper = Stepper(transfers, self.unsharder, surface)
        self.syncing = True  # False inside no_sync()
        self.explain: Callable[[BaseException], None] = lambda error: None  # adds a note to an out-of-memory error
        self.released = False
        self.asleep = False  # from sleep() until wake()
        self._surface = surface
        self._turn = 0  # how often gradients have been finalized: equal on all ranks
        self._announced = self._cleared = -1  # the last turn whose gradients this rank, and all ranks, have cleared

    @contextmanager
    def meeting(
        self, call: str, note: Any = None, *, transfers: bool = True, restart: bool = False, brief: bool = False
    ) -> Iterator[Meeting]:
        """Only inside one may shards, gradients and optimizer state be changed. Nothing is in flight there."""
        self.check_alive()
        self.session.check_free(call)
        with plain():
            notes = [self.flush(), note]
            with self.session.meeting(
                call, notes, self.policy.timeout, transfers=transfers, restart=restart, brief=brief
            ) as meeting:
                usages, meeting.notes = map(list, zip(*meeting.notes, strict=True))
                self.finalize(usages)
                try:
                    yield meeting
                except torch.OutOfMemoryError as error:
                    self.explain(error)
                    raise
                self.unsharder.rest()
                self.transfers.written = self.device.mark()

    @contextmanager
    def writing(self, call: str, units: Sequence[Unit], note: Any = None, *, brief: bool = False) -> Iterator[Meeting]:
        """A meeting in which these units' exact values are written to, through `Unit.editing`."""
        with self.meeting(call, note, brief=brief) as meeting:
            self.stepper.take_edits(units)
            try:
                yield meeting
            finally:
                self.stepper.await_copies()
            self.stepper.publish(units)

    def flush(self) -> Usage:
        self.session.recover()
        self.session.catch_up()
        usage = self.reductions.flush()
        self.unsharder.rest()
        return usage

    def finalize(self, usages: list[Usage]) -> None:
        self._turn += self.reductions.finalize(usages)
        self.transfers.written = self.device.mark()
        if (
            self.policy.offload_parameters or self.policy.offload_optimizer
        ):  # the host may now use what the device was copying
            self.await_updates()
            self.device.synchronize(self.transfers.written)

    def await_updates(self) -> None:
        for unit in self.units:
            self.transfers.await_update(unit)
            unit.update = None

    def vacate(self, *, announce: bool = False) -> None:
        """From `zero_grad()` until backward, a gradient shard needs no memory, and activations can have it.

        A rank that has not cleared its gradients yet may still read the others' shards, so they go once all ranks have
        announced it. That needs a device's caching allocator. Stage 1's gradients stay whole, as DDP's do.
        """
        if announce and self._announced < self._turn:
            self._announced = self._turn
            if not (self.policy.whole_gradients or self.policy.offload_optimizer == 1 or self.device.is_host):
                for unit in self.units:
                    self._surface.notice(unit)
                if all(unit.gradient.phase is Phase.FINAL and not unit.gradient.present for unit in self.units):
                    self.session.announce(self.transfers.number, _CLEARED, self._turn)
        if self._cleared == self._turn:
            self._cleared = -1
            for gradient in (unit.gradient for unit in self.units):
                if gradient.total is not None and gradient.phase is Phase.FINAL and not gradient.total.tier.offloaded:
                    gradient.total.vacate()

    def release_idle(self) -> int:
        """Give idle memory back, and return the bytes that are known."""
        self.reductions.drain()
        self.unsharder.empty()
        return sum(transport.pool.release_idle() for transport in self.transports) + self.device.release_cache()

    def check_alive(self, member: Member | None = None) -> None:
        if self.released:
            raise UnsupportedError(
                f"The sharded model{f' of {member.name}' if member else ''} has been deleted, and its shards with it. "
                "Keep a reference to the model, or take a copy with state_dict() or clone() first."
            )
        if self.asleep:
            raise UnsupportedError(
                f"The model{f' of {member.name}' if member else ''} is asleep. Call zeroshard.wake(model) on all ranks."
            )
        self.session.check_process(member.name if member else "The model")

    # What stand-ins need.

    def broadcast(self, buffer: Tensor, what: str, unit: Unit | None = None) -> bool:
        """Inside a meeting: as `Transfers.broadcast`. Returns whether this rank is not the first."""
        self.transfers.broadcast(buffer, what, unit)
        return self.session.rank > 0

    def first_with(self, unit: Unit) -> int:
        return self.transfers.first_with(unit)

    def make_readable(self, member: Member, field: Field, *, finalize: bool = True) -> None:
        """Before any use of a stand-in."""
        self.check_alive(member)
        self.session.recover()
        if finalize and field == GRADIENT and self.units[member.unit].gradient.phase is not Phase.FINAL:
            self.refuse_inside_backward(member)
            # After passes inside no_sync() the sum is not made yet, and making it needs all ranks.
            with self.meeting("a use of .grad after no_sync()"):
                pass

    def refuse_inside_backward(self, member: Member) -> None:
        """`set_()` gives a parameter a new node in autograd, which we do not watch, and which then adds to `.grad`."""
        if in_backward():
            raise UnsupportedError(
                f"{member.name}.grad is sharded, so it cannot be used before backward has ended. Work on it after "
                "backward(), or use register_hook(). If the parameter was given a parametrization or set_() after "
                "shard(), do that before."
            )

    def read(self, member: Member, field: Field) -> Tensor:
        """The whole tensor, which may share memory with the engine. Any rank may ask, alone."""
        unit = self.units[member.unit]
        if field == PARAMETER:
            flat = self.unsharder.parameters(unit)
        elif field == GRADIENT and unit.gradient.is_zero(member):
            return torch.zeros(member.shape, dtype=unit.kind.exact, device=self.device.where)
        elif field[0] == "state":
            flat = self.unsharder.read((*field, unit.index, member.index), f"the {field[2]} of {member.name}")
            return flat.view(member.shape)
        else:
            flat = self.unsharder.read((*field, unit.index), f"the {field[0]} of {unit.description}")
        with plain():
            return member.in_whole(flat)

    def norms(self, members: list[Member], field: Field, order: float) -> Tensor | None:
        """Of the whole tensors, from those of their parts. None where that is no shortcut."""
        units = self.units
        if field != GRADIENT and (
            field != PARAMETER or any(units[m.unit].residence is Residence.WHOLE for m in members)
        ):
            return None
        names, asked = listed(m for m in members if field == PARAMETER or not units[m.unit].gradient.is_zero(m))
        if not asked:
            return torch.zeros(len(members), device=self.device.where)
        what, patience = (
            f"the norm of {members[0].name}",
            GRACE_SECS if len(members) > 1 and field == GRADIENT else None,
        )
        parts = self.unsharder.read(("norms", field[0], order, names), what, patience)
        with plain():
            norms: Tensor = torch.linalg.vector_norm(parts.view(-1, len(asked)), order, dim=0)
            if asked == members:
                return norms
            found, zero = dict(zip(asked, norms.unbind(), strict=True)), norms.new_zeros(())
            return torch.stack([found.get(member, zero) for member in members])

    def parts(self, members: list[Member], field: Field) -> tuple[list[Tensor], Tier]:
        """Inside a meeting: this rank's flat parts of members of one unit, which may be written to."""
        unit = self.units[members[0].unit]
        if field == GRADIENT:
            unit.gradient.values()
            total = unit.gradient.total
            assert total is not None
            return [total.parts[member.index] for member in members], total.tier
        if field == PARAMETER:
            exact, tier = unit.exact()
            return [member.in_shard(exact) for member in members], tier
        shards = self.optimizers[field[1]]
        return [shards.part(member, field[2]) for member in members], unit.tiers.optimizer

    @contextmanager
    def editing(self, parts: list[Tensor], field: Field, tier: Tier) -> Iterator[list[Tensor]]:
        """Inside `writing`: what an elementwise operator should write to in place of these parts."""
        pinned = (field == GRADIENT or self.policy.step_on_device) and tier.offloaded and not tier.paged
        staging = self.stepper.through_device(parts) if pinned else nullcontext(parts)
        with tier.using(*parts, write=True), staging as own:
            yield own

    def fetch(self, shards: OptimizerShards, unit: Unit, *, whole: bool) -> list[Any]:
        """Each owner's `OptimizerShards.describe`. Any rank may ask, alone."""
        subject = ("fetch", shards.index, unit.index, whole)
        request = self.transfers.request(Ask.FETCH, subject, f"reading the state of {unit.description}")
        with plain():
            return [*self.session.transfer(request, self.side.fetch), self._described(subject)]

    # What the session needs.

    def join(self, key: Key, *, void: bool) -> None:
        with plain():
            if key[1] == "reduce":
                self.reductions.join(self.units[key[2]], key[3], void=void)
            elif key[1] not in ("fence", "use"):
                self.unsharder.read_together(key[1:], "what another rank needs")

    def serve(self, response: Response) -> None:
        with plain():
            if response.key[1] == "reduce":
                self.reductions.serve(response, self.units[response.key[2]])
            elif response.key[1] == "fetch" and self.side.readers(response):
                self.side.serve_fetch(response, self._described(response.key[1:]))
            elif response.key[1] == "lost":
                self.unsharder.overhear(response.key[1:])
            elif response.key[1] not in ("fence", "use", "fetch"):
                self.side.serve_gather(response)

    def all_announced(self, turn: int) -> None:
        self._cleared = turn

    def release(self) -> None:
        """Free the memory now: the engine's objects form cycles, which the garbage collector is slow to find."""
        self.released = True
        self.device.bind_thread()
        self.await_updates()
        self.unsharder.empty()
        self.reductions.drain()
        self.stepper.release()
        for shards in self.optimizers:
            shards.states.clear()
        self._surface.release()
        for unit in self.units:
            unit.release()
        for transport in self.transports:
            transport.pool.release_idle()

    def _described(self, subject: Key) -> Any:
        self.transfers.await_update(unit := self.units[subject[2]])
        return self.optimizers[subject[1]].describe(unit, self.side.download, whole=subject[3])


def finish_backward(engines: list[Engine]) -> None:
    """The meeting that ends a backward pass: one for all models, as ranks may have reached different ones."""
    session, call = engines[0].session, "the end of a backward pass"
    session.check_free(call)
    with plain():
        note = {str(engine.transfers.number): engine.flush() for engine in reversed(engines)}
        with session.meeting(call, note, engines[0].policy.timeout, brief=True) as meeting:
            refusal = None
            for engine in engines:
                try:
                    engine.finalize([note.get(str(engine.transfers.number), _NONE) for note in meeting.notes])
                except RankError as error:  # all ranks find the same, and may go on
                    refusal = error
            if refusal:
                raise refusal


_NONE: Usage = {}

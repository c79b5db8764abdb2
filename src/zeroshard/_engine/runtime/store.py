"""Reading and writing one model's sharded values, as its stand-ins and `optimizer.state` do."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from zeroshard._engine.device import Tier, plain
from zeroshard._engine.runtime.lifetime import Lifetime
from zeroshard._engine.runtime.meetings import Meetings
from zeroshard._engine.runtime.offers import listed
from zeroshard._engine.runtime.side import SidePath
from zeroshard._engine.runtime.stepper import Stepper
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.runtime.unsharder import Unsharder
from zeroshard._engine.schedule import GRACE_SECS, Ask, Key, Meeting
from zeroshard._engine.state import GRADIENT, PARAMETER, Field, Member, OptimizerShards, Phase, Residence, Unit
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import in_backward


class Store:
    def __init__(
        self,
        units: list[Unit],
        optimizers: list[OptimizerShards],
        transfers: Transfers,
        lifetime: Lifetime,
        meetings: Meetings,
        unsharder: Unsharder,
        stepper: Stepper,
        side: SidePath,
    ) -> None:
        self.units, self.optimizers, self.lifetime, self.meetings = units, optimizers, lifetime, meetings
        self._transfers, self.unsharder, self.stepper, self._side = transfers, unsharder, stepper, side
        self.session, self.device, self.policy = transfers.context.session, transfers.device, transfers.policy
        self.names, self.shard_group = self.session.names, transfers.routes[0].peers.ranks

    @property
    def version(self) -> int:
        """No value changes while this stays the same."""
        return self.session.meetings

    def new_optimizer(self) -> OptimizerShards:
        self.optimizers.append(OptimizerShards(len(self.optimizers), self.units, pack=self.policy.defragment))
        return self.optimizers[-1]

    def writing(
        self, call: str, units: Sequence[Unit], note: Any = None, *, brief: bool = False
    ) -> AbstractContextManager[Meeting]:
        return self.meetings.writing(call, units, note, brief=brief)

    def await_updates(self) -> None:
        self.meetings.await_updates()

    def broadcast(self, buffer: Tensor, what: str, unit: Unit | None = None) -> bool:
        """Inside a meeting: as `Transfers.broadcast`. Returns whether this rank is not the first."""
        self._transfers.broadcast(buffer, what, unit)
        return self.session.rank > 0

    def first_with(self, unit: Unit) -> int:
        return self._transfers.first_with(unit)

    def make_readable(self, member: Member, field: Field, *, finalize: bool = True) -> None:
        """Before any use of a stand-in."""
        self.lifetime.check(member)
        self.session.recover()
        if finalize and field == GRADIENT and self.units[member.unit].gradient.phase is not Phase.FINAL:
            self.refuse_inside_backward(member)
            # After passes inside no_sync() the sum is not made yet, and making it needs all ranks.
            with self.meetings.meeting("a use of .grad after no_sync()"):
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
        patience = GRACE_SECS if len(members) > 1 and field == GRADIENT else None
        parts = self.unsharder.read(("norms", field[0], order, names), f"the norm of {members[0].name}", patience)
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
        request = self._transfers.request(Ask.FETCH, subject, f"reading the state of {unit.description}")
        with plain():
            return [*self.session.transfer(request, self._side.fetch), self.described(subject)]

    def described(self, subject: Key) -> Any:
        """This rank's answer to a `fetch`."""
        self._transfers.await_update(unit := self.units[subject[2]])
        return self.optimizers[subject[1]].describe(unit, self._side.download, whole=subject[3])

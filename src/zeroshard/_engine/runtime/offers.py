"""What an owner offers when a rank reads something. The subject of a read is flat, since it travels in a request:

("parameter" | "exact" | "gradient", unit)                the owner's range of a flat buffer
("member", "parameter" | "exact", unit, member)           the owner's part of one parameter
("norms", "parameter" | "gradient", order, members)       the norm of the owner's part of each member
("state", optimizer, key, dtype, unit, member)            the owner's part of one tensor of optimizer state
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from zeroshard._engine.comm import Transport
from zeroshard._engine.device import Tier
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.schedule import Key, mask_of, ranks_in
from zeroshard._engine.state import Member, OptimizerShards, Unit

Bring = Callable[[Tensor], Tensor]


class Offers:
    def __init__(self, units: list[Unit], optimizers: list[OptimizerShards], transfers: Transfers) -> None:
        self._units, self._optimizers, self._transfers = units, optimizers, transfers

    def route(self, subject: Key) -> Transport:
        """To the owners. Norms come from the whole shard group, so that they cover all experts."""
        if subject[0] == "norms":
            return self._transfers.routes[0]
        return self._transfers.route(self._units[subject[{"state": 4, "fetch": 2, "member": 2}.get(subject[0], 1)]])

    def outline(self, subject: Key) -> tuple[Sequence[int], torch.dtype]:
        """The cuts and the dtype of the buffer that the offers make together."""
        if subject[0] == "norms":
            count = sum(len(indices) for _, indices in _parsed(subject[3]))
            return range(0, count * self.route(subject).peers.size + 1, count), torch.float64
        if subject[0] == "state":
            return self._units[subject[4]].members[subject[5]].cuts, getattr(torch, subject[3])
        if subject[0] == "member":
            return self._units[subject[2]].members[subject[3]].cuts, self.outline(subject[1:3])[1]
        unit = self._units[subject[1]]
        if subject[0] == "exact":
            return unit.layout.cuts, unit.exact()[0].dtype
        return unit.layout.cuts, unit.kind.gradient if subject[0] == "gradient" else unit.kind.compute

    def own(self, subject: Key, bring: Bring | None = None) -> tuple[Tensor, Tier]:
        """`bring` is applied to stored tensors before any use, so that the side path can keep off the device."""
        if subject[0] == "norms":
            norms = self._norms(subject[1], subject[2], subject[3], bring)
            return norms, Tier(norms.device)
        if subject[0] == "state":
            unit = self._units[subject[4]]
            self._transfers.await_update(unit)
            shards = self._optimizers[subject[1]]
            tensor, tier = shards.part(unit.members[subject[5]], subject[2]), unit.tiers.optimizer
        elif subject[0] == "member":
            tensor, tier = self._stored(unit := self._units[subject[2]], subject[1])
            tensor = unit.members[subject[3]].in_shard(tensor)
        else:
            tensor, tier = self._stored(self._units[subject[1]], subject[0])
        return tensor if bring is None else bring(tensor), tier

    def _stored(self, unit: Unit, what: str) -> tuple[Tensor, Tier]:
        self._transfers.await_update(unit)
        if what == "gradient":
            assert unit.gradient.total is not None
            return unit.gradient.total.tensor, unit.gradient.total.tier
        return unit.exact() if what == "exact" else (unit.shard, unit.tiers.parameters)

    def _norms(self, what: str, order: float, members: str, bring: Bring | None) -> Tensor:
        """In fp64, so that all dtypes travel together and a half-precision part does not overflow."""
        norms: list[Tensor] = []
        resident: list[Tensor] = []  # parts whose norms are taken in one call

        def take() -> None:
            for _, parts in groupby(resident, lambda part: (part.dtype, part.device)):
                norms.append(self._transfers.device.norms(list(parts), order))
            resident.clear()

        for index, indices in _parsed(members):
            unit = self._units[index]
            (tensor, tier), total = self._stored(unit, what), unit.gradient.total if what == "gradient" else None
            if total and total.norms is not None and order == 2 and not bring and len(indices) == len(unit.members):
                take()
                norms.append(total.norms)
                continue
            if tier.offloaded and not bring:  # the host is about to read what the device may still be copying
                self._transfers.device.synchronize(self._transfers.written)
            with tier.using(tensor, write=False):
                visits = tier.offloaded and unit.tiers.visited is not None and not bring
                if total and not bring and not visits and tensor.dtype == unit.kind.gradient:
                    resident += [total.parts[member] for member in indices]
                else:
                    tensor = tensor.to(unit.tiers.stepping, non_blocking=True) if visits else tensor
                    values = (bring(tensor) if bring else tensor).to(self.outline((what, index))[1])
                    resident += [unit.members[member].in_shard(values) for member in indices]
                if tier.paged or not total or bring or visits:
                    take()
        take()
        device = next((norm.device for norm in norms if not norm.is_cpu), norms[0].device)
        return torch.cat([norm.to(device, torch.float64) for norm in norms])


def listed(members: Iterable[Member]) -> tuple[str, list[Member]]:
    """The members as a subject names them, and in the order in which their norms come."""
    ordered = sorted(set(members), key=lambda member: (member.unit, member.index))
    units = groupby(ordered, lambda member: member.unit)
    return ",".join(f"{unit}:{mask_of(member.index for member in own):x}" for unit, own in units), ordered


@functools.lru_cache(maxsize=8)
def _parsed(members: str) -> list[tuple[int, list[int]]]:
    return [(int(unit), ranks_in(int(mask, 16))) for unit, mask in (item.split(":") for item in members.split(","))]

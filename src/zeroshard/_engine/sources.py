"""What an owner offers when a rank reads something. A source is a short list, since it travels in a vote:

["parameter" | "exact" | "gradient", unit]                   the owner's range of a flat buffer
["norms", "parameter" | "gradient", order, [[unit, member]]] the norm of the owner's part of each member
["state", optimizer, unit]                                   the owner's optimizer state, to be fetched
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zeroshard._storage import Place
from zeroshard._torch_private import foreach_norm

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.unit import Unit


@dataclass(frozen=True)
class Offer:
    tensor: Tensor
    cuts: Sequence[int]  # of the buffer that the offers make together
    place: Place


def offer(engine: "Engine", source: list[Any], bring: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Offer:
    """`bring` is applied to stored tensors before any use, so that the service thread can keep off the device."""
    if source[0] == "norms":
        norms = _norms(engine, source[1], source[2], source[3], bring)
        cuts = range(0, len(norms) * engine.transport.peers.size + 1, len(norms))
        return Offer(norms, cuts, Place(norms.device))
    unit = engine.units[source[1]]
    tensor, place = stored(unit, source[0])
    return Offer(bring(tensor), unit.layout.cuts, place)


def stored(unit: "Unit", what: str) -> tuple[Tensor, Place]:
    """This rank's range of one of a unit's flat buffers, and where it rests."""
    if what == "gradient":
        assert unit.gradient.total is not None
        return unit.gradient.total.tensor, unit.gradient.total.place
    return unit.exact() if what == "exact" else (unit.shard, unit.engine.parameter_place)


def _norms(
    engine: "Engine", what: str, order: float, members: list[list[int]], bring: Callable[[Tensor], Tensor]
) -> Tensor:
    """In fp64, so that all dtypes travel together and a half-precision part does not overflow."""
    norms: list[Tensor] = []
    for index, run in groupby(members, lambda pair: pair[0]):
        unit = engine.units[index]
        tensor, place = stored(unit, what)
        with place.using(tensor, write=False):
            values = bring(tensor)
            parts = [unit.members[member].in_shard(values) for _, member in run]
            norms.append(_part_norms([part if part.numel() else values.new_zeros(1) for part in parts], order))
    return torch.cat([norm.to(norms[0].device, torch.float64) for norm in norms])


def _part_norms(parts: list[Tensor], order: float) -> Tensor:
    if order == 2 and parts[0].is_cpu and parts[0].dtype == torch.float32:
        # BLAS does this at the speed of memory, several times faster than PyTorch's own reduction.
        return torch.stack([torch.dot(part, part) for part in parts]).sqrt_()
    return torch.stack(foreach_norm(parts, order, torch.promote_types(parts[0].dtype, torch.float32)))

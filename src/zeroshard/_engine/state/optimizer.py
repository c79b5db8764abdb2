"""One optimizer's state on one rank."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zeroshard._engine.device import aligned, carve
from zeroshard._engine.state.member import Member
from zeroshard._engine.state.unit import Unit
from zeroshard._torch_private import tree_map_only

State = dict[str, Any]


@dataclass(frozen=True)
class Elsewhere:
    """In a description of state: a tensor that was left where it is."""

    dtype: torch.dtype


def is_array(value: Any) -> bool:
    """Whether this entry of state rests in its unit's tier. Any other stays where the optimizer runs."""
    return type(value) is Tensor and value.dim() > 0


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with each tensor changed. A quantized one supports few operators, so the tensors inside it are."""

    def changed(tensor: Any) -> Any:
        if not hasattr(tensor, "__tensor_flatten__"):
            return change(tensor)
        names, settings = tensor.__tensor_flatten__()
        parts = {name: changed(getattr(tensor, name)) for name in names}
        return type(tensor).__tensor_unflatten__(parts, settings, tensor.shape, tensor.stride())

    return tree_map_only(Tensor, changed, value)


class OptimizerShards:
    """A state tensor with the shape of its piece is sharded like the parameter. Any other is alike on all owners."""

    def __init__(self, index: int, units: list[Unit], *, pack: bool) -> None:
        self.index = index
        self._units = units
        self.states: dict[Member, State] = {}  # of the members that this rank owns a part of
        self.stateful: set[int] = set()  # the units that it has stepped
        self._pack = pack
        self._packed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def tensors(self, unit: Unit) -> list[Tensor]:
        states = (self.states.get(member, {}) for member in unit.members)
        return [value for state in states for value in state.values() if type(value) is Tensor]

    def part(self, member: Member, key: str) -> Tensor:
        """This rank's part, flat, of a tensor that is sharded like the parameter."""
        if not member.owned:
            return torch.empty(0, device=self._units[member.unit].tiers.optimizer.device)
        value: Tensor = self.states[member][key]
        return value.view(-1)

    def describe(
        self, unit: Unit, download: Callable[[Tensor], Tensor], *, whole: bool
    ) -> list[tuple[int, int, State]]:
        """For a reader: each member's index, where this rank's piece of it starts, and host copies of its state.

        Without `whole`, a tensor that is sharded like the parameter is only named.
        """

        def described(member: Member, key: Any, value: Any) -> Any:
            like = type(value) is Tensor and value.shape == member.piece_shape and value.is_contiguous() and value.dim()
            if like and isinstance(key, str) and not whole:
                return Elsewhere(value.dtype)
            return map_tensors(lambda tensor: download(tensor).clone(), value)

        states = [(member, self.states.get(member)) for member in unit.members if member.owned]
        with unit.tiers.optimizer.using(*self.tensors(unit), write=False):
            return [
                (member.index, member.start, {key: described(member, key, value) for key, value in state.items()})
                for member, state in states
                if state
            ]

    def put(self, unit: Unit, states: Mapping[Member, State]) -> None:
        """Make `states`, already cut to pieces, all the state of the unit. Arrays are copied."""
        for member in unit.members:
            self.states.pop(member, None)
            if member.owned and (state := states.get(member)):
                self.states[member] = state
        self.pack(unit, always=True)

    def pack(self, unit: Unit, *, always: bool = False, anew: bool = False) -> None:
        """Move state that the optimizer allocated by itself into one block, in the tier where it should rest.

        `anew` moves all of it, for a unit whose tier has changed.
        """
        tier = unit.tiers.optimizer
        if not (always or anew or self._pack or tier.offloaded):
            return
        loose = [
            (state, key, value)
            for state in (self.states.get(member, {}) for member in unit.members)
            for key, value in state.items()
            if is_array(value) and (anew or value.untyped_storage() not in self._packed)
        ]
        if not loose:
            return
        sizes = [aligned(value.nbytes) for _, _, value in loose]
        allocate = tier.allocate_stationary if unit.tiers.visited is None else tier.allocate
        block, offset = allocate(sum(sizes), torch.uint8), 0
        with tier.using(block, write=True):
            for (state, key, value), size in zip(loose, sizes, strict=True):
                state[key] = carve(block, offset, value.shape, value.dtype).copy_(value)
                self._packed.add(state[key].untyped_storage())
                offset += size

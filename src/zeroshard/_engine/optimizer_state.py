"""An optimizer's state on one rank. It stays keyed by the model's parameters, and holds this rank's pieces."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zeroshard._engine.exchange import describe
from zeroshard._engine.modes import plain
from zeroshard._engine.registry import MEMBERS
from zeroshard._errors import ConfigError, UnsupportedError
from zeroshard._plan import Scope
from zeroshard._storage import carve, trim_large_heap
from zeroshard._torch_private import tree_map_only

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.unit import Member, Unit

State = dict[str, Any]

_ALIGNMENT_BYTES = 64


class OptimizerState:
    """A state tensor with the shape of its piece is sharded like the parameter. Any other is alike on all owners."""

    def __init__(self, engine: "Engine", optimizer: torch.optim.Optimizer, scope: Scope) -> None:
        self.engine = engine
        self._optimizer = weakref.ref(optimizer)  # so that the state of one that the user has dropped can be freed
        self.scope = scope
        self.index = len(engine.optimizers)
        self.pieces: defaultdict[Any, State] = optimizer.state
        self.views: dict[Unit, dict[Member, Tensor]] = {}  # what the optimizer steps on, where that never moves
        self._packed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @property
    def optimizer(self) -> Any:
        """None once the user has dropped it."""
        return self._optimizer()

    def groups(self) -> "dict[Member, dict[str, Any]]":
        """The optimizer's members, each with its group."""
        self.pieces = getattr(self.optimizer, "state", self.pieces)  # loops reset the state by assigning a new dict
        groups = {}
        for group in getattr(self.optimizer, "param_groups", ()):
            for parameter in group["params"]:
                groups[self.check(parameter)] = group
        return groups

    def check(self, parameter: Tensor) -> "Member":
        """The member, if this optimizer can step the parameter."""
        member = MEMBERS.get(id(parameter))
        if member is None or member.unit.engine is not self.engine:
            self.engine.check_alive()
            what = f"{member.name} of another model" if member else f"a tensor of shape {list(parameter.shape)}"
            raise UnsupportedError(
                f"The optimizer holds {what}, which was not in the model that it was sharded with. "
                "Make it a parameter of that model before shard()."
            )
        if self.scope == "tensor" and member.unit.kind.scope != "tensor":
            raise UnsupportedError(
                f"{member.name} may be cut across ranks, but {type(self.optimizer).__name__} needs whole tensors. "
                "Put it in the optimizer before shard(), frozen if need be, and pass the optimizer to shard()."
            )
        return member

    def tensors(self, unit: "Unit") -> list[Tensor]:
        """The unit's state on this rank."""
        states = (self.pieces.get(member.parameter, {}) for member in unit.members)
        return [value for state in states for value in state.values() if isinstance(value, Tensor)]

    def pack(self, unit: "Unit", *, force: bool = False) -> None:
        """Move state that the optimizer allocated by itself into one block, in the place where it should rest."""
        place = self.engine.optimizer_place
        if not (force or place.offloaded or self.engine.config.memory.memory_defragmentation is not False):
            return
        loose = [
            (state, key, value)
            for state in (self.pieces.get(member.parameter, {}) for member in unit.members)
            for key, value in state.items()
            if type(value) is Tensor and value.dim() and value.untyped_storage() not in self._packed
        ]
        if not loose:
            return
        sizes = [-(-value.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for _, _, value in loose]
        block, offset = place.allocate_stationary(sum(sizes), torch.uint8), 0
        with place.using(block, write=True):
            for (state, key, value), size in zip(loose, sizes, strict=True):
                state[key] = carve(block, offset, value.shape, value.dtype).copy_(value)
                self._packed.add(state[key].untyped_storage())
                offset += size
        if self.engine.tends_heap and place.offloaded:
            trim_large_heap()  # or each unit's loose state would leave another of the heap's holes resident

    def put(self, unit: "Unit", states: "Mapping[Member, State]") -> None:
        """Inside a meeting: make `states`, already cut to pieces, all the state of the unit. They are copied."""
        groups, device = self.groups(), self.engine.optimizer_place.device
        for member in unit.members:
            self.pieces.pop(member.parameter, None)
            if not (state := states.get(member)) or (member.start == member.stop and member.numel):
                continue
            self.pieces[member.parameter] = placed = {}
            for key, value in state.items():
                if (
                    key == "step"
                    and not isinstance(value, Tensor)
                    and type(self.optimizer).__module__.startswith("torch")
                ):
                    value = torch.tensor(float(value), device="cpu")
                if not isinstance(value, Tensor):
                    placed[key] = copy.deepcopy(value)
                elif key == "step":  # as `Optimizer.load_state_dict` places it
                    on_device = groups[member].get("fused") or groups[member].get("capturable")
                    placed[key] = value.to(device if on_device else "cpu", copy=True)
                else:
                    follows = value.is_floating_point() and (value.dim() or not member.shape)
                    dtype = unit.kind.exact if follows and unit.kind.exact.is_floating_point else value.dtype
                    placed[key] = value.detach().to(dtype) if value.dim() else value.to(device, dtype, copy=True)
        self.pack(unit, force=True)

    def put_whole(self, states: "Mapping[Member, State]") -> None:
        """As `put`, for all units, from state of the parameters' full shapes."""
        for unit in self.engine.units:
            self.put(unit, {member: _cut(member, states[member]) for member in unit.members if member in states})

    def put_groups(self, groups: list[dict[str, Any]], **rest: Any) -> None:
        """Load `param_groups` as a `state_dict()` gives them, through the optimizer's own checks. State is kept."""
        try:
            type(self.optimizer).load_state_dict(self.optimizer, {**rest, "state": {}, "param_groups": groups})
        finally:
            self.optimizer.state = self.pieces

    def on_host(self, unit: "Unit") -> list[tuple[int, int, State]]:
        """For a reader: each member's index, where this rank's piece of it starts, and copies of its state."""
        place, download = self.engine.optimizer_place, self.engine.downloads.to_host
        states = [(member, self.pieces.get(member.parameter)) for member in unit.members]
        with place.using(*self.tensors(unit), write=False):
            return [
                (member.index, member.start, tree_map_only(Tensor, lambda tensor: download(tensor).clone(), state))
                for member, state in states
                if state
            ]

    def state_dict(self) -> dict[str, Any]:
        """As an unsharded optimizer's, with whole CPU tensors. Any rank may call it, alone."""
        with self._whole():
            return dict(type(self.optimizer).state_dict(self.optimizer))

    def getstate(self) -> Any:
        with self._whole():
            return type(self.optimizer).__getstate__(self.optimizer)  # type: ignore[call-arg]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what an unsharded optimizer's `state_dict()` gives. A meeting."""
        saved = [key for group in state_dict["param_groups"] for key in group["params"]]
        members = dict(zip(saved, self.groups(), strict=False))
        states = {members[key]: state for key, state in state_dict["state"].items() if key in members}
        for member, state in states.items():
            for key, value in state.items():
                if self.scope == "element" and isinstance(value, Tensor) and value.shape not in ((), member.shape):
                    raise ConfigError(f"The {key} of {member.name} has shape {list(value.shape)}, not {member.shape}.")
        with self.engine.meeting("optimizer.load_state_dict()", transfers=False):
            self.put_groups(state_dict["param_groups"], **{k: v for k, v in state_dict.items() if k != "param_groups"})
            self.put_whole(states)
            self.pieces.update({key: value for key, value in state_dict["state"].items() if key not in members})

    def release(self) -> None:
        self.pieces.clear()
        self.views.clear()

    @contextmanager
    def _whole(self) -> Iterator[None]:
        self.engine.check_alive()
        groups, states = self.groups(), {}
        with plain():
            for unit in dict.fromkeys(member.unit for member in groups):
                answers = self.engine.exchange.fetch(
                    ["state", self.index, unit.index], f"the state of {describe(unit)}"
                )
                pieces = defaultdict(list)
                for index, _, state in sorted((piece for answer in answers for piece in answer), key=lambda p: p[:2]):
                    pieces[unit.members[index]].append(state)
                states.update({member: _join(member, parts) for member, parts in pieces.items()})
        whole: dict[Any, State] = {member.parameter: states[member] for member in groups if member in states}
        whole.update({key: value for key, value in self.pieces.items() if not isinstance(key, Tensor)})
        self.optimizer.state = defaultdict(dict, whole)
        try:
            yield
        finally:
            self.optimizer.state = self.pieces


def _cut(member: "Member", state: State) -> State:
    def cut(value: Tensor) -> Tensor:
        sharded = value.shape == member.shape and member.owns_part
        return member.part_of(value).view(member.piece_shape) if sharded else value

    return tree_map_only(Tensor, cut, state)  # type: ignore[no-any-return]


def _join(member: "Member", parts: list[State]) -> State:
    layout = member.unit.layout
    owners = sum(start < stop for start, stop in (layout.owned(member.entry, r) for r in range(len(layout.cuts) - 1)))
    if len(parts) < owners:
        raise UnsupportedError(
            f"Only some ranks hold optimizer state for {member.name}, so it cannot be read whole. After clearing "
            "optimizer.state, take a step before state_dict(), or clear it with load_state_dict()."
        )

    def join(values: list[Any]) -> Any:
        if isinstance(values[0], list | tuple):
            return type(values[0])(join(list(column)) for column in zip(*values, strict=True))
        if isinstance(values[0], Tensor) and values[0].dim() and sum(map(Tensor.numel, values)) == member.numel:
            return torch.cat([value.flatten() for value in values]).view(member.shape)
        return values[0]

    return parts[0] if len(parts) == 1 else {key: join([part[key] for part in parts]) for key in parts[0]}

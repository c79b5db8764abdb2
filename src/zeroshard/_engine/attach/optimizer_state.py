"""`optimizer.state` outside `step`, where it behaves as if it held whole tensors."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from zeroshard._engine.attach.bindings import BINDINGS, Binding, Bindings
from zeroshard._engine.device import HOST, plain
from zeroshard._engine.proxy import StandIn
from zeroshard._engine.runtime import Store
from zeroshard._engine.state import Elsewhere, Member, OptimizerShards, State, Unit
from zeroshard._engine.state.optimizer import is_array, map_tensors
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import local_of, tree_map_only

Groups = dict[Binding, dict[str, Any]]  # an optimizer's parameters, each with its group


class StateView(MutableMapping[Any, Any]):
    """What is sharded like its parameter shows as a stand-in, and the rest as a copy.

    What the user assigns, or does to those copies, is kept whole until `commit`.
    """

    def __init__(self, store: Store, bindings: Bindings, groups: Callable[[], Groups]) -> None:
        self.shards = store.new_optimizer()
        self.extras: dict[Any, Any] = {}  # under keys that are no parameters
        self.hidden = False  # whether its optimizers hold an ordinary dict in its place just now
        self.assigned = False  # whether the user has set or deleted anything since `commit`
        self.users = [groups]  # of each optimizer that has it as its state
        self._store, self._bindings = store, bindings
        self._opened: dict[Binding, State] = {}
        self._listed: set[Binding] = set()  # those that have an entry even if it is empty, as in a `defaultdict`

    def __getitem__(self, key: Any) -> Any:
        if (binding := self._binding(key)) is None:
            return self.extras.setdefault(key, {})
        self._listed.add(binding)
        return _Entry(self, binding)

    def __setitem__(self, key: Any, value: Any) -> None:
        if (binding := self._binding(key)) is None:
            self.extras[key] = value
        else:
            self._opened[binding] = {name: _kept(binding, self.shards, name, item) for name, item in value.items()}
            self._listed.add(binding)
            self.assigned = True

    def __delitem__(self, key: Any) -> None:
        if (binding := self._binding(key)) is None:
            del self.extras[key]
        else:
            self._opened[binding], self.assigned = {}, True
            self._listed.discard(binding)

    def __contains__(self, key: Any) -> bool:
        if (binding := self._binding(key)) is None:
            return key in self.extras
        return binding in self._listed or bool(self.of(binding))

    def __iter__(self) -> Iterator[Any]:
        return iter([*(binding.parameter for binding in self._groups() if binding.parameter in self), *self.extras])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.whole(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self or self._binding(key) is None:
            return self.extras.pop(key, *default)
        state = tree_map_only(StandIn, Tensor.clone, dict(self[key]))
        del self[key]
        return state

    def clear(self) -> None:
        self._opened, self.extras = {binding: {} for binding in self._groups()}, {}
        self._listed, self.assigned = set(), True

    def of(self, binding: Binding) -> State:
        if binding not in self._opened:
            groups = self._groups()
            for other, state in self._fetch(binding.unit, whole=False).items():
                shown = {key: self._shown(other, key, value, groups.get(other, {})) for key, value in state.items()}
                self._opened.setdefault(other, shown)
        return self._opened[binding]

    def whole(self) -> defaultdict[Any, Any]:
        """All of it, in ordinary CPU tensors. Any rank may ask, alone."""
        groups, states = self._groups(), dict[Binding, State]()
        for unit in dict.fromkeys(binding.unit for binding in groups):
            states |= self._fetch(unit, whole=True)
        for binding, state in self._opened.items():
            stored = states.get(binding, {})
            states[binding] = {k: stored[k] if isinstance(v, StandIn) else _on_host(v) for k, v in state.items()}
        listed = {b.parameter: _whole(b, states[b]) for b in groups if states[b] or b in self._listed}
        return defaultdict(dict, listed | self.extras)

    def uncommitted(self) -> list[State]:
        """The entries that the user may have assigned to since `commit`."""
        return list(self._opened.values()) if self.assigned else []

    def commit(self) -> None:
        """Inside a meeting: bring the shards up to date with what the user has done."""
        opened, self._opened, self.assigned = self._opened, {}, False
        groups = self._groups() if opened else {}
        for binding, state in opened.items():
            old = self.shards.states.pop(binding.member, {})
            if state and binding.member.owned:
                group = groups.get(binding, {})
                self.shards.states[binding.member] = {
                    key: old[key]
                    if isinstance(value, StandIn)
                    else self._stored(binding, key, value, group, old.get(key))
                    for key, value in state.items()
                }
        for unit in {binding.unit for binding in opened}:
            self.shards.pack(unit, always=True)

    def put(self, states: Mapping[Any, Any]) -> None:
        """Inside a meeting: replace all state by copies of whole `states`."""
        self.shards.states.clear()
        self.clear()
        self.update(states)
        self.commit()

    def pieces(self) -> defaultdict[Any, Any]:
        """The state as the optimizer has it inside `step`."""
        own = {b.parameter: state for b in self._bindings if (state := self.shards.states.get(b.member)) is not None}
        return defaultdict(dict, own | self.extras)

    def keep(self, pieces: Mapping[Any, Any]) -> None:
        """Undo `pieces`."""
        found = [(self._binding(key), key, value) for key, value in pieces.items()]
        self.shards.states = {binding.member: state for binding, _, state in found if binding is not None}
        self.extras = {key: value for binding, key, value in found if binding is None}

    def _groups(self) -> Groups:
        return {binding: group for groups in self.users for binding, group in groups().items()}

    def _binding(self, key: Any) -> Binding | None:
        binding = BINDINGS.get(id(key))
        return binding if binding is not None and binding.store is self._store else None

    def _fetch(self, unit: Unit, *, whole: bool) -> dict[Binding, State]:
        self._store.lifetime.check()
        answers, parts = self._store.fetch(self.shards, unit, whole=whole), defaultdict(list)
        for index, _, state in sorted((piece for answer in answers for piece in answer), key=lambda piece: piece[:2]):
            parts[index].append(state)
        return {binding: _joined(binding.member, parts[i]) for i, binding in enumerate(self._bindings.of[unit])}

    def _shown(self, binding: Binding, key: Any, value: Any, group: dict[str, Any]) -> Any:
        if not isinstance(value, Elsewhere):
            return _placed(key, value, group, self._store.device.where)
        field = "state", self.shards.index, key, str(value.dtype).removeprefix("torch.")

        def is_current(stand_in: Tensor) -> bool:
            return isinstance(self.of(binding).get(key), StandIn)

        return StandIn.make(binding.source(field, value.dtype, is_current))

    def _stored(self, binding: Binding, key: Any, value: Any, group: dict[str, Any], old: Any) -> Any:
        member, exact = binding.member, binding.unit.kind.exact

        def cut(tensor: Tensor) -> Any:
            if type(tensor) is not Tensor or tensor.shape != member.shape or key == "step":
                return map_tensors(lambda part: part.detach().clone(), tensor)
            piece = member.part_of(tensor.detach()).view(member.piece_shape)
            # `zeros_like(p)` has the dtype of the rounded copy, but the optimizer steps the master weights.
            widened = tensor.dtype == binding.unit.kind.compute and getattr(old, "dtype", exact) == exact
            return piece.to(exact if widened else tensor.dtype, copy=True)

        value, tiers = tree_map_only(Tensor, cut, value), binding.unit.tiers
        return _placed(key, value, group, tiers.optimizer.device if is_array(value) else tiers.stepping)


class _Entry(MutableMapping[Any, Any]):
    """One parameter's state. It follows the steps, as the dict that it stands for does."""

    def __init__(self, view: StateView, binding: Binding) -> None:
        self._view, self._binding = view, binding

    def __getitem__(self, key: Any) -> Any:
        value, place = self._view.of(self._binding)[key], self._binding.place
        return place.around(value) if place is not None and _is_local(self._binding, value) else value

    def __setitem__(self, key: Any, value: Any) -> None:
        state = self._view.of(self._binding)
        if isinstance(old := state.get(key), StandIn) and not old.is_same(local_of(value)):
            value = _kept(self._binding, self._view.shards, key, value)
            old.part_from_aliases()
        state[key], self._view.assigned = _kept(self._binding, self._view.shards, key, value), True

    def __delitem__(self, key: Any) -> None:
        del self._view.of(self._binding)[key]
        self._view.assigned = True

    def __iter__(self) -> Iterator[Any]:
        return iter(self._view.of(self._binding))

    def __len__(self) -> int:
        return len(self._view.of(self._binding))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)

    def pop(self, key: Any, *default: Any) -> Any:
        value = tree_map_only(StandIn, Tensor.clone, self.get(key, *default) if default else self[key])
        if key in self:
            del self[key]
        return value


def _kept(binding: Binding, shards: OptimizerShards, key: Any, value: Any) -> Any:
    """The only stand-in that a state may hold under a key is that key's own. Of a DTensor it holds the box."""
    if binding.place is not None:
        value = tree_map_only(Tensor, binding.place.cut, value)
    source = value._zeroshard_source if isinstance(value, StandIn) else None
    if source and source.member is binding.member and source.field[1:3] == (shards.index, key) and not source.views:
        return value
    return tree_map_only(StandIn, lambda stand_in: stand_in.detach().clone(), value)


def _is_local(binding: Binding, value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and value.shape == binding.member.shape


def _whole(binding: Binding, state: State) -> State:
    if (place := binding.place) is None:
        return state
    what = f"the optimizer's state for {binding.member.name}"
    return {key: place.whole(value, what) if _is_local(binding, value) else value for key, value in state.items()}


def _placed(key: Any, value: Any, group: dict[str, Any], device: torch.device) -> Any:
    """The step count stays on the host unless the group's kernels want it, as in `Optimizer.load_state_dict`."""
    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
    with plain():
        return map_tensors(lambda tensor: tensor.to(HOST if on_host else device), value)


def _on_host(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to(HOST, copy=True), value)


def _joined(member: Member, parts: list[State]) -> State:
    if parts and len(parts) < len(set(member.cuts)) - 1:
        raise UnsupportedError(
            f"Only some ranks hold optimizer state for {member.name}, so it cannot be read whole. "
            "All ranks must make the same changes to optimizer.state."
        )

    def join(values: list[Any]) -> Any:
        if isinstance(values[0], list | tuple):
            return type(values[0])(join(list(column)) for column in zip(*values, strict=True))
        if isinstance(values[0], Tensor) and values[0].dim() and sum(map(Tensor.numel, values)) == member.numel:
            return torch.cat([value.flatten() for value in values]).view(member.shape)
        return values[0]

    return {key: join([part[key] for part in parts]) for key in parts[0]} if len(parts) > 1 else next(iter(parts), {})

"""What this rank holds of a model and its optimizers, told alike for a sharded model and a plain one.

Only this file and team.py know the engine.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from zeroshard._checkpoint.boxes import Box
from zeroshard._checkpoint.optimizers import (
    Settings,
    State,
    has_only_groups,
    join_layers,
    layers_of,
    put_settings,
    split_layers,
    take_settings,
)
from zeroshard._checkpoint.quantised import Component, Format, Packing, unpacked_state
from zeroshard._checkpoint.regions import Region
from zeroshard._checkpoint.tensor_file import Outgoing
from zeroshard._checkpoint.tensors import Unread
from zeroshard._checkpoint.trees import read_tree
from zeroshard._engine import BINDINGS, Adopted, Binding, Sharded, StateView, adopted, adoption_of, sharded_in
from zeroshard._engine.device import Tier, allocate, plain
from zeroshard._engine.state import Member, OptimizerShards, Unit
from zeroshard._errors import CheckpointError, ConfigError, UnsupportedError
from zeroshard._plan import Place, place_of
from zeroshard._plan.wrappers import is_optimizer, with_wrapped
from zeroshard._torch_private import in_backward, local_of, tree_map_only, uncompiled_name

Models = nn.Module | Sequence[nn.Module]  # several are the stage modules that a rank of a pipeline runs
Optimizers = Optimizer | Sequence[Optimizer] | None

_HOST = torch.device("cpu")


def host_bytes(count: int) -> Tensor:
    """One block of host memory, which goes back to the system afterwards if it is large."""
    return allocate(count, torch.uint8, _HOST)


@dataclass(eq=False)
class Held:
    """A parameter or buffer. Without a binding, every rank has all of it, or a DTensor's box of it."""

    names: list[str]
    tensor: Tensor
    _binding: Binding | None
    is_cut: bool = True  # false as an optimizer that keeps whole state sees it
    is_packed: bool = False  # whether it is a component of a quantised parameter

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @cached_property
    def numel(self) -> int:
        return self.tensor.numel()

    @property
    def kind(self) -> Literal["trainable", "frozen", "buffer"]:
        if not (isinstance(self.tensor, nn.Parameter) or self.is_packed):
            return "buffer"
        return "trainable" if self.tensor.requires_grad else "frozen"

    @property
    def dtype(self) -> torch.dtype:
        """As `state_dict()` gives it, and as an optimizer sees it."""
        return self._binding.unit.kind.exact if self._binding else self.tensor.dtype

    @property
    def stored_as(self) -> torch.dtype:
        """Narrower than `dtype` for a frozen parameter under `precision`."""
        return self._binding.unit.exact()[0].dtype if self._binding else self.tensor.dtype

    @cached_property
    def place(self) -> Place | None:
        """Where this rank's box of a DTensor lies."""
        return self._binding.place if self._binding else place_of(self.name, self.tensor)

    @cached_property
    def region(self) -> Region:
        """What this rank owns."""
        box = Box(self.place.offsets, self.place.local_shape) if self.place else Box.whole(self.shape)
        if self._binding is None or not self.is_cut:
            return Region(box, 0, box.numel)
        return Region(box, self._binding.member.start, self._binding.member.stop)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The ranges of the flattened box that the ranks of a shard group own."""
        return list(pairwise(self._binding.member.cuts)) if self._binding else []

    @property
    def is_stepped_here(self) -> bool:
        """Whether this rank's optimizer keeps state for it. All ranks do for a box without elements."""
        return bool(self.region.numel) or not self.region.box.numel

    @property
    def is_ignored(self) -> bool:
        """Whether it is a parameter that nothing keeps equal on the ranks."""
        return self._binding is None and self.kind != "buffer"

    def piece(self) -> Outgoing:
        """This rank's exact values, straight from where they rest."""
        if self._binding is None:
            return Outgoing.of(self.name, local_of(self.tensor))
        exact, tier = self._binding.unit.exact()
        return _resting([tier], self.name, self._binding.member.in_shard(exact))

    def whole(self) -> Tensor:
        """All its exact values. Any rank may ask, alone, but for a DTensor's all ranks of its mesh must."""
        if self._binding is not None:
            return self._binding.exact_copy()
        return self.tensor.full_tensor().detach().contiguous() if isinstance(self.tensor, DTensor) else self.tensor

    def around(self, state: State) -> State:
        """An optimizer's state for a DTensor that is not sharded is of DTensors too."""
        if (place := self.place) is None:
            return state
        local = {key for key, value in state.items() if getattr(value, "shape", None) == place.local_shape} - {"step"}
        return {key: place.around(value) if key in local else value for key, value in state.items()}


@dataclass
class HeldOptimizer:
    optimizer: Optimizer
    groups: list[list[Held]]
    _adoptions: list[Adopted]  # its own, or those of the optimizers that it wraps

    def __post_init__(self) -> None:
        self.layers = layers_of(self.optimizer)
        if self.keeps_whole:
            if placed := next((held for held in self.parameters if held.place), None):
                raise CheckpointError(
                    f"The {self.kind} keeps its state for the DTensor {placed.name} outside zeroshard's shards. Leave "
                    "the optimizer out, and put what it needs into `extra`, which is saved for each rank."
                )
            self.groups = [[replace(held, is_cut=False) for held in group] for group in self.groups]

    @property
    def keeps_whole(self) -> bool:
        """Whether every rank has the state of whole parameters, though their weights are cut."""
        return bool(self._adoptions) and not all(isinstance(layer.state, StateView) for layer in self.layers)

    @property
    def kind(self) -> str:
        return type(self.optimizer).__name__

    @property
    def is_stock(self) -> bool:
        return type(self.optimizer).__module__.split(".")[:2] == ["torch", "optim"]

    @property
    def has_only_parameter_state(self) -> bool:
        """Whether its groups and one `state` for each parameter are all that it has, as for PyTorch's own."""
        return len(self.layers) == 1 and has_only_groups(self.settings())

    @property
    def parameters(self) -> list[Held]:
        return [held for group in self.groups for held in group]

    def state_of(self, held: Held) -> State:
        """The state of this rank's piece in all layers, as the optimizer has it inside its step."""
        return join_layers([_state_in(layer.state, held) for layer in self.layers])

    def names_with_whole_state(self) -> list[str]:
        tables = [layer.state for layer in self.layers if not isinstance(layer.state, StateView)]
        return [held.name for held in self.parameters if any(table.get(held.tensor) for table in tables)]

    def settings(self) -> Settings:
        """Inside a meeting: its `state_dict()` less the parameters' state. Nothing is gathered."""
        with ExitStack() as stack:
            for each in self._adoptions:
                stack.enter_context(each.as_pieces())
            return take_settings(self.optimizer, [[held.name for held in group] for group in self.groups])

    def put(self, settings: Settings, states: Mapping[Held, State]) -> None:
        """Inside a meeting: replace all state. Tensors in `states` may be `Unread`.

        The states do not pass through `Optimizer.load_state_dict`, which casts every tensor to its parameter's dtype.
        """
        with ExitStack() as stack:
            for each in self._adoptions:
                stack.enter_context(each.loading())
            put_settings(self.optimizer, settings, next(map(self._device_of, self.parameters), _HOST))
        self.layers = layers_of(self.optimizer)
        cut: defaultdict[tuple[OptimizerShards, Unit], dict[Member, tuple[State, Any]]] = defaultdict(dict)
        for layer in self.layers:
            if isinstance(layer.state, StateView):
                layer.state.put(dict(layer.state.extras))
        for group, members in zip(self.optimizer.param_groups, self.groups, strict=True):
            for held in filter(states.get, members):
                for layer, state in zip(self.layers, split_layers(states[held], len(self.layers)), strict=True):
                    if state and held._binding is not None and held.is_cut and isinstance(layer.state, StateView):
                        cut[layer.state.shards, held._binding.unit][held._binding.member] = state, group
                    elif state:
                        placed = _placed(state, group, self._device_of(held), blanks=False)
                        layer.state[held.tensor] = held.around(placed)
        for (shards, unit), own in cut.items():
            _put_unit(shards, unit, own)

    def _device_of(self, held: Held) -> torch.device:
        """Where the optimizer steps it."""
        return held._binding.unit.tiers.stepping if held._binding and held.is_cut else held.tensor.device


class Holdings:
    def __init__(self, model: Models, optimizer: Optimizers = None) -> None:
        self.modules: list[Any] = list(model) if isinstance(model, list | tuple) and model else [model]
        self.sharded = list(dict.fromkeys(sharded for module in self.modules for sharded in sharded_in(module)))
        self._engines = [sharded.engine for sharded in self.sharded]
        if len({engine.session for engine in self._engines}) > 1:
            raise ConfigError("These models are sharded over different ranks. Give each a checkpoint of its own.")
        self.others: dict[str, Any] = {}  # what `get_extra_state` and hooks put into the state dict
        self.keys: defaultdict[str, list[tuple[nn.Module, str]]] = defaultdict(list)  # each name's modules and keys
        self.packing = Packing()
        found: dict[Hashable, Held] = {}
        for module in self.modules:
            self._list(module, found)
        self.weights = list(dict.fromkeys(found.values()))
        # The parameters that `state_dict()` leaves out, or has only in another form.
        self.unlisted = {name: p for each in self.modules for name, p in each.named_parameters() if id(p) not in found}
        given = list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
        self.optimizers = [self._hold(each, found) for each in given]
        devices = (held.tensor.device for held in self.weights)
        self.device = self._engines[0].device.where if self._engines else next(devices, _HOST)

    @property
    def session(self) -> object:
        """The same object for all models of the same ranks."""
        return self._engines[0].session if self._engines else None

    @property
    def meshes(self) -> list[DeviceMesh]:
        return list(dict.fromkeys(held.place.mesh for held in self.weights if held.place))

    @property
    def reads_together(self) -> bool:
        """Whether no rank may read a weight alone, by the user's promise or since it is a DTensor."""
        return any(engine.policy.strict for engine in self._engines) or any(held.place for held in self.weights)

    @property
    def steps(self) -> int:
        return max((engine.reductions.steps for engine in self._engines), default=0)

    def put_steps(self, steps: int) -> None:
        for engine in self._engines:
            engine.reductions.steps = steps

    @contextmanager
    def meeting(self, call: str) -> Iterator[None]:
        """All ranks are in it, so no shard of any of the models changes."""
        if in_backward() and self._engines:
            raise UnsupportedError(
                f"{call} cannot begin, since a backward pass is half done. In a signal handler or a hook, only set a "
                "flag, and let the loop save once optimizer.step() has returned."
            )
        for engine in self._engines[1:]:
            with engine.meeting(call, transfers=False):
                pass
        with self._engines[0].meeting(call, transfers=False) if self._engines else plain():
            yield

    def take_edits(self) -> None:
        """Inside a meeting: make the pieces show what the user has written to the parameters."""
        for engine in self._engines:
            engine.stepper.take_edits(engine.units)

    def absorb(self) -> None:
        """As `take_edits`, with the optimizers' state, before they are saved."""
        for sharded in self.sharded:
            if sharded.steps.torn:
                raise CheckpointError(
                    "The last optimizer.step() ended in an exception, with only some weights updated. Load a "
                    "checkpoint."
                )
            for each in sharded.optimizers:
                each.commit()
        self.take_edits()

    def require_values(self) -> None:
        """Outside a meeting: refuse a model from the meta device that has not been initialised."""
        for sharded in self.sharded:
            sharded.initialisation.require_values()

    def outgoing_state(self, key: str, tensor: Tensor) -> Outgoing:
        """A tensor of an optimizer's state, straight from where it rests."""
        if type(tensor) is not Tensor:
            return Outgoing.of(key, tensor)
        return _resting(self._files, key, tensor)

    def put_weights(self, call: str, values: Mapping[Held, Unread], each: Callable[[Callable[[], None]], Any]) -> None:
        """Outside a meeting: read each weight's region into its place. `each` runs an action on the session's ranks."""
        loose = {held: piece for held, piece in values.items() if held._binding is None}
        for sharded in self.sharded:
            own = {h: piece for h, piece in values.items() if h._binding and h._binding.store is sharded.engine.store}
            with sharded.engine.writing(call, sharded.engine.units):
                each(partial(self._put_shards, sharded, own))
        with plain():
            each(partial(_put_loose, loose))
        for sharded in self.sharded:
            sharded.initialisation.close_if_filled()

    def put_others(self, others: Mapping[str, Any]) -> None:
        """Outside a meeting, since the user's code runs in it."""
        for module in self.modules:
            names = [name for name in self.keys if name in others]
            if own := {key: others[name] for name in names for holder, key in self.keys[name] if holder is module}:
                missing, unexpected = module.load_state_dict(own, strict=False)
                lost = [key for key in unexpected if isinstance(own.get(key), Tensor)]
                if lost and (unfilled := [name for name in missing if name in self.unlisted]):
                    raise CheckpointError(
                        f"{unfilled[0]} has not been loaded: state_dict() gives {lost[0]}, which load_state_dict() "
                        "does not take. Register a hook for loading that undoes the one for saving, and load again."
                    )

    @cached_property
    def _files(self) -> list[Tier]:
        """A file tier's `using` ignores tensors that lie elsewhere."""
        tiers = {unit.tiers.optimizer: None for engine in self._engines for unit in engine.units}
        return [tier for tier in tiers if tier.paged]

    def _put_shards(self, sharded: Sharded, values: Mapping[Held, Unread]) -> None:
        units: defaultdict[Unit, dict[Member, Unread]] = defaultdict(dict)
        stepped = {id(held.tensor) for each in self.optimizers for held in each.parameters}
        for held, piece in values.items():
            binding = held._binding
            assert binding is not None
            units[binding.unit][binding.member] = piece
            if id(held.tensor) in stepped and piece.dtype != binding.unit.kind.compute:
                binding.unit.ensure_master()  # it may have been frozen at first here, and trained in the checkpoint
        for unit, pieces in units.items():
            with unit.editing() as exact:
                for member, piece in pieces.items():
                    if member.owns_part:
                        piece.read_into(member.in_shard(exact))
        sharded.steps.torn = False

    def _list(self, module: nn.Module, found: dict[Hashable, Held]) -> None:
        own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        for key, value in unpacked_state(module, self.packing).items():
            name, packed = uncompiled_name(key), isinstance(value, Component)
            self.keys[name] += [] if isinstance(value, Format) else [(module, key)]
            identity, tensor = ((id(value.parameter), value.path), value.tensor) if packed else (id(value), value)
            if not (packed or identity in own):
                self.others.setdefault(name, value)
                continue
            if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
                raise CheckpointError(f"{name} is not a dense tensor with values. Is the model on the meta device?")
            held = found.setdefault(identity, Held([], tensor, BINDINGS.get(id(tensor)), is_packed=packed))
            held.names += [name] * (name not in held.names)
            if packed:  # in an optimizer, a quantised parameter goes by its first component
                found.setdefault(id(value.parameter), held)

    def _hold(self, optimizer: Any, found: dict[Hashable, Held]) -> HeldOptimizer:
        if not is_optimizer(optimizer):
            raise ConfigError(
                f"optimizer must be an Optimizer, a list of them or None, not {type(optimizer).__name__}."
            )
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        stepped = set(map(id, parameters))
        if name := next((name for name, parameter in self.unlisted.items() if id(parameter) in stepped), None):
            raise CheckpointError(
                f"A hook or an override of state_dict() changes or drops {name}, so the {type(optimizer).__name__}'s "
                "state for it has no place in a checkpoint. Take the hook off for this call, or leave the optimizer "
                "out and torch.save its state_dict()."
            )
        if any(id(parameter) not in found for parameter in parameters):
            raise ConfigError(
                f"The {type(optimizer).__name__} holds a parameter that is not in the state_dict() of this "
                f"{type(self.modules[0]).__name__}. Pass the model that it trains."
            )
        groups = [[found[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
        if not any(id(parameter) in BINDINGS for parameter in parameters):
            return HeldOptimizer(optimizer, groups, [])
        if (own := adopted(optimizer)) is not None:
            return HeldOptimizer(optimizer, groups, [own])
        inner = list({id(each.family): each for each in map(adoption_of, with_wrapped(optimizer)) if each}.values())
        # A trainer's wrapper round an optimizer shares its groups and its state.
        if inner[0].optimizer.param_groups is optimizer.param_groups and inner[0].optimizer.state is optimizer.state:
            optimizer = inner[0].optimizer
        return HeldOptimizer(optimizer, groups, inner)


def _state_in(table: Any, held: Held) -> State:
    if isinstance(table, StateView) and held._binding is not None and held.is_cut:
        return table.shards.states.get(held._binding.member, {})
    state: State = table.get(held.tensor) or {}
    if isinstance(table, StateView) and held._binding is not None:
        state = tree_map_only(Tensor, Tensor.clone, dict(state))
    return {key: local_of(value) for key, value in state.items()} if held.place else state


def _put_unit(shards: OptimizerShards, unit: Unit, own: Mapping[Member, tuple[State, Any]]) -> None:
    """The large tensors are put as blanks that take no memory, and then read straight into their resting place."""
    shards.put(unit, {member: _placed(*given, unit.tiers.stepping, blanks=True) for member, given in own.items()})
    large = [(member, *item) for member, (state, _) in own.items() if member.owned for item in _large(state).items()]
    with unit.tiers.optimizer.using(*shards.tensors(unit), write=True):
        for member, key, value in large:
            value.read_into(shards.states[member][key].view(-1))


def _resting(tiers: list[Tier], key: str, tensor: Tensor) -> Outgoing:
    @contextmanager
    def lend() -> Iterator[Tensor]:
        with ExitStack() as stack:
            for tier in tiers:
                stack.enter_context(tier.using(tensor, write=False))
            yield tensor

    return Outgoing(key, tensor.dtype, tuple(tensor.shape), lend)


def _large(state: State) -> dict[Any, Unread]:
    return {key: value for key, value in state.items() if isinstance(value, Unread) and value.shape and key != "step"}


def _placed(state: State, group: dict[str, Any], device: torch.device, *, blanks: bool) -> State:
    """The step count stays on the host unless the group's kernels want it, as in `Optimizer.load_state_dict`."""
    large, placed = _large(state) if blanks else {}, {}
    for key, value in state.items():
        if key in large:
            placed[key] = torch.zeros((), dtype=value.dtype, device=device).expand(value.shape)
        else:
            on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
            placed[key] = read_tree(value, _HOST if on_host else device)
    return placed


def _put_loose(values: Mapping[Held, Unread]) -> None:
    for held, piece in values.items():
        _put_whole(local_of(held.tensor), piece)


def _put_whole(tensor: Tensor, piece: Unread) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.is_contiguous() and type(tensor) in (Tensor, nn.Parameter):
            piece.read_into(tensor.detach().view(-1))
            torch.autograd.graph.increment_version(tensor)
            return
        target, values = tensor.detach(), piece.read().view(tensor.shape)
        for dim in range(tensor.dim()):
            if tensor.stride(dim) == 0 and tensor.numel():  # expanded
                target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        target.copy_(values)

"""What this rank holds of a model and its optimizers, told alike for a sharded model and a plain one.

Only this file and team.py know the engine.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroshard._checkpoint.manifest import Weight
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
from zeroshard._checkpoint.tensor_file import Outgoing
from zeroshard._checkpoint.tensors import Unread, name_of
from zeroshard._checkpoint.trees import read_tree
from zeroshard._engine import BINDINGS, Adopted, Binding, StateView, adopted, adoption_of, sharded_in, sharded_of
from zeroshard._engine.device import Tier, allocate, plain
from zeroshard._engine.state import Member, OptimizerShards, Unit
from zeroshard._errors import CheckpointError, ConfigError, UnsupportedError
from zeroshard._plan import shape_of_piece
from zeroshard._plan.wrappers import is_optimizer, with_wrapped
from zeroshard._torch_private import in_backward, tree_map_only

Optimizers = Optimizer | Sequence[Optimizer] | None

_HOST = torch.device("cpu")


def clean_name(key: str) -> str:
    """A key of a state dict, without the wrapper that `torch.compile` adds."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def host_bytes(count: int) -> Tensor:
    """One block of host memory, which goes back to the system afterwards if it is large."""
    return allocate(count, torch.uint8, _HOST)


@dataclass(eq=False)
class Held:
    """A parameter or buffer. Without a binding, every rank has all of it, and rank 0's is the one that is saved."""

    names: list[str]
    tensor: Tensor
    _binding: Binding | None
    is_cut: bool = True  # false as an optimizer that keeps whole state sees it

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
        if not isinstance(self.tensor, nn.Parameter):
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

    @property
    def span(self) -> tuple[int, int]:
        """The range of the flattened tensor that this rank owns."""
        if self._binding is None or not self.is_cut:
            return 0, self.numel
        return self._binding.member.start, self._binding.member.stop

    @property
    def piece_shape(self) -> tuple[int, ...]:
        start, stop = self.span
        return shape_of_piece(self.shape, stop - start)

    @property
    def is_stepped_here(self) -> bool:
        """Whether this rank's optimizer keeps state for it. All ranks do for a parameter without elements."""
        start, stop = self.span
        return start < stop or not self.numel

    def is_written_by(self, rank: int) -> bool:
        """Given this rank's number. With `shard_size`, the first group writes."""
        if self._binding is None or not (self.is_cut and self.numel):
            return rank == 0
        return self._binding.member.owns_part and rank == self._binding.unit.rank

    def record(self) -> Weight:
        pieces = []
        if self._binding is not None:
            spans = pairwise(self._binding.member.cuts)
            pieces = [(rank, start, stop) for rank, (start, stop) in enumerate(spans) if start < stop]
        return Weight(
            names=self.names,
            shape=list(self.shape),
            dtype=name_of(self.dtype),
            stored_as=name_of(self.stored_as),
            kind=self.kind,
            pieces=pieces or [(0, 0, self.numel)],
        )

    def piece(self) -> Outgoing:
        """This rank's exact values, straight from where they rest."""
        if self._binding is None:
            return Outgoing.of(self.name, self.tensor)
        exact, tier = self._binding.unit.exact()
        return _resting(tier, self.name, self._binding.member.in_shard(exact))

    def whole(self) -> Tensor:
        """All its exact values. Any rank may ask, alone."""
        return self._binding.exact_copy() if self._binding else self.tensor


@dataclass
class HeldOptimizer:
    optimizer: Optimizer
    groups: list[list[Held]]
    _adoptions: list[Adopted]  # its own, or those of the optimizers that it wraps

    def __post_init__(self) -> None:
        self.layers = layers_of(self.optimizer)
        if self.keeps_whole:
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
                        layer.state[held.tensor] = _placed(state, group, self._device_of(held), blanks=False)
        for (shards, unit), own in cut.items():
            _put_unit(shards, unit, own)

    def _device_of(self, held: Held) -> torch.device:
        """Where the optimizer steps it."""
        return held._binding.unit.tiers.stepping if held._binding and held.is_cut else held.tensor.device


class Holdings:
    def __init__(self, model: nn.Module, optimizer: Optimizers = None) -> None:
        self.model = model
        self._sharded = sharded_of(model) if sharded_in(model) else None
        self._engine = self._sharded.engine if self._sharded else None
        self.others: dict[str, Any] = {}  # what `get_extra_state` and hooks put into the state dict
        self.keys: dict[str, str] = {}  # the model's own key for each name
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        found: dict[int, Held] = {}
        for key, value in model.state_dict(keep_vars=True).items():
            self.keys[name := clean_name(key)] = key
            if id(value) not in own:
                self.others[name] = value
            elif nn.parameter.is_lazy(value) or value.is_meta or value.is_quantized or value.layout != torch.strided:
                raise CheckpointError(f"{name} is not a dense tensor with values. Is the model on the meta device?")
            else:
                found.setdefault(id(value), Held([], value, BINDINGS.get(id(value)))).names.append(name)
        self.weights = list(found.values())
        given = list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
        self.optimizers = [self._hold(each, found) for each in given]
        devices = (held.tensor.device for held in self.weights)
        self.device = self._engine.device.where if self._engine else next(devices, _HOST)

    @property
    def is_sharded(self) -> bool:
        return self._engine is not None

    @property
    def reads_together(self) -> bool:
        """Whether the user has promised that no rank reads a weight alone."""
        return self._engine is not None and self._engine.policy.strict

    @property
    def steps(self) -> int:
        return self._engine.reductions.steps if self._engine else 0

    def put_steps(self, steps: int) -> None:
        if self._engine is not None:
            self._engine.reductions.steps = steps

    def meeting(self, call: str, *, writes: bool = False) -> AbstractContextManager[object]:
        if (engine := self._engine) is None:
            return plain()
        if in_backward():
            raise UnsupportedError(
                f"{call} cannot begin, since a backward pass is half done. In a signal handler or a hook, only set a "
                "flag, and let the loop save once optimizer.step() has returned."
            )
        return engine.writing(call, engine.units) if writes else engine.meeting(call, transfers=False)

    def absorb(self) -> None:
        """Inside a meeting: make the pieces show what the user has written to the parameters and the state."""
        if (sharded := self._sharded) is None:
            return
        if sharded.torn:
            raise CheckpointError(
                "The last optimizer.step() ended in an exception, with only some weights updated. Load a checkpoint."
            )
        sharded.engine.stepper.take_edits(sharded.engine.units)
        for each in sharded.optimizers:
            each.commit()

    def outgoing_state(self, key: str, tensor: Tensor) -> Outgoing:
        """A tensor of an optimizer's state, straight from where it rests."""
        if self._engine is None or type(tensor) is not Tensor:
            return Outgoing.of(key, tensor)
        tiers = (unit.tiers.optimizer for unit in self._engine.units)
        return _resting(next((tier for tier in tiers if tier.paged), Tier(tensor.device)), key, tensor)

    def put_weights(self, values: Mapping[Held, Unread]) -> None:
        """Inside a meeting that writes: read each weight's `span` into its place."""
        units: defaultdict[Unit, dict[Member, Unread]] = defaultdict(dict)
        stepped = {id(held.tensor) for each in self.optimizers for held in each.parameters}
        for held, piece in values.items():
            if (binding := held._binding) is None:
                _put_whole(held.tensor, piece)
                continue
            units[binding.unit][binding.member] = piece
            if id(held.tensor) in stepped and piece.dtype != binding.unit.kind.compute:
                binding.unit.ensure_master()  # it may have been frozen at first here, and trained in the checkpoint
        for unit, pieces in units.items():
            with unit.editing() as exact:
                for member, piece in pieces.items():
                    if member.owns_part:
                        piece.read_into(member.in_shard(exact))
        if self._sharded is not None:
            self._sharded.torn = False

    def put_others(self, others: Mapping[str, Any]) -> None:
        """Outside a meeting, since the user's code runs in it."""
        if others:
            self.model.load_state_dict({self.keys[name]: value for name, value in others.items()}, strict=False)

    def _hold(self, optimizer: Any, found: dict[int, Held]) -> HeldOptimizer:
        if not is_optimizer(optimizer):
            raise ConfigError(
                f"optimizer must be an Optimizer, a list of them or None, not {type(optimizer).__name__}."
            )
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(id(parameter) not in found for parameter in parameters):
            raise ConfigError(
                f"The {type(optimizer).__name__} holds a parameter that is not in the state_dict() of this "
                f"{type(self.model).__name__}. Pass the model that it trains."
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
    if not isinstance(table, StateView):
        return table.get(held.tensor) or {}
    if held._binding is not None and held.is_cut:
        return table.shards.states.get(held._binding.member, {})
    state: State = tree_map_only(Tensor, Tensor.clone, dict(table.get(held.tensor, {})))
    return state


def _put_unit(shards: OptimizerShards, unit: Unit, own: Mapping[Member, tuple[State, Any]]) -> None:
    """The large tensors are put as blanks that take no memory, and then read straight into their resting place."""
    shards.put(unit, {member: _placed(*given, unit.tiers.stepping, blanks=True) for member, given in own.items()})
    large = [(member, *item) for member, (state, _) in own.items() if member.owned for item in _large(state).items()]
    with unit.tiers.optimizer.using(*shards.tensors(unit), write=True):
        for member, key, value in large:
            value.read_into(shards.states[member][key].view(-1))


def _resting(tier: Tier, key: str, tensor: Tensor) -> Outgoing:
    @contextmanager
    def lend() -> Iterator[Tensor]:
        with tier.using(tensor, write=False):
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

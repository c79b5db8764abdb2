"""What this rank holds of a model and its optimizers, told alike for a sharded model and a plain one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroshard._checkpoint.manifest import Weight
from zeroshard._checkpoint.tensor_file import Outgoing, name_of
from zeroshard._engine import MEMBERS, Engine, Member, OptimizerState, adopt, engine_of, engines_in, plain
from zeroshard._errors import CheckpointError, ConfigError
from zeroshard._plan import scope_of
from zeroshard._storage import Place

Optimizers = Optimizer | Sequence[Optimizer] | None


@dataclass(eq=False)
class Held:
    """A parameter or buffer. Without a member, every rank has all of it, and rank 0's is the one that is saved."""

    names: list[str]
    tensor: Tensor
    member: Member | None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def span(self) -> tuple[int, int]:
        return (self.member.start, self.member.stop) if self.member else (0, self.tensor.numel())

    @property
    def piece_shape(self) -> tuple[int, ...]:
        return self.member.piece_shape if self.member else tuple(self.tensor.shape)

    def record(self) -> Weight:
        member, tensor = self.member, self.tensor
        dtype = stored = tensor.dtype
        pieces = []
        if member is not None:
            layout = member.unit.layout
            dtype, stored = member.unit.kind.exact, member.unit.exact()[0].dtype
            spans = (layout.owned(member.entry, rank) for rank in range(len(layout.cuts) - 1))
            pieces = [(rank, start, stop) for rank, (start, stop) in enumerate(spans) if start < stop]
        kind: Literal["trainable", "frozen", "buffer"] = "trainable" if tensor.requires_grad else "frozen"
        return Weight(
            names=self.names,
            shape=list(tensor.shape),
            dtype=name_of(dtype),
            stored_as=name_of(stored),
            kind=kind if isinstance(tensor, nn.Parameter) else "buffer",
            pieces=pieces or [(0, 0, tensor.numel())],
        )

    def is_written_by(self, rank: int) -> bool:
        """Given this rank's number. With `shard_size`, the first group writes."""
        if self.member is None or not self.member.numel:
            return rank == 0
        return self.member.owns_part and rank == self.member.unit.rank

    def piece(self) -> Outgoing:
        """This rank's exact values, straight from where they rest."""
        if self.member is None:
            return Outgoing.of(self.name, self.tensor)
        exact, place = self.member.unit.exact()
        return resting(place, self.name, self.member.in_shard(exact))


def resting(place: Place, key: str, tensor: Tensor) -> Outgoing:
    @contextmanager
    def lend() -> Iterator[Tensor]:
        with place.using(tensor, write=False):
            yield tensor

    return Outgoing(key, tensor.dtype, tuple(tensor.shape), lend)


@dataclass
class HeldOptimizer:
    optimizer: Optimizer
    sharded: OptimizerState | None
    groups: list[list[Held]]

    @property
    def kind(self) -> str:
        return type(self.optimizer).__name__

    def settings(self) -> dict[str, Any]:
        """Its `state_dict()` less the parameters' state, with their names in the groups. Nothing is gathered."""
        settings = dict(type(self.optimizer).state_dict(self.optimizer))
        settings["state"] = {key: value for key, value in self.optimizer.state.items() if not isinstance(key, Tensor)}
        settings["param_groups"] = [
            {**group, "params": [held.name for held in members]}
            for group, members in zip(settings["param_groups"], self.groups, strict=True)
        ]
        return settings


class Holdings:
    def __init__(self, model: nn.Module, optimizer: Optimizers = None) -> None:
        self.model = model
        self.engine: Engine | None = engine_of(model) if engines_in(model) else None
        self.others: dict[str, Any] = {}  # what `get_extra_state` and hooks put into the state dict
        self.keys: dict[str, str] = {}  # the model's own key for each name
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        found: dict[int, Held] = {}
        for key, value in model.state_dict(keep_vars=True).items():
            name = ".".join(part for part in key.split(".") if part != "_orig_mod")  # torch.compile's wrapper
            self.keys[name] = key
            if id(value) not in own:
                self.others[name] = value
            elif nn.parameter.is_lazy(value) or value.is_meta or value.is_quantized or value.layout != torch.strided:
                raise CheckpointError(f"{name} is not a dense tensor with values. Is the model on the meta device?")
            else:
                found.setdefault(id(value), Held([], value, MEMBERS.get(id(value)))).names.append(name)
        self.weights = list(found.values())
        given = list(optimizer) if isinstance(optimizer, list | tuple) else [] if optimizer is None else [optimizer]
        self.optimizers = [self._hold(each, found) for each in given]
        devices = (held.tensor.device for held in self.weights)
        self.device = self.engine.device if self.engine else next(devices, torch.device("cpu"))

    def meeting(self, call: str, *, writes: bool = False) -> AbstractContextManager[object]:
        if self.engine is None:
            return plain()
        return self.engine.writing(call, self.engine.units) if writes else self.engine.meeting(call, transfers=False)

    def absorb(self) -> None:
        for unit in self.engine.units if self.engine else ():
            unit.absorb()

    def _hold(self, optimizer: Any, found: dict[int, Held]) -> HeldOptimizer:
        if not isinstance(optimizer, Optimizer):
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
        if self.engine is None or not any(id(parameter) in MEMBERS for parameter in parameters):
            return HeldOptimizer(optimizer, None, groups)
        # A trainer's wrapper round an optimizer shares its groups.
        states = (
            s for s in self.engine.optimizers if s.optimizer and s.optimizer.param_groups is optimizer.param_groups
        )
        if (state := next(states, None)) is None:  # made after shard(), and yet to take a step
            adopt(self.engine, optimizer, scope_of(type(optimizer), self.engine.declared_scope))
            state = self.engine.optimizers[-1]
        return HeldOptimizer(state.optimizer, state, groups)

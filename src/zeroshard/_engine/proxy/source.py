"""What a stand-in stands for, and reading it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from zeroshard._engine.device import Tier, carve, plain
from zeroshard._engine.state import GRADIENT, PARAMETER, Field, Member, Unit
from zeroshard._errors import UnsupportedError


class Store(Protocol):
    """Where the values are. `runtime.Store` describes each method."""

    units: list[Unit]
    names: list[int]  # of all its ranks, as the user's process groups know them
    shard_group: tuple[int, ...]

    def make_readable(self, member: Member, field: Field, *, finalize: bool = True) -> None: ...
    def refuse_inside_backward(self, member: Member) -> None: ...
    def read(self, member: Member, field: Field) -> Tensor: ...
    def norms(self, members: list[Member], field: Field, order: float) -> Tensor | None: ...
    def writing(
        self, call: str, units: Sequence[Unit], note: Any = None, *, brief: bool = False
    ) -> AbstractContextManager[Any]: ...
    def parts(self, members: list[Member], field: Field) -> tuple[list[Tensor], Tier]: ...
    def editing(self, parts: list[Tensor], field: Field, tier: Tier) -> AbstractContextManager[list[Tensor]]: ...
    def broadcast(self, buffer: Tensor, what: str, unit: Unit | None = None) -> bool: ...
    def first_with(self, unit: Unit) -> int: ...
    def await_updates(self) -> None: ...


@dataclass(frozen=True)
class Source:
    store: Store
    member: Member
    field: Field
    dtype: torch.dtype
    device: torch.device
    lease: Callable[[], object]  # what keeps the model's shards for as long as anything holds it
    is_current: Callable[[Tensor], bool] | None = None  # whether a stand-in made for this still means it
    assigned: Callable[[Tensor], None] | None = None  # is told of `p.data = values`, before it happens
    # The rest is for views and aliases.
    views: tuple[Callable[[Tensor], Tensor], ...] = ()  # to be applied to the whole tensor, in turn
    origin: Tensor | None = None
    held: object = None  # the lease
    counted: bool = True  # whether autograd sees a write to it, as it does not through `.data`

    @property
    def unit(self) -> Unit:
        return self.store.units[self.member.unit]

    @property
    def label(self) -> str:
        if self.field in (PARAMETER, GRADIENT):
            return self.member.name + ".grad" * (self.field == GRADIENT)
        return f"The optimizer's {self.field[2]} of {self.member.name}"

    def view(self, whole: Tensor) -> Tensor:
        if self.views and whole.storage_offset():  # `as_strided` counts from the start of the storage
            with plain():
                whole = carve(whole, 0, whole.shape)
        for view in self.views:
            whole = view(whole)
        return whole

    def base(self) -> Tensor:
        """The whole tensor. It may share memory with the engine, so it is only for reading."""
        values = self.store.read(self.member, self.field)
        return values if values.dtype == self.dtype else values.to(self.dtype)


class Hollow(Tensor):
    """The base of `StandIn`, by which its operators know one."""

    _zeroshard_source: Source

    def refuse(self, action: str, remedy: str, error: type[UnsupportedError] = UnsupportedError) -> NoReturn:
        raise error(f"{self._zeroshard_source.label} is sharded, so it cannot {action}. {remedy}.")


def current(stand_in: Hollow, *, finalize: bool = True) -> Source:
    """Its source, once that is certain to stand for something."""
    source = stand_in._zeroshard_source
    valid = source.is_current is None or source.is_current(stand_in if source.origin is None else source.origin)
    source.store.make_readable(source.member, source.field, finalize=finalize and valid)
    if not valid:
        stand_in.refuse("be used after it was set to None or replaced", "Keep a clone() of it instead")
    return source


def read(stand_in: Hollow) -> Tensor:
    """The values, as an ordinary tensor that must not be written to."""
    source = current(stand_in)
    return source.view(source.base())

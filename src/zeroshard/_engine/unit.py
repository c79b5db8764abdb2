"""One unit's weights on one rank, and its members."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from zeroshard._engine.edits import keep_edits
from zeroshard._engine.gradient import Gradient
from zeroshard._engine.standin import StandIn
from zeroshard._errors import UnsupportedError
from zeroshard._plan import Entry, Layout, shape_of_piece
from zeroshard._storage import Place, carve
from zeroshard._torch_private import swap_contents

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine


class Member:
    """A parameter of a unit, and the part of it that this rank owns."""

    def __init__(self, unit: "Unit", index: int, entry: Entry, parameter: nn.Parameter) -> None:
        self.unit = unit
        self.index = index
        self.entry = entry
        self.parameter = parameter
        self.name, self.shape, self.numel, self.offset = entry.name, entry.shape, entry.numel, entry.offset
        self.strides = torch.empty(entry.shape, device="meta").stride()
        self.start, self.stop = unit.layout.owned(entry, unit.rank)  # in the flattened parameter
        self.accumulator: Any = None  # autograd's node for it; the parameter itself refers to that only weakly
        self.twin: Tensor | None = None  # while it is lent
        self._in_shard = max(entry.offset - unit.start, 0)

    @property
    def owns_part(self) -> bool:
        return self.stop > self.start

    @property
    def piece_shape(self) -> tuple[int, ...]:
        """The shape in which the optimizer sees this rank's part."""
        return shape_of_piece(self.shape, self.stop - self.start)

    def in_shard(self, shard: Tensor) -> Tensor:
        """This rank's part, flat, as a view of a tensor that is laid out like the unit's shard."""
        return shard[self._in_shard : self._in_shard + self.stop - self.start]

    def in_whole(self, whole: Tensor) -> Tensor:
        """All of it, in its shape, over the memory of a tensor that is laid out like the unit's flat buffer."""
        return carve(whole, self.offset, self.shape)

    def part_of(self, full: Tensor) -> Tensor:
        """This rank's part, flat, of a tensor with the parameter's shape."""
        return full.reshape(-1)[self.start : self.stop]

    def become(self, contents: Tensor) -> Tensor:
        """Make the parameter object be `contents`, keeping its gradient and hooks. Returns what it was."""
        parameter = self.parameter
        gradient, trainable = parameter.grad, parameter.requires_grad
        parameter.grad = None
        swap_contents(parameter, contents)
        StandIn.trade_sources(parameter, contents)
        parameter.requires_grad_(trainable)
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.grad_dtype = None  # under master weights `.grad` is wider than the parameter
            parameter.grad = None if gradient is None or gradient.is_meta else gradient.to(parameter.device)
        return contents


class Unit:
    """`shard` is always there. Which of the other three tensors is depends on the stage and the settings."""

    def __init__(self, engine: "Engine", index: int, layout: Layout, parameters: dict[str, nn.Parameter]) -> None:
        self.engine = engine
        self.index = index
        self.layout = layout
        self.name, self.kind, self.size = layout.name, layout.kind, layout.size
        self.rank = engine.transport.rank
        self.start, self.stop = layout.cuts[self.rank : self.rank + 2]
        self.members = [Member(self, i, entry, parameters[entry.name]) for i, entry in enumerate(layout.entries)]
        self.neighbours: set[Unit] = {self}  # the units that some site needs together with this one
        self.steps = 0

        self.whole: Tensor | None = None  # the memory of the parameters, when they are ordinary tensors
        self.common: Tensor | None = None  # at stage 3, the flat buffer if all ranks address it; nothing is gathered
        self.master: Tensor | None = None
        dtype, place = self.kind.compute, engine.parameter_place
        if engine.config.stage < 3:
            self.whole = engine.transport.allocate(self.size, dtype)
        elif not place.offloaded:
            self.common = engine.transport.share(self.size, dtype)
        flat = self.whole if self.whole is not None else self.common
        owned = self.stop - self.start
        self.shard = place.allocate(owned, dtype) if flat is None else carve(flat, self.start, (owned,))
        self.gradient = Gradient(self)

    def fill(self, values: Tensor) -> None:
        """Take the first values, a whole flat buffer in the exact dtype."""
        own = values[self.start : self.stop]
        with self.engine.parameter_place.using(self.shard, write=True):
            self.shard.copy_(own)
        if self.kind.has_master:
            self._make_master(own)
        if self.whole is not None:
            self.whole.copy_(values)

    def exact(self) -> tuple[Tensor, Place]:
        """This rank's range of the exact values, and where it rests. Only inside a meeting, after `absorb`."""
        if self.master is not None:
            return self.master, self.engine.optimizer_place
        return self.shard, self.engine.parameter_place

    def ensure_master(self) -> None:
        """For a unit that was frozen at first."""
        if self.master is None and self.kind.exact != self.kind.compute:
            self._make_master(self.shard)

    def absorb(self) -> None:
        """Take in what the user wrote to ordinary parameters. `p.data` moves no version counter, so we must look."""
        if self.whole is None:
            return
        base, itemsize = self.whole.data_ptr(), self.whole.itemsize
        for member in self.members:
            if member.parameter.data_ptr() != base + member.offset * itemsize and member.numel:
                self._reattach(member, self.whole)
        own = self.whole[self.start : self.stop]
        if own.data_ptr() != self.shard.data_ptr():
            with self.engine.parameter_place.using(self.shard, write=True):
                self.shard.copy_(own)
        if self.master is not None:
            with self.engine.optimizer_place.using(self.master, write=True):
                keep_edits(self.master, own)

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        """The exact range, to be written inside a meeting. Ordinary parameters follow by `Engine.publish`."""
        exact, place = self.exact()
        with place.using(exact, write=True):
            yield exact
            if self.master is not None:
                with self.engine.parameter_place.using(self.shard, write=True):
                    self.shard.copy_(self.master, non_blocking=True)

    def release(self) -> None:
        self.whole = self.common = self.master = None
        self.shard = torch.empty(0, device="cpu")
        self.gradient = Gradient(self)
        for member in self.members:
            member.accumulator = None
            if isinstance(member.parameter.grad, StandIn):  # a cycle that the garbage collector cannot see
                member.parameter.grad = None

    def _make_master(self, values: Tensor) -> None:
        place = self.engine.optimizer_place
        self.master = place.allocate(values.numel(), self.kind.exact)
        with place.using(self.master, write=True):
            self.master.copy_(values)

    def _reattach(self, member: Member, whole: Tensor) -> None:
        """After `p.data = other`."""
        view, parameter = member.in_whole(whole), member.parameter
        if (parameter.shape, parameter.dtype, parameter.device) != (view.shape, view.dtype, view.device):
            raise UnsupportedError(
                f"{member.name} was given another shape, dtype or device after shard(). Change it before shard()."
            )
        parameter.data = view.copy_(parameter)

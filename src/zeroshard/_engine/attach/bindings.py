"""The user's parameter objects, each bound to its member. The object stays, and what it is changes with the need."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._engine.attach.copies import ASSIGNED, Copies
from zeroshard._engine.device import HOST, fingerprint, plain
from zeroshard._engine.proxy import Source, Split, SplitStandIn, StandIn, class_beside, turn_into
from zeroshard._engine.runtime import Backward, Store
from zeroshard._engine.state import GRADIENT, PARAMETER, Field, Member, Phase, Residence, Unit, keep_edits
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import (
    local_of,
    move_to_own_memory,
    set_version,
    swap_values,
    version_counter_of,
    version_of,
)

_WATCHED_ALIASES = 8  # the latest results of `p.data` whose writes are counted
_MOST_ROUNDED_WRITES = 10  # more than it takes to initialise a weight, and few for a moving average


class Lease:
    """Held by what the user can reach: modules, and views of stand-ins. When all ranks' have died, the engine goes."""


class Binding:
    place: Split | None = None  # of a DTensor
    piece_class: type[Tensor] | None = None  # while it is an optimizer's piece, if it cannot keep its own
    packed = False  # whether it is a quantised parameter, or a part of one

    def __init__(self, parameter: nn.Parameter, member: Member, store: Store, copies: Copies) -> None:
        self.parameter, self.member, self.store, self.unit = parameter, member, store, store.units[member.unit]
        self.users_class = type(parameter)
        self.resting_class: type[Tensor] = type(parameter)
        if local_of(parameter) is parameter:
            self.resting_class = class_beside(StandIn, type(parameter))
        self.shape = member.shape  # of the whole
        self.local: Tensor = parameter  # what has the member's values: it, or a DTensor's local tensor
        self.leaf: Tensor = parameter  # what autograd knows as the parameter; inside `forward` another object holds it
        self.accumulator: Any = None  # autograd's node for it; the parameter itself refers to that only weakly
        self.shown: StandIn | SplitStandIn | None = None  # what we last put in `.grad`
        self.version = 0  # of an ordinary parameter, when it was last known to be equal on all ranks
        self.memory: torch.UntypedStorage | None = None  # and its part of the unit's buffer
        self.copies = copies
        self.apart = False  # whether at stage 3 its gradient takes a node of its own, and not one for its whole unit
        self.replaced: list[Tensor] | None = None  # until backward: fingerprints of what `p.data = x` replaced
        self.loses_updates = False  # whether it is an ordinary, rounded parameter of a model that nothing trains
        self._aliases: deque[Tensor] = deque()  # the version counters of what `.data` gave
        self._unseen_writes = 0  # through older aliases, and by assignment
        self._earlier: tuple[int | None, int] = None, 0  # a frozen weight's fingerprint and version before `p.data = x`
        self._gradient = self.source(GRADIENT, self.unit.kind.exact, self._is_shown)

    def source(self, field: Field, dtype: torch.dtype, is_current: Any = None) -> Source:
        store = self.store
        return Source(store, self.member, field, dtype, store.device.where, store.lifetime.lease, is_current)

    def as_its_unit_rests(self) -> Tensor:
        """New contents for it: a part of the unit's buffer if that is whole, and else a stand-in."""
        if self.unit.residence is Residence.WHOLE:
            return nn.Parameter(self.member.carved_from(self.unit.whole), requires_grad=False)
        return StandIn.make(replace(self.source(PARAMETER, self.unit.kind.compute), assigned=self.assigned))

    def become(self, contents: Tensor) -> Tensor:
        """Make the parameter object be `contents`, keeping its gradient and hooks. Returns what it was."""
        parameter, hollow = self.parameter, isinstance(local_of(contents), StandIn)
        gradient, trainable = parameter.grad, parameter.requires_grad
        parameter.grad = None
        self._turn_into(contents)
        parameter.__class__ = self.resting_class if hollow else self.users_class  # type: ignore[assignment]
        parameter.requires_grad_(trainable)
        if parameter.is_floating_point() or parameter.is_complex():
            parameter.grad_dtype = None  # under master weights `.grad` is wider than the parameter
            parameter.grad = None if gradient is None or gradient.is_meta else gradient.to(parameter.device)
        self.memory = None if hollow else self.local.untyped_storage()
        self.mark_unedited()
        return contents

    def _turn_into(self, contents: Tensor) -> None:
        turn_into(self.parameter, contents)

    def _is_shown(self, stand_in: Tensor) -> bool:
        return stand_in is self.shown

    def show(self) -> None:
        """A new stand-in each time: one that the user has kept must not come to mean a later gradient."""
        self.leaf.grad = self.shown = StandIn.make(self._gradient)

    @property
    def moved(self) -> bool:
        """Whether an ordinary parameter has been given other memory, by `p.data = other`, or lies otherwise in it."""
        found, member = self.local, self.member
        if self.memory is None or not member.numel:
            return False
        return found.data_ptr() != self.memory.data_ptr() or found.shape != member.shape or not found.is_contiguous()

    @property
    def edits(self) -> int:
        """The writes to an ordinary parameter since it was last known to be equal on all ranks."""
        if self.memory is None:
            return 0
        edits = abs(version_of(self.parameter) - self.version) + self._unseen_writes
        return edits + sum(map(version_of, self._aliases)) if self._aliases else edits

    def mark_unedited(self) -> None:
        self.version = version_of(self.parameter)
        self._unseen_writes = -sum(map(version_of, self._aliases)) if self._aliases else 0

    def count_writes_to(self, data: Tensor) -> None:
        with plain():
            self._aliases.append(version_counter_of(data))
        if len(self._aliases) > _WATCHED_ALIASES:
            self._unseen_writes += version_of(self._aliases.popleft())

    def assigned(self, values: Tensor) -> None:
        """For `p.data = values`. An ordinary parameter lies over them until `reattach`."""
        if self.replaced is not None and self.memory is None:
            self.replaced.append(self.fingerprint())
        elif self.memory is None and not self.parameter.requires_grad:
            self._outdate_graphs(values)
        self._unseen_writes += 1
        self.copies.forget(self.member.name, ASSIGNED)
        if self.memory is None and type(values) in (Tensor, nn.Parameter):
            self.copies.watch(self.member.name, ASSIGNED, values)

    def _outdate_graphs(self, values: Tensor) -> None:
        """No node of ours guards a frozen weight. So autograd is told of new values, until the old are put back."""
        with plain():
            new = int(fingerprint(values.detach().to(self.unit.kind.compute, copy=True)))
        old, version = int(self.fingerprint()), version_of(self.member.counter)
        if new != old:
            earlier, self._earlier = self._earlier, (old, version)
            set_version(self.member.counter, earlier[1] if earlier[0] == new else max(version, earlier[1]) + 1)

    def fingerprint(self) -> Tensor:
        with plain():
            return fingerprint(self.store.read(self.member, PARAMETER))

    def digest(self) -> int:
        """Inside a meeting: a number that is equal on all ranks if their ordinary parameters are."""
        return int(fingerprint(self.local)) if self.member.numel else 0

    def refuse_rounded_updates(self) -> None:
        if self.loses_updates and not self.parameter.requires_grad and self.edits > _MOST_ROUNDED_WRITES:
            raise UnsupportedError(
                f"{self.member.name} is written to again and again, as a moving average is, but precision has made it "
                f"{self.unit.kind.compute}, which loses small updates. Shard this model without precision or at stage "
                "3, or give it new weights with load_state_dict()."
            )

    def check_outline(self, new_shape: torch.Size | None = None) -> None:
        found, kind = self.local, self.unit.kind
        shape = found.shape if new_shape is None else new_shape
        if (shape, found.dtype, found.device) != (self.member.shape, kind.compute, self.store.device.where):
            raise UnsupportedError(
                f"{self.member.name} was given another shape, dtype or device after shard(). Change it before shard()."
            )

    def exact_copy(self, device: torch.device = HOST) -> Tensor:
        """The whole parameter, at full precision, as a new tensor. Any rank may ask, alone."""
        return self.exact_local(device)

    def exact_local(self, device: torch.device) -> Tensor:
        unit, ordinary = self.unit, self.unit.residence is Residence.WHOLE
        self.store.make_readable(self.member, PARAMETER)
        self.refuse_rounded_updates()
        with plain():
            if unit.exact()[0].dtype != unit.kind.compute:
                exact = self.store.read(self.member, ("exact",)).to(device, copy=True)
                return keep_edits(exact, self.local.detach()) if ordinary else exact
            seen = self.local.detach() if ordinary else self.store.read(self.member, PARAMETER)
            return seen.to(device, unit.kind.exact, copy=True, memory_format=torch.contiguous_format)


BINDINGS: dict[int, Binding] = {}  # by the id of the parameter, which the binding keeps alive


class Bindings:
    """Those of one model. It is the engine's `Surface`.

    `p.grad = None` cannot be hooked. So `.grad` holds a stand-in while there is anything to clear, and we look.
    """

    backward: Backward  # which takes their gradients

    def __init__(self) -> None:
        self.of: dict[Unit, list[Binding]] = {}

    def __iter__(self) -> Iterator[Binding]:
        return (binding for bindings in self.of.values() for binding in bindings)

    def notice(self, unit: Unit) -> None:
        gradient = unit.gradient
        with gradient.lock:
            changed = {}
            for binding in self.of[unit]:
                if (value := binding.leaf.grad) is not (ours := binding.shown):
                    if value is not None and ours is not None and ours.is_same(value):
                        binding.leaf.grad = ours
                    else:
                        changed[binding.member.index], binding.shown = value, None
            if changed:
                gradient.clear(indices := set(changed))
                gradient.present -= indices
                gradient.used -= indices
            for index, value in changed.items():
                if value is not None:
                    binding, gradient.phase = self.of[unit][index], Phase.ACCUMULATING
                    gradient.assigned[index] = value if binding.place is None else binding.place.cut(value)
                    binding.show()

    def show(self, unit: Unit) -> None:
        gradient = unit.gradient
        final = gradient.phase is Phase.FINAL
        for index, binding in enumerate(self.of[unit]):
            if binding.shown is None:
                if index in gradient.present if final else binding.leaf.requires_grad:
                    binding.show()
            elif final and index not in gradient.present:
                binding.leaf.grad = binding.shown = None

    def reattach(self, unit: Unit) -> None:
        for binding in self.of[unit]:
            if binding.moved and binding.memory is not None:
                binding.check_outline()
                if not move_to_own_memory(binding.memory):  # after `old = p.data; p.data = new`, `old` keeps its values
                    raise UnsupportedError(
                        f"{binding.member.name} was given new `.data` while a view of the old is kept, which this "
                        "release of PyTorch cannot part from it. Keep a clone() instead, or upgrade PyTorch."
                    )
                given = binding.local.data
                binding.local.data = binding.member.carved_from(unit.whole).copy_(given)
                binding.memory = binding.local.untyped_storage()
                binding.copies.watch(binding.member.name, ASSIGNED, given)

    def release(self) -> None:
        for binding in self:
            BINDINGS.pop(id(binding.parameter), None)
            binding.accumulator = binding.shown = binding.memory = None
            if isinstance(binding.parameter.grad, StandIn | SplitStandIn):
                binding.parameter.grad = None  # a cycle that the garbage collector cannot see


@contextmanager
def being(tensors: Mapping[Binding, Tensor]) -> Iterator[None]:
    """Inside a meeting: a context in which each parameter object is another, ordinary tensor."""
    swapped = []
    try:
        for binding, tensor in tensors.items():
            parameter = binding.parameter
            swapped.append((parameter, tensor, type(parameter)))
            swap_values(parameter, tensor)
            parameter.__class__ = binding.piece_class or binding.users_class  # type: ignore[assignment]
        yield
    finally:
        for parameter, tensor, cls in swapped:
            swap_values(parameter, tensor)
            parameter.__class__ = cls

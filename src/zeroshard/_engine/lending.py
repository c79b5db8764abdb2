"""Stage 3 inside a site's `forward`: its modules hold twins, and autograd keeps none of their memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from zeroshard._engine.cache import GATHERED
from zeroshard._engine.exchange import describe
from zeroshard._engine.registry import MEMBERS
from zeroshard._engine.unit import Member, Unit
from zeroshard._errors import UnsupportedError
from zeroshard._plan import Slot
from zeroshard._torch_private import (
    never_compiled,
    no_torch_function,
    outside_transforms,
    own_parameters,
    run_when_ready,
    saved_tensors_are_hooked,
    version_of,
)

_OWN_LINK_ELEMENTS = 1 << 17
_WRITE_IN_FORWARD = (
    "was written to inside forward(), where stage 3 has only a passing copy of it. "
    "Write to it between steps, make it a buffer, or use stage 2."
)


class Twin(Tensor):
    """An ordinary tensor, except that a write through `.data` is seen, like any other, and so can be refused."""

    __torch_function__ = no_torch_function
    _is_param = True

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> NoReturn:
        unit = GATHERED.get(self.untyped_storage(), lambda: None)()
        raise UnsupportedError(f"{f'One of {describe(unit)}' if unit else 'A parameter'} {_WRITE_IN_FORWARD}")

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        self._mark_watched()
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        self._mark_watched()
        super().retain_grad()

    def _mark_watched(self) -> None:
        """On its node, since the twin itself is gone by backward."""
        if isinstance(self.grad_fn, torch.autograd.function.BackwardCFunction):
            vars(self.grad_fn)["watched"] = True


def twin_is_watched(node: torch.autograd.graph.Node) -> bool:
    """Whether `node` is that of a twin whose gradient the user has asked to see."""
    return hasattr(node, "watched")


def others_hook_saved_tensors() -> bool:
    return saved_tensors_are_hooked(own_pack=_pack)


class Lender:
    """Fills one site's slots."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = [(own_parameters(slot.module), slot.attribute, MEMBERS[id(slot.parameter)]) for slot in slots]
        units = {member.unit for _, _, member in self._slots}
        for unit in units:
            unit.neighbours |= units

    @contextmanager
    def lent(self) -> Iterator[None]:
        # A slot may hold something else already: a twin, if the site calls itself, or `functional_call`'s tensor.
        slots = [
            (table, name, member)
            for table, name, member in self._slots
            if table.get(name) is member.parameter and member.unit.whole is None
        ]
        members = list(dict.fromkeys(member for _, _, member in slots))
        with outside_transforms():
            flats = {unit: unit.engine.cache.parameters(unit) for unit in dict.fromkeys(m.unit for m in members)}
            twins = self._twins(members, flats)
        versions = [version_of(flat) for flat in flats.values()]
        for table, name, member in slots:
            table[name] = member.twin = twins[member]
        try:
            with _weights_not_saved(members[0].unit) if _should_let_go(flats) else nullcontext():
                yield
        finally:
            for table, name, member in slots:
                member.twin = None
                if table.get(name) is twins[member]:
                    table[name] = member.parameter
        for (unit, flat), version in zip(flats.items(), versions, strict=True):
            if version_of(flat) != version:
                unit.engine.cache.invalidate()
                raise UnsupportedError(f"One of {describe(unit)} {_WRITE_IN_FORWARD}")

    def _twins(self, members: list[Member], flats: dict[Unit, Tensor]) -> dict[Member, Tensor]:
        def cut(member: Member) -> Tensor:
            return flats[member.unit].as_strided(member.shape, member.strides, member.offset).detach()

        trainable = [member for member in members if member.parameter.requires_grad]
        twins: dict[Member, Tensor] = {}
        # A link holds gradients until it has all of its own. So each large one has a link to itself, and is freed
        # before the next is computed.
        large = [[member] for member in trainable if member.numel >= _OWN_LINK_ELEMENTS]
        small = [member for member in trainable if member.numel < _OWN_LINK_ELEMENTS]
        for group in () if torch.is_inference_mode_enabled() else filter(None, [*large, small]):
            with torch.enable_grad():  # under no_grad too, since `forward` may turn autograd on again
                linked = _Link.apply(map(cut, group), *(m.parameter for m in group))  # type: ignore[no-untyped-call]
            run_when_ready(linked[0].grad_fn)
            twins.update(zip(group, linked, strict=True))
        for member in members:
            twins[member] = twin = twins[member] if member in twins else cut(member)
            twin.__class__ = Twin
        return twins


class _Link(torch.autograd.Function):
    """Makes twins the parameters' own values in autograd's eyes, so that their gradients flow on to them."""

    @staticmethod
    def forward(context: Any, twins: Iterator[Tensor], *parameters: Tensor) -> Any:
        context.set_materialize_grads(False)  # an unused parameter must keep `grad is None`
        return tuple(twins)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        return None, *gradients


@dataclass(slots=True)
class _SavedWeight:
    """What autograd keeps in place of a view of a gathered unit: enough to cut the same view from a new gather."""

    unit: Unit
    steps: int
    outline: tuple[Any, ...]


def _should_let_go(flats: dict[Unit, Tensor]) -> bool:
    """Under checkpointing nothing is saved until backward, and then not for long, so its hooks are left in force."""
    wanted = any(unit.common is None and unit.engine.config.reshard_after_forward for unit in flats)
    return wanted and torch.is_grad_enabled() and not saved_tensors_are_hooked()


@contextmanager
def _weights_not_saved(unit: Unit) -> Iterator[None]:
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    except RuntimeError as error:
        if "support saved tensor hooks" not in str(error):
            raise
        raise UnsupportedError(
            f"torch.func cannot differentiate inside the forward() that gathers {describe(unit)}, since stage 3 lets "
            "go of them before backward. Set reshard_after_forward=False, or use torch.autograd.grad."
        ) from error


@never_compiled
def _pack(tensor: Tensor) -> Any:
    if type(tensor) in (Twin, Tensor) and tensor.layout == torch.strided and not tensor.is_conj():
        owner = GATHERED.get(tensor.untyped_storage())
        if owner is not None and (unit := owner()) is not None and tensor.dtype == unit.kind.compute:
            return _SavedWeight(unit, unit.steps, (tensor.shape, tensor.stride(), tensor.storage_offset()))
    return tensor.detach(), version_of(tensor)


@never_compiled
def _unpack(saved: Any) -> Tensor:
    """Hooks turn off autograd's check for tensors that were overwritten since forward, so it is made here."""
    if not isinstance(saved, _SavedWeight):
        tensor, version = saved
        if version_of(tensor) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of shape {list(tensor.shape)} is at version {version_of(tensor)}; expected {version}"
            )
        return tensor  # type: ignore[no-any-return]
    if saved.unit.steps != saved.steps:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"the optimizer stepped {describe(saved.unit)} between forward and backward"
        )
    return saved.unit.engine.cache.parameters(saved.unit).as_strided(*saved.outline)

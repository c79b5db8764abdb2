"""What a parameter from the meta device is while it is being initialised, at any stage: whole, and exact.

Each operator runs on an ordinary copy of the whole tensor, in the master weights' dtype, and each rank keeps its part
of the first rank's result. So the weights are those of one unsharded process, however they are cut.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from zeroshard._engine.attach.bindings import Binding
from zeroshard._engine.device import fingerprint, plain
from zeroshard._engine.proxy import Source, StandIn
from zeroshard._engine.proxy.standin import ALIASES
from zeroshard._engine.state import PARAMETER, Residence
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import DispatchingDTensor, local_of, tree_map_only, written_arguments

aten = torch.ops.aten

_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.randint_like, aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
_CARRYING = {aten.clone, aten._to_copy, aten.isnan}  # their results still show what has no value
_NAN_BYTE, _UNSET_BYTE = 0xFF, 0xA5
_NAMES_SHOWN = 20


def unset(tensor: Tensor) -> None:
    """Fill a contiguous tensor with what `is_unset` looks for: NaN, if its dtype has that."""
    _bytes(tensor).fill_(_NAN_BYTE if _has_nan(tensor) else _UNSET_BYTE)


def is_unset(tensor: Tensor, *, any_nan: bool = True) -> bool:
    """NaN lasts through `mul_` and its like, and shows in any row that was left out. Only a buffer may mean it."""
    if not _has_nan(tensor):
        return bool(tensor.numel() and _bytes(tensor).eq(_UNSET_BYTE).all())
    return bool((tensor.isnan() if any_nan else _bytes(tensor).view(-1, tensor.itemsize).eq(_NAN_BYTE).all(1)).any())


def refuse_unset(names: list[str]) -> NoReturn:
    more = len(names) - _NAMES_SHOWN
    raise UnsupportedError(
        f"Built on the meta device and never initialised, or only in part: {', '.join(names[:_NAMES_SHOWN])}"
        f"{f' and {more} more' * (more > 0)}. After shard(), call the model's init_weights() on all ranks, or load a "
        "checkpoint. It must set every parameter and buffer."
    )


def exact_values(binding: Binding) -> Tensor:
    """Only for reading. Of a DTensor, this rank's box. Any rank may ask, alone."""
    store, unit, member = binding.store, binding.unit, binding.member
    store.make_readable(member, PARAMETER)
    with plain():
        if not member.numel:
            found = member.counter
        elif unit.residence is not Residence.SHARDED and unit.exact()[0].dtype == unit.whole.dtype:
            found = member.in_whole(unit.whole)
        else:
            found = store.unsharder.read(("member", "exact", unit.index, member.index), member.name)
        return found.view(member.shape).to(unit.kind.exact)


@dataclass(frozen=True, eq=False)
class _Target:
    """A whole parameter, or this rank's box of a DTensor."""

    binding: Binding
    partners: list[dist.ProcessGroup]  # the dimensions outside the data-parallel ranks
    is_box: bool

    def read(self) -> Tensor:
        values, place = exact_values(self.binding), self.binding.place
        return values if place is None or self.is_box else place.whole(values, self.binding.member.name)

    def write(self, values: Tensor) -> None:
        store, unit, member, place = self.binding.store, self.binding.unit, self.binding.member, self.binding.place
        call, flat = f"the initialisation of {member.name}", values.view(-1)
        with plain():
            for partners in place.outside if place is not None and not self.is_box else ():
                partners.meet(call)
            for group in () if self.is_box or not flat.numel() else self.partners:
                dist.broadcast(flat.view(torch.uint8), group=group, group_src=0)
            digest = int(fingerprint(flat)) if flat.numel() else 0
        with store.writing(call, [unit], digest) as meeting:
            if any(other != digest for other in meeting.notes):
                store.broadcast(flat, member.name, unit if self.is_box else None)
            with unit.editing() as exact:
                member.in_shard(exact).copy_(member.part_of(values if place is None else place.cut(values)))


@dataclass(frozen=True, kw_only=True)
class _BlankSource(Source):
    target: _Target

    def base(self) -> Tensor:
        return self.target.read()


class Blank(StandIn):
    _zeroshard_source: _BlankSource

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})

    @staticmethod
    def make(source: Source, like: Tensor | None = None) -> StandIn:
        blank = StandIn.make(source, like)
        blank.__class__ = Blank
        return blank


class SplitBlank(DispatchingDTensor):
    """Round a `Blank`. Operators take it for the whole tensor, and give plain results."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in ALIASES:
            return _target_of(args[0]).binding.place.around(op(local_of(args[0])), SplitBlank)
        originals: dict[int, Tensor] = {}

        def whole(split: SplitBlank) -> Tensor:
            target = _target_of(split)
            originals[id(blank := _blank(replace(target, is_box=False)))] = split
            return blank

        args, kwargs = tree_map_only(SplitBlank, whole, (args, kwargs or {}))
        return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), _dispatch(op, args, kwargs))


def blank_for(binding: Binding, partners: list[dist.ProcessGroup]) -> Tensor:
    """New contents for the parameter."""
    blank = _blank(_Target(binding, partners, is_box=binding.place is not None))
    return blank if binding.place is None else binding.place.around(blank, SplitBlank)


def _blank(target: _Target) -> Tensor:
    binding = target.binding
    source, outline = binding.source(PARAMETER, binding.unit.kind.exact), copy.copy(binding.member)
    outline.shape = binding.member.shape if target.is_box else binding.shape
    changed = replace(source, member=outline, assigned=binding.assigned)
    return Blank.make(_BlankSource(**vars(changed), target=target))


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _target_of(split: Any) -> Any:
    return local_of(split)._zeroshard_source.target  # type: ignore[attr-defined]


def _dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first, written = args[0] if args else None, list(written_arguments(op, args, kwargs))
    if op.namespace == "c10d":
        tree_map_only(Blank, _refuse_if_split, args)
    if op.is_view or op in ALIASES or torch.Tag.inplace_view in op.tags or op.namespace == "c10d":
        return StandIn.__torch_dispatch__(op, (), args, kwargs)
    if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if op.overloadpacket in _SHAPE_ONLY and isinstance(first, Blank):
        return op(torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape), *args[1:], **kwargs)
    return _run(op, args, kwargs, written)


def _refuse_if_split(blank: Blank) -> None:
    if (target := blank._zeroshard_source.target).binding.place is not None and not target.is_box:
        blank.refuse("take part in a collective", "Use its to_local()")


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]) -> Any:
    copies: dict[Binding, tuple[_Target, Tensor]] = {}
    for blank in (tensor for tensor in written if isinstance(tensor, Blank)):
        target, fresh = blank._zeroshard_source.target, not blank._zeroshard_source.views
        if fresh and op.overloadpacket in _OVERWRITING and not any(isinstance(arg, Blank) for arg in args[1:]):
            copies[target.binding] = target, torch.empty(blank.shape, dtype=blank.dtype, device=blank.device)
        elif target.binding not in copies:
            copies[target.binding] = target, target.read().clone()
    split = next((tensor for tensor in written if isinstance(tensor, DTensor)), None)
    originals: dict[int, Tensor] = {}

    def ordinary(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Blank):
            return tensor.full_tensor() if isinstance(tensor, DTensor) and split is None else tensor
        source = tensor._zeroshard_source
        if source.target.binding in copies:
            originals[id(values := source.view(copies[source.target.binding][1]))] = tensor
            return values
        if is_unset(values := source.view(source.base())) and op.overloadpacket not in _CARRYING:
            refuse_unset([source.member.name])
        return values if split is None else DTensor.from_local(values, split.device_mesh)

    args, kwargs = tree_map_only(Tensor, ordinary, (args, kwargs))
    result = op(*args, **kwargs)
    for target, values in copies.values():
        target.write(values)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)

"""The tensor that stands for a sharded parameter, gradient or optimizer state: the full shape, and no storage.

A view of it is another stand-in. A read gathers, and runs on ordinary tensors. A write is in `writes`. Norms, which
every training step may take, have a shortcut that moves one number per tensor.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zeroshard._engine.proxy import writes
from zeroshard._engine.proxy.source import Hollow, Source, current, read
from zeroshard._engine.state import PARAMETER
from zeroshard._errors import UnsupportedError
from zeroshard._plan.packed import is_packed
from zeroshard._torch_private import (
    PARAMETER_MARK,
    allow_foreach,
    count_as_parameter,
    hollow_tensor,
    no_torch_function,
    swap_contents,
    tree_map_only,
    written_arguments,
)

aten = torch.ops.aten

_SOURCE = "_zeroshard_source"
ALIASES = {aten.detach.default, aten.alias.default}
_UNDECLARED_VIEWS = {aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}
NORMS = {aten._foreach_norm.Scalar, aten.linalg_vector_norm.default}
_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full, aten.is_pinned),
}


class _NoMemoryError(UnsupportedError, NotImplementedError):
    """Libraries such as PEFT find out whether a tensor subclass has memory by catching NotImplementedError."""


class StandIn(Hollow):
    """Operators reach `_dispatch`. The methods here are those that would bypass it for raw memory."""

    __torch_function__ = no_torch_function

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and any(issubclass(each, DTensor) for each in types):
            return NotImplemented  # it comes back with the local tensors
        return _dispatch(op, args, kwargs or {})

    @staticmethod
    def make(source: Source, like: Tensor | None = None) -> "StandIn":
        """With the shape, strides and dtype of `like`, if it is a view."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return StandIn.make(source, like)
        outline = (source.member.shape,) if like is None else (like.shape, like.stride(), like.storage_offset())
        dtype = source.dtype if like is None else like.dtype
        stand_in: StandIn = hollow_tensor(StandIn, *outline, dtype=dtype, device=source.device)
        stand_in._zeroshard_source = source
        return stand_in

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def derive(self, like: Tensor, view: Callable[[Tensor], Tensor] | None, *, counted: bool = True) -> "StandIn":
        """A stand-in for a view of this one, so that a write through it is not lost."""
        source = self._zeroshard_source
        views = source.views if view is None else (*source.views, view)
        origin, counted = self if source.origin is None else source.origin, counted and source.counted
        derived = self.make(replace(source, views=views, origin=origin, held=source.lease(), counted=counted), like)
        _DERIVED[id(derived)] = derived
        return derived

    def is_same(self, other: object) -> bool:
        """Whether `other` is this stand-in, or its `.data` or `detach()`."""
        source = other._zeroshard_source if isinstance(other, StandIn) else None
        return other is self or (source is not None and source.origin is self and not source.views)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def whole(self) -> Tensor:
        """An ordinary tensor with these values. It may share memory with the engine, so it is only for reading."""
        return read(self)

    @property
    def data(self) -> Tensor:
        alias: Tensor = self.derive(self, None, counted=False)  # unlike detach(), it has a version counter of its own
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        source = self._zeroshard_source
        if self.is_same(values):
            return
        if source.origin is not None:
            self.refuse("have a view of it pointed at other values", "Use copy_() on the view")
        dtypes = (self.dtype, source.unit.kind.exact)
        if (values.shape, values.device) != (self.shape, self.device) or values.dtype not in dtypes:
            self.refuse("be given another shape, dtype or device", "Change it before shard()")
        self.part_from_aliases()
        if source.assigned is not None:
            tied = isinstance(values, StandIn) and values._zeroshard_source.field == PARAMETER
            source.assigned(values._zeroshard_source.member.counter if tied else values)  # type: ignore[attr-defined]
        self.data.copy_(values.detach())

    def part_from_aliases(self) -> None:
        """After `old = p.data; p.data = new`, `old` keeps its values. So it becomes an ordinary tensor."""
        aliases = [alias for alias in _DERIVED.values() if alias._zeroshard_source.origin is self]
        old = None
        for alias in (alias for alias in aliases if not alias.requires_grad):
            old = self.whole().clone() if old is None else old
            turn_into(alias, alias._zeroshard_source.view(old).detach())

    def _refuse_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        remedy = "Use a clone(), or work inside `with zeroshard.gathered(module):`"
        self.refuse("give out its memory", remedy, _NoMemoryError)

    data_ptr = share_memory_ = __dlpack__ = apply_ = map_ = map2_ = _refuse_memory

    def _copy(self) -> Tensor:
        made: Tensor = self.whole().clone()
        return as_parameter(made, self) if isinstance(self, nn.Parameter) else made.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        made = self._copy()
        return copy.deepcopy(made, memo) if is_packed(made) else made  # with its scales

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._copy())

    def __format__(self, spec: str) -> str:
        return format(self._copy(), spec)

    def __float__(self) -> float:  # `torch.tensor([p, q])` calls it with dispatch to Python turned off
        return float(self.whole())

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().numpy(force=force)
        array.flags.writeable = False  # a write to it would be lost
        return array


allow_foreach(StandIn)
_DERIVED: WeakValueDictionary[int, StandIn] = WeakValueDictionary()  # the living views and aliases, by id


@functools.cache
def class_beside(ours: type[Tensor], users: type[Tensor]) -> type[Tensor]:
    """One of our tensor classes that also has the attributes of the user's subclass of `nn.Parameter`."""
    members: dict[str, Any] = {"_users_class": users}
    if users.to is not Tensor.to:  # a quantised one's builds a new parameter round its memory, and moves its scales
        members["to"] = lambda self, *args, **kwargs: copy.deepcopy(self).to(*args, **kwargs)
    return ours if users is nn.Parameter else type(users.__name__, (ours, users), members)


def as_parameter(values: Tensor, parameter: Tensor) -> nn.Parameter:
    """An ordinary parameter with the class and the attributes of a sharded one."""
    made = nn.Parameter(values, parameter.requires_grad)
    own: Any = type(parameter) if issubclass(type(parameter), nn.Parameter) else nn.Parameter
    made.__class__ = getattr(own, "_users_class", own)
    vars(made).update({key: value for key, value in vars(parameter).items() if key not in (_SOURCE, PARAMETER_MARK)})
    return made


def turn_into(tensor: Tensor, other: Tensor) -> None:
    """Make the object `tensor` what `other` is, and the reverse. Each keeps the user's attributes."""
    swap_contents(tensor, other)
    sources = vars(tensor).pop(_SOURCE, None), vars(other).pop(_SOURCE, None)
    for each, source in zip((other, tensor), sources, strict=True):
        _DERIVED.pop(id(each), None)
        if source is not None:
            vars(each)[_SOURCE] = source
            if source.origin is not None:
                _DERIVED[id(each)] = each  # type: ignore[assignment]
    if isinstance(tensor, StandIn) and isinstance(other, nn.Parameter):
        count_as_parameter(tensor)


def _dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if op in ALIASES:
        return args[0].derive(first, None)
    if op is aten.detach_.default or (op is aten.resize_.default and list(args[0].shape) == args[1]):
        return first  # `out=` resizes even to the same shape
    if torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.record_stream:
        culprit = next(arg for arg in args if isinstance(arg, StandIn))
        culprit.refuse(f"take part in {op.overloadpacket.__name__}()", "Use a clone(), or do it before shard()")
    # Under inference mode, or from inside another subclass, operators that are made of others get here whole.
    composite = op.is_view or torch.is_inference_mode_enabled()  # `to` and `reshape` are views only at times
    if composite and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if "c10d" in op.namespace and op.overloadpacket.__name__.endswith("_"):
        targets: list[Hollow] = []
        tree_map_only(StandIn, targets.append, first)  # a collective's schema does not say that it writes there
        if targets:
            return writes.collective(op, args, kwargs, targets)
    elif targets := [tensor for tensor in written_arguments(op, args, kwargs) if isinstance(tensor, StandIn)]:
        return writes.write(op, args, kwargs, targets)
    if isinstance(first, StandIn) and (op.is_view or op in _UNDECLARED_VIEWS):
        return _view(op, first, args[1:], kwargs)
    if isinstance(first, StandIn) and op.overloadpacket in _SHAPE_ONLY and first.is_contiguous():
        args = (torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape), *args[1:])
    if op in NORMS and (norms := norms_of(args[0] if isinstance(first, list) else args[:1], *args[1:], **kwargs)):
        return norms if isinstance(first, list) else norms[0]
    args, kwargs = tree_map_only(StandIn, read, (args, kwargs))
    return op(*args, **kwargs)


def _view(op: Any, base: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = base._zeroshard_source
    outlines = op(source.view(torch.empty(source.member.shape, dtype=source.dtype, device="meta")), *args, **kwargs)
    if isinstance(outlines, Tensor):
        return base.derive(outlines, lambda whole: op(whole, *args, **kwargs))
    return [
        base.derive(outline, lambda whole, index=index: op(whole, *args, **kwargs)[index])
        for index, outline in enumerate(outlines)
    ]


def norms_of(
    tensors: Sequence[Any], order: float = 2, *rest: Any, dtype: torch.dtype | None = None, of_experts: bool = False
) -> list[Tensor] | None:
    """Norms of whole stand-ins from the norms of their parts, or None where that does not apply.

    The parts come from the whole shard group. So for experts the result is that of them all, if that is wanted.
    """
    ours = [tensor for tensor in tensors if isinstance(tensor, StandIn)]
    if any(rest) or rest[:1] == ([],) or dtype is not None or not 0 < order <= math.inf or not ours:
        return None
    for tensor in ours:
        source = tensor._zeroshard_source
        if source.views or not (of_experts or (tensor.numel() and not source.unit.kind.route)):
            return None
    norms: list[Tensor] = []
    for (store, field, kind), run in groupby(map(current, ours), lambda s: (s.store, s.field, s.dtype)):
        if (found := store.norms([source.member for source in run], field, float(order))) is None:
            return None
        norms += found.to(kind.to_real()).unbind()
    if len(ours) == len(tensors):
        return norms
    return [norms.pop(0) if isinstance(each, StandIn) else torch.linalg.vector_norm(each, order) for each in tensors]

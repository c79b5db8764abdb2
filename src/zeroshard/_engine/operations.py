"""What PyTorch's operators do on stand-ins.

A view is another stand-in. A read gathers, and runs on ordinary tensors. A write is in `writes`. Norms, which every
training step may take, have a shortcut that moves one number per tensor.
"""

import math
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zeroshard._engine import standin, writes
from zeroshard._engine.modes import plain
from zeroshard._torch_private import in_backward, tree_map_only, written_arguments

if TYPE_CHECKING:
    from zeroshard._engine.standin import Source, StandIn

aten = torch.ops.aten

_ALIASES = {aten.detach.default, aten.alias.default}
_UNDECLARED_VIEWS = {aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}
_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full, aten.is_pinned),
}


def dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cls, first = standin.StandIn, args[0] if args else None
    if op in _ALIASES:
        return args[0].derive(first, None)
    if op is aten.detach_.default or (op is aten.resize_.default and list(args[0].shape) == args[1]):
        return first  # `out=` resizes even to the same shape
    if torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.record_stream:
        culprit = next(arg for arg in args if isinstance(arg, cls))
        culprit.refuse(f"take part in {op.overloadpacket.__name__}()", "Use a clone(), or do it before shard()")
    # Under inference mode, operators that are made of others get here whole.
    if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if "c10d" in op.namespace and op.overloadpacket.__name__.endswith("_"):
        targets: list[StandIn] = []
        tree_map_only(cls, targets.append, first)  # a collective's schema does not say that it writes there
        if targets:
            return writes.collective(op, args, kwargs, targets)
    elif targets := [tensor for tensor in written_arguments(op, args, kwargs) if isinstance(tensor, cls)]:
        return writes.write(op, args, kwargs, targets)
    if isinstance(first, cls) and (op.is_view or op in _UNDECLARED_VIEWS):
        return _view(op, first, args[1:], kwargs)
    if isinstance(first, cls) and op.overloadpacket in _SHAPE_ONLY and first.is_contiguous():
        args = (torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape), *args[1:])
    if (norms := _norms(op, *args, **kwargs) if op in _NORMS else None) is not None:
        return norms
    args, kwargs = tree_map_only(cls, read, (args, kwargs))
    return op(*args, **kwargs)


def read(stand_in: "StandIn") -> Tensor:
    """The values, as an ordinary tensor that must not be written to."""
    source = current_source(stand_in)
    return source.view(read_base(source))


def read_base(source: "Source") -> Tensor:
    member, unit = source.member, source.member.unit
    if source.what == "parameter":
        flat = unit.engine.cache.parameters(unit)
    elif unit.gradient.is_zero(member):
        return torch.zeros(member.shape, dtype=source.dtype, device=unit.engine.device)
    else:
        flat = unit.engine.cache.other("gradient", unit)
    with plain():
        return member.in_whole(flat).to(source.dtype)


def current_source(stand_in: "StandIn", settle: bool = True) -> "Source":
    """The stand-in's source, once it is certain to stand for something."""
    source = stand_in._zeroshard_source
    member, gradient = source.member, source.member.unit.gradient
    member.unit.engine.check_alive(member)
    if source.what == "gradient":
        if gradient.stand_ins[member.index] is not (stand_in if source.origin is None else source.origin):
            stand_in.refuse("be used after it was set to None and replaced", "Keep a clone() of it instead")
        if settle and gradient.unsettled:
            refuse_inside_backward(stand_in)
            # After passes inside no_sync() the sum is not made yet, and making it needs all ranks.
            with member.unit.engine.meeting("a use of .grad after no_sync()"):
                pass
    return source


def refuse_inside_backward(gradient: "StandIn") -> None:
    """`set_()` gives a parameter a new node in autograd, which we do not watch, and which then adds to `.grad`."""
    if in_backward():
        gradient.refuse(
            "be used before backward has ended",
            "Work on it after backward(), or use register_hook(). If the parameter was given a parametrization or "
            "set_() after shard(), do that before",
        )


def _view(op: Any, base: "StandIn", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outlines = op(base._zeroshard_source.outline(), *args, **kwargs)
    if isinstance(outlines, Tensor):
        return base.derive(outlines, lambda whole: op(whole, *args, **kwargs))
    return [
        base.derive(outline, lambda whole, index=index: op(whole, *args, **kwargs)[index])
        for index, outline in enumerate(outlines)
    ]


_NORMS = {aten._foreach_norm.Scalar, aten.linalg_vector_norm.default}


def _norms(op: Any, tensors: Any, order: float = 2, *rest: Any, dtype: torch.dtype | None = None) -> Any:
    """Norms of whole stand-ins from the norms of their parts, or None where that does not apply."""
    single = isinstance(tensors, Tensor)
    tensors = [tensors] if single else tensors
    whole = all(isinstance(t, standin.StandIn) and not t._zeroshard_source.views and t.numel() for t in tensors)
    if not whole or any(rest) or rest[:1] == ([],) or dtype is not None or not 0 < order <= math.inf:
        return None
    sources = [current_source(tensor) for tensor in tensors]
    if any(source.what == "parameter" and source.member.unit.whole is not None for source in sources):
        return None
    norms: list[Tensor] = []
    for _, run in groupby(sources, lambda source: (source.member.unit.engine, source.what)):
        norms += _combined_norms(list(run), float(order))
    norms = [norm.to(tensor.dtype.to_real()) for norm, tensor in zip(norms, tensors, strict=True)]
    return norms[0] if single else norms


def _combined_norms(sources: "list[Source]", order: float) -> list[Tensor]:
    engine, what = sources[0].member.unit.engine, sources[0].what
    members = [source.member for source in sources]
    asked = [member for member in members if what == "parameter" or not member.unit.gradient.is_zero(member)]
    norms = {}
    if asked:
        pairs = [[member.unit.index, member.index] for member in asked]
        with plain():
            parts = engine.exchange.gather(["norms", what, order, pairs], f"the norm of {sources[0].label}")()
        norms = dict(zip(asked, torch.linalg.vector_norm(parts.view(-1, len(asked)), order, dim=0), strict=True))
    return [norms[member] if member in norms else torch.zeros((), device=engine.device) for member in members]

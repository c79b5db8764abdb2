"""Writes to stand-ins. Each is a meeting, so that a rank reading alone never sees half of one.

An operator that treats each element on its own runs on the ranks' parts, and nothing is sent. Any other takes the
general path: gather, run, and keep this rank's part.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zeroshard._coordination import Meeting
from zeroshard._engine import operations, standin
from zeroshard._engine.edits import keep_edits
from zeroshard._torch_private import tree_map_only

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.standin import Source, StandIn
    from zeroshard._engine.unit import Member, Unit

aten = torch.ops.aten

_ZEROING = {aten.zero_.default, aten._foreach_zero_.default}
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_ALSO_ELEMENTWISE = {aten.copy_, aten.fill_, aten.zero_, aten.lerp_, aten.masked_fill_, _UNSCALE.overloadpacket}


def write(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], targets: "list[StandIn]") -> Any:
    if targets[0]._zeroshard_source.what == "gradient":
        operations.refuse_inside_backward(targets[0])
    listed = isinstance(args[0], list)
    firsts = args[0] if listed else args[:1]
    whole = [id(t) for t in targets if not t._zeroshard_source.views] == [id(t) for t in firsts]
    if whole and op in _ZEROING and all(target._zeroshard_source.what == "gradient" for target in targets):
        for target in targets:  # like `p.grad = None` this only leaves a mark, and needs no meeting
            member = operations.current_source(target, settle=False).member
            member.unit.gradient.zero({member.index})
    elif whole and _is_elementwise(op) and _operands_fit(args[1:], targets):
        _write_parts(op, args, kwargs, targets)
    elif op is _UNSCALE:  # some gradients are not sharded, or are the user's own tensors
        for tensor in firsts:
            op([tensor], *args[1:])
    else:
        return _write_whole(op, op.overloadpacket.__name__, args, kwargs, targets)
    return None if listed else args[0]


def collective(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], targets: "list[StandIn]") -> Any:
    """A collective of the user's. A sharded tensor has one value, so it must leave the same on all ranks."""
    name = op.overloadpacket.__name__
    if name not in ("allreduce_", "broadcast_"):
        targets[0].refuse(f"receive the result of {name.strip('_')}", "Use a clone()")

    def finished(*args: Any, **kwargs: Any) -> Any:
        tensors, work = op(*args, **kwargs)
        work.wait()
        return tensors, work

    return _write_whole(finished, name, args, kwargs, targets)


def _is_elementwise(op: Any) -> bool:
    if op.overloadpacket.__name__.startswith("_foreach_"):
        return not (op.overloadpacket in (aten._foreach_addcmul_, aten._foreach_addcdiv_) and "Tensor" in op.__name__)
    pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return (pointwise and op.overloadpacket.__name__.endswith("_")) or op.overloadpacket in _ALSO_ELEMENTWISE


def _operands_fit(operands: tuple[Any, ...], targets: "list[StandIn]") -> bool:
    """Whether each can be cut like its target, and none is changed by another row of a `_foreach` call."""
    rows = {(target._zeroshard_source.member, target._zeroshard_source.what): row for row, target in enumerate(targets)}
    for operand in operands:
        column = operand if isinstance(operand, list) else [operand] * len(targets)
        if len(column) != len(targets):
            return False
        for row, value in enumerate(column):
            if isinstance(value, Tensor) and value.layout != torch.strided:
                return False
            source = value._zeroshard_source if isinstance(value, standin.StandIn) else None
            if source is not None and rows.get((source.member, source.what), row) != row:
                return False
    return True


def _write_parts(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], targets: "list[StandIn]") -> None:
    """One call for each unit, so that only one at a time need be resident."""
    sources = [operations.current_source(target) for target in targets]
    listed = isinstance(args[0], list)
    # Operands are made ready before the meeting, as that may take gathers.
    columns = [
        [_operand(value, target) for value, target in zip(arg, targets, strict=True)]
        if isinstance(arg, list)
        else tree_map_only(standin.StandIn, Tensor.clone, arg)
        for arg in (args[1:] if listed else [[arg] for arg in args[1:]])
    ]
    rows: dict[tuple[Unit, str], list[int]] = {}
    for row, source in enumerate(sources):
        rows.setdefault((source.member.unit, source.what), []).append(row)
    for engine in dict.fromkeys(flat.engine for flat, _ in rows):
        with _meeting(op.overloadpacket.__name__, engine, sources) as meeting:
            found = []
            for (flat, what), indices in rows.items():
                if flat.engine is not engine:
                    continue
                with _editing(flat, what) as shard, ExitStack() as stack:
                    parts = [sources[row].member.in_shard(shard) for row in indices]
                    rest = [_column(column, indices, parts, stack) for column in columns]
                    if op is _UNSCALE:
                        found.append(_unscale(parts, *rest))
                    elif listed:
                        op(parts, *rest, **kwargs)
                    else:
                        op(parts[0], *(column[0] for column in rest), **kwargs)
            meeting.result = any(found)
        if any(meeting.results or ()):
            args[1].fill_(1.0)


def _operand(value: Any, target: "StandIn") -> Callable[[Tensor, ExitStack], Any]:
    """What gives the operand that goes with this rank's part of `target`, on that part's device."""
    if not isinstance(value, Tensor):
        return lambda part, stack: value
    member, alike = target._zeroshard_source.member, value.dtype == target.dtype
    if isinstance(value, standin.StandIn):
        source = operations.current_source(value)
        other = source.member
        if not source.views and other.unit.whole is None and _span(other) == _span(member):
            return lambda part, stack: _own_part(source, stack).to(part.device, part.dtype if alike else None)
        value = _cut(operations.read(value), member).clone()  # only the part, so that the gathered unit can go
    else:
        value = _cut(value, member)
    return lambda part, stack: value.to(part.device, part.dtype if alike and value.dim() else None)


def _cut(operand: Tensor, member: "Member") -> Tensor:
    return member.part_of(operand.expand(member.shape)) if operand.dim() else operand


def _span(member: "Member") -> tuple[Any, ...]:
    """Equal for two members only if every rank owns the same part of both, so that all ranks take one path."""
    cuts, offset = member.unit.layout.cuts, member.offset
    return (
        member.shape,
        member.unit.engine.transport.peers.members,
        [min(max(c - offset, 0), member.numel) for c in cuts],
    )


def _own_part(source: "Source", stack: ExitStack) -> Tensor:
    flat, total = source.member.unit, source.member.unit.gradient.total
    if source.what == "gradient" and (total is None or flat.gradient.is_zero(source.member)):
        return flat.shard.new_zeros(source.member.stop - source.member.start, dtype=flat.kind.exact)
    tensor, place = (total.tensor, total.place) if source.what == "gradient" and total else flat.exact()
    part = source.member.in_shard(tensor)
    stack.enter_context(place.using(part, write=False))
    return part


def _column(column: Any, rows: list[int], parts: list[Tensor], stack: ExitStack) -> Any:
    if isinstance(column, list):
        return [column[row](part, stack) for row, part in zip(rows, parts, strict=True)]
    return column.to(parts[0].device) if isinstance(column, Tensor) else column


def _unscale(parts: list[Tensor], found: Tensor, inverse: Tensor) -> Tensor:
    found = torch.zeros_like(found)
    _UNSCALE([part for part in parts if part.numel()], found, inverse)
    return found


def _write_whole(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], targets: "list[StandIn]") -> Any:
    sources = [operations.current_source(target) for target in targets]
    copies = {(source.member, source.what): operations.read_base(source).clone() for source in sources}
    stand_ins: dict[int, Tensor] = {}

    def ordinary(stand_in: "StandIn") -> Tensor:
        source = operations.current_source(stand_in)
        copy = copies.get((source.member, source.what))
        tensor = operations.read(stand_in) if copy is None else source.view(copy)
        stand_ins[id(tensor)] = stand_in
        return tensor

    plain_args, plain_kwargs = tree_map_only(standin.StandIn, ordinary, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for (member, _), copy in copies.items():
        if copy.shape != member.shape:
            targets[0].refuse("be resized", "Give `out=` a tensor of the result's shape")
    for engine in dict.fromkeys(source.member.unit.engine for source in sources):
        with _meeting(name, engine, sources):
            for (member, what), copy in copies.items():
                if member.unit.engine is engine:
                    with _editing(member.unit, what) as shard:
                        part, values = member.in_shard(shard), member.part_of(copy)
                        keep_edits(part, values) if what == "parameter" else part.copy_(values)
    return tree_map_only(Tensor, lambda tensor: stand_ins.get(id(tensor), tensor), result)


def _meeting(name: str, engine: "Engine", sources: "list[Source]") -> AbstractContextManager[Meeting]:
    sources = [source for source in sources if source.member.unit.engine is engine]
    units = dict.fromkeys(source.member.unit for source in sources if source.what == "parameter")
    return engine.writing(f"a write to {sources[0].label} ({name})", list(units))


@contextmanager
def _editing(flat: "Unit", what: str) -> Iterator[Tensor]:
    if what == "parameter":
        with flat.editing() as exact:
            yield exact
    else:
        total = flat.gradient.total
        assert total is not None
        values = total.values()
        with total.place.using(values, write=True):
            yield values

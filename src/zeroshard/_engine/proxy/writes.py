"""Writes to stand-ins. Each is a meeting, so that a rank reading alone never sees half of one.

An operator that treats each element on its own runs on the ranks' parts, and nothing is sent. Any other takes the
general path: gather, run, and keep this rank's part. If the ranks write different values to a parameter, all get
rank 0's, as they do in `shard` and `gathered`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeroshard._engine.device import fingerprint
from zeroshard._engine.proxy.source import Hollow, Source, Store, current, read
from zeroshard._engine.state import GRADIENT, PARAMETER, Member, Residence, keep_edits
from zeroshard._torch_private import group_in, tree_map_only

aten = torch.ops.aten

_ZEROING = {aten.zero_.default, aten._foreach_zero_.default}
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_, aten._foreach_copy_, aten._foreach_zero_}
_ALSO_ELEMENTWISE = {*_OVERWRITING, aten.lerp_, aten.masked_fill_, UNSCALE.overloadpacket}


def write(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], targets: Sequence[Hollow]) -> Any:
    sources = [target._zeroshard_source for target in targets]
    if sources[0].field == GRADIENT:
        sources[0].store.refuse_inside_backward(sources[0].member)
    listed = isinstance(args[0], list)
    firsts = args[0] if listed else args[:1]
    whole = list(map(id, targets)) == list(map(id, firsts)) and not any(source.views for source in sources)
    if whole and op in _ZEROING and all(source.field == GRADIENT for source in sources):
        for source in (current(target, finalize=False) for target in targets):
            # Like `p.grad = None` this only leaves a mark, and needs no meeting.
            source.unit.gradient.clear({source.member.index})
    elif whole and _is_elementwise(op) and _operands_fit(args[1:], sources):
        _write_parts(op, args, kwargs, targets)
    elif listed and len(targets) < len(firsts) and is_uniform(op, args, kwargs):  # some tensors are not sharded
        op(list(targets), *args[1:], **kwargs)
        op([tensor for tensor in firsts if not isinstance(tensor, Hollow)], *args[1:], **kwargs)
    elif op is UNSCALE and len(firsts) > 1:
        for tensor in firsts:
            op([tensor], *args[1:])
    else:
        return _write_whole(op, op.overloadpacket.__name__, args, kwargs, targets)
    return None if listed else args[0]


def collective(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], targets: Sequence[Hollow]) -> Any:
    """A collective of the user's. A sharded tensor has one value, so it must leave the same on all ranks."""
    name, group = op.overloadpacket.__name__, group_in(args) if op.namespace == "c10d" else None
    if group is None or name not in ("allreduce_", "broadcast_"):
        targets[0].refuse(f"receive the result of {name.strip('_')}", "Use a clone()")
    among_all = set(targets[0]._zeroshard_source.store.names) <= set(dist.get_process_group_ranks(group))
    if name == "broadcast_" and args[2] == group.rank() and not among_all:  # it only sends, to other processes
        return args[0], op(tree_map_only(Hollow, lambda sent: read(sent).clone(), args[0]), *args[1:], **kwargs)[1]

    def finished(*args: Any, **kwargs: Any) -> Any:
        tensors, work = op(*args[:4], True, *args[5:], **kwargs)  # only an asynchronous call returns a handle
        work.wait()
        return tensors, work

    return _write_whole(finished, name, args, kwargs, targets)


def is_uniform(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it changes each element of its first argument in the same way, by numbers that are not sharded."""
    numbers = (not isinstance(each, list | Tensor) or (type(each) is Tensor and each.numel() == 1) for each in args[1:])
    in_place = op.overloadpacket.__name__.endswith("_")
    return in_place and _is_elementwise(op) and all(numbers) and not any(map(torch.is_tensor, kwargs.values()))


def _is_elementwise(op: Any) -> bool:
    if op.overloadpacket.__name__.startswith("_foreach_"):
        return not (op.overloadpacket in (aten._foreach_addcmul_, aten._foreach_addcdiv_) and "Tensor" in op.__name__)
    pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return (pointwise and op.overloadpacket.__name__.endswith("_")) or op.overloadpacket in _ALSO_ELEMENTWISE


def _operands_fit(operands: tuple[Any, ...], sources: list[Source]) -> bool:
    """Whether each can be cut like its target, and none is changed by another row of a `_foreach` call."""
    tensors = [(row, value) for operand in operands for row, value in _rows(operand) if isinstance(value, Tensor)]
    if any(isinstance(operand, list) and len(operand) != len(sources) for operand in operands):
        return False
    read_from = [(row, value._zeroshard_source) for row, value in tensors if isinstance(value, Hollow)]
    rows = {(source.member, source.field): row for row, source in enumerate(sources)} if read_from else {}
    clashes = any(rows.get((s.member, s.field), row) != row and len(sources) > 1 for row, s in read_from)
    return not clashes and all(value.layout == torch.strided for _, value in tensors)


def _rows(operand: Any) -> Iterator[tuple[int, Any]]:
    return enumerate(operand) if isinstance(operand, list) else iter([(-1, operand)])


def _write_parts(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], targets: Sequence[Hollow]) -> None:
    sources, listed = [current(target) for target in targets], isinstance(args[0], list)
    # Operands are made ready before the meeting, as that may take gathers. A list is cut like the targets.
    operands = [
        list(map(_operand, arg, sources)) if isinstance(arg, list) else tree_map_only(Hollow, Tensor.clone, arg)
        for arg in (args[1:] if listed else [[arg] for arg in args[1:]])
    ]
    brief = _only_scales(op, args, sources)
    for store, rows in _by_meeting(sources):
        own = [sources[row] for row in rows]
        with _meeting(op.overloadpacket.__name__, own, [operands, kwargs], brief=brief) as (
            meeting,
            (columns, options),
        ):
            found = []
            for row in rows if op.overloadpacket not in _OVERWRITING else ():
                if sources[row].field == PARAMETER:  # or small updates of a frozen average would be rounded away
                    sources[row].unit.ensure_master()
            for run, parts, stack in _resident(store, sources, rows):
                rest = [_column(column, run, parts, sources, stack) for column in columns]
                if op is UNSCALE:
                    found.append(torch.zeros_like(rest[0]))
                    op([part for part in parts if part.numel()], found[-1], rest[1])
                elif listed:
                    op(parts, *rest, **options)
                else:
                    op(parts[0], *(column[0] for column in rest), **options)
            meeting.result = any(found)
        if any(meeting.results or ()):
            args[1].fill_(1.0)


def _only_scales(op: Any, args: tuple[Any, ...], sources: list[Source]) -> bool:
    """Whether it is clipping's write. That cannot fail, so the ranks need not hear how it went."""
    if op.overloadpacket not in (aten.mul_, aten._foreach_mul_):
        return False
    real = type(factor := args[1]) is float or (type(factor) is Tensor and not (factor.dim() or factor.is_complex()))
    return real and all(each.field == GRADIENT and each.unit.tiers.gradients_stay for each in sources)


def _by_meeting(sources: list[Source]) -> list[tuple[Store, list[int]]]:
    """The rows of each meeting. Parameters of two routes follow different first ranks."""
    rows: dict[tuple[Store, int], list[int]] = {}
    for row, source in enumerate(sources):
        rows.setdefault((source.store, source.field == PARAMETER and source.unit.kind.route), []).append(row)
    return [(store, own) for (store, _), own in rows.items()]


def _resident(
    store: Store, sources: list[Source], rows: list[int]
) -> Iterator[tuple[list[int], list[Tensor], ExitStack]]:
    """Runs of rows that one call can take, with their parts. Offloaded state is taken one unit at a time."""
    runs: dict[Any, tuple[list[int], list[Tensor], Any]] = {}
    for (unit, field), own in groupby(rows, lambda row: (sources[row].member.unit, sources[row].field)):
        run = list(own)
        parts, tier = store.parts([sources[row].member for row in run], field)
        earlier = runs.setdefault((tier, parts[0].dtype, field, tier.offloaded and unit), ([], [], tier))
        earlier[0].extend(run)
        earlier[1].extend(parts)
    for run, parts, tier in runs.values():
        with ExitStack() as stack:
            yield run, stack.enter_context(store.editing(parts, sources[run[0]].field, tier)), stack


class _Part:
    """An operand that has been cut already, so that the unit which was gathered for it can go."""

    def __init__(self, values: Tensor) -> None:
        self.values = values


def _operand(value: Any, target: Source) -> Any:
    """A stand-in whose parts lie where the target's do is replaced by its source."""
    if not isinstance(value, Hollow):
        return value
    source = current(value)
    whole = source.field == PARAMETER and source.unit.residence is Residence.WHOLE
    if not (source.views or whole) and _span(source) == _span(target):
        return source
    return _Part(_cut(read(value), target.member).clone())


def _column(column: Any, run: list[int], parts: list[Tensor], sources: list[Source], stack: ExitStack) -> Any:
    """The operands that go with these parts, on their device."""
    if not isinstance(column, list):
        return column.to(parts[0].device) if isinstance(column, Tensor) else column

    def fitted(value: Any, part: Tensor, target: Source) -> Any:
        if isinstance(value, Source):
            value.store.await_updates()
            (own,), tier = value.store.parts([value.member], value.field)
            stack.enter_context(tier.using(own, write=False))
            return own.to(part.device, part.dtype if value.dtype == target.dtype else None)
        if not isinstance(value, _Part | Tensor):
            return value
        cut = value.values if isinstance(value, _Part) else _cut(value, target.member)
        return cut.to(part.device, part.dtype if cut.dtype == target.dtype and cut.dim() else None)

    return [fitted(column[row], part, sources[row]) for row, part in zip(run, parts, strict=True)]


def _cut(operand: Tensor, member: Member) -> Tensor:
    return member.part_of(operand.expand(member.shape)) if operand.dim() else operand


def _span(source: Source) -> tuple[Any, ...]:
    """Equal for two members only if every rank owns the same part of both, so that all ranks take one path."""
    return source.member.shape, source.store.names, source.store.shard_group, source.unit.kind.route, source.member.cuts


def _write_whole(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], targets: Sequence[Hollow]) -> Any:
    sources = list({(source.member, source.field): source for source in map(current, targets)}.values())
    copies = {(source.member, source.field): source.base().clone() for source in sources}
    stand_ins: dict[int, Tensor] = {}

    def ordinary(stand_in: Hollow) -> Tensor:
        source = current(stand_in)
        copy = copies.get((source.member, source.field))
        tensor = read(stand_in) if copy is None else source.view(copy)
        stand_ins[id(tensor)] = stand_in
        return tensor

    plain_args, plain_kwargs = tree_map_only(Hollow, ordinary, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if any(copy.shape != member.shape for (member, _), copy in copies.items()):
        targets[0].refuse("be resized", "Give `out=` a tensor of the result's shape")
    for store, rows in _by_meeting(sources):
        own = [sources[row] for row in rows]
        with _meeting(name, own, [copies[source.member, source.field] for source in own]) as (_, agreed):
            for source, copy in zip(own, agreed, strict=True):
                (part,), tier = store.parts([source.member], source.field)
                with tier.using(part, write=True):
                    values = source.member.part_of(copy)
                    keep_edits(part, values) if source.field == PARAMETER else part.copy_(values)
    return tree_map_only(Tensor, lambda tensor: stand_ins.get(id(tensor), tensor), result)


@contextmanager
def _meeting(name: str, sources: list[Source], values: Any, *, brief: bool = False) -> Iterator[tuple[Any, Any]]:
    """Yields the meeting and `values`, a nest of tensors and numbers. For parameters those are rank 0's."""
    store, parameters = sources[0].store, [source for source in sources if source.field == PARAMETER]
    units = list(dict.fromkeys(source.unit for source in parameters))
    note: list[Any] = []
    if parameters:
        tree_map_only((Tensor, int, float), lambda value: note.append(_digest(value)), values)
    with store.writing(f"a write to {sources[0].label} ({name})", units, note, brief=brief) as meeting:
        if any(other != meeting.notes[0] for other in meeting.notes):
            first = iter(meeting.notes[store.first_with(units[0])])

            def of_rank_0(value: Any) -> Any:
                if (number := next(first)) is None or not isinstance(value, Tensor):
                    return value if number is None else number
                copy = value.to(sources[0].device, memory_format=torch.contiguous_format, copy=True)
                store.broadcast(copy.view(-1), sources[0].label, units[0])
                return copy

            values = tree_map_only((Tensor, int, float), of_rank_0, values)
        yield meeting, values
        torch.autograd.graph.increment_version([source.member.counter for source in parameters if source.counted])


def _digest(value: Any) -> Any:
    if isinstance(value, Tensor):
        return int(fingerprint(value)) if value.numel() else None
    return value if value == value else None  # NaN is unequal to itself

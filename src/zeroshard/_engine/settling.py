"""The meeting that engines hold: it finishes every reduction, and sets `.grad` alike on all ranks."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from zeroshard._coordination import Meeting, reports
from zeroshard._engine.modes import plain
from zeroshard._engine.sums import Sum
from zeroshard._errors import RankError
from zeroshard._torch_private import label
from zeroshard._transport import Pending, tag_of

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.unit import Unit

_NONE: dict[str, Any] = {}


@contextmanager
def settled_meeting(engines: "list[Engine]", call: str, note: Any = None, transfers: bool = True) -> Iterator[Meeting]:
    """A meeting of engines that share a coordinator. Its body runs in `plain` mode, with nothing in flight."""
    first = engines[0]
    with plain():
        usage = {str(engine.number): _flush(engine) for engine in reversed(engines)}
        discards = {str(engine.number): _discards(engine) for engine in engines}
        timeout, waited = first.config.overlap.sync_timeout_secs, first.coordinator.waited
        with first.coordinator.meeting(call, [usage, discards, note], timeout=timeout, transfers=transfers) as meeting:
            first.waited += first.coordinator.waited - waited
            usages, all_discards, meeting.notes = map(list, zip(*meeting.notes, strict=True))
            for engine in engines:
                _settle(engine, [usage.get(str(engine.number), _NONE) for usage in usages])
            for engine in engines:
                _require_same_discards(engine, [each.get(str(engine.number), _NONE) for each in all_discards])
            yield meeting
            for engine in engines:
                engine.downloads.mark()


def to_mask(indices: Iterable[int]) -> str:
    return format(sum(1 << index for index in indices), "x")


def from_mask(mask: str) -> set[int]:
    return {index for index, bit in enumerate(reversed(format(int(mask, 16), "b"))) if bit == "1"}


def _flush(engine: "Engine") -> dict[str, str]:
    """Send what this rank still holds. Returns, for each unsettled unit, the members that this rank has used."""
    unsettled = [unit for unit in reversed(engine.units) if unit.gradient.unsettled]
    for unit in unsettled:
        unit.gradient.notice()
        engine.exchange.reduce(unit)
    engine.cache.invalidate()
    return {str(unit.index): to_mask(unit.gradient.used) for unit in unsettled}


def _discards(engine: "Engine") -> dict[str, int]:
    return {str(unit.index): unit.gradient.discarded for unit in engine.units if unit.gradient.discarded}


def _require_same_discards(engine: "Engine", discards: list[dict[str, int]]) -> None:
    """A shard mixes all ranks' gradients, so clearing it is right only if all ranks clear after the same reductions."""
    size = engine.transport.peers.size
    for rank, own in enumerate(discards):
        if own != (first := discards[rank - rank % size]):
            unit = engine.units[int(min(own.items() ^ first.items())[0])]
            raise RankError(
                f"Rank {engine.coordinator.names[rank]} cleared the gradient of {unit.members[0].name} at another "
                "point than its peers, while gradients were being added to it, so the sum is wrong. Call zero_grad() "
                "right after step(). To throw away passes made inside no_sync(), call dist.barrier() first."
            )


def _settle(engine: "Engine", usage: list[dict[str, str]]) -> None:
    engine.exchange.drain()
    distinct = list({id(ranks): ranks for ranks in usage}.values())
    # A rank can be unsettled without having said so: it may have served a reduction while it waited here.
    units = [engine.units[index] for index in sorted({int(index) for ranks in distinct for index in ranks})]
    averaging: deque[tuple[Sum, Pending]] = deque()
    if units:
        engine.vacancy.settling()
    for unit in units:
        masks = {ranks.get(str(unit.index), "0") for ranks in distinct}
        used = set().union(*map(from_mask, masks))
        if len(masks) > 1 and not engine.config.overlap.detect_unused_parameters:
            _refuse(unit, used - set.intersection(*map(from_mask, masks)))
        total = unit.gradient.settle(used)
        engine.used.update(unit.members[index] for index in used)
        if engine.replicas is not None:
            averaging.append((total, _average(engine, unit, total)))
            _finish(
                engine, averaging, leave=(engine.config.overlap.max_pending_syncs - 1) * engine.config.overlap.enabled
            )
    _finish(engine, averaging, leave=0)
    if units:
        engine.exchange.settled()
    engine.downloads.finish()


def _average(engine: "Engine", unit: "Unit", total: Sum) -> Pending:
    """Across the shard groups. What was there before the pass is equal in all, so the mean leaves it as it is."""
    assert engine.replicas is not None
    tag = tag_of([engine.number, "replicas", unit.index])
    with label("average", unit.name):
        return engine.replicas.average(total.values(), unit.kind.reduce, tag, engine.exchange.next_seed())


def _finish(engine: "Engine", averaging: deque[tuple[Sum, Pending]], leave: int) -> None:
    while len(averaging) > leave:
        total, pending = averaging.popleft()
        with total.place.using(total.tensor, write=True):
            engine.timed(pending.wait)


def _refuse(unit: "Unit", indices: set[int]) -> None:
    names = ", ".join(unit.members[index].name for index in sorted(indices)[:8])
    raise RankError(f"Only some ranks used {names}.\n{reports.BROKEN_PROMISE}")

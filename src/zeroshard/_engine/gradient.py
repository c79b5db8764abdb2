"""One unit's gradient on one rank: what `.grad` shows, and this rank's range of the sum behind it."""

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zeroshard._engine.collector import Collector
from zeroshard._engine.standin import Source, StandIn
from zeroshard._engine.sums import Sum
from zeroshard._storage import Place, carve
from zeroshard._transport import Deliver

if TYPE_CHECKING:
    from zeroshard._engine.unit import Member, Unit

_UNSHARED = [object()]  # to see what count of references a list's item has when nothing else refers to it


class Gradient:
    """`p.grad = None` cannot be hooked. So `.grad` holds a stand-in while there is anything to clear, and we look."""

    def __init__(self, unit: "Unit") -> None:
        self.unit = unit
        self.total: Sum | None = None  # this rank's range of the mean over the ranks
        self.whole: Tensor | None = None  # stage 1's flat buffer; `total` lies inside it unless it is offloaded
        self.collector = Collector(unit, self._open)
        self.present: set[int] = set()  # members whose `.grad` is not None on any rank, as of the last settling
        self.used: set[int] = set()  # members that this rank has had a gradient for since then
        self.unsettled = False
        self.discarded = 0  # how many of the reductions since then had come when the user last cleared a gradient
        self._reductions = 0
        self.stand_ins: list[StandIn | None] = [None] * len(unit.members)
        self._last: list[StandIn | None] = [None] * len(unit.members)
        self._assigned: dict[int, Tensor] = {}  # what the user put in `.grad`; it counts as this rank's gradient
        self._carried: Sum | None = None  # what belongs in `total` while the collector is using its memory
        self._joined: Sum | None = None  # likewise, the reductions that this rank gave nothing to
        self._inbox: Sum | None = None  # on the host: what came over the side path
        self._lock = threading.RLock()  # against the service thread and the deputy

    @property
    def in_place(self) -> bool:
        engine = self.unit.engine
        return engine.config.stage == 1 and not engine.optimizer_place.offloaded

    def notice(self) -> None:
        """Catch up with what the user did to `.grad`. Touches no tensor's values."""
        with self._lock:
            values, members = [member.parameter.grad for member in self.unit.members], self.unit.members
            changed = {index for index, ours in enumerate(self.stand_ins) if values[index] is not ours}
            if not changed:
                return
            for index in [index for index in changed if values[index] is not None]:
                if (ours := self.stand_ins[index]) is not None and ours.is_same(values[index]):
                    members[index].parameter.grad = ours
                    changed.remove(index)
            self.zero(changed)
            self.present -= changed
            self.used -= changed
            for index in sorted(changed):
                self.stand_ins[index] = None
                if (value := values[index]) is not None:
                    self._assigned[index], self.unsettled = value, True
                    self._show(members[index])

    def zero(self, indices: set[int]) -> None:
        """Mark these members' gradients as zero."""
        with self._lock:
            self.discarded = self._reductions if indices else self.discarded
            self.collector.discard(indices)
            self._assigned = {index: value for index, value in self._assigned.items() if index not in indices}
            for running in (self.total, self._carried, self._joined, self._inbox):
                if running is not None:
                    running.stale |= indices

    def is_zero(self, member: "Member") -> bool:
        return self.total is None or member.index in self.total.stale

    def begin(self) -> None:
        """Gradients are about to be added, here or by another rank."""
        with self._lock:
            self.notice()
            self.unsettled = True
            for member, ours in zip(self.unit.members, self.stand_ins, strict=True):
                if ours is None and member.parameter.requires_grad:
                    self._show(member)

    def seal(self) -> Tensor | None:
        """`Collector.seal`, with what the user has assigned."""
        while self._assigned:
            index, values = self._assigned.popitem()
            values = values.whole() if isinstance(values, StandIn) else values.detach().to_dense()
            self.collector.add_now(self.unit.members[index], values)
            self.used.add(index)
        return self.collector.seal()

    def receiver(self, *, giving: bool) -> tuple[Deliver, Tensor | None]:
        """What adds this rank's range of a reduction that is being launched, and where a part of it may land."""
        with self._lock:
            if not giving:
                self.begin()
            self._reductions += 1
            if giving or not self.in_place:
                total = self._total()
                free = total.empty and not (self.in_place or total.place.offloaded)
                return total.receiver(), total.tensor if free and total.tensor.dtype == self.unit.kind.reduce else None
            # Backward may be filling the memory of `total`. Whether it has begun to depends on timing; a sum must not.
            self._joined = self._joined or self._spare_sum()
            return self._joined.receiver(), None

    def receive_aside(self, parts: Callable[[], list[Tensor]], count: int) -> None:
        """On the service thread: add `count` results of `parts` to the inbox."""
        with self._lock:
            self.begin()
            self._reductions += 1
            if self._inbox is None:
                dtype = torch.promote_types(self.unit.kind.exact, torch.float32)
                self._inbox = self._new_sum(Place(torch.device("cpu")), dtype)
            for _ in range(count):
                self._inbox.receiver()(parts())

    def settle(self, used: set[int]) -> Sum:
        """Inside a meeting, with no reduction in flight. `used` is what any rank has used."""
        self.notice()
        total = self._total()
        for running in (self._carried, self._joined, self._inbox):
            if running is not None and not running.empty:
                total.receiver()([running.values().to(total.tensor.device)])
        self._carried = self._joined = self._inbox = None
        self.present |= used
        self.used, self.unsettled = set(), False
        self.discarded = self._reductions = 0
        for index, member in enumerate(self.unit.members):
            if index in self.present:
                if self.stand_ins[index] is None:
                    self._show(member)
            elif self.stand_ins[index] is not None:
                member.parameter.grad = self.stand_ins[index] = None
        return total

    def vacate(self) -> None:
        """On the service thread, when all ranks have cleared it."""
        with self._lock:
            if self.total is not None and not (self.unsettled or self.present):
                self.total.vacate()

    def _show(self, member: "Member") -> None:
        """Put the last stand-in in `.grad`, unless the user still holds it: it must not come to mean a new gradient.

        Making one for each tensor in each pass is slow, and leaves lasting objects between the gradients on the heap.
        """
        last, index = self._last, member.index
        if last[index] is None or sys.getrefcount(last[index]) != sys.getrefcount(_UNSHARED[0]):
            last[index] = StandIn.make(source := Source(member, "gradient"), source.outline())
        member.parameter.grad = self.stand_ins[index] = last[index]

    def _open(self) -> Tensor:
        unit, exchange = self.unit, self.unit.engine.exchange
        if unit.engine.config.stage > 1:
            return exchange.staging(unit)
        with self._lock:
            total = self._total()
        exchange.reclaim(unit)
        if self.in_place and not total.empty:
            self._carried = self._carried or self._spare_sum()
            self._carried.receiver()([total.values()])
            total.stale = set(range(len(unit.members)))
        assert self.whole is not None
        return self.whole

    def _total(self) -> Sum:
        if self.total is None:
            unit, engine = self.unit, self.unit.engine
            if engine.config.stage == 1:
                self.whole = engine.transport.allocate(unit.size, unit.kind.gradient)
            if self.whole is not None and self.in_place:
                own = carve(self.whole, unit.start, (unit.stop - unit.start,))
                self.total = Sum(unit.members, own, engine.optimizer_place)
            else:
                self.total = self._new_sum(engine.optimizer_place, unit.kind.gradient)
        return self.total

    def _spare_sum(self) -> Sum:
        unit, engine = self.unit, self.unit.engine
        spare = engine.transport.pool.take(unit.stop - unit.start, unit.kind.gradient)
        return Sum(unit.members, spare, engine.optimizer_place)

    def _new_sum(self, place: Place, dtype: torch.dtype) -> Sum:
        return Sum(self.unit.members, place.allocate(self.unit.stop - self.unit.start, dtype), place)

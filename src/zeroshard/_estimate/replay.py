"""The peak of a step: a trace, with all that the engine allocates beside it under some settings.

The rules are those of `Unsharder`, `Reductions` and `Stepper` in a steady step on an accelerator.
tests/memory/test_peak.py compares the result with the emulator's.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from zeroshard._config import Config
from zeroshard._engine.comm import chunk_columns
from zeroshard._engine.runtime import IN_FLIGHT_BYTES
from zeroshard._engine.state.policy import Policy, offloads
from zeroshard._estimate.trace import Allocate, Arrive, Enter, Event, Free, Leave, Read
from zeroshard._plan import Layout

_MOST_PREFETCHED = 4
_CODED_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Setup:
    layouts: list[Layout]
    config: Config
    training: bool
    replicated: bool  # whether there are other shard groups
    accumulating: bool  # whether the gradients of an earlier pass are there


def activation_bytes(events: list[Event]) -> int:
    """The most that the pass's own tensors take at one time, without the parameters' gradients."""
    gradients = {event.block for event in events if isinstance(event, Arrive)}
    sizes: dict[int, int] = {}
    live = most = 0
    for event in events:
        if isinstance(event, Allocate) and event.block not in gradients:
            sizes[event.block] = event.nbytes
            most = max(most, live := live + event.nbytes)
        elif isinstance(event, Free):
            live -= sizes.pop(event.block, 0)
    return most


def passes_peak(events: list[Event], setup: Setup) -> int:
    """The most bytes in forward and backward, above what rests between steps. Gradient shards rest there too."""
    unit_of = {entry.name: index for index, layout in enumerate(setup.layouts) for entry in layout.entries}
    last = {unit_of[event.parameter]: place for place, event in enumerate(events) if isinstance(event, Arrive)}
    completed = {place: unit for unit, place in last.items()}
    gathers, blocks, reductions = _Gathers(setup, unit_of, []), _Blocks(), _Reductions(setup)
    peak = reductions.nbytes
    for place, event in enumerate(events):  # the first pass teaches what to prefetch
        gathers.follow(event, completed.get(place))
    gathers = _Gathers(setup, unit_of, gathers.order)
    for place, event in enumerate(events):
        gathers.follow(event, unit := completed.get(place))
        blocks.follow(event, unit_of)
        reducing = reductions.nbytes if unit is None else reductions.stage(unit)
        peak = max(peak, blocks.nbytes + gathers.nbytes + reducing)
        if unit is not None:
            blocks.let_go(unit)
            peak = max(peak, blocks.nbytes + gathers.nbytes + reductions.launch(unit))
    return max(peak, blocks.nbytes + reductions.drain(0))


class _Blocks:
    """The pass's own tensors. A gradient outlives autograd's hold on it, until its unit is complete."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._sizes: dict[int, int] = {}
        self._users: dict[int, int] = {}
        self._gradients: dict[int, list[int]] = {}

    def follow(self, event: Event, unit_of: dict[str, int]) -> None:
        if isinstance(event, Allocate):
            self._sizes[event.block], self._users[event.block] = event.nbytes, 1
            self.nbytes += event.nbytes
        elif isinstance(event, Free):
            self._drop(event.block)
        elif isinstance(event, Arrive):
            self._users[event.block] += 1
            self._gradients.setdefault(unit_of[event.parameter], []).append(event.block)

    def let_go(self, unit: int) -> None:
        for block in self._gradients.pop(unit):
            self._drop(block)

    def _drop(self, block: int) -> None:
        self._users[block] -= 1
        self.nbytes -= 0 if self._users[block] else self._sizes[block]


_Buffer = tuple[int, int]  # a unit, and the number of its gather


class _Gathers:
    def __init__(self, setup: Setup, unit_of: dict[str, int], expected: list[int]) -> None:
        """`expected` is the `order` of the last pass."""
        config, layouts = setup.config, setup.layouts
        self.nbytes = 0
        self.order: list[int] = []
        self._layouts, self._unit_of, self._expected = layouts, unit_of, expected
        self._sharded = {
            unit
            for unit, offload in enumerate(offloads(layouts, Policy.of(config)))
            if config.stage == 3 and (len(layouts[unit].cuts) > 2 or offload.parameters)
        }
        self._reshard = config.reshard_after_forward or not setup.training
        self._prefetch = (1 if config.prefetch_units is None else config.prefetch_units) * config.overlap.enabled
        self._kept = range(len(layouts) - (config.kept_units or 0) * setup.training, len(layouts))
        self._largest = max((layout.size for layout in layouts), default=0)
        self._held: dict[int, _Buffer] = {}
        self._staying: dict[int, _Buffer] = {}
        self._coming: list[_Buffer] = []
        self._running: list[list[_Buffer]] = []  # of each site that has been entered
        self._neighbours: dict[int, set[int]] = {}

    def follow(self, event: Event, completed: int | None) -> None:
        if not self._sharded or isinstance(event, Allocate | Free):
            return
        if isinstance(event, Enter):
            units = dict.fromkeys(unit for name in event.parameters if (unit := self._unit_of[name]) in self._sharded)
            for unit in units:
                self._neighbours.setdefault(unit, set()).update(units)
            self._running.append([self._use(unit) for unit in units])
        elif isinstance(event, Leave):
            self._running.pop()
        elif isinstance(event, Read) and self._reshard and self._unit_of[event.parameter] in self._sharded:
            self._use(self._unit_of[event.parameter])
        elif completed is not None:
            self._held.pop(completed, None)
        alive = {*self._held.values(), *self._staying.values(), *self._coming}.union(*self._running)
        self.nbytes = sum(self._layouts[unit].size * self._layouts[unit].kind.compute.itemsize for unit, _ in alive)

    def _use(self, unit: int) -> _Buffer:
        if unit not in self._held:
            if self._reshard:
                keep = {*self._neighbours.get(unit, ()), *[u for u in self._held if self._layouts[u].merged][-1:]}
                self._held = {other: buffer for other, buffer in self._held.items() if other in keep}
            if unit in self._staying:
                return self._staying[unit]
            self._held[unit] = unit, len(self.order)
            self.order.append(unit)
            self._coming = list(self._ahead())
            if unit in self._kept:
                self._staying[unit] = self._held[unit]
        return self._held[unit]

    def _ahead(self) -> Iterator[_Buffer]:
        start, sizeable = len(self.order), 0
        for number, unit in enumerate(self._expected[start : start + _MOST_PREFETCHED * self._prefetch], start):
            if unit in self._held or sizeable == self._prefetch:
                return
            yield unit, number
            sizeable += self._layouts[unit].size * 8 >= self._largest


@dataclass(frozen=True)
class _Reduction:
    nbytes: int
    travelling: int  # as they count towards `IN_FLIGHT_BYTES`
    shard: int  # the bytes of a gradient shard that is allocated only when the reduction is done


class _Reductions:
    """Each method returns the most that `nbytes` is meanwhile."""

    def __init__(self, setup: Setup) -> None:
        config, layouts = setup.config, setup.layouts
        self._setup, self._policy = setup, Policy.of(config)
        self._offloaded = [offload.optimizer for offload in offloads(layouts, self._policy)]
        self._compressed = bool(config.memory.gradient_compression)
        vacating = [config.stage > 1 and not offloaded for offloaded in self._offloaded]
        chunks = not (setup.replicated or self._compressed)
        self._columns = [width * may * chunks for width, may in zip(chunk_columns(layouts), vacating, strict=True)]
        # From `zero_grad()` until its unit is complete, a gradient shard takes no memory.
        self._vacant = {
            unit: _share(layout) * layout.kind.gradient.itemsize
            for unit, layout in enumerate(layouts)
            if layout.kind.trainable and vacating[unit] and setup.training and not setup.accumulating
        }
        self._in_flight: deque[_Reduction] = deque()
        self.nbytes = -sum(self._vacant.values())

    def stage(self, unit: int) -> int:
        """Take a flat buffer for the unit's gradients."""
        self.nbytes += 0 if self._columns[unit] else self._vacant.pop(unit, 0)
        most = self.drain(self._policy.most_reductions - 1)
        while sum(reduction.travelling for reduction in self._in_flight) > IN_FLIGHT_BYTES:
            most = max(most, self.drain(len(self._in_flight) - 1))
        self.nbytes += self._buffers(unit)
        return max(most, self.nbytes)

    def launch(self, unit: int) -> int:
        layout, buffers = self._setup.layouts[unit], self._buffers(unit)
        kind, share = layout.kind, _share(layout)
        apart = self._offloaded[unit] and (self._setup.accumulating or kind.reduce != kind.gradient)
        own_sum = share * kind.gradient.itemsize * apart
        travelling = layout.size * kind.reduce.itemsize * bool(buffers)
        self._in_flight.append(_Reduction(buffers + own_sum, travelling, self._vacant.pop(unit, 0)))
        self.nbytes += own_sum
        passing = share * kind.reduce.itemsize * self._setup.replicated
        if self._compressed:  # the integers that leave and those that arrive, and the floats of one chunk
            passing += layout.size * self._setup.config.memory.compression_bits // 4 + 4 * min(share, _CODED_AT_ONCE)
        return self.nbytes + passing

    def drain(self, leave: int) -> int:
        most = self.nbytes
        while len(self._in_flight) > leave:
            oldest = self._in_flight.popleft()
            most = max(most, self.nbytes + oldest.shard)
            self.nbytes += oldest.shard - oldest.nbytes
        return most

    def _buffers(self, unit: int) -> int:
        """Stage 1 reduces the gradients where they lie, if they have the dtype for it."""
        layout = self._setup.layouts[unit]
        kind = layout.kind
        if columns := self._columns[unit]:
            return layout.size * kind.compute.itemsize + columns * (len(layout.cuts) - 1) * kind.reduce.itemsize
        in_place = self._policy.whole_gradients and kind.gradient == kind.reduce
        return 0 if in_place else layout.size * kind.reduce.itemsize


def _share(layout: Layout) -> int:
    return layout.size // (len(layout.cuts) - 1)

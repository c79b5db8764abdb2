"""The peak of a step: a trace, with all that the engine allocates beside it under some settings.

The rules are those of `Unsharder`, `Reductions` and `Stepper` in a steady step on an accelerator.
tests/memory/test_peak.py compares the result with the emulator's.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from zeroshard._engine.runtime import IN_FLIGHT_BYTES
from zeroshard._engine.state import Policy
from zeroshard._estimate.trace import Allocate, Arrive, Enter, Event, Free, Leave, Read
from zeroshard._plan import Layout

_MOST_PREFETCHED = 4


@dataclass(frozen=True)
class Setup:
    layouts: list[Layout]
    policy: Policy
    ranks: int  # of a shard group
    replicated: bool  # whether there are other groups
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
    gathers, blocks, reductions, peak = _Gathers(setup, unit_of, []), _Blocks(), _Reductions(setup), 0
    for place, event in enumerate(events):  # the first pass teaches what to prefetch
        gathers.follow(event, completed.get(place))
    gathers = _Gathers(setup, unit_of, gathers.order)
    for place, event in enumerate(events):
        gathers.follow(event, unit := completed.get(place))
        blocks.follow(event, unit_of)
        extra = 0 if unit is None else reductions.stage(unit)
        peak = max(peak, blocks.nbytes + gathers.nbytes + reductions.nbytes + extra)
        if unit is not None:
            blocks.let_go(unit)
            peak = max(peak, blocks.nbytes + gathers.nbytes + reductions.nbytes + reductions.launch(unit))
    return peak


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
        self.nbytes = 0
        self.order: list[int] = []
        self._layouts, self._policy, self._unit_of, self._expected = setup.layouts, setup.policy, unit_of, expected
        self._needed = not setup.policy.whole_parameters and (setup.ranks > 1 or setup.policy.offload_parameters)
        self._largest = max((layout.size for layout in setup.layouts), default=0)
        self._held: dict[int, _Buffer] = {}
        self._coming: list[_Buffer] = []
        self._running: list[list[_Buffer]] = []  # of each site that has been entered
        self._neighbours: dict[int, set[int]] = {}

    def follow(self, event: Event, completed: int | None) -> None:
        if not self._needed or isinstance(event, Allocate | Free):
            return
        if isinstance(event, Enter):
            units = dict.fromkeys(self._unit_of[name] for name in event.parameters)
            for unit in units:
                self._neighbours.setdefault(unit, set()).update(units)
            self._running.append([self._use(unit) for unit in units])
        elif isinstance(event, Leave):
            self._running.pop()
        elif isinstance(event, Read) and self._policy.reshard_after_forward:
            self._use(self._unit_of[event.parameter])
        elif completed is not None:
            self._held.pop(completed, None)
        alive = {*self._held.values(), *self._coming, *(buffer for site in self._running for buffer in site)}
        self.nbytes = sum(self._layouts[unit].size * self._layouts[unit].kind.compute.itemsize for unit, _ in alive)

    def _use(self, unit: int) -> _Buffer:
        if unit not in self._held:
            if self._policy.reshard_after_forward:
                keep = {*self._neighbours.get(unit, ()), *[u for u in self._held if self._layouts[u].merged][-1:]}
                self._held = {other: buffer for other, buffer in self._held.items() if other in keep}
            self._held[unit] = unit, len(self.order)
            self.order.append(unit)
            self._coming = list(self._ahead()) if self._policy.overlap else []
        return self._held[unit]

    def _ahead(self) -> Iterator[_Buffer]:
        start = len(self.order)
        for number, unit in enumerate(self._expected[start : start + _MOST_PREFETCHED], start):
            if unit in self._held:
                return
            yield unit, number
            if self._layouts[unit].size * 8 >= self._largest:
                return


class _Reductions:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._policy = setup, setup.policy
        self._in_flight: deque[int] = deque()
        # From `zero_grad()` until its unit is complete, a gradient shard takes no memory.
        vacated = not (self._policy.whole_gradients or self._policy.offload_optimizer or setup.accumulating)
        self._vacant = {
            unit: _share(layout) * layout.kind.gradient.itemsize
            for unit, layout in enumerate(setup.layouts)
            if layout.kind.trainable and vacated
        }
        self.nbytes = -sum(self._vacant.values())

    def stage(self, unit: int) -> int:
        """Take a flat buffer for the unit's gradients. Returns its bytes."""
        self.nbytes += self._vacant.pop(unit, 0)
        while sum(self._in_flight) > IN_FLIGHT_BYTES or len(self._in_flight) >= self._policy.most_reductions:
            self.nbytes -= self._in_flight.popleft()
        return self._staged(unit)

    def launch(self, unit: int) -> int:
        """Returns the bytes that are needed only during the launch."""
        layout, nbytes = self._setup.layouts[unit], self._staged(unit)
        kind = layout.kind
        if self._policy.offload_optimizer and (self._setup.accumulating or kind.reduce != kind.gradient):
            nbytes += _share(layout) * kind.gradient.itemsize
        self._in_flight.append(nbytes)
        self.nbytes += nbytes
        return _share(layout) * kind.reduce.itemsize * self._setup.replicated

    def _staged(self, unit: int) -> int:
        """Stage 1 reduces the gradients where they lie, if they have the dtype for it."""
        layout = self._setup.layouts[unit]
        in_place = self._policy.whole_gradients and layout.kind.gradient == layout.kind.reduce
        return 0 if in_place else layout.size * layout.kind.reduce.itemsize


def _share(layout: Layout) -> int:
    return layout.size // (len(layout.cuts) - 1)

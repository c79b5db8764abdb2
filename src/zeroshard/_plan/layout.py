"""Where each parameter lies in its unit's flat buffer, and where the buffer is cut."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zeroshard._plan.kinds import Kind

# Parameters and shards start at multiples of this many elements: 16 bytes or more, as fast GPU kernels need.
_ALIGNMENT = 8


@dataclass(frozen=True)
class Entry:
    """One parameter's place in a flat buffer."""

    names: tuple[str, ...]  # more than one if it is tied
    shape: tuple[int, ...]
    offset: int = 0

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """A unit's flat buffer. Gaps between entries are padding."""

    name: str
    kind: Kind
    entries: tuple[Entry, ...]
    cuts: tuple[int, ...]
    merged: bool = False  # it holds several small sites, between which others may run

    @property
    def size(self) -> int:
        return self.cuts[-1]

    def owned(self, entry: Entry, rank: int) -> tuple[int, int]:
        """The range of the flattened parameter that `rank` owns, which may be empty."""
        start, stop = (min(max(cut - entry.offset, 0), entry.numel) for cut in self.cuts[rank : rank + 2])
        return start, stop


def shape_of_piece(shape: Sequence[int], owned: int) -> tuple[int, ...]:
    """The shape in which an optimizer sees `owned` elements of a parameter. It keeps `ndim`, which some go by."""
    return tuple(shape) if owned == math.prod(shape) else (1,) * (len(shape) - 1) + (owned,)


def equal_cuts(numel: int, ranks: int) -> tuple[int, ...]:
    """Equal, aligned ranges that together cover at least `numel` elements."""
    step = _aligned(max(-(-numel // ranks), 1))
    return tuple(range(0, step * ranks + 1, step))


def cut_equally(name: str, kind: Kind, entries: Sequence[Entry], ranks: int) -> Layout:
    placed, end = _place(entries, 0)
    return Layout(name, kind, tuple(placed), equal_cuts(end, ranks))


class Dealer:
    """Deals whole tensors out to ranks, evenly over all the units that it is given."""

    def __init__(self, ranks: int) -> None:
        self._loads = [0] * ranks
        self._dealt: Counter[tuple[int, tuple[int, ...]]] = Counter()

    def cut_between_tensors(self, name: str, kind: Kind, entries: Sequence[Entry]) -> Layout:
        hands: list[list[Entry]] = [[] for _ in self._loads]
        for entry in sorted(entries, key=lambda entry: -entry.numel):
            rank = self._next_owner(entry.shape)
            hands[rank].append(entry)
            self._loads[rank] += entry.numel
            self._dealt[rank, entry.shape] += 1
        placed: list[Entry] = []
        cuts = [0]
        for hand in hands:
            more, end = _place(hand, cuts[-1])
            placed += more
            cuts.append(end)
        return Layout(name, kind, tuple(placed), tuple(cuts))

    def _next_owner(self, shape: tuple[int, ...]) -> int:
        # Each shape is evened out first, since an optimizer's state need not grow with the elements (Adafactor).
        return min(range(len(self._loads)), key=lambda rank: (self._dealt[rank, shape], self._loads[rank]))


def _place(entries: Sequence[Entry], offset: int) -> tuple[list[Entry], int]:
    placed = []
    for entry in entries:
        placed.append(replace(entry, offset=offset))
        offset += _aligned(entry.numel)
    return placed, offset


def _aligned(numel: int) -> int:
    return -(-numel // _ALIGNMENT) * _ALIGNMENT

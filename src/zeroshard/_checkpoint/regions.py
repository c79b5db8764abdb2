"""The part of a tensor that a rank owns, and reading one such part out of those that other ranks saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from zeroshard._checkpoint.boxes import Box, boxes_of, strides_of
from zeroshard._checkpoint.tensors import Joined, Unread
from zeroshard._plan import shape_of_piece

_ELEMENTS_AT_ONCE = 1 << 22


class Region(NamedTuple):
    """A range of a flattened box. The box is the whole tensor, or a DTensor's local one."""

    box: Box
    start: int
    stop: int

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls(box := Box.whole(shape), 0, box.numel)

    @property
    def numel(self) -> int:
        return self.stop - self.start

    @property
    def shape(self) -> tuple[int, ...]:
        """As an optimizer sees it."""
        return shape_of_piece(self.box.sizes, self.numel)

    def boxes(self) -> Iterator[tuple[Box, int]]:
        """The boxes of the whole tensor that make it up, each with its start in the region."""
        for box in boxes_of(self.box.sizes, self.start, self.stop):
            yield box.out_of(self.box), box.extent(self.box.sizes)[0] - self.start

    def needed_for(self, target: "Region") -> "Region | None":
        """Its shortest part that holds all which it shares with `target`, if that is anything."""
        if self.box == target.box:
            extents = [(max(self.start, target.start), min(self.stop, target.stop))]
        elif self.box.overlap(target.box).numel:
            shared = (own.overlap(other) for own, _ in self.boxes() for other, _ in target.boxes())
            extents = [box.within(self.box).extent(self.box.sizes) for box in shared if box.numel]
        else:
            return None
        start, stop = min((start for start, _ in extents), default=0), max((stop for _, stop in extents), default=0)
        return Region(self.box, start, stop) if start < stop else None


def rearranged(pieces: Sequence[tuple[Region, Unread]], target: Region) -> Unread:
    """The target's values, flat. `pieces` are at least one, hold those of their regions, and are in order."""
    dtype, parts = pieces[0][1].dtype, []
    for region, values in pieces:
        if (needed := region.needed_for(target)) is not None:
            parts.append((needed, values.cut(needed.start - region.start, needed.stop - region.start)))
    if all(region.box == target.box for region, _ in parts):
        return Joined(dtype, (target.numel,), [(values, 0, values.numel) for _, values in parts])
    tiles = {
        box.within(target.box): values.cut(start, start + box.numel)
        for region, values in parts
        for box, start in region.boxes()
    }
    return Tiled(dtype, target.box.sizes, tiles).cut(target.start, target.stop)


@dataclass(frozen=True, eq=False)
class Tiled(Unread):
    """A tensor that is made of boxes. They may reach beyond it, and need cover only what is read."""

    tiles: Mapping[Box, Unread]

    def read_into(self, out: Tensor, start: int = 0) -> None:
        for first in range(start, stop := start + out.numel(), _ELEMENTS_AT_ONCE):
            for box in boxes_of(self.shape, first, min(first + _ELEMENTS_AT_ONCE, stop)):
                self._read_box(box, out.narrow(0, box.extent(self.shape)[0] - start, box.numel))

    def _read_box(self, box: Box, out: Tensor) -> None:
        for tile, stored in self.tiles.items():
            if (shared := box.overlap(tile)).numel:
                first, last = shared.within(tile).extent(tile.sizes)
                if shared == box and last - first == box.numel:
                    stored.read_into(out, first)
                    continue
                values = stored.cut(first, last).read().as_strided(shared.sizes, strides_of(tile.sizes))
                out.view(box.sizes)[shared.within(box).slices].copy_(values)

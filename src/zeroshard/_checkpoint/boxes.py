"""Boxes in a tensor, which torch.distributed.checkpoint deals in, and the ranges of a flat tensor, which we deal in."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

_MOST_CUT_DIMENSIONS = 8


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(offset + size for offset, size in zip(self.offsets, self.sizes, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.offsets, self.ends))

    def overlap(self, other: "Box") -> "Box":
        offsets, ends = tuple(map(max, self.offsets, other.offsets)), map(min, self.ends, other.ends)
        return Box(offsets, tuple(max(end - offset, 0) for offset, end in zip(offsets, ends, strict=True)))

    def within(self, outer: "Box") -> "Box":
        """With offsets that count from the corner of `outer`."""
        return Box(tuple(own - other for own, other in zip(self.offsets, outer.offsets, strict=True)), self.sizes)

    def out_of(self, outer: "Box") -> "Box":
        """Undo `within`."""
        return Box(tuple(own + other for own, other in zip(self.offsets, outer.offsets, strict=True)), self.sizes)

    def extent(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shortest range of the flattened tensor that holds the box."""
        strides = strides_of(shape)
        first = sum(offset * stride for offset, stride in zip(self.offsets, strides, strict=True))
        return first, first + span_of(self.sizes, strides)


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of its storage lie between a strided tensor's first and last, with both."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) if all(sizes) else 0


def boxes_of(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up a range of the flattened tensor, in order: at most two for each dimension."""
    if not shape and start < stop:
        yield Box((), ())
    strides = strides_of(shape)
    while shape and start < stop:
        offsets = tuple(start // stride % size for size, stride in zip(shape, strides, strict=True))
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min(shape[dim] - offsets[dim], (stop - start) // strides[dim])
        yield Box(offsets, (*[1] * dim, count, *shape[dim + 1 :]))
        start += count * strides[dim]


def cover_once(boxes: Iterable[Box], shape: Sequence[int]) -> bool:
    """Whether each element is in exactly one box.

    A box is a signed sum of the regions that run from each of its corners to the tensor's far corner. The boxes add
    up to the tensor if all regions cancel but the one from the origin. Comparing them in pairs would be quadratic.
    """
    corners: Counter[tuple[int, ...]] = Counter()
    for box in boxes:
        sides = list(zip(box.offsets, box.ends, shape, strict=True))
        if not all(0 <= first < end <= size for first, end, size in sides):
            return False
        if sum(end < size for _, end, size in sides) > _MOST_CUT_DIMENSIONS:
            return False
        for corner in product(*([(first, 1), (end, -1)][: 1 + (end < size)] for first, end, size in sides)):
            corners[tuple(place for place, _ in corner)] += math.prod(sign for _, sign in corner)
    return {corner: count for corner, count in corners.items() if count} == (
        {(0,) * len(shape): 1} if all(shape) else {}
    )

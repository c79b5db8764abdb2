"""Summing 16-bit gradients in fp32 a chunk at a time, so that no whole unit is ever held in fp32.

Gradient shards are allocated as backward reaches them, so their memory peaks at its end. Only the units there pay the
further collectives. A flat buffer is seen as one row for each rank, and a chunk is some of its columns.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from zeroshard._engine.comm.transport import Transport
from zeroshard._plan import Layout, equal_cuts

_MOST_CHUNKS = 12
_LEAST_COLUMNS = 1 << 19  # smaller messages leave a link idle
_MOST_RANKS = 8  # more span hosts, where each collective has a long latency


def chunk_columns(layouts: Sequence[Layout]) -> list[int]:
    """For each unit, the width of its chunks, or 0 if it is reduced whole. It is the same on all ranks."""
    widths, later = [], 0  # the elements of the shards that backward fills after this one
    for layout in layouts:
        kind, ranks = layout.kind, len(layout.cuts) - 1
        count = min(layout.size // ranks // _LEAST_COLUMNS, _MOST_CHUNKS)
        widened = kind.compute.itemsize == 2 and kind.reduce == kind.gradient == torch.float32
        regular = 1 < ranks <= _MOST_RANKS and layout.cuts == equal_cuts(layout.size, ranks)
        chunked = widened and regular and count > 1 and later < 2 * layout.size
        widths.append(equal_cuts(layout.size // ranks, count)[1] if chunked else 0)
        later += layout.size // ranks * kind.trainable
    return widths


def reduce_in_chunks(transport: Transport, buffer: Tensor, room: Tensor, target: Tensor | None, *, add: bool) -> None:
    """As `Transport.reduce`, through `room`, which holds one chunk in fp32.

    With no `target`, each mean's two halves take the place of its column's first two elements, for `take_mean`.
    """
    size, rank = transport.peers.size, transport.peers.rank
    rows, width = buffer.view(size, -1), len(room) // size
    for start in range(0, rows.shape[1], width):
        part = rows[:, start : start + width]
        chunk = room[: part.numel()].view(part.shape).copy_(part)
        mean = chunk[rank] if target is None else target[start : start + width]
        transport.reduce(range(0, part.numel() + 1, len(mean)), chunk.view(-1), mean, add=add)
        if target is None:
            part[:2].view(torch.int16).copy_(_halves(mean))


def take_mean(target: Tensor, buffer: Tensor) -> None:
    """Move the mean that `reduce_in_chunks` has left in `buffer` to `target`."""
    _halves(target).copy_(buffer[: 2 * len(target)].view(torch.int16).view(2, -1))


def _halves(values: Tensor) -> Tensor:
    return values.view(torch.int16).view(-1, 2).T

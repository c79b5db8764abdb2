"""Checksums of weights that do not depend on how the ranks cut them.

One is a weighted sum of a tensor's bits, modulo 2**64, with a weight for each position. So it is the sum of the
checksums of its pieces, and nothing is gathered. The weights are odd, so no change of a single element goes unnoticed.
"""

import functools
import hashlib

import numpy as np
import torch
from torch import Tensor

from zeroshard._checkpoint.boxes import strides_of
from zeroshard._checkpoint.holdings import Held

MODULUS = 1 << 64

# These numbers, and the seeds below, are part of the format.
_BLOCK = 1 << 18
_WORDS = {1: torch.uint8, 2: torch.int16}  # by an element's bytes; wider ones are taken 4 bytes at a time


class Summer:
    """A word's weight is that of its place in its block, times one for the block."""

    @functools.cached_property
    def _weights(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(hashlib.shake_128(b"zeroshard").digest(8 * _BLOCK), "<i8") | 1)

    def of_piece(self, held: Held, dtype: torch.dtype | None = None) -> int:
        """That of this rank's piece, rounded to `dtype`."""
        with held.piece().lend() as piece:
            self._weights, flat = self._weights.to(piece.device), piece.detach().reshape(-1)
            if held.region.box.sizes == held.shape:
                return self._of_range(flat, held.region.start, dtype or flat.dtype)
            return self._of_box(flat, held, dtype or flat.dtype)

    def _of_range(self, piece: Tensor, start: int, dtype: torch.dtype) -> int:
        word, words = _words_of(dtype)
        length, stop, sums = _BLOCK // words, start + piece.numel(), {}
        for block in range(start // length, -(-stop // length)):
            first, last = max(start, block * length), min(stop, (block + 1) * length)
            bits = piece[first - start : last - start].to(dtype).contiguous().view(word)
            sums[block] = (bits * self._weights.narrow(0, first % length * words, bits.numel())).sum()
        totals = torch.stack([*sums.values()]).tolist() if sums else []
        return sum(total * _weight_of(block) for block, total in zip(sums, totals, strict=True)) % MODULUS

    def _of_box(self, piece: Tensor, held: Held, dtype: torch.dtype) -> int:
        """The elements lie apart in the whole tensor, so the place of each is worked out."""
        (word, words), (box, start, _) = _words_of(dtype), held.region
        blocks = np.array([_weight_of(block) for block in range(-(-held.numel * words // _BLOCK))], np.uint64)
        of_blocks, total = (
            torch.from_numpy(blocks.view(np.int64)).to(piece.device),
            piece.new_zeros((), dtype=torch.int64),
        )
        for first in range(0, piece.numel(), _BLOCK):
            bits = piece[first : first + _BLOCK].to(dtype).contiguous().view(word).view(-1, words)
            in_box = torch.arange(start + first, start + first + len(bits), device=piece.device)
            sides = zip(box.offsets, box.sizes, strides_of(box.sizes), strides_of(held.shape), strict=True)
            in_whole = sum((in_box // inner % size + offset) * outer for offset, size, inner, outer in sides)
            places = torch.as_tensor(in_whole)[:, None] * words + torch.arange(words, device=piece.device)
            total += (bits * self._weights[places % _BLOCK] * of_blocks[places // _BLOCK]).sum()
        return int(total) % MODULUS


def _words_of(dtype: torch.dtype) -> tuple[torch.dtype, int]:
    word = _WORDS.get(dtype.itemsize, torch.int32)
    return word, dtype.itemsize // word.itemsize


def _weight_of(block: int) -> int:
    return int.from_bytes(hashlib.shake_128(b"block %d" % block).digest(8), "little") | 1

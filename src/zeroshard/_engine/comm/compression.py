"""Gradients as block-scaled integers, rounded at random so that the rounding has no bias."""

import torch
from torch import Tensor

from zeroshard._engine.device import Device

_BLOCK = 256  # elements that share one fp32 scale


class Compressor:
    """The coded form of a range is its blocks' scales, then its integers, padded to whole blocks."""

    def __init__(self, bits: int, device: Device) -> None:
        self._dtype = torch.int8 if bits == 8 else torch.int16
        self._limit = 2 ** (bits - 1) - 1
        self._chunk = device.elements_at_once
        self._generator = torch.Generator(device.where)  # not the user's random stream

    def coded_bytes(self, numel: int) -> int:
        return -(-numel // _BLOCK) * (4 + _BLOCK * self._dtype.itemsize)

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def encode(self, values: Tensor, coded: Tensor) -> None:
        scales, integers = self._sections(coded)
        for start in range(0, values.numel(), self._chunk):
            chunk = values[start : start + self._chunk].float()
            if chunk.numel() % _BLOCK:
                chunk = torch.nn.functional.pad(chunk, (0, -chunk.numel() % _BLOCK))
            blocks = chunk.view(-1, _BLOCK)
            rows = slice(start // _BLOCK, start // _BLOCK + len(blocks))
            # An inf or NaN makes its block's scale one too, and so reaches the loss scaler.
            scale = torch.div(blocks.abs().amax(1, keepdim=True), self._limit, out=scales[rows])
            noise = torch.rand(blocks.shape, generator=self._generator, device=blocks.device)
            noise.addcdiv_(blocks, scale).floor_().nan_to_num_(0.0).clamp_(-self._limit, self._limit)
            integers[rows].copy_(noise)

    def decode(self, coded: Tensor, values: Tensor, *, add: bool) -> None:
        """Set `values` to what was coded, or add that to them."""
        scales, integers = self._sections(coded)
        for start in range(0, values.numel(), self._chunk):
            target = values[start : start + self._chunk]
            rows = slice(start // _BLOCK, (start + self._chunk) // _BLOCK)
            decoded = (integers[rows] * scales[rows]).flatten()[: target.numel()]
            (target.add_ if add else target.copy_)(decoded)

    def _sections(self, coded: Tensor) -> tuple[Tensor, Tensor]:
        blocks = coded.numel() // self.coded_bytes(_BLOCK)
        scales, integers = coded[: 4 * blocks].view(torch.float32), coded[4 * blocks :].view(self._dtype)
        return scales.view(blocks, 1), integers.view(blocks, _BLOCK)

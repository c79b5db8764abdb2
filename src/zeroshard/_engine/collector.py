"""This rank's own gradients for one unit, on their way into the flat buffer that is reduced."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import version_of

if TYPE_CHECKING:
    from zeroshard._engine.unit import Member, Unit

# A gradient, or the two factors whose product it is, with the version counter of the first.
_Held = tuple["Member", Tensor, Tensor | None, int]


class Collector:
    """On a CPU it holds gradients back, up to a third of the unit's bytes.

    The buffer is then needed late, when the unit before has been sent, so one buffer serves both. And Python makes
    many small copies much faster in one loop than between autograd's kernels.
    What is held must not depend on timing: a copied factor may have other strides, and so round differently.
    """

    def __init__(self, unit: "Unit", open_buffer: Callable[[], Tensor]) -> None:
        self._unit = unit
        self._open = open_buffer
        self._buffer: Tensor | None = None
        self._filled: set[int] = set()  # members with values in it
        self._held: list[_Held] = []
        self._held_bytes = 0
        self._most_held = unit.size * unit.kind.reduce.itemsize // 3 if unit.engine.device.type == "cpu" else -1
        # Scaling on the way into the buffer is free, and keeps a sum in half precision from overflowing. Only a
        # stage 1 buffer that is narrower than the sum is scaled later. A tensor is quicker to pass than a number.
        later = unit.engine.config.stage == 1 and unit.kind.gradient != unit.kind.reduce
        self._share = 1.0 if later else 1 / unit.engine.transport.peers.size
        wide = torch.promote_types(unit.kind.reduce, torch.float32)
        self._share_tensor = torch.tensor(self._share, dtype=wide, device="cpu")

    def add(self, member: "Member", values: Tensor, factor: Tensor | None = None) -> None:
        """Add `values`, or `values @ factor`, now or later."""
        if values.layout != torch.strided:
            values = values.to_dense()
        self._held_bytes += values.nbytes if factor is None else values.nbytes + factor.nbytes
        if self._held_bytes > self._most_held or (factor is not None and self._unit.engine.config.stage == 1):
            self.add_now(member, values, factor)
        elif factor is None:
            self._held.append((member, values, None, version_of(values)))
        else:  # these are activations and their gradients, which some layers overwrite in backward
            self._held.append((member, own := values.clone(), factor.clone(), version_of(own)))

    def add_now(self, member: "Member", values: Tensor, factor: Tensor | None = None) -> None:
        self.flush()
        self._write(member, values, factor)

    def add_rows(self, member: "Member", indices: Tensor, rows: Tensor) -> None:
        """Add a gradient that is zero but for these rows."""
        self.flush()
        target, filled = self._slot(member)
        (target if filled else target.zero_()).index_add_(0, indices, rows, alpha=self._share)

    def discard(self, indices: set[int]) -> None:
        self._filled -= indices
        if self._held:
            self._held = [entry for entry in self._held if entry[0].index not in indices]

    def flush(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        for member, values, factor, version in held:
            if version_of(values) != version:
                raise UnsupportedError(
                    f"The gradient of {member.name} is also that of another tensor, and was changed in place during "
                    "backward. A hook or an autograd.Function must return a new tensor, and leave its argument alone."
                )
            self._write(member, values, factor)

    def seal(self) -> Tensor | None:
        """The flat buffer to reduce, if this rank has anything to give. Further gradients go to another."""
        self.flush()
        unit, buffer, filled = self._unit, self._buffer, self._filled
        self._buffer, self._filled = None, set()
        if buffer is None or not filled:
            return None
        end = 0
        for member in unit.members:
            if member.index in filled:
                if member.offset > end:
                    buffer[end : member.offset].zero_()
                end = member.offset + member.numel
        if end < unit.size:
            buffer[end:].zero_()
        if buffer.dtype == unit.kind.reduce:
            return buffer
        transport = unit.engine.transport
        return transport.pool.take(unit.size, unit.kind.reduce).copy_(buffer).div_(transport.peers.size)

    def _write(self, member: "Member", values: Tensor, factor: Tensor | None) -> None:
        target, filled = self._slot(member)
        if factor is not None:
            target.addmm_(values, factor, beta=int(filled), alpha=self._share)
        elif filled:
            target.add_(values, alpha=self._share)
        elif values.dtype == target.dtype:
            torch.mul(values, self._share_tensor, out=target)
        else:
            target.copy_(values).mul_(self._share_tensor)

    def _slot(self, member: "Member") -> tuple[Tensor, bool]:
        """The member's place in the buffer, and whether it holds values already."""
        if self._buffer is None:
            self._buffer = self._open()
        filled = member.index in self._filled
        self._filled.add(member.index)
        return self._buffer.as_strided(member.shape, member.strides, member.offset), filled

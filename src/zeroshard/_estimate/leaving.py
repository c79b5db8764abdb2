"""Activation offload in a trace: saved tensors are let go of, and made anew, when the real ones would be."""

import math
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zeroshard._estimate.shapes import META
from zeroshard._torch_private import storage_number


@dataclass(eq=False)
class _Memory:
    """That of one storage. It lives as long as a saved tensor lies in it."""

    nbytes: int
    held: Tensor | None  # None while it is only on the host


@dataclass(eq=False)
class _Segment:
    """All that is saved from one block's entry to the next."""

    leaves: bool
    earlier: "_Segment | None"
    memories: weakref.WeakValueDictionary[int | None, _Memory] = field(default_factory=weakref.WeakValueDictionary)


class Leaving:
    """Its `pack` and `unpack` are saved-tensor hooks. A segment is on the device while its neighbour runs."""

    def __init__(self, share: float, blocks: int, resident: Collection[int | None]) -> None:
        """`resident` are the storages of weights and buffers."""
        self.host_bytes = 0
        self._leaving, self._resident = min(math.ceil(share * blocks), blocks - 1), resident
        self._open = _Segment(True, None)
        self._present: list[_Segment] = []
        self._reached: _Segment | None = None
        self._nothing = torch.empty(0, dtype=torch.uint8, device=META)
        self._dropped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # in vain, if they are still here

    def begin(self, block: int) -> None:
        """Forward has come to this block, or past the last."""
        self._keep_only([self._open])
        self.host_bytes += sum(memory.nbytes for memory in self._open.memories.values())
        self._open = _Segment(block < self._leaving, self._open)

    def pack(self, tensor: Tensor) -> Any:
        segment, number = self._open, storage_number(tensor)
        movable = type(tensor) is Tensor and number is not None and number not in self._resident and tensor.dim() > 0
        if not (segment.leaves and movable and tensor.untyped_storage().device == META):
            return segment, tensor.detach(), None
        if (storage := tensor.untyped_storage()) in self._dropped:
            return segment, tensor.detach(), None
        memory = segment.memories.setdefault(number, _Memory(storage.nbytes(), tensor.detach()))
        return segment, memory, (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(self, saved: Any) -> Any:
        segment, kept, outline = saved
        if segment is not self._reached:
            self._reached = segment
            self._keep_only([segment, *filter(None, [segment.earlier])])
        if outline is None:
            return kept
        dtype, *place = outline
        return (kept.held if kept.held.dtype == dtype else kept.held.view(dtype)).as_strided(*place)

    def _keep_only(self, wanted: list[_Segment]) -> None:
        for memory in [m for segment in self._present if segment not in wanted for m in segment.memories.values()]:
            if memory.held is not None:
                self._dropped.add(memory.held.untyped_storage())
            memory.held = None
        for memory in [m for segment in wanted for m in segment.memories.values() if m.held is None]:
            memory.held = self._nothing.new_empty(memory.nbytes)
        self._present = wanted

"""`memory.activation_offloading`: what autograd saves waits in pinned host memory.

A *segment* is all that is saved from one block's entry to the next. It is copied out while the following block runs,
and comes back while backward runs through that block, so two segments are on the device at a time.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._engine import BINDINGS
from zeroshard._engine.device import Cause, Device, Stream, Work, plain
from zeroshard._torch_private import (
    base_of,
    foreach_copy,
    is_virtual_zero,
    never_compiled,
    saved_tensor_hooks,
    storage_number,
    version_counter_of,
    version_of,
)

ALIGNMENT_BYTES = 512  # the allocator's. Kernels are picked by their operands' alignment, so a copy must keep it
_LEAST_USE = 0.25  # a view of so much of its storage takes all of it along, since its siblings will want the rest


@dataclass(eq=False)
class _Stretch:
    """Bytes of one storage, on the device, on the host or on both. It lives as long as a saved tensor lies in it."""

    on_device: Tensor | None
    storage: weakref.ref[torch.UntypedStorage]
    on_host: Tensor | None = None


@dataclass(eq=False)
class _Segment:
    place: int  # 0 before the first block, i + 1 for block i, and one more after the last
    leaves: bool
    earlier: "weakref.ref[_Segment] | None"
    stretches: weakref.WeakValueDictionary[Any, _Stretch] = field(default_factory=weakref.WeakValueDictionary)
    work: Work = field(default_factory=lambda: Work(None))


@dataclass(slots=True)
class _Saved:
    segment: _Segment
    tensor: Tensor  # with a stretch, it has only the dtype and the version counter
    version: int
    stretch: _Stretch | None = None
    outline: tuple[Any, ...] = ()  # its offset in the stretch in bytes, its shape and its strides


class Offloader:
    """Its `pack` and `unpack` are saved-tensor hooks."""

    def __init__(self, device: Device) -> None:
        self.last_leaving = -1  # the last place whose segments leave the device
        self.on_save: Callable[[int, Tensor], None] | None = None  # called with a place, for those who measure
        self.on_reach: Callable[[int], None] | None = None
        self._device = device
        self._open: _Segment | None = None
        self._reached: _Segment | None = None
        self._present: list[_Segment] = []  # those that are on their way out, or that backward has brought back
        self._shared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        weakref.finalize(self, _abandon, self._present).atexit = False

    def begin(self, place: int) -> None:
        """Forward has come to this place."""
        self._keep_only([])
        ended, self._reached = self._open, None
        if ended is not None and (stretches := list(ended.stretches.values())):
            with plain():
                for stretch in stretches:
                    assert stretch.on_device is not None
                    stretch.on_host = self._device.staging(len(stretch.on_device), torch.uint8)
                ended.work = self._copy(Stream.REDUCE, stretches, to_host=True)
            self._present[:] = [ended]
        self._open = _Segment(place, place <= self.last_leaving, weakref.ref(ended) if ended else None)

    @never_compiled
    def pack(self, tensor: Tensor) -> _Saved:
        segment = self._open = self._open or _Segment(0, self.last_leaving >= 0, None)
        if self.on_save is not None:
            self.on_save(segment.place, tensor)
        leaves = segment.leaves and is_activation(tensor, self._device.where)
        if not leaves or (storage := tensor.untyped_storage()) in self._shared:
            return _Saved(segment, tensor.detach(), version_of(tensor))
        start, stop = span_of(tensor)
        with plain():
            if (stretch := segment.stretches.get(key := (storage_number(tensor), start, stop))) is None:
                data = tensor.new_empty(0, dtype=torch.uint8).set_(storage, start, (stop - start,))  # type: ignore[call-overload]
                stretch = segment.stretches[key] = _Stretch(data, weakref.ref(storage))
            outline = tensor.storage_offset() * tensor.itemsize - start, tensor.shape, tensor.stride()
            return _Saved(segment, version_counter_of(tensor), version_of(tensor), stretch, outline)

    @never_compiled
    def unpack(self, saved: _Saved) -> Tensor:
        require_version(saved.tensor, saved.version)
        # A tensor on the host is unpacked on another thread than the device's.
        if saved.segment is not self._reached and saved.tensor.device == self._device.where:
            self._reach(saved.segment)
        if saved.stretch is None:
            return saved.tensor
        data, (offset, shape, strides) = saved.stretch.on_device, saved.outline
        assert data is not None
        with plain():
            offset = (data.storage_offset() + offset) // saved.tensor.itemsize
            return saved.tensor.new_empty(0).set_(data.untyped_storage(), offset, shape, strides)

    def _reach(self, segment: _Segment) -> None:
        """Backward needs this segment now, and the one before it next."""
        self._open, self._reached = None, segment
        earlier = segment.earlier() if segment.earlier else None
        wanted = [segment] if earlier is None else [segment, earlier]
        self._keep_only(wanted)
        if self.on_reach is not None:
            self.on_reach(segment.place)
        for each in wanted:
            if away := [stretch for stretch in each.stretches.values() if stretch.on_device is None]:
                with plain():
                    for stretch in away:
                        assert stretch.on_host is not None
                        stretch.on_device = torch.empty_like(stretch.on_host, device=self._device.where)
                    each.work = self._copy(Stream.GATHER, away, to_host=False)
        self._present[:] = wanted
        self._finish(segment)

    def _keep_only(self, wanted: list[_Segment]) -> None:
        for segment in self._present:
            self._finish(segment)
            for stretch in () if segment in wanted else list(segment.stretches.values()):
                if stretch.on_host is not None:
                    stretch.on_device = None
                    # Whatever else holds it, as the model holds a mask, would make a further copy useless.
                    if (storage := stretch.storage()) is not None:
                        self._shared.add(storage)
        self._present.clear()

    def _finish(self, segment: _Segment) -> None:
        self._device.wait(segment.work)
        segment.work = Work(None)

    def _copy(self, stream: Stream, stretches: list[_Stretch], *, to_host: bool) -> Work:
        """Each stream is idle in its direction: forward reduces nothing, and the gathers come from the host too."""
        here, there = [stretch.on_device for stretch in stretches], [stretch.on_host for stretch in stretches]
        job = functools.partial(foreach_copy, *((there, here) if to_host else (here, there)), non_blocking=True)
        work = self._device.launch(stream, "a copy of activations", job, *here)  # type: ignore[arg-type]
        work.cause = Cause.OFFLOAD
        return work


def _abandon(segments: list[_Segment]) -> None:
    """The model has gone in the middle of a pass. Memory must not be used again while a copy still works on it."""
    for work in (segment.work for segment in segments):
        if work.origin is not None:
            work.origin.wait_event(work.event)


def require_version(tensor: Tensor, version: int) -> Tensor:
    """Hooks turn off autograd's own check."""
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a saved tensor is at version {version_of(tensor)}; expected {version}"
        )
    return tensor


def activations_in(tensor: Any, device: torch.device) -> Iterator[Tensor]:
    """The tensor itself, or those inside a DTensor or another wrapper."""
    if is_activation(tensor, device):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__") and not isinstance(base_of(tensor), nn.Parameter):
        for inner in (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]):
            yield from activations_in(inner, device)


def is_activation(tensor: Tensor, device: torch.device) -> bool:
    """Whether a saved tensor is plain memory on the device, and no weight."""
    if type(tensor) is not Tensor or tensor.device != device or tensor.layout != torch.strided or tensor.is_nested:
        return False
    special = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or storage_number(tensor) is None
    special = special or tensor.is_meta or is_virtual_zero(tensor)
    return not special and tensor.dim() > 0 and tensor.numel() > 0 and id(base_of(tensor)) not in BINDINGS


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage that stand for it."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, stop, whole = first * tensor.itemsize, (last + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
    return (0, whole) if stop - start >= _LEAST_USE * whole else (start - start % ALIGNMENT_BYTES, stop)


def watching_saves(notify: Callable[[Tensor], None]) -> AbstractContextManager[None]:
    """A context that shows each saved tensor to `notify`, and passes it on to the hooks in force."""
    outer = saved_tensor_hooks()

    @never_compiled
    def pack(tensor: Tensor) -> Any:
        notify(tensor)
        return outer[0](tensor) if outer else (tensor.detach(), version_of(tensor))

    @never_compiled
    def unpack(saved: Any) -> Any:
        return outer[1](saved) if outer else require_version(*saved)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def saving() -> Any:
    """What has the say on tensors that are saved now: None for autograd itself, an `Offloader`, or another's hooks.

    The engine's own hooks only take weights out, and pass the rest on to their `outer`.
    """
    hooks = saved_tensor_hooks()
    while hooks is not None and hasattr(owner := getattr(hooks[0], "__self__", hooks[0]), "outer"):
        hooks = owner.outer
    return hooks and owner

"""Work beside compute: on an accelerator's side streams, or on a thread that plays their part for a CPU."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from zeroshard._engine.device.heap import trim_heap
from zeroshard._engine.device.memory import HOST, allocate, release_constants
from zeroshard._engine.device.waits import Cause, Waits
from zeroshard._engine.device.worker import Watch, Worker, finish
from zeroshard._torch_private import foreach_norm


class Stream(IntEnum):
    GATHER = 0
    REDUCE = 1
    DOWNLOAD = 2  # the side path's. It never follows a collective that other ranks have yet to launch


_CAUSES = {Stream.GATHER: Cause.GATHERS, Stream.REDUCE: Cause.REDUCTIONS, Stream.DOWNLOAD: Cause.OFFLOAD}


@dataclass(slots=True)
class Work:
    """Something in flight. It keeps its buffers alive, so it must be waited for before it is dropped."""

    event: Any  # a `torch.Event`, a future, or None for what is done already
    what: str = ""
    buffers: tuple[Tensor, ...] = ()
    origin: torch.Stream | None = None  # the stream that allocated the buffers, and will reuse them
    cause: Cause = Cause.OFFLOAD  # to which `stats` puts down a wait for it


class Device:
    """A CPU, and the base of `Accelerator`."""

    is_host = True  # its memory is the host's, which gloo can send and neighbours can map
    caches = False  # whether its allocator keeps freed memory, so that allocating again costs nothing
    elements_at_once = 1 << 18  # for work with temporaries, which then stay in the processor's cache
    patience = 0.5  # how long a gather waits for an absent rank; the side path is about as fast as the main one

    def __init__(self, where: torch.device, watch: Watch, worker: Worker | None) -> None:
        """Without a worker, jobs are simply done."""
        self.where = where
        self.waits = Waits(where)
        self._watch = watch
        self._worker = worker

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        return allocate(numel, dtype, self.where)

    def launch(self, stream: Stream, what: str, job: Callable[[], object], *buffers: Tensor) -> Work:
        """Run `job` after what has been computed so far, and beside what comes next. Jobs keep their order."""
        if self._worker is None:
            job()
            return Work(None)
        return Work(self._worker.submit(job), what, buffers, cause=_CAUSES[stream])

    def wait(self, work: Work) -> None:
        """Make what is computed from now on follow `work`. An accelerator's host does not stop for that."""
        if work.event is not None:
            with self.waits.waiting(work.cause):
                self.synchronize(work)

    def synchronize(self, work: Work) -> None:
        """Stop this thread until `work` is done."""
        if work.event is not None:
            finish(work.event, self._watch, work.what)

    def mark(self, what: str = "the device's work") -> Work:
        """All that has been computed so far."""
        return Work(None)

    def staging(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Host memory from which a copy to the device does not stop the host."""
        return allocate(numel, dtype, HOST)

    def to_host(self, tensor: Tensor, after: Work) -> Tensor:
        """The values as of `after`, on any thread. Not through the compute stream, which may be stuck."""
        return tensor

    def norms(self, tensors: list[Tensor], order: float) -> Tensor:
        """Of flat tensors of one dtype, computed in at least fp32. An empty one has the norm 0."""
        first, filled = tensors[0], [tensor for tensor in tensors if tensor.numel()]
        dtype = torch.promote_types(first.dtype, torch.float32)
        found = iter(foreach_norm(filled, order, dtype) if filled else ())
        zero = first.new_zeros((), dtype=dtype.to_real()) if len(filled) < len(tensors) else first
        return torch.stack([next(found) if tensor.numel() else zero for tensor in tensors])

    def bind_thread(self) -> None:
        """Before a thread of ours does anything that may touch the device."""

    def host_cores(self) -> AbstractContextManager[None]:
        """A context in which this thread's work on offloaded state has the rank's share of the host's cores."""
        return nullcontext()

    def release_cache(self) -> int:
        """Give the allocator's idle memory back, and return the bytes if they are known."""
        trim_heap()
        return 0


class Accelerator(Device):
    is_host = False
    caches = True
    elements_at_once = 1 << 24
    patience = 5.0

    def __init__(self, where: torch.device, watch: Watch, neighbours: int) -> None:
        """`neighbours` counts the ranks that share this one's cores."""
        super().__init__(where, watch, None)
        self._streams = _side_streams(where)
        self._cores = len(usable_cores()) // neighbours

    def launch(self, stream: Stream, what: str, job: Callable[[], object], *buffers: Tensor) -> Work:
        side, compute = self._streams[stream], torch.accelerator.current_stream(self.where.index)
        side.wait_stream(compute)
        with side:
            job()
        return Work(side.record_event(), what, buffers, compute, _CAUSES[stream])

    def wait(self, work: Work) -> None:
        if work.event is not None:
            compute = torch.accelerator.current_stream(self.where.index)
            with self.waits.waiting(work.cause, compute):
                compute.wait_event(work.event)
            if work.origin is not None and work.origin != compute:
                work.origin.wait_event(work.event)

    def synchronize(self, work: Work) -> None:
        # `Event.synchronize` has no deadline, and would never return if a rank had stopped.
        def ready(seconds: float) -> bool:
            start = time.monotonic()
            while not work.event.query():
                if (waited := time.monotonic() - start) > seconds:
                    return False
                time.sleep(waited / 20)
            return True

        if work.event is not None and not work.event.query():
            self._watch(ready, work.what)

    def mark(self, what: str = "the device's work") -> Work:
        return Work(torch.accelerator.current_stream(self.where.index).record_event(), what)

    def staging(self, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(numel, dtype=dtype, device=HOST, pin_memory=True)

    def to_host(self, tensor: Tensor, after: Work) -> Tensor:
        self.bind_thread()
        self.synchronize(after)
        if tensor.is_cpu:
            return tensor
        stream = self._streams[Stream.DOWNLOAD]
        with _on(stream):
            copy = self.staging(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        self.synchronize(Work(stream.record_event(), "a copy from the device for the side path"))
        return copy

    def bind_thread(self) -> None:
        """A thread starts on device 0, and would make a context on another rank's GPU."""
        torch.accelerator.set_device_index(self.where.index)

    @contextmanager
    def host_cores(self) -> Iterator[None]:
        """`torchrun` leaves each rank one thread, which suits a host that only launches kernels."""
        threads = torch.get_num_threads()
        if threads == 1 and self._cores > 1:
            torch.set_num_threads(self._cores)
        try:
            yield
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)

    def release_cache(self) -> int:
        release_constants()
        reserved = torch.accelerator.memory_reserved(self.where)
        torch.accelerator.empty_cache()
        trim_heap()
        return reserved - torch.accelerator.memory_reserved(self.where)


def open_device(where: torch.device, watch: Watch, worker: Worker | None, neighbours: int) -> Device:
    return Device(where, watch, worker) if where == HOST else Accelerator(where, watch, neighbours)


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


@functools.cache
def _side_streams(device: torch.device) -> list[torch.Stream]:
    """Made once, since streams come round-robin from a pool of 32. NCCL's are from the pool of normal priority."""
    return [torch.Stream(device, priority=-1) for _ in Stream]


@contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    """As `with stream`, which only one thread at a time may use."""
    before = torch.accelerator.current_stream(stream.device_index)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)

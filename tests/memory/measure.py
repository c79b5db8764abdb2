"""Looking at a process from inside: its memory, as the kernel or the device's allocator counts it."""

import ctypes
import gc
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

import zeroshard
from tests import devices
from zeroshard._engine import sharded_of
from zeroshard._engine.device.memory import release_constants


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def mapping_of(tensor):
    """What is behind a tensor's memory: a file's path, "[heap]", or nothing if it has a mapping of its own."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, *_, name = [*line.split(maxsplit=5), ""][:6]
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < stop:
            return name


def trim_heap():
    ctypes.CDLL(None).malloc_trim(0)


def own_state(optimizer, parameters):
    """The tensors that this rank really holds for them. `optimizer.state` shows stand-ins."""
    states = optimizer.state.pieces()
    return [tensor for parameter in parameters for tensor in states[parameter].values() if tensor.dim()]


def drop_old_models():
    """A model's memory is freed once all ranks have dropped it, and maybe on another thread."""
    gc.collect()
    dist.barrier(devices.host_group())
    with torch.random.fork_rng(devices=[]):
        last = sharded_of(zeroshard.shard(torch.nn.Linear(1, 1))[0]).engine
    while not last.released:  # models are released in the order in which they were dropped
        gc.collect()
        time.sleep(0.005)
    release_constants()  # they outlive the model that needed them
    held = None
    while held != (held := resident() >> 18 if devices.current().type == "cpu" else allocated()):
        time.sleep(0.03)
        gc.collect()
        trim_heap()


def allocated():
    return torch.accelerator.memory_allocated()


@contextmanager
def device_growth():
    """As `growth`, for the memory of the accelerator."""
    drop_old_models()
    torch.accelerator.reset_peak_memory_stats()
    start, record = allocated(), SimpleNamespace()
    yield record
    record.peak, record.end = torch.accelerator.max_memory_allocated() - start, allocated() - start


@contextmanager
def growth(field="VmRSS"):
    """Gives a record whose `peak` and `end` are, afterwards, bytes above the start."""
    drop_old_models()
    start, record, stop = resident(field), SimpleNamespace(peak=0), threading.Event()

    def sample():
        while not stop.wait(0.001):
            record.peak = max(record.peak, resident(field) - start)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield record
    finally:
        stop.set()
        thread.join()
        record.end = resident(field) - start
        record.peak = max(record.peak, record.end)

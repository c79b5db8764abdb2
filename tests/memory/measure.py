"""Looking at a process from inside: its memory as the kernel counts it, and its log."""

import gc
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist

from zeroshard._coordination import coordinator_for
from zeroshard._storage import trim_heap


def resident(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def drop_old_models():
    """A model's memory is freed on another thread, once all ranks have dropped it."""
    engines = [client.engine for client in list(coordinator_for(dist.group.WORLD).clients.values())]
    gc.collect()
    deadline = time.monotonic() + 10
    for engine in (engine for engine in engines if engine.lease() is None):
        while (
            engine.units[-1].shard.numel() or any(pool.nbytes for pool in engine.pools)
        ) and time.monotonic() < deadline:
            time.sleep(0.01)
    engines = engine = None
    dist.barrier()
    gc.collect()
    trim_heap()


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

"""One rank's training loop, cut into calls that the benchmark makes from outside."""

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional as F

from benchmarks.contenders import Contender
from benchmarks.memory import trim_heap
from benchmarks.models import GPT
from benchmarks.workloads import Workload

BATCHES = 64
MAX_NORM = 0.01  # So low that clipping always scales.


def calm_gloo() -> None:
    """Keep gloo's threads from preempting a sender, as zeroshard does for those of its own group."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended meanwhile.
            if "gloo" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


class Step(NamedTuple):
    loss: float
    cpu_seconds: float
    """Of all the process's threads."""


class Trainer:
    def build(self, workload: Workload, contender: Contender) -> float:
        """Returns the seconds that the contender took to wrap the model."""
        self.workload = workload
        # Tokens follow Zipf's law. They are on the device beforehand, so that no step waits for a copy.
        zipf = (1 / torch.arange(1.0, workload.vocabulary + 1)).expand(workload.sequences, -1)
        random = torch.Generator().manual_seed(dist.get_rank() // workload.tensor_parallel)
        batches = (torch.multinomial(zipf, workload.length + 1, True, generator=random) for _ in range(BATCHES))
        self.batches = itertools.cycle([batch.to(workload.device) for batch in batches])
        torch.manual_seed(0)
        model = GPT(workload.width, workload.blocks, workload.vocabulary).to(workload.device)
        start = time.monotonic()
        self.loop = contender.wrap(model, workload)
        return time.monotonic() - start

    def forward(self) -> None:
        batch = next(self.batches)
        self.loss = F.cross_entropy(self.loop.model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

    def update(self) -> None:
        self.loop.backward(self.loss)
        if self.workload.clip:
            torch.nn.utils.clip_grad_norm_(self.loop.model.parameters(), MAX_NORM)
        self.loop.update()

    def step(self) -> Step:
        """One step's work, from the end of one forward pass to the end of the next.

        No transfer is in flight at that point. At the end of `optimizer.step()` one may be, and would finish untimed.
        """
        start = time.process_time()
        self.update()
        self.forward()
        return Step(self.loss.item(), time.process_time() - start)  # On a device, item() waits for it.

    def warm_up(self) -> None:
        """The first step makes optimizer state, and DDP rebuilds its buckets in the second."""
        self.forward()
        self.step()
        calm_gloo()
        trim_heap()  # What building the whole model has left is not training's.
        self.step()
        if self.workload.device != "cpu":
            torch.accelerator.reset_peak_memory_stats()

    def device_peak(self) -> int:
        return torch.accelerator.max_memory_allocated()

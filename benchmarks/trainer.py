"""One rank's training loop, cut into calls that the benchmark makes from outside."""

import time
from contextlib import nullcontext
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from benchmarks.contenders import Contender
from benchmarks.workloads import Workload


class Size(NamedTuple):
    tensors: int
    parameters: int
    unit_bytes: int
    """The parameters of the largest block."""

    @property
    def bytes(self) -> int:
        return 4 * self.parameters


class Turn(NamedTuple):
    loss: float
    update_seconds: float
    """From the end of backward to the end of the optimizer's step."""


class Trainer:
    def __init__(self, workload: Workload, contender: Contender) -> None:
        self.workload = workload
        self.contender = contender
        self.random = torch.Generator().manual_seed(dist.get_rank())
        self.zipf = 1 / torch.arange(1.0, workload.model.vocabulary + 1)
        text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
        self.training_text, self.validation_text = text.tensor_split([len(text) * 9 // 10])

    def build(self, lazy: bool = False) -> Size:
        if lazy:
            import zeroshard
        torch.manual_seed(0)
        with zeroshard.lazy_init() if lazy else nullcontext():
            model = self.workload.model.build()
        counts = [parameter.numel() for parameter in model.parameters()]
        unit = max(
            sum(parameter.nbytes for parameter in unit.parameters()) for unit in self.workload.model.units(model)
        )
        self.loop = self.contender.wrap(model if lazy else model.to(self.workload.device), self.workload)
        return Size(len(counts), sum(counts), unit)

    def batch(self, length: int) -> Tensor:
        count = self.workload.sequences
        if self.workload.real_text:
            windows = self.training_text.unfold(0, length + 1, 1)
            return windows[torch.randint(len(windows), (count,), generator=self.random)]
        return torch.multinomial(self.zipf.expand(count, -1), length + 1, replacement=True, generator=self.random)

    def loss_of(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.workload.device, torch.long)
        logits = self.workload.model.logits(self.loop.model, batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

    def forward(self, length: int | None = None) -> None:
        self.loss = self.loss_of(self.batch(length or self.workload.length))

    def backward(self) -> None:
        """Finish the pass that `forward` began, after accumulating the workload's other passes."""
        for _ in range(self.workload.passes - 1):
            with self.loop.model.no_sync():
                self.loop.backward(self.loss)
            self.forward()
        self.loop.backward(self.loss)

    def turn(self, clip: bool = False) -> Turn:
        """One step's work, from the end of one forward pass to the end of the next.

        No transfer is in flight at that point. At the end of `optimizer.step()` one may be, and would finish untimed.
        """
        self.backward()
        start = time.monotonic()
        if clip:
            torch.nn.utils.clip_grad_norm_(self.loop.model.parameters(), 0.01)  # So low that it always scales.
        self.loop.update()
        update_seconds = time.monotonic() - start
        self.forward()
        return Turn(self.loss.item(), update_seconds)  # On a GPU, item() waits for the device.

    def train(self, lengths: list[int]) -> None:
        """One whole step for each sequence length, ending at rest."""
        for length in lengths:
            self.forward(length)
            self.backward()
            self.loop.update()

    def validation_loss(self) -> float:
        windows = self.validation_text.unfold(0, self.workload.length + 1, self.workload.length)
        with torch.no_grad():
            return sum(self.loss_of(batch).item() * len(batch) for batch in windows.split(32)) / len(windows)

    def bytes_sent(self) -> int | None:
        return self.loop.bytes_sent()

    def device_peak(self) -> int:
        """The most device memory allocated since the last call."""
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

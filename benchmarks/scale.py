"""A 70B-parameter model at 8, 64 and 512 ranks, on paper: nothing here communicates."""

import json
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.results import Figure, figure

RANKS = (8, 64, 512)
SETTINGS = {"stage": 3, "precision": "bf16"}
ROUND_TRIP_SECS = 100e-6
MESSAGE_SECS = 10e-6  # for the arbiter's system call that reads or writes one message


class Layer(nn.Module):
    """The nine tensors of a Llama layer, all used."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        sizes = (width, width // 8, width // 8, width * 7 // 2, width * 7 // 2)
        self.q, self.k, self.v, self.gate, self.up = (nn.Linear(width, size, bias=False) for size in sizes)
        self.out, self.down = nn.Linear(width, width, bias=False), nn.Linear(width * 7 // 2, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norms[0](x)
        x = x + self.out(self.q(h) * (self.k(h) * self.v(h)).sum())
        h = self.norms[1](x)
        return x + self.down(self.gate(h) * self.up(h))


def llama(width: int) -> nn.Sequential:
    """At width 8192 it has the shapes of Llama 2 70B."""
    vocabulary = 32000 * width // 8192
    layers = (Layer(width) for _ in range(80))
    return nn.Sequential(
        nn.Embedding(vocabulary, width), *layers, nn.RMSNorm(width), nn.Linear(width, vocabulary, False)
    )


def engine_seconds(ranks: int) -> tuple[float, float]:
    """The time that sharding adds to a step of rank 0, and the votes in one. In a process of its own."""
    from zeroshard import Config
    from zeroshard._coordination import Coordinator
    from zeroshard._engine import assemble
    from zeroshard._transport.collective import CollectiveTransport

    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    # A coordinator of one rank grants every vote at once. It is then told that it has the whole fake group.
    coordinator = Coordinator(dist.new_group([0]))
    coordinator.group, coordinator.size, coordinator.names = dist.group.WORLD, ranks, list(range(ranks))

    def collectives(peers: object, device: torch.device, wanted: str, capacity: int, retain: bool) -> object:
        return CollectiveTransport(peers, coordinator.group, device, retain=retain)

    def step_seconds(sharded: bool) -> float:
        model = llama(16)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if sharded:
            with mock.patch("zeroshard._engine.assembly.open_transport", collectives):
                units = [Layer, model[0], model[-1]]  # as the plan of the full-size model has them
                assemble(model, [optimizer], Config(stage=3), coordinator, torch.device("cpu"), units=units)
        times = []
        for _ in range(9):
            votes.clear()
            start = time.process_time()
            model(torch.zeros(1, dtype=torch.long)).sum().backward()
            optimizer.step()
            model.zero_grad()
            times.append(time.process_time() - start)
        return median(times[2:])

    votes: list[object] = []
    tell = coordinator.tell
    coordinator.tell = lambda want: votes.append(want) or tell(want)
    plain = step_seconds(False)
    return step_seconds(True) - plain, len(votes)


def arbiter_seconds(ranks: int) -> float:
    """The arbiter's own time for one vote in which all ranks agree, parsing included."""
    from zeroshard._coordination.arbiter import Arbiter
    from zeroshard._coordination.protocol import Ask, Want, encode

    arbiter = Arbiter(list(range(ranks)), lambda to, thread, message: encode(message))
    line = encode(vars(Want(Ask.GATHER, [1, "parameter", 40], "reading layers.40", counts={"0/cuda": 1})))
    start = time.process_time()
    for _ in range(100):
        for rank in range(ranks):
            arbiter.want(rank, Want(**json.loads(line)), now=0)
        arbiter.decide(now=0)
    return (time.process_time() - start) / 100


def scale(scratch: Path) -> Iterator[Figure]:
    """A model with the shapes of Llama 2 70B at stage 3. Memory is `estimate`'s, from the plan, in bf16 with Adam and
    without activations. The engine's time is what sharding adds to a step of rank 0, on PyTorch's fake process group,
    for the same 723 tensors and the same units at width 16, so that arithmetic costs nothing. The cost of votes is an
    estimate: for each vote, the arbiter's measured time, a round trip of 100 µs, and 10 µs for each message that the
    arbiter reads or writes. On a GPU both are host time, which runs beside the device's."""
    import zeroshard

    with torch.device("meta"):
        model = llama(8192)
    yield figure("Parameters, billions", sum(p.numel() for p in model.parameters()) / 1e9)
    seconds = {}
    for ranks in RANKS:
        held = zeroshard.estimate(model, ranks, **SETTINGS)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds[ranks], votes = process.submit(engine_seconds, ranks).result(timeout=300)
        vote = arbiter_seconds(ranks) + ROUND_TRIP_SECS + 2 * ranks * MESSAGE_SECS
        yield figure(f"{ranks} ranks: model state per rank, GB", held.state_bytes / 1e9)
        yield figure(f"{ranks} ranks: allowance for transfer buffers, GB", held.buffer_bytes / 1e9)
        yield figure(f"{ranks} ranks: the engine's time per step, ms", 1000 * seconds[ranks])
        yield figure(f"{ranks} ranks: {votes} votes per step, ms (estimate)", 1000 * votes * vote)
    yield figure(
        "Growth of the engine's time from 64 to 512 ranks (bound: the ranks')", seconds[512] / seconds[64], "≤", 8
    )

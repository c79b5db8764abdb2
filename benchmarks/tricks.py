"""What each thing that the engine does only for CPU ranks is worth. One that gains under 3% does not earn its code."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.compare import ratio, side_by_side
from benchmarks.contenders import Contender, Loop, ours, sharded
from benchmarks.models import GPT
from benchmarks.results import Figure, Row
from benchmarks.workloads import Options, Workload

MEDIUM = Workload(width=512, blocks=6, vocabulary=4096, clip=True)
COMPRESSED = {"memory": {"gradient_compression": True}}


def collectives(peers: Any, wire: Any, device: Any, *, retain: bool) -> Any:
    from zeroshard._engine.comm import CollectiveTransport

    return CollectiveTransport(peers, dist.group.WORLD, device, retain=retain)


def new_buffer(pool: Any, numel: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(numel, dtype=dtype)


def patched(target: str, value: Any, model: GPT, workload: Workload, **settings: Any) -> Loop:
    mock.patch(f"zeroshard._engine.{target}", value).start()
    return sharded(model, workload, stage=3, transport="network", **settings)


def without(trick: str, target: str, value: Any, **settings: Any) -> Contender:
    return Contender(f"Without {trick}", partial(patched, target, value, **settings))


def tricks(options: Options) -> Iterator[Row | Figure]:
    """A GPT of 23M parameters with clipping, at stage 3, with 128 tokens on each of 2 CPU ranks over the network, and
    malloc left alone. Each contender lacks one thing. `stage-3` shows what shared memory is worth."""
    groups = [
        [
            ours(3, "network", transport="network"),
            without("direct sends", "comm.choice.DirectTransport", collectives),
            Contender("Without a thread for transfers", ours(3, transport="network", overlap={"enabled": False}).wrap),
            without("reuse of buffers", "device.Pool.take", new_buffer),
        ],
        [
            ours(3, "network, compressed", transport="network", **COMPRESSED),
            without("small chunks in compression", "device.Device.elements_at_once", 1 << 24, **COMPRESSED),
        ],
    ]
    for contenders in groups:
        whole, *lacking = runs = side_by_side(MEDIUM, contenders, replace(options, tuned_malloc=False))
        yield from (run.row() for run in runs)
        for run in lacking:
            yield ratio(f"{run.label}: step over the step with it", run.seconds, whole.seconds, "≥", 1.03)

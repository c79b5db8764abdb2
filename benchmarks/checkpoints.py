"""Saving, loading and exporting, beside `torch.distributed.checkpoint` (DCP) on an FSDP2 model."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.contenders import CONTENDERS, Contender, ours
from benchmarks.job import Job, idle
from benchmarks.memory import MIB
from benchmarks.results import Figure, figure
from benchmarks.trainer import Size, Trainer
from benchmarks.workloads import BASE_MODEL, CORE_MODEL, TENFOLD_MODEL, Workload

REPEATS = 3


def save(trainer: Trainer, path: Path) -> None:
    import zeroshard

    zeroshard.save(path, trainer.loop.model, trainer.loop.optimizer)


def stall(trainer: Trainer, path: Path) -> float:
    """Seconds until a non-blocking save returns."""
    import zeroshard

    start = time.monotonic()
    future = zeroshard.save(path, trainer.loop.model, trainer.loop.optimizer, blocking=False)
    seconds = time.monotonic() - start
    future.result()
    return seconds


def load(trainer: Trainer, path: Path) -> None:
    import zeroshard

    zeroshard.load(path, trainer.loop.model, trainer.loop.optimizer)


def export(trainer: Trainer, path: Path) -> None:
    import zeroshard

    zeroshard.export(trainer.loop.model, path)


def defragment(trainer: Trainer) -> None:
    import zeroshard

    zeroshard.defragment(trainer.loop.model)


def dcp_save(trainer: Trainer, path: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = get_state_dict(trainer.loop.model, trainer.loop.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=path)


def dcp_load(trainer: Trainer, path: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, optimizer = get_state_dict(trainer.loop.model, trainer.loop.optimizer)
    state = {"model": model, "optimizer": optimizer}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        trainer.loop.model, trainer.loop.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


@contextmanager
def trained(workload: Workload, contender: Contender, **options: float) -> Iterator[tuple[Job, Size]]:
    """A job after one step, so that it has optimizer state."""
    with Job(workload, contender, **options) as job:
        size = job.call(Trainer.build).values[0]
        job.call(Trainer.train, [16])
        yield job, size


def round_trips(path: Path, *trips: tuple[Job, Callable, Callable]) -> list[tuple[float, float]]:
    """The median seconds to save and to load for each (job, save, load), taken in turn."""
    times: list[list[tuple[float, float]]] = [[] for _ in trips]
    for _ in range(REPEATS):
        for own, (job, write, read) in zip(times, trips, strict=True):
            own.append((job.call(write, path).seconds, job.call(read, path).seconds))
            shutil.rmtree(path)
    return [(median(saved for saved, _ in own), median(loaded for _, loaded in own)) for own in times]


def checkpoint_speed(scratch: Path) -> Iterator[Figure]:
    """The core model and its AdamW state at stage 3 on 2 ranks, beside `torch.distributed.checkpoint` (DCP) on FSDP2.
    Medians of 3, taken in turn. Both load from the page cache."""
    workload, path, stalls = Workload(CORE_MODEL), scratch / "checkpoint", []
    with trained(workload, ours(3)) as (job, _), trained(workload, CONTENDERS["fsdp2"]) as (peer, _):
        (saved, loaded), (dcp_saved, dcp_loaded) = round_trips(path, (job, save, load), (peer, dcp_save, dcp_load))
        for _ in range(REPEATS):
            stalls.append(max(job.call(stall, path).values))
            shutil.rmtree(path)
    yield figure("Save, s (bound: DCP's)", saved, "≤", dcp_saved)
    yield figure("Load, s (bound: DCP's)", loaded, "≤", dcp_loaded)
    yield figure("Stall of a non-blocking save over a blocking one", median(stalls) / saved, "≤", 1 / 3)


def checkpoint_memory(scratch: Path) -> Iterator[Figure]:
    """The most that a rank's private memory grows, plus any new shared memory, for the core model at stage 3 on
    2 ranks. Idle memory is given back before each call, so that none can hide the growth."""
    with trained(Workload(CORE_MODEL), ours(3), sample_secs=0.001) as (job, size):

        def extra_mib(function: Callable, path: Path) -> float:
            job.call(defragment)
            shared = job.call(idle).peak.shared
            peak = job.call(function, path).peak
            return (peak.growth + max(0, peak.shared - shared)) / MIB

        two_units = 2 * size.unit_bytes / MIB
        yield figure("Save, MiB (bound: two units)", extra_mib(save, scratch / "checkpoint"), "≤", two_units)
        yield figure("Load, MiB (bound: two units)", extra_mib(load, scratch / "checkpoint"), "≤", two_units)
        exported = extra_mib(export, scratch / "export")
    largest = max(file.stat().st_size for file in (scratch / "export").iterdir())
    yield figure("Export, MiB (bound: its largest file)", exported, "≤", largest / MIB)


def checkpoint_scale(scratch: Path) -> Iterator[Figure]:
    """GPTs of width 512 with 3 and with 37 blocks, at stage 3 on 2 ranks. Medians of 3, taken in turn."""
    with (
        trained(Workload(BASE_MODEL), ours(3)) as (small, small_size),
        trained(Workload(TENFOLD_MODEL), ours(3)) as (large, large_size),
    ):
        before, after = round_trips(scratch / "checkpoint", (small, save, load), (large, save, load))
    growth = large_size.parameters / small_size.parameters
    for verb, short, long in zip(("save", "load"), before, after, strict=True):
        yield figure(f"Growth of the time to {verb} (bound: the model's)", long / short, "≤", growth)

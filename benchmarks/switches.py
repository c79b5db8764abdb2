"""What each memory switch saves and costs. A study is a function that yields figures; its docstring is its method."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from benchmarks.contenders import Contender, ours
from benchmarks.job import Job, idle
from benchmarks.memory import MIB
from benchmarks.models import Synthetic
from benchmarks.results import Figure, figure
from benchmarks.trainer import Trainer
from benchmarks.workloads import CORE_MODEL, Workload

ADAM_STATE_BYTES = 16  # For each fp32 parameter: itself, its gradient and two moments.


def side_by_side(workload: Workload, first: Contender, second: Contender, steps: int) -> tuple[float, float]:
    """Alternate their steps. Returns the first's median seconds, and the median ratio of the second to the first."""
    with Job(workload, first) as one, Job(workload, second) as other:
        for job in (one, other):
            for call in (Trainer.build, Trainer.forward, Trainer.turn):
                job.call(call)
        pairs = [(one.call(Trainer.turn).seconds, other.call(Trainer.turn).seconds) for _ in range(steps)]
    return median(a for a, _ in pairs), median(b / a for a, b in pairs)


def on_disk(scratch: Path, **settings: object) -> Contender:
    return ours(3, memory={"cpu_offloading": True, "offload_dir": scratch}, **settings)


def disk_capacity(scratch: Path) -> Iterator[Figure]:
    """Stage 3 with everything offloaded to files: a lazily built GPT of width 1024 and 30 blocks, 2 ranks, 2 steps,
    without and with `activation_checkpointing`. Resident memory is both ranks' private pages and mapped files, with
    libraries counted for each rank, plus shared memory counted once. Its peak covers building too."""
    workload = Workload(Synthetic(1024, 30, 8192))
    for recompute, label in ((False, "Keeping activations"), (True, "Recomputing them")):
        with Job(workload, on_disk(scratch, activation_checkpointing=recompute), sample_secs=0.005) as job:
            built = job.call(Trainer.build, True)
            trained = job.call(Trainer.train, [workload.length] * 2)
        state = ADAM_STATE_BYTES * built.values[0].parameters
        peak = max(built.peak.resident, trained.peak.resident)
        yield figure(f"{label}: peak resident memory, GB", peak / 1e9)
        yield figure(f"{label}: that over the model state", peak / state, "≤", 0.25)
    yield figure("Model state, GB", state / 1e9, ">", 6)


def disk_speed(scratch: Path) -> Iterator[Figure]:
    """The core model at stage 3 and 512 tokens per rank, in memory and with everything offloaded to files;
    5 alternating steps. The system's page cache is left as it is, so reads may not reach the disk."""
    seconds, ratio = side_by_side(Workload(CORE_MODEL, length=512), ours(3), on_disk(scratch), steps=5)
    yield figure("Step in memory, s", seconds)
    yield figure("Step on disk over step in memory", ratio, "≤", 1.3)


def import_zeroshard(trainer: Trainer) -> None:
    import zeroshard  # noqa: F401


def lazy_init(scratch: Path) -> Iterator[Figure]:
    """The most that a rank's private memory grows while the core model is built and sharded at stage 3 on 2 ranks.
    The transport is the network, so that shards are private too."""
    workload, growth = Workload(CORE_MODEL), {}
    for lazy in (False, True):
        with Job(workload, ours(3, transport="network"), sample_secs=0.001) as job:
            job.call(import_zeroshard)
            built = job.call(Trainer.build, lazy)
        growth[lazy] = built.peak.growth
    size = built.values[0]
    allowed = size.bytes / workload.ranks + 2 * size.unit_bytes
    yield figure("Growth with an eager build, MiB", growth[False] / MIB)
    yield figure(
        "Growth with a lazy build, MiB (bound: its shard and two units)", growth[True] / MIB, "≤", allowed / MIB
    )


def defragmentation(scratch: Path) -> Iterator[Figure]:
    """Memory between steps over 300 steps of 16 to 256 tokens: a GPT of width 256 and 4 blocks, stage 3, 2 ranks."""
    lengths = random.Random(0).choices(range(16, 257), k=300)
    lengths[299] = lengths[19]  # Both readings follow a step of the same size.
    for enabled, label in ((True, "On"), (False, "Off")):
        with Job(Workload(Synthetic(256, 4, 2048)), ours(3, memory={"memory_defragmentation": enabled})) as job:
            job.call(Trainer.build)
            job.call(Trainer.train, lengths[:20])
            early = job.call(idle).peak.total
            seconds = job.call(Trainer.train, lengths[20:]).seconds
            late = job.call(idle).peak.total
        yield figure(f"{label}: memory at step 20, MiB", early / MIB)
        yield figure(
            f"{label}: memory at step 300 over that at step 20", late / early, *(("≤", 1.03) if enabled else ())
        )
        yield figure(f"{label}: mean step, ms", 1000 * seconds / len(lengths[20:]))


def compressed(bits: int | None) -> Contender:
    memory = {"gradient_compression": True, "compression_bits": bits} if bits else {}
    return ours(2, transport="network", memory=memory)


def backward_bytes(trainer: Trainer) -> int:
    trainer.forward()
    before = trainer.bytes_sent()
    trainer.backward()
    return trainer.bytes_sent() - before


def compression_quality(scratch: Path) -> Iterator[Figure]:
    """300 steps of a byte-level GPT of width 128 and 2 blocks on Python's documentation, at stage 2 on 2 ranks.
    The last tenth of the text is held out for validation. Bytes are those that one backward pass sends."""
    workload = Workload(Synthetic(128, 2, 256), sequences=8, length=64, learning_rate=1e-3, real_text=True)
    loss, sent = {}, {}
    for bits in (None, 8, 16):
        with Job(workload, compressed(bits)) as job:
            job.call(Trainer.build)
            job.call(Trainer.train, [workload.length] * 300)
            loss[bits] = fmean(job.call(Trainer.validation_loss).values)
            sent[bits] = max(job.call(backward_bytes).values)
    yield figure("Validation loss, uncompressed", loss[None])
    for bits in (8, 16):
        yield figure(
            f"{bits} bits: share of the gradient bytes", sent[bits] / sent[None], *(("≤", 0.27) if bits == 8 else ())
        )
        yield figure(f"{bits} bits: validation loss differs by, %", 100 * abs(loss[bits] / loss[None] - 1), "≤", 1)


def compression_speed(scratch: Path) -> Iterator[Figure]:
    """A GPT of width 256 and 4 blocks at stage 2, with 4 passes of 128 tokens per step, on 2 ranks joined by a
    250 Mbit/s link; 5 alternating steps."""
    workload = Workload(Synthetic(256, 4, 2048), passes=4, link_mbit=250)
    seconds, ratio = side_by_side(workload, compressed(None), compressed(8), steps=5)
    yield figure("Uncompressed step, s", seconds)
    yield figure("Speed-up with 8 bits", 1 / ratio, "≥", 1.5)


def activations(scratch: Path) -> Iterator[Figure]:
    """Peak memory above the idle ranks' over 2 steps of a GPT of width 256 and 8 blocks, at stage 3 on 2 ranks with
    2,048 tokens each, so that activations outweigh the model."""
    workload = replace(Workload(Synthetic(256, 8, 256)), sequences=16)

    def peak(**settings: object) -> float:
        with Job(workload, ours(3, **settings), sample_secs=0.002) as job:
            before = job.call(idle).peak.total
            job.call(Trainer.build)
            return job.call(Trainer.train, [workload.length] * 2).peak.total - before

    plain = peak()
    yield figure("fp32, MiB", plain / MIB)
    yield figure("Share of that with precision bf16", peak(precision="bf16") / plain, "<", 1)
    yield figure("Share with activation_checkpointing", peak(activation_checkpointing=True) / plain, "<", 1)
    yield figure("Share with both", peak(precision="bf16", activation_checkpointing=True) / plain, "<", 1)

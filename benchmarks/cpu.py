"""Steps on CPU ranks. A benchmark yields rows and figures, and its docstring is its method."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.compare import Run, fastest, losses_agree, ratio, side_by_side
from benchmarks.contenders import ALONE, DDP, DDP_ZERO, DEEPSPEED, FSDP2, NETWORK, SHARED
from benchmarks.results import Figure, Row, figure
from benchmarks.workloads import Options, Workload

NARROW = Workload(width=64, blocks=32, length=8, block_units=True)
LARGE = Workload(width=768, blocks=8, vocabulary=8192)


def host(options: Options) -> Iterator[Row | Figure]:
    """What the host must do for a GPU, with next to no arithmetic: a GPT of 32 blocks of width 64, each a unit, with
    8 tokens on each of 2 CPU ranks."""
    own, *peers = runs = side_by_side(NARROW, [NETWORK[3], FSDP2, DEEPSPEED], options)
    yield from (run.row() for run in runs)
    yield ratio("Step over the faster of FSDP2 and DeepSpeed", own.seconds, fastest(*peers).seconds, "≤", 0.7)
    yield losses_agree(run.losses for run in runs)


def tiny_tensors(options: Options) -> Iterator[Row | Figure]:
    """1,001 tiny tensors: a GPT of 83 blocks of width 64, with 128 tokens on each of 2 CPU ranks."""
    own, peer = runs = side_by_side(Workload(width=64, blocks=83), [NETWORK[1], DDP_ZERO], options)
    yield from (run.row() for run in runs)
    yield ratio(f"Step over {peer.label}", own.seconds, peer.seconds, "≤", 1)
    yield losses_agree(run.losses for run in runs)


def shared_memory(options: Options) -> Iterator[Row | Figure]:
    """A GPT of 70M parameters (8 blocks of width 768), with 128 tokens on each of 2 CPU ranks, beside two ranks that
    each train it alone."""
    alone, *own = runs = side_by_side(LARGE, [ALONE, *SHARED.values()], options)
    yield from (run.row() for run in runs)
    for stage, run in zip(SHARED, own, strict=True):
        yield ratio(f"Stage {stage}: step over the step with no communication", run.seconds, alone.seconds, "≤", 1.1)
    yield losses_agree(run.losses for run in own)


def beside_all_peers(workload: Workload, options: Options) -> tuple[list[Run], Figure]:
    """DDP comes last. It takes its turns afterwards, since five contenders need 15 GB together."""
    runs = side_by_side(workload, [SHARED[3], NETWORK[3], FSDP2, DEEPSPEED], options)
    network, ddp = side_by_side(workload, [NETWORK[3], DDP], options)
    return [*runs, ddp], ratio("Network: step over DDP's", network.seconds, ddp.seconds)


def stage_3(options: Options) -> Iterator[Row | Figure]:
    """A GPT of 70M parameters (8 blocks of width 768), with 128 tokens on each of 2 CPU ranks. The peers are FSDP2 and
    DeepSpeed. DDP, which shards nothing, runs after them, in turns with a second run of zeroshard over the network."""
    runs, over_ddp = beside_all_peers(LARGE, options)
    shared, network, *peers, _ = runs
    yield from (run.row() for run in runs)
    smallest = min(peer.peak_bytes for peer in peers)
    for name, run, speed in (("Shared memory", shared, 1.9), ("Network", network, 1.5)):
        yield ratio(f"{name}: speed over the faster peer's", fastest(*peers).seconds, run.seconds, "≥", speed)
        yield figure(f"{name}: peak memory over the smaller peer's", run.peak_bytes / smallest, "≤", 0.6)
    yield from (over_ddp, losses_agree(run.losses for run in runs))


def stage_3_longer(options: Options) -> Iterator[Row | Figure]:
    """As `stage-3`, with 512 tokens on each rank, so that arithmetic is more of the step."""
    runs, over_ddp = beside_all_peers(replace(LARGE, length=512), options)
    shared, network, *peers, _ = runs
    yield from (run.row() for run in runs)
    for name, run in (("Shared memory", shared), ("Network", network)):
        yield ratio(f"{name}: speed over the faster peer's", fastest(*peers).seconds, run.seconds)
    yield from (over_ddp, losses_agree(run.losses for run in runs))

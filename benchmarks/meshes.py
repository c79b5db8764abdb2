"""Data parallelism together with PyTorch's tensor parallelism."""

from collections.abc import Iterator
from dataclasses import replace

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.compare import losses_agree, ratio, side_by_side
from benchmarks.contenders import FSDP2, PLAIN, Contender, Loop, fsdp2, sharded
from benchmarks.emulated import BF16_TOLERANCE, WIDE, modelled, no_races
from benchmarks.models import GPT
from benchmarks.results import Figure, Row, figure
from benchmarks.workloads import Options, Workload


def split(model: GPT, workload: Workload) -> DeviceMesh:
    """Splits each block's heads and hidden units, and returns the data-parallel ranks."""
    shape = (workload.ranks // workload.tensor_parallel, workload.tensor_parallel)
    mesh = dist.init_device_mesh(workload.device, shape, mesh_dim_names=("dp", "tp"))
    for block in model.blocks:
        plan = {"qkv": ColwiseParallel(), "project": RowwiseParallel(), "up": ColwiseParallel()}
        parallelize_module(block, mesh["tp"], plan | {"down": RowwiseParallel()})
        block.heads //= workload.tensor_parallel
    return mesh["dp"]


def own(model: GPT, workload: Workload) -> Loop:
    return sharded(model, workload, stage=3, mesh=split(model, workload), transport="network")


def peer(model: GPT, workload: Workload) -> Loop:
    return fsdp2(model, workload, mesh=split(model, workload))


CONTENDERS = [Contender(PLAIN[3].label, own), Contender(FSDP2.label, peer)]


def tensor_parallel_device(options: Options) -> Iterator[Row | Figure]:
    """The workload of `device` on 2 data-parallel by 2 tensor-parallel emulated devices. It has no clipping,
    which fails under FSDP2 where only some parameters are tensor-parallel."""
    workload = replace(WIDE, ranks=4, tensor_parallel=2, clip=False)
    ours, theirs = runs = [modelled(workload, contender, options) for contender in CONTENDERS]
    yield from (run.row(contender.label) for run, contender in zip(runs, CONTENDERS, strict=True))
    yield figure("Modelled step over FSDP2's", ours.seconds / theirs.seconds, "≤", 1)
    yield figure("Modelled peak device memory over FSDP2's", ours.peak_bytes / theirs.peak_bytes, "≤", 1)
    yield losses_agree(([run.loss] for run in runs), BF16_TOLERANCE)
    yield no_races([ours])


def tensor_parallel(options: Options) -> Iterator[Row | Figure]:
    """A GPT of 8 blocks of width 512, each a unit, with 128 tokens, on 2 data-parallel by 2
    tensor-parallel CPU ranks that talk over the network."""
    workload = Workload(width=512, blocks=8, ranks=4, tensor_parallel=2, block_units=True)
    ours, theirs = runs = side_by_side(workload, CONTENDERS, options)
    yield from (run.row() for run in runs)
    yield ratio("Step over FSDP2's", ours.seconds, theirs.seconds, "≤", 1)
    yield figure("Peak memory over FSDP2's", ours.peak_bytes / theirs.peak_bytes, "≤", 1)
    yield losses_agree(run.losses for run in runs)

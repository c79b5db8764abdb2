"""Each way to train on several ranks, set up as its own users would tune it. All step with fused AdamW."""

import ctypes
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.workloads import Workload


@dataclass
class Loop:
    """The calls of a training step, as one library spells them."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    backward: Callable[[Tensor], object] = Tensor.backward
    bytes_sent: Callable[[], int | None] = lambda: None

    def update(self) -> None:
        self.optimizer.step()
        self.model.zero_grad()


class DeepSpeedLoop(Loop):
    def update(self) -> None:
        self.model.step()


@dataclass(frozen=True)
class Contender:
    label: str
    wrap: Callable[[nn.Module, Workload], Loop]
    stage: int = 0
    """The ZeRO stage whose work it does; 0 shards nothing."""
    ours: bool = False
    footprint: float = 0.9
    """Expected memory over the baseline's. It only decides which contenders are kept alive together."""


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def adamw(model: nn.Module, workload: Workload) -> torch.optim.Optimizer:
    return torch.optim.AdamW(trainable(model), lr=workload.learning_rate, fused=True)


def alone(model: nn.Module, workload: Workload) -> Loop:
    return Loop(model, adamw(model, workload))


def baseline(model: nn.Module, workload: Workload) -> Loop:
    """The step with no communication, with malloc told to keep freed memory.

    Left alone, glibc returns the gradients' memory in some steps and processes and not in others. Faulting it in again
    adds up to 40% to a step, which would both blur the yardstick and flatter every contender.
    """
    trim_threshold, mmap_max = -1, -4  # From malloc.h.
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    return alone(model, workload)


def replicated(model: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def ddp(model: nn.Module, workload: Workload) -> Loop:
    return Loop(replicated(model), adamw(model, workload))


def ddp_zero(model: nn.Module, workload: Workload) -> Loop:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(
        trainable(model), torch.optim.AdamW, parameters_as_bucket_view=True, lr=workload.learning_rate, fused=True
    )
    return Loop(replicated(model), optimizer)


def fsdp2(model: nn.Module, workload: Workload, *, reshard: bool, offload: bool = False) -> Loop:
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    mesh = dist.init_device_mesh(workload.device, (workload.ranks,))
    policy = CPUOffloadPolicy() if offload else OffloadPolicy()
    *units, last = workload.model.units(model)
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, offload_policy=policy)
    for unit in (last, model):  # Backward needs these at once, so resharding them would only cost time.
        fully_shard(unit, mesh=mesh, reshard_after_forward=False, offload_policy=policy)
    return Loop(model, adamw(model, workload))


def deepspeed(model: nn.Module, workload: Workload, *, stage: int) -> Loop:
    os.environ["DS_ACCELERATOR"] = workload.device
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    bucket = 10_000_000  # Elements. The default allocates 2 GB for each bucket.
    config = {
        "train_micro_batch_size_per_gpu": workload.sequences,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": workload.device != "cpu",  # It overlaps through streams, which a CPU lacks.
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
        },
    }
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=adamw(model, workload), config=config)
    return DeepSpeedLoop(engine, optimizer, backward=engine.backward)


def fairscale(model: nn.Module, workload: Workload) -> Loop:
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(trainable(model), torch.optim.AdamW, lr=workload.learning_rate, fused=True)
    # Its documentation advises no reduce buckets on one host, and the default 8M elements between hosts.
    # Small tensors need them on one host too.
    small = fmean(parameter.numel() for parameter in trainable(model)) < 100_000
    bucket = 2**23 if workload.link_mbit or small else 0
    return Loop(
        ShardedDataParallel(model, optimizer, reduce_buffer_size=bucket, auto_refresh_trainable=False), optimizer
    )


def sharded(model: nn.Module, workload: Workload, **settings: Any) -> Loop:
    import zeroshard

    model, optimizer = zeroshard.shard(model, adamw(model, workload), device=workload.device, **settings)
    return Loop(model, optimizer, bytes_sent=lambda: zeroshard.stats(model).bytes_sent)


def ours(stage: int, label: str = "", **settings: Any) -> Contender:
    name = f"zeroshard stage {stage}" + (f", {label}" if label else "")
    return Contender(name, partial(sharded, stage=stage, **settings), stage, ours=True)


STAGES = (1, 2, 3)
BASELINE = "baseline"
UNSYNCHRONISED = (BASELINE, "plain")

# Neighbours are timed side by side, so those that a target compares closely stand together.
CONTENDERS = {
    BASELINE: Contender("No communication", baseline, footprint=1.0),
    **{f"zs{n}-shm": ours(n, "shared memory", transport="shared_memory") for n in STAGES},
    "ddp-zero": Contender("DDP + ZeroRedundancyOptimizer", ddp_zero, stage=1),
    **{f"zs{n}-net": ours(n, "network", transport="network") for n in STAGES},
    **{
        f"zs{n}-serial": ours(n, "network, no overlap", transport="network", overlap={"enabled": False}) for n in STAGES
    },
    "zs3-offload": ours(3, "host offload", memory={"cpu_offloading": True}),
    "fsdp2-offload": Contender("FSDP2, host offload", partial(fsdp2, reshard=True, offload=True), stage=3),
    "fsdp2": Contender("FSDP2", partial(fsdp2, reshard=True), stage=3, footprint=1.4),
    "fsdp2-keep": Contender("FSDP2, no resharding", partial(fsdp2, reshard=False), stage=2, footprint=1.4),
    **{
        f"deepspeed{n}": Contender(f"DeepSpeed stage {n}", partial(deepspeed, stage=n), n, footprint=1.4)
        for n in STAGES
    },
    "fairscale": Contender("FairScale OSS + ShardedDataParallel", fairscale, stage=2),
    "ddp": Contender("DDP", ddp, footprint=1.1),
    "plain": Contender("No communication, default malloc", alone, footprint=1.0),
}

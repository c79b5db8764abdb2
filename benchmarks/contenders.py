"""Each way to train on several ranks, set up as its own users would tune it."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.models import GPT
from benchmarks.workloads import Workload

LEARNING_RATE = 1e-4


@dataclass
class Loop:
    """The calls of a training step, as one library spells them."""

    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    backward: Callable[[Tensor], object] = Tensor.backward

    def update(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()


class DeepSpeedLoop(Loop):
    def update(self) -> None:
        self.model.step()


@dataclass(frozen=True)
class Contender:
    label: str
    wrap: Callable[[GPT, Workload], Loop]


def optimizers(model: nn.Module, workload: Workload) -> list[torch.optim.Optimizer]:
    parameters = list(model.parameters())
    if workload.optimizer == "Adafactor":
        return [torch.optim.Adafactor(parameters, lr=LEARNING_RATE)]
    if workload.optimizer == "Muon":  # It takes only matrices.
        return [
            torch.optim.Muon([p for p in parameters if p.ndim == 2], lr=LEARNING_RATE),
            torch.optim.AdamW([p for p in parameters if p.ndim != 2], lr=LEARNING_RATE, fused=True),
        ]
    if workload.optimizer == "AdamW, tensor by tensor":
        return [torch.optim.AdamW(parameters, lr=LEARNING_RATE, foreach=False)]
    return [torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)]


def alone(model: GPT, workload: Workload) -> Loop:
    return Loop(model, optimizers(model, workload))


def replicated(model: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def ddp(model: GPT, workload: Workload) -> Loop:
    return Loop(replicated(model), optimizers(model, workload))


def ddp_zero(model: GPT, workload: Workload) -> Loop:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=LEARNING_RATE, fused=True
    )
    return Loop(replicated(model), [optimizer])


def fsdp2(
    model: GPT,
    workload: Workload,
    *,
    reshard: bool = True,
    offload: bool = False,
    shard_size: int | None = None,
    mesh: dist.DeviceMesh | None = None,
) -> Loop:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    if shard_size and shard_size < workload.ranks:
        shape, names = (workload.ranks // shard_size, shard_size), ("replicate", "shard")
    else:
        shape, names = (workload.ranks,), ("shard",)
    settings: dict[str, Any] = {"mesh": mesh or dist.init_device_mesh(workload.device, shape, mesh_dim_names=names)}
    if offload:
        settings["offload_policy"] = CPUOffloadPolicy()
    if workload.bf16:
        settings["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    *units, last = model.blocks if workload.block_units else [model.embedding, *model.blocks, model.head]
    for unit in units:
        fully_shard(unit, reshard_after_forward=reshard, **settings)
    for unit in (last, model):  # Backward needs these at once, so resharding them would only cost time.
        fully_shard(unit, reshard_after_forward=False, **settings)
    return Loop(model, optimizers(model, workload))


def deepspeed(model: GPT, workload: Workload) -> Loop:
    os.environ["DS_ACCELERATOR"] = workload.device
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    bucket = 10_000_000  # Elements. The default allocates 2 GB for each bucket.
    config = {
        "train_micro_batch_size_per_gpu": workload.sequences,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": workload.device != "cpu",  # It overlaps through streams, which a CPU lacks.
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
        },
    }
    (optimizer,) = optimizers(model, workload)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return DeepSpeedLoop(engine, [optimizer], backward=engine.backward)


def sharded(model: GPT, workload: Workload, **settings: Any) -> Loop:
    import zeroshard  # Only here, so that it does not count in the peers' memory.

    if workload.block_units:
        settings["units"] = list(model.blocks)
    if workload.bf16:
        settings["precision"] = "bf16"
    return Loop(*zeroshard.shard(model, optimizers(model, workload), **settings))


def ours(stage: int, label: str = "", **settings: Any) -> Contender:
    name = f"zeroshard stage {stage}" + (f", {label}" if label else "")
    return Contender(name, partial(sharded, stage=stage, **settings))


STAGES = (1, 2, 3)
PLAIN = {stage: ours(stage) for stage in STAGES}
SHARED = {stage: ours(stage, "shared memory", transport="shared_memory") for stage in STAGES}
NETWORK = {stage: ours(stage, "network", transport="network") for stage in STAGES}
OFFLOADED = {stage: ours(stage, "host offload", memory={"cpu_offloading": True}) for stage in STAGES}

ALONE = Contender("No communication", alone)
DDP = Contender("DDP", ddp)
DDP_ZERO = Contender("DDP + ZeroRedundancyOptimizer", ddp_zero)
DEEPSPEED = Contender("DeepSpeed stage 3", deepspeed)
FSDP2 = Contender("FSDP2", fsdp2)
FSDP2_OFFLOADED = Contender("FSDP2, host offload", partial(fsdp2, offload=True))
FSDP2_OFFLOADED_KEPT = Contender("FSDP2, host offload, no resharding", partial(fsdp2, offload=True, reshard=False))

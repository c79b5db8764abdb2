"""What a rank will hold, from the engine's own plan. Nothing is allocated, and no process group is needed."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard._config import Config, resolve
from zeroshard._config.messages import show
from zeroshard._engine.device import pinned_blocks
from zeroshard._engine.state import Policy, offloaded_sizes
from zeroshard._errors import ConfigError
from zeroshard._estimate.holdings import Probe, transfer_bytes, unit_bytes
from zeroshard._plan import Kept, Scope, Selection, make_plan, shard_group_size

_MOST_RANKS = 1 << 20


@dataclass(frozen=True)
class Estimate:
    """Bytes on the fullest rank, between steps. The fields mean what those of `ZeroStats` do."""

    param_bytes: int
    grad_bytes: int
    optimizer_bytes: int
    buffer_bytes: int
    """The modules' buffers, and an allowance for transfer buffers: how many are in flight depends on the link."""
    offloaded_bytes: int

    @property
    def state_bytes(self) -> int:
        """Parameters, gradients and optimizer state on the device: what the ZeRO paper counts."""
        return self.param_bytes + self.grad_bytes + self.optimizer_bytes

    @property
    def total_bytes(self) -> int:
        """All that is on the device. Activations come on top."""
        return self.state_bytes + self.buffer_bytes

    def to_dict(self) -> dict[str, int]:
        return {**dataclasses.asdict(self), "state_bytes": self.state_bytes, "total_bytes": self.total_bytes}


def estimate(
    model: nn.Module,
    world_size: int,
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    optimizer: Callable[..., Optimizer] | Optimizer | None = torch.optim.Adam,
    units: Selection | None = None,
    keep_fp32: Kept | None = None,
    optimizer_scope: Scope | None = None,
    **settings: Any,
) -> Estimate:
    """The bytes that each of `world_size` ranks would hold after `shard` and a step.

    Args:
        model: It may be on the meta device, or built in `lazy_init`.
        optimizer: What trains the trainable parameters: a class, a function of parameters that makes an optimizer, or
            an optimizer whose class and defaults are meant. None for a model that only runs forward.

    The other arguments are those of `shard`. Offload to host memory counts as it would on an accelerator.
    """
    config = resolve(config, settings)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if type(world_size) is not int or not 1 <= world_size <= _MOST_RANKS:
        raise ConfigError(f"world_size: should be a whole number from 1 to {_MOST_RANKS}; got {show(world_size)}.")
    ranks = shard_group_size(config, world_size)
    probe = None if optimizer is None else Probe(optimizer, optimizer_scope)
    scopes = (
        {id(p): probe.scope for p in model.parameters() if p.requires_grad} if probe and probe.scope == "tensor" else {}
    )
    plan = make_plan(model, ranks, config, scopes=scopes, units=units, keep_fp32=keep_fp32)

    def holdings(rank: int) -> Estimate:
        held: Counter[str] = Counter()
        for layout in plan.layouts:
            held.update(unit_bytes(layout, rank, config, probe))
        if config.memory.offload_dir is None:
            sizes = offloaded_sizes(plan.layouts, rank, Policy.of(config))
            held["offloaded"] += sum(pinned_blocks(sizes)) - sum(sizes)
        return Estimate(held["param"], held["grad"], held["optimizer"], buffers, held["offloaded"])

    buffers = sum(buffer.nbytes for buffer in model.buffers() if buffer.layout == torch.strided)
    buffers += transfer_bytes(plan.layouts, ranks, world_size, config, training=probe is not None)
    # Equal cuts leave rank 0 the least padding. Whole tensors go to no more ranks than there are tensors.
    candidates = min(ranks, len(plan.parameters)) if probe and probe.scope == "tensor" else 1
    return max(map(holdings, range(max(candidates, 1))), key=lambda each: each.state_bytes + each.offloaded_bytes)

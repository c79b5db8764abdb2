"""One job's memory under any settings."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from zeroshard._config import Config
from zeroshard._engine.device import pinned_blocks
from zeroshard._engine.state.policy import Policy, offloaded_sizes, offloads
from zeroshard._estimate.batches import Loss
from zeroshard._estimate.holdings import Probe, fingerprint_bytes, step_bytes, transfer_bytes, unit_bytes
from zeroshard._estimate.replay import Setup, activation_bytes, passes_peak
from zeroshard._estimate.trace import Trace, trace, what_shapes_a_trace
from zeroshard._plan import Kept, Plan, Selection, make_plan, shard_group_size


@dataclass(frozen=True)
class Estimate:
    """Bytes on the fullest rank. The first five are between steps, and mean what those of `ZeroStats` do."""

    param_bytes: int
    grad_bytes: int
    optimizer_bytes: int
    buffer_bytes: int
    """The modules' buffers, and an allowance for transfer buffers: how many are in flight depends on the link."""
    offloaded_bytes: int
    activation_bytes: int | None = None
    """The most that a batch's activations, and their gradients, take on the device. None without a batch."""
    offloaded_activation_bytes: int | None = None
    """Those that wait in host memory, beside `offloaded_bytes`."""
    peak_bytes: int | None = None
    """The most that is on the device at one time in a step. None without a batch."""
    fits: bool | None = None
    """Whether `needed_bytes` is within `device_memory`, if that was given."""
    fitting_settings: dict[str, Any] | None = field(default=None, hash=False)
    """The fastest that fit in `device_memory` and keep those that were given, as keywords of `shard`; if any do."""

    @property
    def state_bytes(self) -> int:
        """Parameters, gradients and optimizer state on the device: what the ZeRO paper counts."""
        return self.param_bytes + self.grad_bytes + self.optimizer_bytes

    @property
    def total_bytes(self) -> int:
        """All that is on the device. Activations come on top."""
        return self.state_bytes + self.buffer_bytes

    @property
    def needed_bytes(self) -> int:
        """The peak, or without a batch the total."""
        return self.total_bytes if self.peak_bytes is None else self.peak_bytes

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not None, with `state_bytes` and `total_bytes`."""
        fields = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        return {**fields, "state_bytes": self.state_bytes, "total_bytes": self.total_bytes}


@dataclass
class Estimator:
    """Settings that differ only in what the engine does share one trace."""

    model: nn.Module
    world_size: int
    probe: Probe | None  # None for a model that only runs forward
    units: Selection | None = None
    keep_fp32: Kept | None = None
    loss: Loss | None = None
    accumulating: bool = False
    _traces: dict[Any, Trace] = field(default_factory=dict)

    def under(self, config: Config) -> Estimate:
        ranks, probe = shard_group_size(config, self.world_size), self.probe
        whole_tensors = probe is not None and probe.scope == "tensor"
        scopes = {id(p): probe.scope for p in self.model.parameters() if p.requires_grad and probe and whole_tensors}
        plan = make_plan(self.model, ranks, config, scopes=scopes, units=self.units, keep_fp32=self.keep_fp32)
        # Equal cuts leave rank 0 the least padding. Whole tensors go to no more ranks than there are tensors.
        candidates = max(min(ranks, len(plan.parameters)), 1) if whole_tensors else 1
        holdings = {rank: self._held(plan, rank, config) for rank in range(candidates)}
        rank, held = max(holdings.items(), key=lambda item: item[1].total())
        buffers = sum(buffer.nbytes for buffer in self.model.buffers() if buffer.layout == torch.strided)
        transfers = transfer_bytes(plan.layouts, ranks, self.world_size, config, training=probe is not None)
        found = Estimate(held["param"], held["grad"], held["optimizer"], buffers + transfers, held["offloaded"])
        if self.loss is None:
            return found
        if (key := what_shapes_a_trace(config)) not in self._traces:
            self._traces[key] = trace(self.model, plan, config, self.loss, training=probe is not None)
        setup = Setup(plan.layouts, config, probe is not None, ranks < self.world_size, self.accumulating)
        above = passes_peak((traced := self._traces[key]).events, setup)
        if probe is not None:
            table, product = fingerprint_bytes(plan.layouts, rank, policy := Policy.of(config))
            above = table + max(above, product, step_bytes(plan.layouts, rank, policy, probe))
        return dataclasses.replace(
            found,
            activation_bytes=activation_bytes(traced.events),
            offloaded_activation_bytes=traced.host_bytes,
            peak_bytes=found.state_bytes + buffers + above,
        )

    def remedies(self) -> Iterator[dict[str, Any]]:
        """Settings from the fastest to the most frugal, going by how much each moves or computes again in a step."""
        again = {} if self.loss is None or self.probe is None else {"activation_checkpointing": True}
        yield from ({"stage": stage} for stage in (1, 2, 3))
        yield from ({"stage": stage, **again} for stage in (1, 2, 3) if again)
        yield from ({"stage": stage, **again, "memory": {"optimizer_offloading": True}} for stage in (1, 2, 3))
        yield {"stage": 3, **again, "memory": {"cpu_offloading": True}}
        if again:
            yield {"stage": 3, **again, "memory": {"cpu_offloading": True, "activation_offloading": True}}

    def _held(self, plan: Plan, rank: int, config: Config) -> Counter[str]:
        held: Counter[str] = Counter()
        for layout, offload in zip(plan.layouts, offloads(plan.layouts, Policy.of(config)), strict=True):
            held.update(unit_bytes(layout, rank, config, self.probe, offload))
        if config.memory.offload_dir is None:
            sizes = offloaded_sizes(plan.layouts, rank, Policy.of(config))
            held["offloaded"] += sum(pinned_blocks(sizes)) - sum(sizes)
        return held

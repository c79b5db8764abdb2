"""The settings, resolved once. No other part of the engine asks for the stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

import torch

from zeroshard._config.settings import Config, optimizer_share, parameter_share
from zeroshard._engine.device import PinnedTier, Tier
from zeroshard._plan import Kind, Layout


class Residence(Enum):
    """Where a unit's parameters are."""

    WHOLE = auto()  # every rank has them as ordinary tensors: stages 1 and 2, and inside `gathered`
    SHARED = auto()  # in one buffer that all ranks of the group address, so they need no gather
    SHARDED = auto()  # each rank has its shard, and gathers the rest for each use


@dataclass(frozen=True)
class Tiers:
    parameters: Tier
    optimizer: Tier  # also of master weights and gradient shards
    visited: torch.device | None = None  # the device that offloaded state visits for its step, if it does

    @property
    def stepping(self) -> torch.device:
        """Where the optimizer runs."""
        return self.visited or self.optimizer.device

    @property
    def offloaded(self) -> bool:
        return self.parameters.offloaded or self.optimizer.offloaded

    @property
    def gradients_stay(self) -> bool:
        """Whether they are on the device on all ranks. State that may visit it, a budget can move on one rank alone."""
        return not self.optimizer.offloaded and self.visited is None


class Offload(NamedTuple):
    """Which of a unit's `Tiers` are off the device."""

    parameters: bool
    optimizer: bool


@dataclass
class Policy:
    """Under a memory budget, the offloaded shares and `most_reductions` change between passes."""

    whole_parameters: bool
    whole_gradients: bool
    reshard_after_forward: bool
    offload_parameters: float  # a share
    offload_optimizer: float
    step_on_device: bool
    budgeted: bool
    overlap: bool
    most_reductions: int  # in flight
    strict: bool  # ranks that differ are an error
    defragment: bool
    timeout: float

    @classmethod
    def of(cls, config: Config) -> "Policy":
        return cls(
            whole_parameters=config.stage < 3,
            whole_gradients=config.stage == 1,
            reshard_after_forward=config.reshard_after_forward,
            offload_parameters=parameter_share(config),
            offload_optimizer=optimizer_share(config),
            step_on_device=bool(config.memory.step_on_device),
            budgeted=config.memory_budget is not None,
            overlap=config.overlap.enabled,
            most_reductions=config.overlap.max_pending_syncs,
            strict=not config.overlap.detect_unused_parameters,
            defragment=config.memory.memory_defragmentation is not False,
            timeout=config.overlap.sync_timeout_secs,
        )


def shard_dtype(kind: Kind, residence: Residence, one_tier: bool) -> torch.dtype:
    """A shard that rests beside its master weights would only repeat them, so they are gathered from, with a cast."""
    return kind.exact if kind.has_master and residence is Residence.SHARDED and one_tier else kind.compute


def leaving_order(layouts: Sequence[Layout], *, optimizer: bool) -> list[int]:
    """The units in the order in which a growing share of their optimizer state, or of their parameters, is offloaded.

    Frozen weights go first, since they are never written back. Then the model's end: nothing could hide the copies of
    the units with which forward starts and backward ends.
    """
    order = sorted(range(len(layouts)), key=lambda index: (layouts[index].kind.trainable, -index))
    return [index for index in order if layouts[index].kind.trainable or not optimizer]


def offloads(layouts: Sequence[Layout], policy: Policy) -> list[Offload]:
    """For each unit. The fewest leave that make up the policy's shares of the elements."""

    def leaving(share: float, order: list[int]) -> set[int]:
        *before, total = accumulate((layouts[index].size for index in order), initial=0)
        chosen = {index for index, gone in zip(order, before, strict=True) if gone < share * total}
        return set(range(len(layouts))) if share == 1 else chosen  # a frozen unit may be trained later

    parameters = leaving(policy.offload_parameters, leaving_order(layouts, optimizer=False))
    optimizer = leaving(policy.offload_optimizer, leaving_order(layouts, optimizer=True))
    return [Offload(index in parameters, index in optimizer) for index in range(len(layouts))]


def travelling_sizes(layout: Layout, rank: int, offload: Offload, *, whole: bool) -> list[int]:
    """The bytes of a unit's offloaded shard, master weights and gradient shard. `whole` is for stages 1 and 2."""
    kind, owned = layout.kind, layout.cuts[rank + 1] - layout.cuts[rank]
    dtype = shard_dtype(kind, Residence.WHOLE if whole else Residence.SHARDED, offload.parameters == offload.optimizer)
    return [
        owned * dtype.itemsize * offload.parameters,
        owned * kind.exact.itemsize * (kind.has_master and dtype != kind.exact) * offload.optimizer,
        owned * kind.gradient.itemsize * kind.trainable * offload.optimizer,
    ]


def offloaded_sizes(layouts: list[Layout], rank: int, policy: Policy) -> list[int]:
    """The bytes of each tensor that travels between the device and the offloaded tier, in the order of allocation."""
    weights, gradients = [], []
    for layout, offload in zip(layouts, offloads(layouts, policy), strict=True):
        place = rank % (len(layout.cuts) - 1)
        *own, gradient = travelling_sizes(layout, place, offload, whole=policy.whole_parameters)
        weights += own
        gradients.append(gradient)
    return weights + gradients[::-1]


def tiers_for(layout: Layout, rank: int, offload: Offload, policy: Policy, own: Tier, away: Tier | None) -> Tiers:
    """Without `away` the unit gets pinned memory of its own, which is freed when a budget brings the unit back."""
    away = away or PinnedTier(travelling_sizes(layout, rank, offload, whole=policy.whole_parameters))
    visited = own.device if policy.step_on_device else None
    return Tiers(away if offload.parameters else own, away if offload.optimizer else own, visited)

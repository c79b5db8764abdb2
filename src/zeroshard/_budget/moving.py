"""Moving units between the device and the host. No value changes, so a rank may do it alone, between passes."""

from dataclasses import replace

import torch

from zeroshard._engine.device import PinnedTier, Tier, carve, plain
from zeroshard._engine.runtime import Engine
from zeroshard._engine.state import Sum, Tiers, Unit
from zeroshard._engine.state.policy import Offload, offloads, travelling_sizes


def move_state(engine: Engine, parameters: float, optimizer: float) -> None:
    """Offload these shares, as `shard` would have."""
    policy = engine.policy
    wanted = replace(policy, offload_parameters=parameters, offload_optimizer=optimizer)
    moves = [
        (unit, offload)
        for unit, offload in zip(engine.units, offloads([unit.layout for unit in engine.units], wanted), strict=True)
        if offload != _offload_of(unit)
    ]
    if moves:
        with plain():
            engine.await_updates()
            engine.reductions.drain()
            engine.unsharder.rest()
            engine.stepper.release()
            engine.device.synchronize(engine.device.mark())
            engine.device.release_cache()  # or state that comes back would split the large blocks of activations
            own = next((tier for unit in engine.units for tier in _both(unit) if not tier.offloaded), None)
            own = own or Tier(engine.device.where)
            for unit, offload in sorted(moves, key=lambda move: sum(_offload_of(move[0])) - sum(move[1])):
                _move(engine, unit, _tiers(engine, unit, offload, own))  # those that leave make room first
        # It crashes where the backend has no cache of pinned memory, and PyTorch 2.11 lacks it.
        if engine.device.where.type in ("cuda", "xpu") and hasattr(torch.accelerator, "empty_host_cache"):
            torch.accelerator.empty_host_cache()
    policy.offload_parameters, policy.offload_optimizer = parameters, optimizer


def _offload_of(unit: Unit) -> Offload:
    return Offload(unit.tiers.parameters.offloaded, unit.tiers.optimizer.offloaded)


def _both(unit: Unit) -> tuple[Tier, Tier]:
    return unit.tiers.parameters, unit.tiers.optimizer


def _tiers(engine: Engine, unit: Unit, offload: Offload, own: Tier) -> Tiers:
    away = next((tier for tier in _both(unit) if tier.offloaded), None) or PinnedTier(
        travelling_sizes(unit.layout, unit.rank, offload, whole=engine.policy.whole_parameters)
    )
    parameters, optimizer = (away if leaves else own for leaves in offload)
    return replace(unit.tiers, parameters=parameters, optimizer=optimizer)


def _move(engine: Engine, unit: Unit, tiers: Tiers) -> None:
    """Each copy blocks, so the side path's thread finds whole values before, meanwhile and afterwards."""
    stays = tiers.optimizer.offloaded == unit.tiers.optimizer.offloaded
    unit.move_weights(tiers)
    if stays:
        return
    for shards in engine.optimizers:
        shards.pack(unit, anew=True)
    with (gradient := unit.gradient).lock:
        if (old := gradient.total) is None or (gradient.local is not None and tiers.optimizer.offloaded):
            return  # stage 1 has the room for it in its whole gradient
        if gradient.local is None:
            tensor = tiers.optimizer.allocate(len(old.tensor), old.tensor.dtype)
        elif old.tier.offloaded:
            tensor = carve(gradient.local, unit.start, old.tensor.shape)
        else:
            return
        total = Sum(unit.members, tensor if old.empty else tensor.copy_(old.tensor), tiers.optimizer)
        total.cleared, gradient.total = old.cleared, total

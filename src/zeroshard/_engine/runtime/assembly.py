"""Giving a plan its device, transports and tiers."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from zeroshard._config import Config
from zeroshard._engine.comm import Reducer, Transport, open_transport, over_network
from zeroshard._engine.device import Device, Tier, Work, choose_tier, keep_heap, open_device, usable_cores
from zeroshard._engine.runtime.context import Context
from zeroshard._engine.runtime.engine import Engine
from zeroshard._engine.runtime.reductions import Surface
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.state import Policy, Residence, Tiers, Unit, offloaded_sizes
from zeroshard._engine.state.policy import offloads, tiers_for
from zeroshard._plan import Layout, shard_group_size

_log = logging.getLogger("zeroshard")
# Address space, not memory: the most bytes per element that shared memory or an offload file could ever hold.
_CAPACITY_PER_ELEMENT = 128
_LEAST_CAPACITY = 1 << 28


def equip(
    layouts: list[Layout],
    config: Config,
    context: Context,
    group: dist.ProcessGroup,
    where: torch.device,
    surface: Surface,
    accumulating: Callable[[], bool],
    routes: Sequence[Sequence[int]],
) -> Engine:
    """Inside a meeting: an engine whose units have memory, but no values yet.

    `routes` has the ranks of each `Kind.route`.
    """
    session, policy, number = context.session, Policy.of(config), context.session.meetings
    ranks, retain, elements = shard_group_size(config, session.size), policy.defragment, sum(x.size for x in layouts)
    position = session.rank % ranks
    watch = functools.partial(session.wait, timeout=policy.timeout)
    worker = context.transfers if session.size > 1 else None
    meet = functools.partial(session.meet, "shard()", timeout=policy.timeout)
    cores = [context.hosts[session.rank], usable_cores()]  # a launcher may have given each rank its own
    device = open_device(where, watch, worker, meet(cores).count(cores))
    if config.memory.memory_defragmentation:
        keep_heap()

    def join(members: Sequence[int], wanted: str) -> Transport:
        peers, capacity = context.peers(members), _LEAST_CAPACITY + _CAPACITY_PER_ELEMENT * elements

        def own_group() -> dist.ProcessGroup:
            return group if peers.size == session.size else context.subgroup(group, peers, policy.timeout)

        near = open_transport(peers, device, wanted, meet, watch, capacity=capacity, retain=retain)
        return near or over_network(peers, device, context.wire, own_group, retain=retain)

    transports = [join(route, config.transport) for route in routes]
    across = join(range(position, session.size, ranks), "network") if ranks < session.size else None

    with session.agreeing("shard()", policy.timeout):  # one rank's disk may be unusable
        capacity = _LEAST_CAPACITY + _CAPACITY_PER_ELEMENT * elements // min(map(len, routes))
        placed = _choose_tiers(layouts, position, policy, where, config.memory.offload_dir, capacity)

    units = []
    for index, (layout, tiers) in enumerate(zip(layouts, placed, strict=True)):
        residence, whole, route = Residence.WHOLE, None, transports[layout.kind.route]
        if policy.whole_parameters:  # not in shared memory, where a forked child would not get a copy of its own
            whole = device.allocate(layout.size, layout.kind.compute)
        else:
            may_leave = tiers.parameters.offloaded or policy.budgeted
            whole = None if may_leave else route.share(layout.size, layout.kind.compute)
            residence = Residence.SHARDED if whole is None else Residence.SHARED
        units.append(Unit(index, layout, route.peers.rank, where, tiers, residence, whole))
    transfers = Transfers(number, context, group, device, transports, across, policy, accumulating, Work(None))
    bits = config.memory.compression_bits if config.memory.gradient_compression else None
    engine = Engine(units, transfers, bits, surface)
    if session.rank == 0:
        _warn_of_idle_settings(config, device, engine.reductions.reducers, units)
    return engine


def _choose_tiers(
    layouts: list[Layout], rank: int, policy: Policy, where: torch.device, directory: Path | None, capacity: int
) -> list[Tiers]:
    own = away = Tier(where)
    if policy.offload_parameters or policy.offload_optimizer:
        away = choose_tier(own, directory, offloaded_sizes(layouts, rank, policy), capacity)
    shared = None if policy.budgeted and directory is None else away
    return [
        tiers_for(layout, rank % (len(layout.cuts) - 1), offload, policy, own, shared)
        for layout, offload in zip(layouts, offloads(layouts, policy), strict=True)
    ]


def _warn_of_idle_settings(config: Config, device: Device, reducers: list[Reducer], units: list[Unit]) -> None:
    policy, residences = Policy.of(config), {unit.residence for unit in units}
    compresses = config.memory.gradient_compression
    gathering = {
        "reshard_after_forward=False": not config.reshard_after_forward,
        "kept_units": config.kept_units,
        "prefetch_units": config.prefetch_units,
    }
    idle = {
        "Offloading does nothing, since the model is on the CPU. Set memory.offload_dir to offload to a disk.": (
            (policy.offload_parameters or policy.offload_optimizer) and not any(u.tiers.offloaded for u in units)
        ),
        "memory.activation_offloading does nothing, since the model is on the CPU.": (
            config.memory.activation_offloading and device.is_host
        ),
        "memory.step_on_device does nothing, since the model is on the CPU.": (
            config.memory.step_on_device and device.is_host
        ),
        "memory.gradient_compression does nothing, since no gradient crosses a network.": (
            compresses and not any(reducer.compressed for reducer in reducers)
        ),
        "memory.compression_bits does nothing without memory.gradient_compression.": (
            not compresses and config.memory.compression_bits != 8
        ),
        'transport="shared_memory" does nothing, since the model is not on the CPU.': (
            config.transport == "shared_memory" and not device.is_host
        ),
    }
    for name in (name for name, given in gathering.items() if given):
        idle[f"{name} does nothing below stage 3."] = residences == {Residence.WHOLE}
        idle[f"{name} does nothing, since no unit is gathered in shared memory or on one rank."] = residences == {
            Residence.SHARED
        }
    for line in (line for line, applies in idle.items() if applies):
        _log.warning("%s", line)

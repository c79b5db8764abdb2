"""Giving a plan its device, transports and tiers."""

import functools
import logging
from collections.abc import Callable, Sequence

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
    """Inside a meeting: an engine whose units have memory, but no values yet. `routes` has the ranks of each `Kind.route`."""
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
        own = Tier(where)
        expected = offloaded_sizes(layouts, position, policy)
        capacity = _LEAST_CAPACITY + _CAPACITY_PER_ELEMENT * elements // min(map(len, routes))
        offloads = policy.offload_parameters or policy.offload_optimizer
        away = choose_tier(own, config.memory.offload_dir, expected, capacity) if offloads else own
    tiers = Tiers(away if policy.offload_parameters else own, away if policy.offload_optimizer else own)

    units = []
    for index, layout in enumerate(layouts):
        residence, whole, route = Residence.WHOLE, None, transports[layout.kind.route]
        if policy.whole_parameters:  # not in shared memory, where a forked child would not get a copy of its own
            whole = device.allocate(layout.size, layout.kind.compute)
        else:
            whole = None if tiers.parameters.offloaded else route.share(layout.size, layout.kind.compute)
            residence = Residence.SHARDED if whole is None else Residence.SHARED
        units.append(Unit(index, layout, route.peers.rank, where, tiers, residence, whole))
    transfers = Transfers(number, context, group, device, transports, across, policy, accumulating, Work(None))
    bits = config.memory.compression_bits if config.memory.gradient_compression else None
    engine = Engine(units, transfers, bits, surface)
    if session.rank == 0:
        _warn_of_idle_settings(config, policy, device, engine.reductions.reducers, units[0])
    return engine


def _warn_of_idle_settings(config: Config, policy: Policy, device: Device, reducers: list[Reducer], unit: Unit) -> None:
    compresses, keeps = config.memory.gradient_compression, not policy.reshard_after_forward
    idle = {
        "Offloading does nothing, since the model is on the CPU. Set memory.offload_dir to offload to a disk.": (
            (policy.offload_parameters or policy.offload_optimizer) and not unit.tiers.offloaded
        ),
        "memory.gradient_compression does nothing, since no gradient crosses a network.": (
            compresses and not any(reducer.compressed for reducer in reducers)
        ),
        "memory.compression_bits does nothing without memory.gradient_compression.": (
            not compresses and config.memory.compression_bits != 8
        ),
        "reshard_after_forward=False does nothing below stage 3.": keeps and unit.residence is Residence.WHOLE,
        "reshard_after_forward=False does nothing, since no unit is gathered in shared memory or on one rank.": (
            keeps and unit.residence is Residence.SHARED
        ),
        'transport="shared_memory" does nothing, since the model is not on the CPU.': (
            config.transport == "shared_memory" and not device.is_host
        ),
    }
    for line in (line for line, applies in idle.items() if applies):
        _log.warning("%s", line)

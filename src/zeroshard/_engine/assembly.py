"""Building an engine around a model."""

import logging
import weakref
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import nn

from zeroshard._config import Config, offloads_optimizer, offloads_parameters
from zeroshard._coordination import Coordinator
from zeroshard._engine import backward, checks, late_optimizers, running, stepping
from zeroshard._engine.casts import add_casts
from zeroshard._engine.deposits import depositing
from zeroshard._engine.engine import Engine, Lease
from zeroshard._engine.modes import plain
from zeroshard._engine.patches import Copies, Patch, RefuseDdp
from zeroshard._engine.recompute import recomputed
from zeroshard._engine.registry import ENGINES, MEMBERS
from zeroshard._engine.standin import StandIn
from zeroshard._engine.unit import Unit
from zeroshard._errors import ConfigError
from zeroshard._plan import DTYPES, Plan, Scope, Selection, make_plan, shard_group_size
from zeroshard._storage import allocate, choose_place, trim_heap
from zeroshard._transport import Peers, Reducer, open_transport, over_network

_log = logging.getLogger("zeroshard")
# Address space, not memory: the most bytes per element that shared memory or an offload file could ever hold.
_CAPACITY_PER_ELEMENT = 128
_LEAST_CAPACITY = 1 << 28


def assemble(
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    config: Config,
    coordinator: Coordinator,
    device: torch.device,
    *,
    units: Selection | None = None,
    keep_fp32: Selection | None = None,
    optimizer_scope: Scope | None = None,
    loaded_later: Collection[str] = (),
) -> Engine:
    """Shard the model, starting from rank 0's weights. Parameters named in `loaded_later` start as zeros. A meeting."""
    scopes, by_parameter = checks.check_optimizers(model, optimizers, optimizer_scope)
    ranks = shard_group_size(config, coordinator.size)
    plan = make_plan(model, ranks, config, scopes=by_parameter, units=units, keep_fp32=keep_fp32)
    if not plan.layouts:
        raise ConfigError("The model has no parameters to shard.")
    checks.check_ranks_agree(coordinator, config, plan, optimizers, device)

    engine = _equip(model, config, coordinator, device, ranks, sum(layout.size for layout in plan.layouts))
    engine.declared_scope = optimizer_scope
    with plain():
        engine.buffers.move_to_device()
    with engine.meeting("shard()", engine.buffers.signature()) as meeting:
        engine.buffers.follow_rank_0(meeting.notes)
        for index, layout in enumerate(plan.layouts):
            engine.units.append(unit := Unit(engine, index, layout, plan.parameters))
            _fill(unit, loaded_later)
            _take_over(unit)
        engine.largest_unit = max(unit.size for unit in engine.units)
        engine.buffers.bytes_sent = 0
        for optimizer, scope in zip(optimizers, scopes, strict=True):
            stepping.adopt(engine, optimizer, scope)
        _patch(engine, model, plan)
        coordinator.clients[engine.number] = engine.exchange
        coordinator.timeout = config.overlap.sync_timeout_secs
    late_optimizers.watch_other_optimizers()
    trim_heap()
    return engine


def _equip(
    model: nn.Module, config: Config, coordinator: Coordinator, device: torch.device, ranks: int, elements: int
) -> Engine:
    """An engine with its transports and resting places, and no units yet."""
    memory, timeout = config.memory, config.overlap.sync_timeout_secs
    retain = memory.memory_defragmentation is not False
    bits = memory.compression_bits if memory.gradient_compression else None
    first, position = coordinator.rank - coordinator.rank % ranks, coordinator.rank % ranks
    peers = Peers(coordinator, tuple(range(first, first + ranks)), timeout)
    capacity = _LEAST_CAPACITY + _CAPACITY_PER_ELEMENT * elements
    reducer = Reducer(open_transport(peers, device, config.transport, capacity=capacity, retain=retain), bits)
    replicas = None
    if ranks < coordinator.size:
        across = Peers(coordinator, tuple(range(position, coordinator.size, ranks)), timeout)
        replicas = Reducer(over_network(across, device, retain=retain), bits)
    with coordinator.meeting("shard()", timeout=timeout):  # one rank's disk may be unusable
        capacity = _LEAST_CAPACITY + _CAPACITY_PER_ELEMENT * elements // ranks
        parameter_place, optimizer_place = (
            choose_place(device, offload, memory.offload_dir, capacity)
            for offload in (offloads_parameters(config), offloads_optimizer(config))
        )
    engine = Engine(model, config, reducer, replicas, parameter_place, optimizer_place)
    idle = {
        "Offloading does nothing, since the model is on the CPU. Set memory.offload_dir to offload to a disk.": (
            (offloads_parameters(config) or offloads_optimizer(config)) and not engine.offloaded
        ),
        "memory.gradient_compression does nothing, since no gradient crosses a network.": (
            bits is not None and not (reducer.compressed or replicas)
        ),
        "memory.compression_bits does nothing without memory.gradient_compression.": (
            bits is None and memory.compression_bits != 8
        ),
        "reshard_after_forward=False does nothing below stage 3.": config.stage < 3
        and not config.reshard_after_forward,
        "reshard_after_forward=False does nothing, since no unit is gathered in shared memory or on one rank.": (
            config.stage == 3
            and not config.reshard_after_forward
            and reducer.transport.name != "network"
            and not parameter_place.offloaded
        ),
        'transport="shared_memory" does nothing, since the model is not on the CPU.': (
            config.transport == "shared_memory" and device.type != "cpu"
        ),
    }
    for line in (line for line, applies in idle.items() if applies and coordinator.rank == 0):
        _log.warning("%s", line)
    return engine


def _fill(unit: Unit, loaded_later: Collection[str]) -> None:
    """Rank 0's values, one unit at a time."""
    engine = unit.engine
    given = [member for member in unit.members if member.name not in loaded_later]
    values = allocate(unit.size, unit.kind.exact, engine.device).zero_()
    if engine.coordinator.rank == 0:
        for member in given:
            member.in_whole(values).copy_(member.parameter)
    if given and engine.coordinator.size > 1:
        dist.broadcast(values.view(torch.uint8), group=engine.coordinator.group, group_src=0)
    unit.fill(values)


def _take_over(unit: Unit) -> None:
    for member in unit.members:
        if unit.whole is None:
            member.become(StandIn.for_parameter(member))
        else:
            member.become(nn.Parameter(member.in_whole(unit.whole), requires_grad=False))
        backward.watch(member)
        MEMBERS[id(member.parameter)] = member


def _patch(engine: Engine, model: nn.Module, plan: Plan) -> None:
    lease, copies = Lease(), Copies(engine)
    engine.lease = weakref.ref(lease)
    weakref.finalize(lease, engine.coordinator.drop, engine.number).atexit = False
    patches = {module: Patch(module, engine, lease, copies) for module in model.modules()}
    ENGINES.update(dict.fromkeys(patches, engine))
    for module, patch in patches.items():
        if isinstance(module, nn.RNNBase):  # with cuDNN this would move the weights out of their unit's buffer
            patch.set("flatten_parameters", lambda: None)
        if (forward := depositing(module)) is not None:
            patch.set("forward", forward)
    patches[model].set("no_sync", engine.no_sync)
    patches[model].set("_ddp_params_and_buffers_to_ignore", RefuseDdp())
    sites = list({site.module: site for site in reversed(plan.sites)}.values())[::-1]  # a module may be held twice
    twice = recomputed(sites, engine.config.activation_checkpointing)
    for site in sites:
        if type(site.module).forward is not nn.Module.forward:
            patches[site.module].set("forward", running.wrap_forward(engine, site, site.module in twice))
    if engine.config.precision is not None:
        for module, hook in add_casts(model, plan, DTYPES[engine.config.precision]):
            patches[module].keep(hook)

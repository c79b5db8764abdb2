"""Building an engine around a model."""

import functools
import inspect
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from zeroshard._config import Config
from zeroshard._engine.attach import backward, blank, checks, late_optimizers, meshes, packed, patches
from zeroshard._engine.attach.bindings import BINDINGS, Binding, Bindings, Lease
from zeroshard._engine.attach.buffers import Buffers
from zeroshard._engine.attach.casts import add_casts
from zeroshard._engine.attach.copies import Copies
from zeroshard._engine.attach.forward import runs, wrap_forward
from zeroshard._engine.attach.initialising import Initialisation
from zeroshard._engine.attach.manager import Manager, Run
from zeroshard._engine.attach.modules import Patch, RefuseDdp
from zeroshard._engine.attach.optimizers import Adopted, adoption_of
from zeroshard._engine.attach.recompute import recomputing
from zeroshard._engine.attach.registry import MODELS, Sharded
from zeroshard._engine.attach.split import SplitBinding
from zeroshard._engine.attach.stepping import Steps
from zeroshard._engine.attach.views import early_views
from zeroshard._engine.device import plain, trim_heap
from zeroshard._engine.runtime import Context, Engine, equip
from zeroshard._engine.state import Unit
from zeroshard._errors import ConfigError
from zeroshard._plan import DTYPES, Ignored, Kept, Plan, Scope, Selection, make_plan, shard_group_size
from zeroshard._plan.packed import is_wrapper
from zeroshard._torch_private import DDP_IGNORED, local_of, uncompiled


def assemble(
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    config: Config,
    context: Context,
    group: dist.ProcessGroup,
    device: torch.device,
    manager: Manager,
    *,
    ignored: Ignored,
    given: DeviceMesh | dist.ProcessGroup | None = None,
    units: Selection | None = None,
    keep_fp32: Kept | None = None,
    optimizer_scope: Scope | None = None,
    loaded_later: Collection[str] = (),
    unset: Collection[str] = (),
) -> Sharded:
    """Shard the model, starting from rank 0's weights. A meeting.

    `given` is how the user named the ranks. Parameters named in `loaded_later` start as zeros, and the tensors named in
    `unset` are for the user to initialise.
    """
    session, timeout = context.session, config.overlap.sync_timeout_secs
    views = early_views(model, ignored, device)
    scopes, by_parameter = checks.check_optimizers(model, optimizers, optimizer_scope)
    checks.check_splits(model, ignored, optimizers, scopes)
    ranks = shard_group_size(config, session.size)
    spread = meshes.find_spread(model, ignored, session, ranks, given, timeout)
    routes = {key: (route, len(spread.routes[route])) for key, route in spread.route_of.items() if route}
    by_parameter = {key: scope for key, scope in by_parameter.items() if key not in routes}
    packed.quantise(model, ignored, device)
    plan = make_plan(
        model, ranks, config, scopes=by_parameter, units=units, keep_fp32=keep_fp32, ignored=ignored, routes=routes
    )
    if not plan.layouts:
        raise ConfigError("The model has no parameters to shard.")
    checks.check_ranks_agree(session, config, plan, optimizers, device)
    context.connect(group, timeout)
    config = manager.settle(plan, optimizers, functools.partial(session.meet, "shard()", timeout=timeout))

    lease, bindings, copies, buffers = Lease(), Bindings(), Copies(), Buffers(model, ignored.modules, device)
    meshes.equalize([*plan.parameters.values(), *buffers], spread.outside, device)
    wrappers = {id(whole): whole for whole, _ in plan.packed if is_wrapper(whole)}
    alone, packed_ids = weakref.WeakValueDictionary(ignored.parameters | wrappers), plan.packed_ids
    frozen = not any(layout.kind.trainable for layout in plan.layouts)
    with plain(), session.meeting("shard()", None, timeout, transfers=True):
        attend = functools.partial(backward.attend, session)
        engine = equip(plan.layouts, config, context, group, device, bindings, attend, spread.routes)
        bindings.backward, engine.lifetime.lease = engine.backward, weakref.ref(lease)
        buffers.move_to_device()
        buffers.follow_rank_0(session.meet("shard()", buffers.signature(), timeout=timeout), engine.broadcast)
        for unit in engine.units:
            _fill(engine, unit, plan, loaded_later, unset)
            bindings.of[unit] = []
            for member in unit.members:
                parameter = plan.parameters[member.name]
                split = spread.splits.get(id(parameter))
                parts = member, engine.store, copies
                binding = Binding(parameter, *parts) if split is None else SplitBinding(split, parameter, *parts)
                bindings.of[unit].append(binding)
                binding.packed = id(parameter) in packed_ids
                rounded = binding.parameter.dtype.itemsize > unit.kind.compute.itemsize
                binding.loses_updates = frozen and rounded and engine.policy.whole_parameters
                binding.become(binding.as_its_unit_rests())
                backward.watch(binding, bindings)
                BINDINGS[id(binding.parameter)] = binding
        packed.install(plan, device)
        initialisation = Initialisation(model, engine.store, bindings, buffers, spread.outside)
        steps = Steps(engine.store, bindings, alone, weakref.ref(model), buffers, copies, initialisation, manager)
        adopted = weakref.WeakSet[Adopted]()
        for optimizer, scope in zip(optimizers, scopes, strict=True):
            if adoption_of(optimizer) is None:  # an earlier one may wrap it
                Adopted(optimizer, scope, steps, adopted)
        if unset:
            initialisation.begin(model, unset)
        sharded = Sharded(
            engine=engine,
            config=config,
            model=weakref.ref(model),
            bindings=bindings,
            initialisation=initialisation,
            steps=steps,
            optimizers=adopted,
            declared_scope=optimizer_scope,
            manager=manager,
            mesh=given if isinstance(given, DeviceMesh) else None,
            partners=spread.outside,
        )
        _patch(sharded, model, plan, lease, ignored, copies)
        engine.transfers.written = engine.device.mark()
        session.admit(engine.transfers.number, engine)
        session.timeout = timeout
        weakref.finalize(lease, session.drop, engine.transfers.number).atexit = False
    engine.transfers.broadcast_bytes, sharded.waited_before = 0, session.waited
    engine.device.waits.begin_step(session.waited_for_ranks)
    for view in views:
        if BINDINGS[id(view.parameter)].member.name not in loaded_later:  # it may be what is loaded
            view.follow()
    late_optimizers.watch_other_optimizers()
    patches.watch_parameters()
    if not engine.policy.whole_parameters:
        patches.differentiate_for_parameters()
    if config.precision:
        patches.average_master_weights()
        late_optimizers.watch_first_uses()
    trim_heap()
    return sharded


def _fill(engine: Engine, unit: Unit, plan: Plan, loaded_later: Collection[str], unset: Collection[str]) -> None:
    """Rank 0's values, one unit at a time."""
    given = [member for member in unit.members if member.name not in loaded_later and member.name not in unset]
    values = engine.device.allocate(unit.size, unit.kind.exact).zero_()
    if engine.session.rank == engine.transfers.first_with(unit):
        for member in (member for member in given if member.numel):  # an empty one may be on the meta device
            member.in_whole(values).copy_(local_of(plan.parameters[member.name]))
    if given:
        # Rank 0 may be reading from a slow disk, and a device's watchdog counts from the launch.
        with engine.session.agreeing("shard()", engine.policy.timeout):
            pass
        engine.broadcast(values, unit.description, unit)
    for member in (member for member in unit.members if member.name in unset):
        blank.unset(member.in_whole(values))
    unit.fill(values)


def _patch(sharded: Sharded, model: nn.Module, plan: Plan, lease: Lease, ignored: Ignored, copies: Copies) -> None:
    engine, config, initialisation = sharded.engine, sharded.config, sharded.initialisation

    @contextmanager
    def no_sync() -> Iterator[None]:
        """Backward passes inside are no meetings, so each rank may run any number. Stage 1 sends nothing for them."""
        syncing, engine.backward.syncing = engine.backward.syncing, False
        try:
            yield
        finally:
            engine.backward.syncing = syncing

    modules = (module for module in model.modules() if module not in ignored.modules)
    patched = {module: Patch(module, initialisation, sharded.optimizers, lease) for module in modules}
    MODELS.update(dict.fromkeys(patched, sharded))
    for module, patch in patched.items():
        if isinstance(module, nn.RNNBase):  # with cuDNN this would move the weights out of their unit's buffer
            patch.set("flatten_parameters", lambda: None)
        packed.adapt(module, patch.set)
        if initialisation.pending and inspect.ismethod(init_weights := getattr(module, "init_weights", None)):
            patch.set("init_weights", initialisation.around(init_weights))
    patched[model].set("no_sync", no_sync)
    patched[model].set(DDP_IGNORED, RefuseDdp())
    casts = {}
    for module, cast, hooks in add_casts(model, plan, DTYPES[config.precision]) if config.precision else ():
        casts[module] = cast
        if module in patched:
            patched[module].keep(hooks)
    sites = list({site.module: site for site in reversed(plan.sites)}.values())[::-1]  # a module may be held twice

    def run_twice(module: nn.Module, run: Run) -> Run:
        return recomputing(module, casts[module].around(module, run) if module in casts else run, engine.device.where)

    sharded.manager.attach(engine, sites)
    for site in (site for site in sites if runs(uncompiled(site.module))):
        module, gathering = site.module, wrap_forward(engine.store, engine.backward, copies, site)
        run = sharded.manager.wrap(site, gathering, functools.partial(run_twice, module))
        run = run if run is gathering else functools.update_wrapper(run, module.forward, updated=())
        patched[module].set(site.entry, initialisation.before(run) if initialisation.pending else run)

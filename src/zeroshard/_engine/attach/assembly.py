"""Building an engine around a model."""

import functools
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from zeroshard._config import Config
from zeroshard._engine.attach import backward, checks, late_optimizers, patches
from zeroshard._engine.attach.bindings import BINDINGS, Binding, Bindings, Lease
from zeroshard._engine.attach.buffers import Buffers
from zeroshard._engine.attach.casts import add_casts
from zeroshard._engine.attach.forward import runs, wrap_forward
from zeroshard._engine.attach.modules import Patch, RefuseDdp
from zeroshard._engine.attach.optimizers import Adopted, adoption_of
from zeroshard._engine.attach.recompute import recomputed, recomputing
from zeroshard._engine.attach.registry import MODELS, Sharded
from zeroshard._engine.attach.views import early_views
from zeroshard._engine.device import plain, trim_heap
from zeroshard._engine.runtime import Context, Engine, equip
from zeroshard._engine.state import Unit
from zeroshard._errors import ConfigError
from zeroshard._plan import DTYPES, Kept, Plan, Scope, Selection, make_plan, shard_group_size


def assemble(
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    config: Config,
    context: Context,
    group: dist.ProcessGroup,
    device: torch.device,
    *,
    units: Selection | None = None,
    keep_fp32: Kept | None = None,
    optimizer_scope: Scope | None = None,
    loaded_later: Collection[str] = (),
) -> Sharded:
    """Shard the model, starting from rank 0's weights. Parameters named in `loaded_later` start as zeros. A meeting."""
    session, timeout = context.session, config.overlap.sync_timeout_secs
    views = early_views(model, device)
    scopes, by_parameter = checks.check_optimizers(model, optimizers, optimizer_scope)
    ranks = shard_group_size(config, session.size)
    plan = make_plan(model, ranks, config, scopes=by_parameter, units=units, keep_fp32=keep_fp32)
    if not plan.layouts:
        raise ConfigError("The model has no parameters to shard.")
    checks.check_ranks_agree(session, config, plan, optimizers, device)
    context.connect(group, timeout)

    lease, bindings, buffers = Lease(), Bindings(), Buffers(model, device)
    frozen = not any(layout.kind.trainable for layout in plan.layouts)
    with plain(), session.meeting("shard()", None, timeout, transfers=True):
        attend, first = functools.partial(backward.attend, session), session.rank - session.rank % ranks
        engine = equip(plan.layouts, config, context, group, device, bindings, attend, [range(first, first + ranks)])
        sharded = Sharded(engine, config, weakref.ref(model), bindings, buffers, optimizer_scope)
        buffers.move_to_device()
        buffers.follow_rank_0(session.meet("shard()", buffers.signature(), timeout=timeout), engine.broadcast)
        for unit in engine.units:
            _fill(engine, unit, plan, loaded_later)
            bindings.of[unit] = [
                Binding(plan.parameters[m.name], m, engine, weakref.ref(lease), sharded.copies) for m in unit.members
            ]
            for binding in bindings.of[unit]:
                rounded = binding.parameter.dtype.itemsize > unit.kind.compute.itemsize
                binding.loses_updates = frozen and rounded and engine.policy.whole_parameters
                binding.become(binding.as_its_unit_rests())
                backward.watch(binding, bindings)
                BINDINGS[id(binding.parameter)] = binding
        for optimizer, scope in zip(optimizers, scopes, strict=True):
            if adoption_of(optimizer) is None:  # an earlier one may wrap it
                Adopted(sharded, optimizer, scope)
        _patch(sharded, model, plan, lease)
        engine.transfers.written = engine.device.mark()
        session.admit(engine.transfers.number, engine)
        session.timeout = timeout
        weakref.finalize(lease, session.drop, engine.transfers.number).atexit = False
    engine.transfers.broadcast_bytes, sharded.waited_before = 0, session.waited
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


def _fill(engine: Engine, unit: Unit, plan: Plan, loaded_later: Collection[str]) -> None:
    """Rank 0's values, one unit at a time."""
    given = [member for member in unit.members if member.name not in loaded_later]
    values = engine.device.allocate(unit.size, unit.kind.exact).zero_()
    if engine.session.rank == 0:
        for member in given:
            member.in_whole(values).copy_(plan.parameters[member.name])
    if given:
        # Rank 0 may be reading from a slow disk, and a device's watchdog counts from the launch.
        with engine.session.agreeing("shard()", engine.policy.timeout):
            pass
        engine.broadcast(values, unit.description)
    unit.fill(values)


def _patch(sharded: Sharded, model: nn.Module, plan: Plan, lease: Lease) -> None:
    engine, config = sharded.engine, sharded.config

    @contextmanager
    def no_sync() -> Iterator[None]:
        """Backward passes inside are no meetings, so each rank may run any number. Stage 1 sends nothing for them."""
        syncing, engine.syncing = engine.syncing, False
        try:
            yield
        finally:
            engine.syncing = syncing

    patched = {module: Patch(module, sharded, lease) for module in model.modules()}
    MODELS.update(dict.fromkeys(patched, sharded))
    for module, patch in patched.items():
        if isinstance(module, nn.RNNBase):  # with cuDNN this would move the weights out of their unit's buffer
            patch.set("flatten_parameters", lambda: None)
    patched[model].set("no_sync", no_sync)
    patched[model].set("_ddp_params_and_buffers_to_ignore", RefuseDdp())
    casts = {}
    for module, cast, hooks in add_casts(model, plan, DTYPES[config.precision]) if config.precision else ():
        casts[module] = cast
        patched[module].keep(hooks)
    sites = list({site.module: site for site in reversed(plan.sites)}.values())[::-1]  # a module may be held twice
    twice = recomputed(sites, config.activation_checkpointing)
    for site in (site for site in sites if runs(site.module)):
        run = wrap_forward(engine, sharded.copies, site)
        if (module := site.module) in twice:
            again = recomputing(
                module, casts[module].around(module, run) if module in casts else run, engine.device.where
            )
            run = functools.update_wrapper(again, module.forward, updated=())
        patched[module].set("forward", run)

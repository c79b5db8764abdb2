"""The one line."""

import gc
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from zeroshard._api.launch import choose_device, join_group
from zeroshard._api.mesh import apply_mesh
from zeroshard._budget import MemoryManager
from zeroshard._config import Config, resolve
from zeroshard._engine import assemble, check_model, context_for
from zeroshard._errors import ConfigError
from zeroshard._handoff import wrap_generate
from zeroshard._lazy import Loader, Weights, drop_placeholders, is_lazy
from zeroshard._pipelines import watch_pipelines
from zeroshard._plan import Ignore, Ignored, Kept, Scope, Selection

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer] | None)


def shard(
    model: Model,
    optimizer: Optimizers = None,  # type: ignore[assignment]
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    units: Selection | None = None,
    keep_fp32: Kept | None = None,
    ignore: Ignore | None = None,
    weights: Weights | None = None,
    device: torch.device | str | int | None = None,
    process_group: dist.ProcessGroup | None = None,
    mesh: DeviceMesh | None = None,
    optimizer_scope: Scope | None = None,
    **settings: Any,
) -> tuple[Model, Optimizers]:
    """Shard a model and its optimizers in place, and return the same objects. All ranks must call it.

    Args:
        model: All ranks start from rank 0's weights and buffers. One on the meta device is initialised or loaded next.
        optimizer: One optimizer, a list of them, or None.
        config: A `Config`, a dict of its fields, or the path of a config file.
        units: Modules or module classes whose parameters are gathered together. The rest is split automatically.
        keep_fp32: Modules, module classes and names of arguments of `forward` that `precision` leaves in fp32.
        ignore: Modules, module classes and parameters to leave alone: not sharded, moved, broadcast or averaged.
        weights: A safetensors file or folder, or a dict of tensors or safetensors slices, to load straight into the
            shards. It must hold all that `state_dict()` does.
        device: Where this rank computes. By default, where the model is.
        process_group: The ranks to train on. By default all; the group is started if there is none.
        mesh: The data-parallel ranks, in place of `process_group`: one dimension to shard over, or two, to replicate
            and to shard. The model may have DTensors on other dimensions, and experts on these.
        optimizer_scope: The least that an optimizer from outside `torch.optim` must see at once: "element", "tensor"
            or "model". It is found by experiment anyway.
        **settings: Fields of `Config`, which override those of `config`.
    """
    config = resolve(config, settings)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    ignored, ranks = Ignored.of(model, ignore), process_group if mesh is None else mesh
    drop_placeholders(model)
    check_model(model, ignored)
    process_group, config, device = apply_mesh(mesh, process_group, config, device)
    given: Any = optimizer  # `assemble` checks it
    optimizers = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    device = choose_device(model, device, process_group, unplaced=is_lazy(model))
    timeout = config.overlap.sync_timeout_secs
    group = join_group(process_group, device, timedelta(seconds=timeout))
    context = context_for(group, timeout)
    if context.session.clients:
        gc.collect()  # a model that was dropped is part of cycles, and should make room for this one
    loader = Loader(model, weights, config, context.session, ignored)
    sharded = assemble(
        model,
        optimizers,
        config,
        context,
        group,
        device,
        MemoryManager(model, config, device),
        ignored=ignored,
        given=ranks,
        units=units,
        keep_fp32=keep_fp32,
        optimizer_scope=optimizer_scope,
        loaded_later=loader.before_sharding(),
        unset=loader.unset,
    )
    loader.after_sharding(sharded.engine)
    wrap_generate(sharded, model)
    watch_pipelines()
    return model, optimizer

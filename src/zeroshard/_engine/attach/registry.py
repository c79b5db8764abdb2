"""Which sharded model a module belongs to. Its state lives here, not on the user's objects."""

import weakref
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from zeroshard._config import Config
from zeroshard._engine.attach.bindings import Bindings
from zeroshard._engine.attach.initialising import Initialisation
from zeroshard._engine.attach.manager import Manager
from zeroshard._engine.attach.optimizers import Adopted
from zeroshard._engine.attach.stepping import Steps
from zeroshard._engine.runtime import Engine
from zeroshard._errors import ConfigError
from zeroshard._plan import Scope


@dataclass(eq=False)
class Sharded:
    """One sharded model, for public calls to look up. It holds no module, or the model could never be collected."""

    engine: Engine
    config: Config
    model: weakref.ref[nn.Module]
    bindings: Bindings
    initialisation: Initialisation
    steps: Steps
    optimizers: weakref.WeakSet[Adopted]
    declared_scope: Scope | None  # for optimizers that come later
    manager: Manager
    mesh: DeviceMesh | None
    partners: list[dist.ProcessGroup]  # its DTensors' dimensions outside the data-parallel ranks
    waited_before: float = 0.0  # the session's waits until `shard` returned
    pipeline: dist.ProcessGroup | None = None  # the ranks of the `PipelineStage` that runs it, or a part of it


MODELS: weakref.WeakKeyDictionary[nn.Module, Sharded] = weakref.WeakKeyDictionary()  # by each of their modules


def sharded_in(module: nn.Module) -> list[Sharded]:
    """The sharded models that `module` is, is part of, or wraps."""
    if not isinstance(module, nn.Module):
        raise ConfigError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    if module in MODELS:
        return [MODELS[module]]
    return list(dict.fromkeys(MODELS[child] for child in module.modules() if child in MODELS))


def sharded_of(model: nn.Module) -> Sharded:
    if len(found := sharded_in(model)) != 1:
        fault = f"holds {len(found)} sharded models; pass one of them" if found else "has not been through shard()"
        raise ConfigError(f"This {type(model).__name__} {fault}.")
    return found[0]

"""Which sharded model a module belongs to. Its state lives here, not on the user's objects."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from zeroshard._config import Config
from zeroshard._engine.attach.bindings import BINDINGS, Binding, Bindings
from zeroshard._engine.attach.buffers import Buffers
from zeroshard._engine.attach.copies import Copies
from zeroshard._engine.attach.manager import Manager
from zeroshard._engine.attach.optimizer_state import Groups, StateView
from zeroshard._engine.runtime import Engine
from zeroshard._errors import ConfigError, UnsupportedError
from zeroshard._plan import Scope
from zeroshard._torch_private import own_children, own_parameters

__all__ = ["BINDINGS", "MODELS", "Binding", "Sharded", "sharded_in", "sharded_of"]


class Adoption(Protocol):
    """What the rest needs of `optimizers.Adopted`."""

    optimizer: Optimizer
    view: StateView | None

    def groups(self) -> Groups: ...

    def commit(self) -> None: ...


class Initialising(Protocol):
    """What the rest needs of `initialising.Initialisation`."""

    pending: bool

    def require_values(self) -> None: ...

    def require_values_of(self, bindings: Iterable[Binding]) -> None: ...

    def close_if_filled(self) -> None: ...

    def paused(self) -> AbstractContextManager[None]: ...


@dataclass(eq=False)
class Sharded:
    """One sharded model. It holds no module, or the model could never be collected."""

    engine: Engine
    config: Config
    model: weakref.ref[nn.Module]
    bindings: Bindings
    buffers: Buffers
    declared_scope: Scope | None  # for optimizers that come later
    manager: Manager
    alone: weakref.WeakValueDictionary[int, Tensor]  # by id: what is ignored, and wrappers whose parts are sharded
    mesh: DeviceMesh | None
    partners: list[dist.ProcessGroup]  # its DTensors' dimensions outside the data-parallel ranks
    waited_before: float = 0.0  # the session's waits until `shard` returned
    copies: Copies = field(default_factory=Copies)
    optimizers: weakref.WeakSet[Adoption] = field(default_factory=weakref.WeakSet)
    optimizer_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    dropped_states: list[int] = field(default_factory=list)  # of `engine.optimizers`; each goes once all ranks agree
    unused: tuple[str, ...] = ()  # the trainable parameters that no rank used for the last step
    pipeline: dist.ProcessGroup | None = None  # the ranks of the `PipelineStage` that runs it, or a part of it
    initialisation: Initialising | None = None  # of a model that came from the meta device without values
    torn: bool = False  # whether the last step ended in an exception, with some weights updated
    doubts: dict[str, int] = field(default_factory=dict)  # fingerprints of edits that the ranks have yet to compare

    def refuse_strays(self) -> None:
        """Nothing averages the gradient of a parameter that came after `shard`, so ranks would drift apart."""
        if self.initialisation is not None:  # a step is a first use too
            self.initialisation.require_values()
        if (model := self.model()) is None:
            return
        modules, seen = [model], {model}
        for module in modules:  # several times quicker than `parameters()`, which makes every name
            for parameter in own_parameters(module).values():
                if parameter is not None and id(parameter) not in BINDINGS and parameter.requires_grad:
                    if id(parameter) in self.alone:
                        continue
                    name = next(name for name, other in model.named_parameters() if other is parameter)
                    raise UnsupportedError(
                        f"{name} was added to the model after shard(), so its gradient is not averaged over the ranks. "
                        "Add it before shard(), frozen if it is to be trained only later."
                    )
            if children := own_children(module):
                modules += (new := [child for child in children.values() if child is not None and child not in seen])
                seen.update(new)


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

"""Which engine a module or parameter belongs to. The engine's state lives here and in it, not on the user's objects."""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from torch import nn

from zeroshard._errors import ConfigError

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.unit import Member

ENGINES: "WeakKeyDictionary[nn.Module, Engine]" = WeakKeyDictionary()  # of every module of a sharded model
MEMBERS: "dict[int, Member]" = {}  # by the id of the parameter, which the member keeps alive


def engines_in(module: nn.Module) -> "list[Engine]":
    """The engines of the sharded models that `module` is, is part of, or wraps."""
    if not isinstance(module, nn.Module):
        raise ConfigError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    if module in ENGINES:
        return [ENGINES[module]]
    return list(dict.fromkeys(ENGINES[child] for child in module.modules() if child in ENGINES))


def engine_of(model: nn.Module) -> "Engine":
    engines = engines_in(model)
    if len(engines) != 1:
        found = f"holds {len(engines)} sharded models; pass one of them" if engines else "has not been through shard()"
        raise ConfigError(f"This {type(model).__name__} {found}.")
    return engines[0]

"""Sharding any number of models and optimizers.

An optimizer steps on one sharded model. So models that share an optimizer or a parameter are sharded as one module,
their *root*, which also holds the optimizer's parameters that are in no model, such as those of a loss.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import ConfigError
from zeroshard._engine import sharded_of
from zeroshard._plan import Ignored
from zeroshard.hf._moving import move
from zeroshard.hf._request import Request

_RECORD = "_zeroshard_record"
_SELECTIONS = ("units", "keep_fp32", "ignore")


@dataclass(frozen=True)
class _Record:
    """It lies on a model, which so keeps its root alive."""

    root: nn.Module
    request: Request

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a sharded model is not sharded


def is_sharded(model: nn.Module) -> bool:
    try:
        sharded_of(model)
    except ConfigError:
        return False
    return True


def root_of(model: nn.Module) -> nn.Module:
    """What `shard` was given for this model."""
    record: _Record | None = getattr(model, _RECORD, None)
    return model if record is None else record.root


def sharded_with(model: nn.Module) -> Request | None:
    record: _Record | None = getattr(model, _RECORD, None)
    return None if record is None else record.request


def innermost(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def parameters_of(holder: nn.Module | Optimizer) -> dict[int, Tensor]:
    """By their ids."""
    if isinstance(holder, nn.Module):
        return {id(parameter): parameter for parameter in holder.parameters()}
    return {id(parameter): parameter for group in holder.param_groups for parameter in group["params"]}


def optimizers_of(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    own = parameters_of(model).keys()
    return [each for each in dict.fromkeys(map(innermost, optimizers)) if not own.isdisjoint(parameters_of(each))]


def connected(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Iterator[list[nn.Module]]:
    """The models in groups that must be sharded together, in an order that is the same on all ranks."""
    groups: list[set[int]] = []
    for ids in map(set, (*map(parameters_of, models), *map(parameters_of, optimizers))):
        touched = [group for group in groups if not ids.isdisjoint(group)]
        groups = [group for group in groups if ids.isdisjoint(group)] + [ids.union(*touched)]
    for group in groups:
        if members := [model for model in models if not group.isdisjoint(parameters_of(model))]:
            yield members


def shard_together(
    models: Sequence[nn.Module], optimizers: Iterable[Optimizer], request: Request, device: torch.device | None
) -> None:
    """Shard the models as one, with those of the optimizers that train them."""
    root = nn.Module()
    for number, model in enumerate(models):
        root.add_module(f"model{number}", model)
    optimizers, own = optimizers_of(root, optimizers), parameters_of(root)
    outside = {key: value for each in optimizers for key, value in parameters_of(each).items() if key not in own}
    keywords = dict(request.keywords)
    if outside:
        root.others = nn.ParameterList(outside.values())
        if request.config.precision is not None:  # nothing casts the inputs that they meet
            keywords["keep_fp32"] = [*_as_list(keywords.get("keep_fp32")), root.others]
    elif len(models) == 1:
        root = models[0]
    if device is not None:  # `shard` leaves these where they are, but the library has promised to place the model
        ignored = Ignored.of(root, keywords.get("ignore"))
        move(nn.ModuleList([*ignored.modules, nn.ParameterList(ignored.parameters.values())]), device)
    zeroshard.shard(root, optimizers, request.config, device=device, **keywords)
    for model in models:
        vars(model)[_RECORD] = _Record(root, request)


def selections_within(models: Sequence[nn.Module], request: Request) -> dict[str, Any]:
    """`shard`'s keywords, less the modules, classes and names of arguments that are meant for another model."""
    modules = [module for model in models for module in model.modules()]
    parts = [*modules, *(parameter for model in models for parameter in model.parameters())]

    def occurs(selection: str, item: object) -> bool:
        """What `shard` would refuse for any model stays, so that it does."""
        if isinstance(item, str) and selection == "keep_fp32":
            return any(item in inspect.signature(each).parameters for each in {type(m).forward for m in modules})
        if isinstance(item, type):
            return any(isinstance(part, item) for part in parts)
        return not isinstance(item, nn.Module | Tensor) or any(part is item for part in parts)

    return {
        name: [item for item in _as_list(value) if occurs(name, item)] if name in _SELECTIONS else value
        for name, value in request.keywords.items()
    }


def _as_list(selection: Any) -> list[Any]:
    single = isinstance(selection, str | type | Tensor | nn.Module) and not isinstance(selection, nn.ModuleList)
    return [selection] if single else list(selection or ())

"""Sharding any number of models and optimizers.

An optimizer steps on one sharded model. So models that share an optimizer or a parameter are sharded as one module,
their *root*, which also holds the optimizer's parameters that are in no model, such as those of a loss. Where a model
was built round a sharded one, only what is new in it is sharded.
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
from zeroshard._engine import MODELS, sharded_in
from zeroshard._plan import Ignored
from zeroshard.hf._moving import move
from zeroshard.hf._request import Request
from zeroshard.hf._spanning import holders_of, parts_of

_RECORD = "_zeroshard_record"
_SELECTIONS = ("units", "keep_fp32", "ignore")


@dataclass(frozen=True)
class _Record:
    """It lies on a model, which so keeps its root alive."""

    root: nn.Module
    sharded: nn.Module  # what `shard` was given: the root, or what was new in it
    request: Request

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a sharded model is not sharded


def is_sharded(model: nn.Module) -> bool:
    """In whole or in part."""
    return bool(sharded_in(model))


def needs_sharding(model: nn.Module) -> bool:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return not is_sharded(model) or bool(_new_parts(model)) or None in holders_of(trained)


def root_of(model: nn.Module) -> nn.Module:
    """The module that a checkpoint of this model is of."""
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
    parts = dict.fromkeys(part for each in optimizers for part in parts_of(innermost(each)))
    return [part for part in parts if not own.isdisjoint(parameters_of(part))]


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
    root = new = _holding(models)
    keywords = dict(request.keywords)
    if is_sharded(root):
        new = _holding(parts := _new_parts(root))
        keywords = selections_within(parts, request)
    optimizers, own = optimizers_of(root, optimizers), parameters_of(new)
    trained = {key: value for key, value in parameters_of(root).items() if value.requires_grad}
    trained |= {key: value for each in optimizers for key, value in parameters_of(each).items()}
    earlier = {key for key, holder in zip(trained, holders_of(trained.values()), strict=True) if holder is not None}
    if outside := [value for key, value in trained.items() if key not in own and key not in earlier]:
        root.others = new.others = nn.ParameterList(outside)
        if request.config.precision is not None:  # nothing casts the inputs that they meet
            keywords["keep_fp32"] = [*_as_list(keywords.get("keep_fp32")), new.others]
    elif len(models) == 1 and models[0] not in MODELS:
        root, new = models[0], models[0] if new is root else new
    if device is not None:  # `shard` leaves these where they are, but the library has promised to place the model
        ignored = Ignored.of(new, keywords.get("ignore"))
        move(nn.ModuleList([*ignored.modules, nn.ParameterList(ignored.parameters.values())]), device)
    # One that also trains an earlier model gets its parts when it is prepared.
    optimizers = [each for each in optimizers if earlier.isdisjoint(parameters_of(each))]
    zeroshard.shard(new, optimizers, request.config, device=device, **keywords)
    if new is not root and device is not None:
        root.to(device)  # the buffers of the modules between the old and the new
    for model in models:
        vars(model)[_RECORD] = _Record(root, new, request)


def _holding(modules: Sequence[nn.Module]) -> nn.Module:
    holder = nn.Module()
    for number, module in enumerate(modules):
        holder.add_module(f"model{number}", module)
    return holder


def _new_parts(module: nn.Module) -> list[nn.Module]:
    """The largest modules in it that have parameters, and nothing of a sharded model."""
    if not (parameters := list(module.parameters())):
        return []
    if not is_sharded(module) and not any(holders_of(parameters)):
        return [module]
    return list(dict.fromkeys(part for child in module.children() for part in _new_parts(child)))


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

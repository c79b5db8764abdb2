"""An optimizer of models that were sharded one by one. It steps through a copy of itself for each: its *parts*."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroshard import ConfigError
from zeroshard._engine import BINDINGS, MODELS, Sharded, adopted
from zeroshard._plan import find_scope
from zeroshard._torch_private import with_step_hooks, without_step_hooks

_PARTS = "_zeroshard_parts"
_FROM_SCALER = ("grad_scale", "found_inf")  # what a loss scaler leaves on a fused optimizer


def holders_of(parameters: Iterable[Tensor]) -> list[Sharded | None]:
    """For each, the sharded model that has it or ignores it."""
    models = list(dict.fromkeys(MODELS.values()))

    def holder(key: int) -> Sharded | None:
        if key in BINDINGS:
            return next((each for each in models if each.engine.store is BINDINGS[key].store), None)
        return next((each for each in models if key in each.steps.alone), None)

    return [holder(id(parameter)) for parameter in parameters]


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer of one model is its own only part."""
    return vars(optimizer).get(_PARTS) or [optimizer]


def span(optimizer: Optimizer) -> None:
    """Give it parts, if it trains several sharded models. All ranks must call it."""
    parameters = _parameters(optimizer)
    holders = dict(zip(map(id, parameters), holders_of(parameters), strict=True))
    if _PARTS in vars(optimizer) or len(models := dict.fromkeys(holders.values())) < 2:
        return
    if None in models:
        _refuse(optimizer, "trains both a model that was prepared earlier and parameters that were not")
    if find_scope(optimizer) == "model":
        _refuse(optimizer, "must see all its weights at once, but its models were prepared one by one")
    parts = [_part(optimizer, {key for key, holder in holders.items() if holder is model}) for model in models]
    for part in parts:
        adopted(part)
    methods: dict[str, Callable[..., Any]] = {"step": with_step_hooks(_step, optimizer), "add_param_group": _add_group}
    methods |= {"state_dict": _state_dict, "load_state_dict": _load_state_dict}
    methods |= {name: partial(_in_each_part, name) for name in ("train", "eval") if hasattr(optimizer, name)}
    vars(optimizer).update({name: MethodType(method, optimizer) for name, method in methods.items()})
    vars(optimizer).update({_PARTS: parts, "state": _JointState(parts)})


@contextmanager
def in_step_with_parts(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """The parts get each group's settings, such as its learning rate, and hand back what is changed meanwhile."""
    spanning = [each for each in optimizers if _PARTS in vars(each)]
    for whole, own in _paired_groups(spanning):
        own.update(_settings(whole))
    yield
    for whole, own in _paired_groups(spanning):
        whole.update(_settings(own) if own["params"] else {})


def _paired_groups(optimizers: list[Optimizer]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    for optimizer in optimizers:
        for part in parts_of(optimizer):
            yield from zip(optimizer.param_groups, part.param_groups, strict=True)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _part(optimizer: Optimizer, own: set[int]) -> Optimizer:
    groups = [_settings(g) | {"params": [p for p in g["params"] if id(p) in own]} for g in optimizer.param_groups]
    state = defaultdict[Any, Any](dict, {key: value for key, value in optimizer.state.items() if id(key) in own})
    part = object.__new__(type(optimizer))
    vars(part).update(without_step_hooks(optimizer), param_groups=groups, state=state)
    vars(part).pop("step", None)  # a scheduler's wrapper, which would step the whole
    return part


def _in_each_part(method: str, optimizer: Optimizer, **kwargs: Any) -> None:
    with in_step_with_parts([optimizer]):
        for part in parts_of(optimizer):
            getattr(part, method)(**kwargs)


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    loss = None if closure is None else torch.enable_grad()(closure)()
    for part in parts_of(optimizer):
        vars(part).update({name: vars(optimizer).get(name) for name in _FROM_SCALER})
    _in_each_part("step", optimizer, **kwargs)
    return loss


def _state_dict(optimizer: Optimizer) -> dict[str, Any]:
    numbers = {id(parameter): number for number, parameter in enumerate(_parameters(optimizer))}
    state: dict[int, Any] = {}
    for part in parts_of(optimizer):
        own = _parameters(part)
        state |= {numbers[id(own[key])]: value for key, value in part.state_dict()["state"].items()}
    groups = [{**group, "params": [numbers[id(p)] for p in group["params"]]} for group in optimizer.param_groups]
    return {"state": dict(sorted(state.items())), "param_groups": groups}


def _load_state_dict(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    saved, state = state_dict["param_groups"], state_dict["state"]
    if [len(group["params"]) for group in saved] != [len(group["params"]) for group in optimizer.param_groups]:
        raise ConfigError(f"The state's groups are not of the sizes of the {type(optimizer).__name__}'s.")
    keys = dict(zip(map(id, _parameters(optimizer)), (key for group in saved for key in group["params"]), strict=True))
    with in_step_with_parts([optimizer]):
        for part in parts_of(optimizer):
            own = [[keys[id(parameter)] for parameter in group["params"]] for group in part.param_groups]
            groups = [_settings(group) | {"params": members} for group, members in zip(saved, own, strict=True)]
            part.load_state_dict({"state": {k: state[k] for g in own for k in g if k in state}, "param_groups": groups})


def _add_group(optimizer: Optimizer, param_group: dict[str, Any]) -> NoReturn:
    _refuse(optimizer, "cannot take another group, since its models were prepared one by one")


def _refuse(optimizer: Optimizer, fault: str) -> NoReturn:
    raise ConfigError(
        f"The {type(optimizer).__name__} {fault}. Pass it and all the models that it trains to one prepare() call."
    )


class _JointState(Mapping[Any, Any]):
    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = parts

    def __getitem__(self, key: Any) -> Any:
        for part in self._parts:
            if key in part.state:
                return part.state[key]
        raise KeyError(key)

    def __iter__(self) -> Iterator[Any]:
        return (key for part in self._parts for key in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)

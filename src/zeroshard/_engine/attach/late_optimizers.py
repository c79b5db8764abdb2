"""Optimizers that are made after `shard`, which are adopted at the first call that needs it."""

import functools
import gc
import inspect
import logging
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zeroshard._engine.attach import rounded
from zeroshard._engine.attach.bindings import BINDINGS, Binding
from zeroshard._engine.attach.optimizers import Adopted, adoption_of, ours
from zeroshard._engine.attach.registry import MODELS, Sharded
from zeroshard._plan import find_scope
from zeroshard._plan.wrappers import with_wrapped
from zeroshard._torch_private import divert_step

_log = logging.getLogger("zeroshard")

# Besides `step`, the methods that must see the master weights.
_EXACT_METHODS = ("load_state_dict", "first_step", "second_step", "train", "eval")


@functools.cache
def watch_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@functools.cache
def watch_first_uses() -> None:
    """Under `precision` the first step is too late, and no hook comes earlier. So the class's methods are wrapped."""
    stock = Optimizer.__init__

    @functools.wraps(stock)
    def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if any(rounded.rounded_parameters(self)):
            _watch_class(type(self))

    Optimizer.__init__ = __init__  # type: ignore[method-assign]
    _watch_class(Optimizer)  # for one that was made before `shard`, and not passed to it


def adopted(optimizer: Optimizer) -> Adopted | None:
    """Adopts it if need be. None if it steps no sharded parameter, or wraps an optimizer that was adopted earlier.

    Such a wrapper works on whole tensors and stand-ins, as a loop does.
    """
    if any(map(adoption_of, with_wrapped(optimizer))):
        return adoption_of(optimizer)
    parameters = {id(parameter): None for group in optimizer.param_groups for parameter in group["params"]}
    bindings = [BINDINGS[key] for key in parameters if key in BINDINGS]
    for sharded in dict.fromkeys(MODELS.values()):
        if bindings and sharded.engine.store is bindings[0].store:
            return _adopt(sharded, optimizer, bindings)
        model = None if bindings else sharded.model()
        if model is not None and any(id(parameter) in parameters for parameter in model.parameters()):
            sharded.steps.refuse_strays()
    if bindings:
        bindings[0].store.lifetime.check()
    return None


def _adopt(sharded: Sharded, optimizer: Optimizer, bindings: list[Binding]) -> Adopted:
    gc.collect()  # it may be taking the place of another, whose state should go first
    with ours():
        scope = find_scope(optimizer, sharded.declared_scope)
    if scope == "tensor" and any(binding.unit.kind.scope != "tensor" for binding in bindings):
        scope = "model"
        if sharded.engine.session.rank == 0:
            _log.warning(
                "Pass the %s to shard(). As it was made afterwards, it needs whole tensors, so every rank keeps all "
                'its state (or pass optimizer_scope="tensor").',
                type(optimizer).__name__,
            )
    for tensor, binding in rounded.rounded_copies(map(vars, with_wrapped(optimizer)), optimizer):
        if not rounded.is_blank(tensor):
            rounded.refuse([optimizer, *rounded.running("step", "second_step")][-1], binding)
        if scope == "model":  # sharded state is widened as it is cut
            tensor.data = tensor.data.to(binding.unit.kind.exact)
    return Adopted(optimizer, scope, sharded.steps, sharded.optimizers)


def _watch_class(cls: type[Optimizer]) -> None:
    for name in _EXACT_METHODS:
        method = inspect.getattr_static(cls, name, None)
        if isinstance(method, FunctionType) and (wrapped := _adopting(name, method)).__code__ is not method.__code__:
            setattr(cls, name, wrapped)


def _adopting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if BINDINGS and not Adopted.active:  # the user may have kept the method since before the adoption
            adoption = adoption_of(optimizer) or (adopted(optimizer) if _is_due(optimizer, name) else None)
            if adoption is not None and (handler := adoption.handlers().get(name)):
                return handler(name, MethodType(method, optimizer), *args, **kwargs)
        return method(optimizer, *args, **kwargs)

    return call


def _is_due(optimizer: Optimizer, method: str) -> bool:
    if any(each is optimizer for each in rounded.running("__init__")) or not hasattr(optimizer, "param_groups"):
        return False
    idle = method in ("train", "eval") and not optimizer.state  # it moves nothing, so one rank may call it alone
    return not idle and any(rounded.rounded_parameters(optimizer))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Catches a step that has not come through `Adopted`'s patch: the first, or a method that the user has kept."""
    if BINDINGS and not Adopted.active:
        adoption = adoption_of(optimizer) or adopted(optimizer)
        if adoption is not None and not adoption.in_patched_step:
            divert_step(optimizer, _diverted)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _diverted(own_step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if Adopted.active or (adoption := adoption_of(optimizer)) is None:
        return own_step(optimizer, *args, **kwargs)
    return adoption.step(MethodType(own_step, optimizer), *args, **kwargs)

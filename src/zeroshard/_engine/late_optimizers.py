"""Optimizers that are made after `shard`, which are met through PyTorch's global step hooks."""

import functools
import gc
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zeroshard._engine.optimizer_state import OptimizerState
from zeroshard._engine.registry import ENGINES, MEMBERS
from zeroshard._engine.stepping import adopt, inside_our_step, refuse_strays
from zeroshard._plan import scope_of
from zeroshard._torch_private import step_hooks_muted

_set_aside: dict[int, list[list[Tensor]]] = {}


@functools.cache
def watch_other_optimizers() -> None:
    """An optimizer that was not given to `shard` is adopted at its first step, or refused."""
    register_optimizer_step_pre_hook(_adopt_late)
    register_optimizer_step_post_hook(_restore_groups)


def _adopt_late(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if inside_our_step() or not MEMBERS or isinstance(getattr(optimizer.state_dict, "__self__", None), OptimizerState):
        return None
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    member = next((MEMBERS[id(parameter)] for parameter in parameters if id(parameter) in MEMBERS), None)
    if member is None:
        for engine in set(ENGINES.values()):
            if (model := engine.model()) is not None and {*map(id, parameters)} & {*map(id, model.parameters())}:
                refuse_strays(engine)
        return None
    gc.collect()  # it may be taking the place of another, whose state should go first
    adopt(member.unit.engine, optimizer, scope_of(type(optimizer), member.unit.engine.declared_scope))
    with step_hooks_muted(optimizer):
        loss = optimizer.step(*args[1:], **kwargs)
    # The call that we are in goes on, so it is left nothing to do but return the loss.
    _set_aside[id(optimizer)] = [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = []
    return args[:1], {"closure": lambda: loss}


def _restore_groups(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for group, parameters in zip(optimizer.param_groups, _set_aside.pop(id(optimizer), ()), strict=False):
        group["params"] = parameters

"""How one of PyTorch's own optimizers steps some pieces."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroshard._engine.runtime import Pieces
from zeroshard._engine.state import Member, OptimizerShards
from zeroshard._torch_private import class_step, tree_map_only, without_step_hooks


def stock_job(
    optimizer: Optimizer,
    groups: dict[Member, dict[str, Any]],
    shards: OptimizerShards,
    device: torch.device,
    kwargs: dict[str, Any],
) -> Callable[[Pieces], Callable[[], object]]:
    """PyTorch's optimizers keep nothing outside `state`. So a copy of one can step any pieces, on any thread."""
    step, stock = class_step(optimizer), without_step_hooks(optimizer)

    @functools.cache
    def attributes(where: torch.device) -> dict[str, Any]:
        # A scaler leaves these on the device. A fused optimizer would fetch them without waiting for the copy.
        return stock | {k: stock[k].to(where) for k in ("grad_scale", "found_inf") if stock.get(k) is not None}

    on_host: dict[int, dict[str, Any]] = {}

    def prepare(pieces: Pieces) -> Callable[[], object]:
        own: dict[int, dict[str, Any]] = {}
        state, where = {}, next((piece.device for piece in pieces.values()), device)
        for member, piece in pieces.items():
            if (group := groups.get(member)) is not None:
                if id(group) not in own:
                    if where != device and id(group) not in on_host:
                        on_host[id(group)] = _on_host(optimizer, group)
                    own[id(group)] = {**(group if where == device else on_host[id(group)]), "params": []}
                own[id(group)]["params"].append(piece)
                state[piece] = shards.states.setdefault(member, {})
        copy = object.__new__(type(optimizer))
        vars(copy).update(attributes(where), state=state, param_groups=list(own.values()))
        return lambda: step(copy, **kwargs) if own else None

    return prepare


def _on_host(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings for a step on the host while the model is on an accelerator."""
    settings: dict[str, Any] = {"foreach": False, "capturable": False}
    # The step is then the slowest part, and the fused kernel is several times faster. But it takes no complex
    # numbers, and SGD's cannot start one parameter's momentum later than another's.
    if type(optimizer) is not torch.optim.SGD and not any(map(Tensor.is_complex, group["params"])):
        settings["fused"] = True
    # Copies, of lists too: the step may still be running when a scheduler edits them in place.
    own = {key: settings.get(key, value) for key, value in group.items() if key not in ("params", "param_names")}
    return tree_map_only(Tensor, lambda value: value.to("cpu", copy=True), own)  # type: ignore[no-any-return]

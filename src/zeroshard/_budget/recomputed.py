"""A block that keeps no activations, and whose second run changes nothing."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zeroshard._budget.activations import watching_saves
from zeroshard._budget.meter import Meter
from zeroshard._budget.replay import Inputs, Replay
from zeroshard._engine.attach.manager import Run

# As in the engine's wrapper, torch.compile skips the frames that call the model's code, and all of ours besides.
skipped: Callable[[Run], Run] = torch.compiler.disable(recursive=False)
ours: Callable[[Run], Run] = torch.compiler.disable
close = ours(ExitStack.close)


@dataclass
class _Call:
    replay: Replay | None = None  # from its first run on


def recomputed_block(
    module: nn.Module,
    place: int,
    run: Run,
    recomputing: Callable[[Run], Run],
    meter_now: Callable[[], Meter | None],
    *,
    always: bool,
) -> Run:
    """`always` is for `activation_checkpointing`, whose second run the modules may notice, as they do PyTorch's."""
    inputs = Inputs()

    @ours
    def begin_call() -> tuple[_Call, ExitStack]:
        stack, meter = ExitStack(), meter_now()
        if inputs.may_change and not always:
            stack.enter_context(inputs.saving(functools.partial(meter.saved_outside, place) if meter else None))
        return _Call(), stack

    @ours
    def begin_run(call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExitStack:
        stack, meter = ExitStack(), meter_now()
        if call.replay is not None:
            stack.enter_context(call.replay.again())
            if meter is not None:
                meter.recompute(place)
                stack.enter_context(watching_saves(meter.note))
        elif torch.is_grad_enabled():
            call.replay = Replay(module, [*args, *kwargs.values()], attributes=not always)
            stack.callback(call.replay.end_first_run)
            if meter is not None and not always:
                stack.enter_context(watching_saves(functools.partial(meter.saved_inside, place)))
        return stack

    @skipped
    def each_run(*args: Any, _zeroshard_call: _Call, **kwargs: Any) -> Any:
        stack = begin_run(_zeroshard_call, args, kwargs)
        try:
            return run(*args, **kwargs)
        finally:
            close(stack)

    checkpointed = recomputing(each_run)

    @skipped
    def twice(*args: Any, **kwargs: Any) -> Any:
        call, stack = begin_call()
        try:
            return checkpointed(*args, _zeroshard_call=call, **kwargs)
        finally:
            close(stack)

    return twice

"""A block that keeps no activations, and whose second run changes nothing."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zeroshard._budget.activations import watching_saves
from zeroshard._budget.fingerprint import REMEDY, Comparison, Fingerprint
from zeroshard._budget.meter import Meter
from zeroshard._budget.replay import Inputs, Replay
from zeroshard._engine.attach.manager import Run
from zeroshard._engine.device import Device
from zeroshard._errors import ZeroShardError
from zeroshard._plan import Site

# As in the engine's wrapper, torch.compile skips the frames that call the model's code, and all of ours besides.
skipped: Callable[[Run], Run] = torch.compiler.disable(recursive=False)
ours: Callable[[Run], Run] = torch.compiler.disable
close = ours(ExitStack.close)

_EXPLAINED = (ZeroShardError, torch.OutOfMemoryError)


@dataclass
class _Call:
    replay: Replay | None = None  # from its first run on
    fingerprint: Fingerprint | None = None  # of that run, if the second is to be checked


def recomputed_block(
    site: Site,
    place: int,
    device: Device,
    run: Run,
    recomputing: Callable[[Run], Run],
    meter_now: Callable[[], Meter | None],
    checks_now: Callable[[], bool],
    *,
    always: bool,
) -> Run:
    """`always` is for `activation_checkpointing`, whose second run the modules may notice, as they do PyTorch's."""
    module, inputs = site.module, Inputs()
    if not always and any(isinstance(each, nn.RReLU) for each in module.modules()):
        return run  # it saves its noise before drawing it, and a second run may end between the two
    name = f"{site.path or 'The model'} ({type(module).__name__})"

    @ours
    def begin_call() -> tuple[_Call, ExitStack]:
        stack, meter = ExitStack(), meter_now()
        if inputs.may_change and not always:
            stack.enter_context(inputs.saving(functools.partial(meter.saved_outside, place) if meter else None))
        return _Call(), stack

    @ours
    def begin_run(call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ExitStack, Comparison | None]:
        stack, meter, comparison = ExitStack(), meter_now(), None
        if call.replay is not None:
            stack.enter_context(call.replay.again())
            if meter is not None:
                meter.recompute(place)
                stack.enter_context(watching_saves(meter.note))
            if call.fingerprint is not None:
                comparison = Comparison(call.fingerprint, name, device)
                stack.enter_context(watching_saves(comparison.add))
        elif torch.is_grad_enabled():
            call.replay = Replay(module, [*args, *kwargs.values()], attributes=not always)
            stack.callback(call.replay.end_first_run)
            if not always and checks_now():
                call.fingerprint = Fingerprint()
                stack.callback(call.fingerprint.joined)
                stack.enter_context(watching_saves(call.fingerprint.add))
            if meter is not None and not always:
                stack.enter_context(watching_saves(functools.partial(meter.saved_inside, place)))
        return stack, comparison

    @ours
    def end_run(comparison: Comparison | None, error: Exception | None) -> None:
        if comparison is not None and error is None:
            comparison.require_all()
        elif comparison is not None and error is not None and not isinstance(error, _EXPLAINED):
            error.add_note(f"zeroshard: this came from running {name} again in backward, to save memory. {REMEDY}")

    @skipped
    def each_run(*args: Any, _zeroshard_call: _Call, **kwargs: Any) -> Any:
        stack, comparison = begin_run(_zeroshard_call, args, kwargs)
        try:
            result = run(*args, **kwargs)
        except Exception as error:
            end_run(comparison, error)
            raise
        finally:
            close(stack)
        end_run(comparison, None)
        return result

    checkpointed = recomputing(each_run)

    @skipped
    def twice(*args: Any, **kwargs: Any) -> Any:
        call, stack = begin_call()
        try:
            return checkpointed(*args, _zeroshard_call=call, **kwargs)
        finally:
            close(stack)

    return twice

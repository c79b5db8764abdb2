"""Wrapping PyTorch's stages and schedules, and telling each sharded model which pipeline it is in."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from zeroshard._engine import sharded_in
from zeroshard._pipelines import overflow, steps
from zeroshard._torch_private import pipeline_stage_class

_STAGES: weakref.WeakSet[Any] = weakref.WeakSet()


def watch_pipelines() -> None:
    """After each `shard`, which may come before or after the `PipelineStage` is made."""
    _wrap_pytorch()
    for stage in list(_STAGES):
        _link(stage)


@functools.cache
def _wrap_pytorch() -> None:
    in_use = "torch.distributed.pipelining" in sys.modules
    from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle

    stage_class = pipeline_stage_class()
    if in_use:  # nothing lists the stages that exist already
        _STAGES.update(found for found in gc.get_objects() if stage_class in type(found).__mro__)
    _wrap(stage_class, "__init__", _made)
    _wrap(stage_class, "forward_maybe_with_nosync", steps.forward)
    _wrap(stage_class, "backward_maybe_with_nosync", steps.backward)
    _wrap(stage_class, "scale_grads", steps.scale_gradients)
    for schedule_class in (PipelineScheduleSingle, PipelineScheduleMulti):
        _wrap(schedule_class, "step", steps.step)


def _wrap(cls: type, name: str, handler: Callable[..., Any]) -> None:
    """The handler gets PyTorch's method, and then that method's arguments."""
    stock = getattr(cls, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return handler(stock, *args, **kwargs)

    setattr(cls, name, method)


def _made(stock: Callable[..., None], stage: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(stage, *args, **kwargs)
    _STAGES.add(stage)
    _link(stage)


def _link(stage: Any) -> None:
    for sharded in sharded_in(stage.submod):
        steps.refuse_shared_ranks(sharded, stage)
        if stage.group_size > 1:
            sharded.pipeline = stage.group or dist.group.WORLD
            overflow.watch_scalers()

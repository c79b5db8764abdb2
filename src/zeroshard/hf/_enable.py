"""`enable`: making the stock classes shard. They are changed in place, since scripts may have imported them already."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import accelerate
import transformers

import zeroshard
from zeroshard._config.messages import log_once_per_job
from zeroshard.hf._accelerator import Accelerator, has_only_cpu_ranks
from zeroshard.hf._pretrained import load_to_files, loads_to_one_device
from zeroshard.hf._request import Request, Source
from zeroshard.hf._subclasses import with_base
from zeroshard.hf._trainer import ShardingTrainer


def enable(config: Source = None, **settings: Any) -> None:
    """Make every Accelerator and Trainer that is made from now on shard, and `from_pretrained` leave weights on disk.

    Args:
        config: A `Config`, a dict of its fields, or the path of a config file, DeepSpeed's and Accelerate's included.
        **settings: Fields of `Config`, which override those of `config`, and keywords of `shard`, such as `units`.
    """
    Request.enabled = request = Request.read(config, settings)
    _set_accelerates_defaults(request)
    _patch()


def _set_accelerates_defaults(request: Request) -> None:
    """Through the variables with which `accelerate launch` hands a config to a script."""
    switched_on = [half for half in ("bf16", "fp16") if request.value(f"{half}.enabled") is True]
    scaled = "fp16" if request.config.precision == "fp16" else None  # or the script would not scale its loss
    variables = {
        "ACCELERATE_MIXED_PRECISION": scaled or request.value("mixed_precision") or next(iter(switched_on), None),
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": request.value("gradient_accumulation_steps"),
        "ACCELERATE_USE_CPU": request.value("use_cpu") or request.value("distributed_type") == "MULTI_CPU",
    }
    dynamo = request.value("dynamo_config") or {"dynamo_backend": request.value("dynamo_backend")}
    variables |= {f"ACCELERATE_{name.upper()}": value for name, value in dynamo.items()}
    for name, value in variables.items():
        if value and value not in ("auto", "none"):
            os.environ.setdefault(name, str(value).lower())


@functools.cache
def _patch() -> None:
    _make_with_base(accelerate.Accelerator, Accelerator)
    _make_with_base(transformers.Trainer, ShardingTrainer)
    _wrap(accelerate.PartialState, "__init__", _join_cpu_ranks)
    load = transformers.PreTrainedModel.from_pretrained.__func__  # type: ignore[attr-defined]
    transformers.PreTrainedModel.from_pretrained = classmethod(_wrapped(load, _load))  # type: ignore[method-assign, assignment]
    _wrap(zeroshard, "shard", _note_sharding)
    atexit.register(_warn_of_no_sharding)


def _make_with_base(stock: type, ours: type) -> None:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(cls if Request.enabled is None else with_base(cls, ours))

    stock.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]


def _wrap(holder: object, name: str, around: Callable[..., Any]) -> None:
    setattr(holder, name, _wrapped(getattr(holder, name), around))


def _wrapped(function: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if Request.enabled is None else around(function, *args, **kwargs)

    return wrapper


def _join_cpu_ranks(initialize: Callable[..., None], /, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    initialize(state, cpu or has_only_cpu_ranks(), **kwargs)


def _load(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if Request.enabled is None or not loads_to_one_device(kwargs):
        return load(*args, **kwargs)
    config = Request.enabled.config
    off_device = config.stage == 3 or config.memory_budget is not None  # or all the weights must fit there anyway
    return load_to_files(functools.partial(load, *args), kwargs, off_device=off_device)


def _note_sharding(shard: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    atexit.unregister(_warn_of_no_sharding)
    return shard(*args, **kwargs)


def _warn_of_no_sharding() -> None:
    if not hasattr(sys, "last_value"):  # after a traceback it would mislead
        log_once_per_job(
            "zeroshard: this script ended without sharding anything. A model is sharded when an Accelerator prepares "
            "it or a Trainer runs it. In a plain PyTorch loop, call zeroshard.shard(model, optimizer)."
        )

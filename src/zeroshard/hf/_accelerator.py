"""Accelerate's Accelerator, with `shard` where it would wrap a model in DistributedDataParallel."""

import functools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate import DistributedType
from accelerate.local_sgd import LocalSGD
from accelerate.utils import DynamoBackend, compile_regions_deepspeed
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import CheckpointError, ConfigError, UnsupportedError
from zeroshard._checkpoint.loading import load_what_fits
from zeroshard._config import Verdict
from zeroshard._config.messages import log_once_per_job
from zeroshard._engine import MODELS, patch_of
from zeroshard._overrides import require_attributes, require_overridden
from zeroshard.hf import _sharding
from zeroshard.hf._request import Request, Source, count_ranks
from zeroshard.hf._saving import WeightsOnDemand, is_left_to_rank_0
from zeroshard.hf._sharding import innermost, is_sharded, needs_sharding, optimizers_of, root_of
from zeroshard.hf._spanning import in_step_with_parts, span
from zeroshard.hf._stock_files import EarlierFiles, mark_as_ours, require_ours_is_newer

SHARDS = "zeroshard"  # the folder inside a library's checkpoint that holds weights and optimizer state
_TESTED = "accelerate==1.16.*"
_PRIVATE = ("_models", "_optimizers", "_save_model_state_pre_hook", "_load_model_state_pre_hook")
_PREPARED = "_is_accelerate_prepared"
_OTHER_ENGINES = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM)
_LOOP_KEYS = ("gradient_clipping", "optimizer", "scheduler")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's Accelerator, whose `prepare` shards every model. All ranks must prepare and load alike.

    Args:
        zeroshard: A `Config`, a dict of its fields, or the path of a config file, DeepSpeed's and Accelerate's
            included. A dict may also hold keywords of `shard`, such as `units`. Unset means what `enable` was given,
            or else the default `Config`.
    """

    _zeroshard: Request

    def __init__(self, *args: Any, zeroshard: Source = None, **kwargs: Any) -> None:
        request = Request.of(zeroshard)
        if has_only_cpu_ranks() and len(args) < 5:  # the fifth is `cpu`
            kwargs["cpu"] = True
        super().__init__(*args, **kwargs)
        configure(self, request.under(self.mixed_precision))

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        placements = dict(zip(map(id, args), device_placement or (), strict=False))
        models = {each: placements.get(id(each)) for each in args if isinstance(each, nn.Module)}
        _shard(self, models, [each for each in args if isinstance(each, Optimizer)])
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        _shard(self, {model: device_placement}, [])
        # `evaluation_mode` gives autocast and torch.compile without DistributedDataParallel.
        if not is_sharded(model) or getattr(model, _PREPARED, False):
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        if model in MODELS:  # a copy has no autocast, and so must not pass for prepared
            patch_of(model).set(_PREPARED, False)
            patch_of(model).set("_original_forward", None)
        with _compiling_regions_in_place(self.state.dynamo_plugin, model):
            return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        span(innermost(optimizer))
        return super().prepare_optimizer(optimizer, device_placement=False)  # placing its state would gather it

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return super().no_sync(root_of(model))  # type: ignore[no-any-return]

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self.multi_device and any(isinstance(each, nn.Module) and is_sharded(each) for each in joinables):
            raise UnsupportedError(
                "join_uneven_inputs() needs DistributedDataParallel. Loop over zeroshard.lockstep(batches) instead."
            )
        return super().join_uneven_inputs(joinables, even_batches)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Any:
        models, hooks = list(self._models), list(self._save_model_state_pre_hook.values())
        roots, named = _roots(self), self.project_configuration.automatic_checkpoint_naming  # which needs all ranks
        alone = bool(roots) and not named and is_left_to_rank_0(roots[SHARDS][0], output_dir)
        gathers = alone and self.is_main_process
        if gathers:
            log_once_per_job(
                "Only rank 0 has come to save_state(), so it gathers the state in its host memory, and writes the "
                "stock Accelerator's files. Call it on all ranks to gather nothing."
            )

        count = len(self._optimizers)
        tidying: list[Callable[[], None]] = []

        def run_hooks(unsharded: list[nn.Module], weights: list[Any], folder: str) -> None:
            given = iter(weights)
            if roots and not alone and self.is_main_process:
                earlier = EarlierFiles(folder, len(models), count)
                tidying.append(lambda: earlier.remove(len(weights), len(optimizers)))
            everything = [next(given) if model in unsharded else WeightsOnDemand(model) for model in models]
            for hook in hooks:
                hook(models, everything, folder)
            weights[:] = [each for each in everything if gathers or not isinstance(each, WeightsOnDemand)]

        optimizers = self._optimizers if gathers else _unsharded_optimizers(self)
        with _only_unsharded(self, _optimizers=optimizers, _save_model_state_pre_hook={0: run_hooks}):
            location = super().save_state(output_dir, safe_serialization, **kwargs)
        if tidying:
            mark_as_ours(location)
        with in_step_with_parts(map(innermost, self._optimizers)):
            for name, (root, parts) in roots.items():
                if not alone:
                    zeroshard.save(Path(location, name), root, parts)
                elif gathers and Path(location, name).exists():  # `load_state` would prefer this older state
                    shutil.rmtree(Path(location, name))
        for tidy in tidying:
            tidy()
        return location

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        models, hooks = list(self._models), list(self._load_model_state_pre_hook.values())
        roots, optimizers, stock_optimizers = _roots(self), list(self._optimizers), _unsharded_optimizers(self)

        def load_and_run_hooks(left: list[nn.Module], folder: str) -> None:
            """Accelerate loads what is in its two lists afterwards. Hooks come last, so that what they load stays."""
            ours = Path(folder, SHARDS).exists()
            if ours:
                require_ours_is_newer(folder, len(models), len(optimizers) * (len(stock_optimizers) < len(optimizers)))
                with in_step_with_parts(map(innermost, optimizers)):
                    _load_roots(roots, folder, strict=kwargs.get("strict", True))
            else:  # the stock Accelerator wrote it
                stock_optimizers[:] = optimizers
            left[:] = models
            for hook in hooks:
                hook(left, folder)
            left[:] = [model for model in left if not (ours and is_sharded(model))]

        if roots:  # a whole optimizer's state need not fit the device
            kwargs.setdefault("map_location", "cpu")
        with _only_unsharded(self, _optimizers=stock_optimizers, _load_model_state_pre_hook={0: load_and_run_hooks}):
            super().load_state(input_dir, load_kwargs, **kwargs)


def has_only_cpu_ranks() -> bool:
    """Unless it is told so, Accelerate takes each such rank for the only one, and gives all the same batches."""
    return count_ranks() > 1 and not torch.accelerator.is_available()


def configure(accelerator: accelerate.Accelerator, request: Request) -> None:
    """Give an Accelerator that was just made its settings. A Trainer calls this again, with its own."""
    require_overridden(Accelerator, accelerate.Accelerator, tested=_TESTED)
    require_attributes(accelerator, _PRIVATE, tested=_TESTED)
    if accelerator.distributed_type in _OTHER_ENGINES or accelerator.parallelism_config:
        raise ConfigError(
            "Accelerate is set up for DeepSpeed, FSDP or another parallelism, and zeroshard would split the model too. "
            "Remove that plugin, and start the script with `zeroshard launch` or torchrun."
        )
    if accelerator.num_processes != (ranks := count_ranks()):
        raise ConfigError(
            f"Accelerate sees {accelerator.num_processes} process, and zeroshard {ranks}. "
            "On CPUs, pass cpu=True to the first Accelerator or PartialState."
        )
    config = request.config
    if config.precision is not None and (config.precision == "fp16") != (accelerator.mixed_precision == "fp16"):
        raise ConfigError(
            f"zeroshard's precision={config.precision!r} does not go with Accelerate's mixed_precision="
            f"{accelerator.mixed_precision!r}, which decides whether the loss is scaled. Make them agree."
        )
    if config.precision == "fp16" or accelerator.scaler is not None:  # Accelerate makes none on a CPU
        fields = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
        accelerator.scaler = zeroshard.ShardedGradScaler(config.grad_scaler, **fields)
        accelerator.native_amp = True
    accelerator._zeroshard = request
    _refuse_local_sgd()


@functools.cache
def _refuse_local_sgd() -> None:
    """It steps each rank's weights apart, and asks nothing of the Accelerator by which that would show in time."""
    enter = LocalSGD.__enter__

    def checked(self: Any) -> Any:
        if self.enabled and self.accelerator.num_processes > 1 and is_sharded(self.model):
            raise UnsupportedError(
                "LocalSGD needs each rank to have weights of its own, but a sharded model's ranks share one set. Pass "
                "enabled=False, and use gradient_accumulation_steps to synchronise less often."
            )
        return enter(self)

    LocalSGD.__enter__ = checked


def _shard(accelerator: Accelerator, placements: dict[nn.Module, bool | None], optimizers: list[Optimizer]) -> None:
    models = [model for model in placements if needs_sharding(model)]
    if not models:
        return
    optimizers = [innermost(each) for each in (*accelerator._optimizers, *optimizers)]
    for group in _sharding.connected(models, optimizers):
        request, placement = accelerator._zeroshard, placements[group[0]]
        request = replace(request, keywords=_sharding.selections_within(group, request))
        placed = accelerator.device_placement if placement is None else placement
        _sharding.shard_together(group, optimizers, request, accelerator.device if placed else None)
    if unapplied := _left_to_script(accelerator._zeroshard):
        log_once_per_job(f"The config's {', '.join(unapplied)} will not be applied: the script's own loop decides.")
        accelerator._zeroshard = replace(accelerator._zeroshard, findings={})


def _left_to_script(request: Request) -> list[str]:
    chores = [key for key, found in request.findings.items() if found.verdict is Verdict.LOOP]
    return [key for key in chores if key.startswith(_LOOP_KEYS) and request.value(key) not in (None, "auto")]


@contextmanager
def _compiling_regions_in_place(plugin: Any, model: nn.Module) -> Iterator[None]:
    """Accelerate would compile shallow copies of the blocks, and a copy is not sharded."""
    backend = plugin.backend
    if plugin.use_regional_compilation and backend != DynamoBackend.NO:
        compile_regions_deepspeed(model, **plugin.to_kwargs())
        plugin.backend = DynamoBackend.NO
    try:
        yield
    finally:
        plugin.backend = backend


def _roots(accelerator: Accelerator) -> dict[str, tuple[nn.Module, list[Optimizer]]]:
    """What is sharded, with its optimizers, by the name of its folder in a checkpoint."""
    roots = dict.fromkeys(root_of(model) for model in accelerator._models if is_sharded(model))
    return {
        f"{SHARDS}_{number}" if number else SHARDS: (root, optimizers_of(root, accelerator._optimizers))
        for number, root in enumerate(roots)
    }


def _load_roots(roots: dict[str, tuple[nn.Module, list[Optimizer]]], folder: str, *, strict: bool) -> None:
    for name, (root, _) in roots.items():
        if not os.path.isdir(Path(folder, name)):
            raise CheckpointError(
                f"{folder} has no folder {name}, for the {type(root).__name__}. Prepare the same models, in the same "
                "order, as before save_state()."
            )
    for name, (root, optimizers) in roots.items():
        (zeroshard.load if strict else load_what_fits)(Path(folder, name), root, optimizers)


def _unsharded_optimizers(accelerator: Accelerator) -> list[Optimizer]:
    roots = [root for root, _ in _roots(accelerator).values()]
    return [each for each in accelerator._optimizers if not any(optimizers_of(root, [each]) for root in roots)]


@contextmanager
def _only_unsharded(accelerator: Accelerator, **attributes: Any) -> Iterator[None]:
    """Accelerate saves and loads all else: schedulers, samplers, the scaler, random states and registered objects."""
    models = [model for model in accelerator._models if not is_sharded(model)]
    attributes = {"_models": models, **attributes}
    before = {name: getattr(accelerator, name) for name in attributes}
    accelerator.__dict__.update(attributes)
    try:
        yield
    finally:
        accelerator.__dict__.update(before)

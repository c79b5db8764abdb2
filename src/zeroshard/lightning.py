"""A strategy for Lightning's Trainer: `Trainer(strategy=ZeroShardStrategy(stage=3))`."""

import io
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import CheckpointError, Config, ConfigError
from zeroshard._checkpoint.entries import entries_of
from zeroshard._engine import sharded_of
from zeroshard._engine.attach.forward import begin_pass
from zeroshard._overrides import require_attributes
from zeroshard._plan import Ignore, Kept, Scope, Selection

__all__ = ["ZeroShardStrategy"]

_Path = str | os.PathLike[str]

# The Trainer's `precision` values that go with each of ours.
_COMPATIBLE = {"bf16": ("32-true", "bf16-mixed"), "fp16": ("16-mixed",)}
# A module stays sharded when its Trainer is done, and may be given to another.
_SHARDED: "weakref.WeakKeyDictionary[nn.Module, Config]" = weakref.WeakKeyDictionary()
_PRIVATE = ("_reset_optimizers_and_schedulers", "_layer_sync")


class ZeroShardStrategy(DDPStrategy):
    """Launches and samples as `DDPStrategy` does, and shards the module in place of wrapping it.

    Args:
        config: A `Config`, a dict of its fields, or the path of a config file.
        state_dict_type: "sharded" checkpoints are folders to which each rank writes its part. "full" ones are
            Lightning's ordinary files, which rank 0 must hold in host memory. Both can be loaded either way.
        **settings: Fields of `Config`, which override those of `config`.

    The other arguments are those of `zeroshard.shard` and of `DDPStrategy`.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any] | _Path | None = None,
        *,
        state_dict_type: Literal["sharded", "full"] = "sharded",
        units: Selection | None = None,
        keep_fp32: Kept | None = None,
        ignore: Ignore | None = None,
        weights: _Path | None = None,
        optimizer_scope: Scope | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **settings: Any,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout, start_method=start_method)
        require_attributes(self, _PRIVATE, tested="lightning==2.6.*")
        if state_dict_type not in ("sharded", "full"):
            raise ConfigError(f'state_dict_type: should be "sharded" or "full"; got {state_dict_type!r}.')
        base = (
            Config.from_file(config) if isinstance(config, str | os.PathLike) else Config.model_validate(config or {})
        )
        self.config = base.model_copy(update=settings)
        self._full = state_dict_type == "full"
        self._arguments: dict[str, Any] = {
            "units": units,
            "keep_fp32": keep_fp32,
            "ignore": ignore,
            "weights": weights,
            "optimizer_scope": optimizer_scope,
        }
        self._loaded_shards = False

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    # Setting up

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """For `configure_model` and `Trainer.init_module`. The stock one builds the whole model on the device."""
        with self.precision_plugin.tensor_init_context():
            if self.config.memory.lazy_parameter_init is False:
                yield
            else:
                with zeroshard.lazy_init():
                    yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._check_precision()
        module, fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        fresh = module not in _SHARDED
        if not fresh and _SHARDED[module] != self.config:
            raise ConfigError("This module is already sharded with other settings. Pass the same, or build it anew.")
        if fresh:
            self._reset_optimizers_and_schedulers()  # they may be another module's
            if self._layer_sync:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
        if fitting:
            self.setup_optimizers(trainer)
        if fresh:
            zeroshard.shard(module, self.optimizers, self.config, device=self.root_device, **self._arguments)
            _SHARDED[module] = self.config
        self.model_to_device()  # moves only what is neither parameter nor buffer: `module.device`, and metrics' state
        self.setup_precision_plugin()

    def _check_precision(self) -> None:
        plugin, ours = self.precision_plugin, self.config.precision
        if ours is not None and plugin.precision not in _COMPATIBLE[ours]:
            raise ConfigError(
                f"ZeroShardStrategy(precision={ours!r}) conflicts with the Trainer's precision={plugin.precision!r}. "
                f"Give the Trainer {' or '.join(map(repr, _COMPATIBLE[ours]))}, or set only one of the two."
            )
        if self.config.grad_scaler.model_dump(exclude_none=True):
            if not isinstance(plugin, MixedPrecision) or plugin.scaler is None:
                rank_zero_warn('The grad_scaler settings do nothing without Trainer(precision="16-mixed").')
            elif not isinstance(plugin.scaler, zeroshard.ShardedGradScaler):
                plugin.scaler = zeroshard.ShardedGradScaler(self.config.grad_scaler)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """It is the module's forward pass, unless it also makes the steps."""
        with ExitStack() as stack:
            if self._module.automatic_optimization:
                begin_pass(stack, sharded_of(self._module).engine.store)
            return super().training_step(*args, **kwargs)

    def teardown(self) -> None:
        """The stock one also moves the module and the optimizers' state to the CPU."""
        assert self.cluster_environment is not None and self.accelerator is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Training. Clipping, zeroing and loss scaling are Lightning's own.

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._module.no_sync():  # type: ignore[operator]
            yield

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Hooks may read and move the entries, so every rank has them: as the parameters themselves, at no cost."""
        return self._module.state_dict() if self._full and self.is_global_zero else entries_of(self._module)

    def _edits(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The entries that hooks have added or replaced. The shards hold the others."""
        own = entries_of(self._module)
        return {key: value for key, value in state.items() if value is not own.get(key)}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return optimizer.state_dict() if self._full and self.is_global_zero else {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: _Path, storage_options: Any = None) -> None:
        if self._full:
            return super().save_checkpoint(checkpoint, os.fspath(filepath), storage_options)
        if storage_options is not None or "://" in os.fspath(filepath):
            raise CheckpointError('A URL or storage_options needs ZeroShardStrategy(state_dict_type="full").')
        # Hyperparameters and callbacks' state may be any objects, so they are kept in Lightning's way.
        torch.save({**checkpoint, "state_dict": self._edits(checkpoint.get("state_dict", {}))}, packed := io.BytesIO())
        zeroshard.save(
            self.broadcast(filepath),
            self._module,
            self.optimizers if "optimizer_states" in checkpoint else None,
            extra={"lightning": torch.frombuffer(packed.getbuffer(), dtype=torch.uint8)},
        )

    def load_checkpoint(self, checkpoint_path: _Path, weights_only: bool | None = None) -> dict[str, Any]:
        self._loaded_shards = os.path.isdir(checkpoint_path)
        if not self._loaded_shards:
            return super().load_checkpoint(os.fspath(checkpoint_path), weights_only)
        fitting = self._module.trainer.state.fn == TrainerFn.FITTING
        extra = zeroshard.load(self.broadcast(checkpoint_path), self._module, self.optimizers if fitting else None)
        if not isinstance(extra, dict) or "lightning" not in extra:
            raise CheckpointError(f"{checkpoint_path} was not saved by a Trainer. Export it, and pass it as weights=.")
        packed = io.BytesIO(extra["lightning"].numpy().tobytes())
        checkpoint: dict[str, Any] = torch.load(packed, map_location="cpu", weights_only=weights_only)
        return {**checkpoint, "state_dict": entries_of(self._module) | checkpoint["state_dict"]}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self._loaded_shards:
            super().load_model_state_dict(checkpoint, strict)
        elif edits := self._edits(checkpoint["state_dict"]):
            self._module.load_state_dict(edits, strict=False)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """The stock one also moves the state to the device, which would undo offloading."""
        if not self._loaded_shards:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)

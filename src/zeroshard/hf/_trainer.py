"""transformers' Trainer, with `shard` where it would wrap the model in DistributedDataParallel."""

import weakref
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.optimization import Adafactor
from transformers.trainer import SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

import zeroshard
from zeroshard import ConfigError
from zeroshard.hf._arguments import Source, reconcile

_SHARDS = "zeroshard"  # the folder inside a checkpoint-N that holds weights and optimizer state for resuming
_SHARDED_WITH: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


class Trainer(transformers.Trainer):
    """transformers' Trainer on a sharded model. It shards at the first `train`, `evaluate` or `predict`.

    Args:
        zeroshard: A `Config`, a dict of its fields, or the path of a config file, DeepSpeed's included. A dict may
            also hold `shard`'s `units`, `keep_fp32` and `optimizer_scope`. Unset means the default `Config`.
    """

    model: nn.Module
    optimizer: Any  # ours, or Accelerate's wrapper around it

    def __init__(self, *args: Any, zeroshard: Source = None, **kwargs: Any) -> None:
        self._source = zeroshard
        self._prepared: nn.Module | None = None
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        self._keywords = reconcile(self._source, self.args)
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ConfigError(
                "Accelerate is set up for DeepSpeed or FSDP, and zeroshard= would split the model too. "
                "Start the script with torchrun, or choose neither in `accelerate config`."
            )
        config = self._keywords["config"]
        if config.precision == "fp16" or self.accelerator.scaler is not None:  # Accelerate makes none on a CPU
            self.accelerator.scaler = zeroshard.ShardedGradScaler(config.grad_scaler)
            self.accelerator.native_amp = True

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model may not fit there. `shard` moves each rank's part."""

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        """Training and evaluation both come through here."""
        if self._prepared is not self.model:
            self._shard(self.model)
            # `evaluation_mode` gives autocast and torch.compile without DistributedDataParallel.
            self.model_wrapped = self.accelerator.prepare_model(self.model, False, evaluation_mode=True)
            self._prepared = self.model
        if training:  # placing the optimizer's state would gather it
            self.optimizer = self.accelerator.prepare_optimizer(self.optimizer, device_placement=False)
            self.optimizer._is_accelerate_prepared = True  # or the Trainer would wrap it again
        assert self.model_wrapped is not None
        return self.model_wrapped

    def _shard(self, model: nn.Module) -> None:
        if _is_sharded(model):
            if self._source is not None and _SHARDED_WITH.get(model) != self._keywords:
                raise ConfigError("The model is already sharded, so zeroshard= cannot apply. Leave it out.")
            return
        # The optimizer decides where the cuts fall, so it is made now even if evaluation comes first.
        optimizer = _innermost(self.create_optimizer())
        known = {"optimizer_scope": "tensor"} if type(optimizer) is Adafactor else {}
        zeroshard.shard(model, optimizer, device=self.args.device, **{**known, **self._keywords})
        _SHARDED_WITH[model] = self._keywords

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """All ranks come here, and none has to hold the whole model."""
        if state_dict is not None or not _is_sharded(self.model):
            super()._save(output_dir, state_dict)
        elif hasattr(self.model, "peft_config"):
            super()._save(output_dir, _adapter_state(self.model))
        else:
            folder = Path(output_dir or self.args.output_dir or "")
            super()._save(output_dir, {})  # everything but the weights
            if self.args.should_save:  # the stock Trainer writes over these, and `export` only over its own
                for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
                    (folder / name).unlink(missing_ok=True)
            zeroshard.export(self.model, folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and self.args.save_only_model and self.args.load_best_model_at_end:
            zeroshard.save(Path(output_dir, _SHARDS), self.model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler is not None
        zeroshard.save(Path(output_dir, _SHARDS), self.model, _innermost(self.optimizer))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """This runs before `shard`, so only the stock Trainer's checkpoints are read here."""
        if not Path(resume_from_checkpoint, _SHARDS).exists():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert checkpoint is not None and self.lr_scheduler is not None
        shards, schedule = Path(checkpoint, _SHARDS), Path(checkpoint, SCHEDULER_NAME)
        if not shards.exists():
            super()._load_optimizer_and_scheduler(checkpoint)
        elif schedule.exists():
            zeroshard.load(shards, self.model, _innermost(self.optimizer))
            self.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))
        else:  # it was written with save_only_model
            zeroshard.load(shards, self.model)

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        if (shards := Path(self.state.best_model_checkpoint, _SHARDS)).exists():
            zeroshard.load(shards, self.model)
        else:
            super()._load_best_model()
        self.accelerator.wait_for_everyone()  # rank 0 deletes checkpoints next


def _is_sharded(model: nn.Module) -> bool:
    return "no_sync" in vars(model)


def _innermost(optimizer: Any) -> Optimizer:
    inner: Optimizer = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
    return inner


def _adapter_state(model: Any) -> dict[str, Tensor]:
    """A state dict in which only what PEFT saves is gathered. Left alone, it would gather the base model too."""
    from peft import get_peft_model_state_dict

    state: dict[str, Tensor] = model.state_dict(keep_vars=True)
    saved = [get_peft_model_state_dict(model, dict(state), adapter) for adapter in model.peft_config]
    wanted = {id(tensor) for tensors in saved for tensor in tensors.values()}
    for path, module in model.named_modules(remove_duplicate=False):
        if any(id(parameter) in wanted for parameter in module.parameters(recurse=False)):
            state.update(module.state_dict(prefix=f"{path}."))
    return state

"""transformers' Trainer, with `shard` where it would wrap the model in DistributedDataParallel."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer import SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

import zeroshard
from zeroshard import ConfigError
from zeroshard._checkpoint.saving import save_without_base
from zeroshard._overrides import require_overridden
from zeroshard._plan.packed import is_packed
from zeroshard.hf._accelerator import SHARDS, Accelerator, configure
from zeroshard.hf._arguments import reconcile
from zeroshard.hf._moving import FollowInputs
from zeroshard.hf._request import Request, Source
from zeroshard.hf._sharding import innermost, is_sharded, root_of, shard_together, sharded_with
from zeroshard.hf._subclasses import with_base

_TESTED = "transformers==5.27.*"


class Trainer(transformers.Trainer):
    """transformers' Trainer on a sharded model. It shards at the first `train`, `evaluate` or `predict`.

    Args:
        zeroshard: A `Config`, a dict of its fields, or the path of a config file, DeepSpeed's and Accelerate's
            included. A dict may also hold keywords of `shard`, such as `units`. Unset means what `enable` was given,
            or else the default `Config`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        trainer: Self = object.__new__(with_base(cls, ShardingTrainer))
        return trainer

    def __init__(self, *args: Any, zeroshard: Source = None, **kwargs: Any) -> None:
        self._zeroshard_source = zeroshard
        super().__init__(*args, **kwargs)


class ShardingTrainer(transformers.Trainer):
    """The overrides, which `Trainer` and `enable` both put just above the stock class. Each replaces a stock method."""

    model: nn.Module
    optimizer: Any  # the user's, or Accelerate's wrapper around it

    _zeroshard_source: Source = None
    _zeroshard_request: Request
    _zeroshard_prepared: nn.Module | None = None
    _zeroshard_movers: tuple[FollowInputs, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_overridden(ShardingTrainer, transformers.Trainer, tested=_TESTED)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        self._zeroshard_request = reconcile(Request.of(self._zeroshard_source), self.args)
        super().create_accelerator_and_postprocess()
        # The stock method names the class outright. Ours shards the models that a subclass prepares, as TRL's do.
        self.accelerator.__class__ = with_base(type(self.accelerator), Accelerator)
        configure(self.accelerator, replace(self._zeroshard_request, findings={}))

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model may not fit there, so it moves only if it is run there before it is sharded."""
        if device.type != "cpu" and not is_sharded(model):
            self._zeroshard_movers += (FollowInputs(model, device),)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        """Training and evaluation both come through here."""
        if self._zeroshard_prepared is not self.model:
            _shard(self)
            self.model_wrapped = self.accelerator.prepare_model(self.model)
            self._zeroshard_prepared = self.model
        assert self.model_wrapped is not None
        return self.model_wrapped

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and output_dir and _exports(self):
            _export(self, output_dir)
        else:
            super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and self.args.save_only_model and self.args.load_best_model_at_end:
            _save_shards(self, output_dir, None)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is None and is_sharded(self.model):
            # Scripts for the stock Trainer may save on rank 0 alone, and there it gathers the weights by itself.
            if isinstance(self, Trainer) and _exports(self):
                _export(self, output_dir or self.args.output_dir or "")
                return
            if _has_adapters(self.model):
                state_dict = _adapter_state(self.model)
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler is not None
        _save_shards(self, output_dir, innermost(self.optimizer))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """This runs before `shard`, so only the stock Trainer's checkpoints are read here."""
        if not Path(resume_from_checkpoint, SHARDS).exists():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert checkpoint is not None and self.lr_scheduler is not None
        shards, schedule = Path(checkpoint, SHARDS), Path(checkpoint, SCHEDULER_NAME)
        if not shards.exists():
            super()._load_optimizer_and_scheduler(checkpoint)
        elif schedule.exists():
            zeroshard.load(shards, root_of(self.model), innermost(self.optimizer))
            self.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))
        else:  # it was written with save_only_model
            zeroshard.load(shards, root_of(self.model))

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        if (shards := Path(self.state.best_model_checkpoint, SHARDS)).exists():
            zeroshard.load(shards, root_of(self.model))
        else:
            super()._load_best_model()
        self.accelerator.wait_for_everyone()  # rank 0 deletes checkpoints next


def _shard(trainer: ShardingTrainer) -> None:
    model, request = trainer.model, trainer._zeroshard_request
    for mover in trainer._zeroshard_movers:
        mover.remove()
    if not is_sharded(model):
        # The optimizer decides where the cuts fall, so it is made now even if evaluation comes first.
        shard_together([model], [trainer.create_optimizer()], request, trainer.args.device)
    elif trainer._zeroshard_source is not None:
        earlier = sharded_with(model)
        if earlier is None or (earlier.config, earlier.keywords) != (request.config, request.keywords):
            raise ConfigError("The model is already sharded, so zeroshard= cannot apply. Leave it out.")


def _save_shards(trainer: ShardingTrainer, output_dir: str, optimizer: Any) -> None:
    path, model = Path(output_dir, SHARDS), trainer.model
    if _has_adapters(model):
        save_without_base(path, root_of(model), optimizer, also=_adapter_parameters(model))
    else:
        zeroshard.save(path, root_of(model), optimizer)


def _exports(trainer: ShardingTrainer) -> bool:
    """Whether the weights can be written a tensor at a time: not if a subclass or the model has its own way."""
    model, trainer_class = trainer.model, type(trainer)
    own_way = (
        trainer_class._save is not ShardingTrainer._save
        or getattr(model, "hf_quantizer", None) is not None
        or trainer_class.save_model is not ShardingTrainer.save_model
        or (isinstance(model, PreTrainedModel) and type(model).save_pretrained is not PreTrainedModel.save_pretrained)
    )
    return is_sharded(model) and not own_way and not _has_adapters(model)


def _export(trainer: ShardingTrainer, output_dir: str) -> None:
    """All ranks come here, and none has to hold the whole model."""
    transformers.Trainer._save(trainer, output_dir, {})  # everything but the weights
    if trainer.args.should_save:  # the stock Trainer writes over these, and `export` only over its own
        for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
            Path(output_dir, name).unlink(missing_ok=True)
    zeroshard.export(trainer.model, output_dir)


def _has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def _ungathered_state(model: nn.Module) -> dict[str, Tensor]:
    if any(map(is_packed, model.parameters())):  # whose own way of saving reads the scales
        return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    return model.state_dict(keep_vars=True)


def _adapter_parameters(model: Any) -> list[Tensor]:
    """Those that PEFT saves, of every adapter."""
    from peft import get_peft_model_state_dict

    state = _ungathered_state(model)
    saved = [get_peft_model_state_dict(model, dict(state), adapter) for adapter in model.peft_config]
    wanted = {id(tensor) for tensors in saved for tensor in tensors.values()}
    return [parameter for parameter in model.parameters() if id(parameter) in wanted]


def _adapter_state(model: nn.Module) -> dict[str, Tensor]:
    """A state dict in which only what PEFT saves is gathered. Left alone, it would gather the base model too."""
    state = _ungathered_state(model)
    wanted = set(map(id, _adapter_parameters(model)))
    for path, module in model.named_modules(remove_duplicate=False):
        if any(id(parameter) in wanted for parameter in module.parameters(recurse=False)):
            state.update(module.state_dict(prefix=f"{path}."))
    return state

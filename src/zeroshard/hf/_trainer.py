"""transformers' Trainer, with `shard` where it would wrap the model in DistributedDataParallel."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

import zeroshard
from zeroshard import CheckpointError, ConfigError
from zeroshard._checkpoint.entries import entries_of
from zeroshard._checkpoint.saving import save_without_base
from zeroshard._overrides import require_overridden
from zeroshard._plan.packed import is_packed
from zeroshard.hf._accelerator import SHARDS, Accelerator, configure
from zeroshard.hf._arguments import reconcile
from zeroshard.hf._moving import FollowInputs
from zeroshard.hf._request import Request, Source
from zeroshard.hf._sharding import innermost, is_sharded, needs_sharding, root_of, shard_together, sharded_with
from zeroshard.hf._spanning import in_step_with_parts, parts_of
from zeroshard.hf._subclasses import with_base

_TESTED = "transformers==5.27.*"
_OPTIMIZERS_ARGUMENTS = ("optim", "learning_rate", "weight_decay", "adam_")  # how their names start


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
    _zeroshard_early: tuple[Any, Any] = None, None  # an optimizer that was made before training, and what decided it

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

    def train(self, *args: Any, **kwargs: Any) -> Any:
        (early, recipe), self._zeroshard_early = self._zeroshard_early, (None, None)
        if early is not None and self.optimizer is early and recipe != _optimizers_recipe(self):
            self.optimizer = None  # the stock Trainer would make it only now
        return super().train(*args, **kwargs)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        """Training and evaluation both come through here."""
        _prepare(self)
        assert self.model_wrapped is not None
        return self.model_wrapped

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call and output_dir and _exports(self):
            _export(self, output_dir)
        else:
            super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and self.args.save_only_model:
            if self.args.load_best_model_at_end:
                _save_shards(self, output_dir, None)
            elif self.is_world_process_zero() and (earlier := Path(output_dir, SHARDS)).exists():
                shutil.rmtree(earlier)  # an earlier run's, which loading would prefer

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
        with in_step_with_parts([optimizer := innermost(self.optimizer)]):
            _save_shards(self, output_dir, parts_of(optimizer))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Scripts call this too, to evaluate a checkpoint, so the weights are not left to the next method."""
        if (shards := _shards_in(resume_from_checkpoint, self.model)) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            _prepare(self)
            zeroshard.load(shards, root_of(self.model))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or (shards := _shards_in(checkpoint, self.model)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        elif (schedule := Path(checkpoint, SCHEDULER_NAME)).exists():  # not with save_only_model
            assert self.lr_scheduler is not None
            with in_step_with_parts([optimizer := innermost(self.optimizer)]):
                zeroshard.load(shards, root_of(self.model), parts_of(optimizer))
            self.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        if (shards := Path(self.state.best_model_checkpoint, SHARDS)).exists():
            zeroshard.load(shards, root_of(self.model))
        else:
            super()._load_best_model()
        self.accelerator.wait_for_everyone()  # rank 0 deletes checkpoints next


def _prepare(trainer: ShardingTrainer) -> None:
    if trainer._zeroshard_prepared is not trainer.model:
        _shard(trainer)
        trainer.model_wrapped = trainer.accelerator.prepare_model(trainer.model)
        trainer._zeroshard_prepared = trainer.model


def _shard(trainer: ShardingTrainer) -> None:
    model, request = trainer.model, trainer._zeroshard_request
    for mover in trainer._zeroshard_movers:
        mover.remove()
    if needs_sharding(model):
        if trainer.optimizer is None:  # it decides where the cuts fall, so it is made even if evaluation comes first
            trainer.create_optimizer()
            trainer._zeroshard_early = trainer.optimizer, _optimizers_recipe(trainer)
        shard_together([model], [trainer.optimizer], request, trainer.args.device)
    elif trainer._zeroshard_source is not None:
        earlier = sharded_with(model)
        if earlier is None or (earlier.config, earlier.keywords) != (request.config, request.keywords):
            raise ConfigError("The model is already sharded, so zeroshard= cannot apply. Leave it out.")


def _optimizers_recipe(trainer: ShardingTrainer) -> Any:
    arguments = {name: value for name, value in vars(trainer.args).items() if name.startswith(_OPTIMIZERS_ARGUMENTS)}
    return arguments, [parameter.requires_grad for parameter in trainer.model.parameters()]


def _shards_in(checkpoint: str, model: nn.Module) -> Path | None:
    """Ours, or else DeepSpeed's, unless those lack a frozen base."""
    if (ours := Path(checkpoint, SHARDS)).exists():
        if (stock := Path(checkpoint, OPTIMIZER_NAME)).exists() and stock.stat().st_mtime > ours.stat().st_mtime:
            raise CheckpointError(
                f"{checkpoint} holds a sharded state, and also the stock Trainer's {OPTIMIZER_NAME}, which may be "
                f"newer. Remove the older: that file, or the folder {SHARDS}."
            )
        return ours
    return Path(checkpoint) if Path(checkpoint, "latest").is_file() and not _has_adapters(model) else None


def _save_shards(trainer: ShardingTrainer, output_dir: str, optimizers: Any) -> None:
    path, root = Path(output_dir, SHARDS), root_of(trainer.model)
    if adapted := _adapted_in(root):
        save_without_base(path, root, optimizers, also=[p for model in adapted for p in _adapter_parameters(model)])
    else:
        zeroshard.save(path, root, optimizers)
    if trainer.args.should_save:  # an earlier run's, which the stock Trainer would resume with
        Path(output_dir, OPTIMIZER_NAME).unlink(missing_ok=True)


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


def _adapted_in(model: nn.Module) -> list[nn.Module]:
    """It may lie inside a model of another library's, as with sentence-transformers."""
    return [model] if _has_adapters(model) else [each for child in model.children() for each in _adapted_in(child)]


def _ungathered_state(model: nn.Module) -> dict[str, Tensor]:
    if any(map(is_packed, model.parameters())):  # whose own way of saving reads the scales
        return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    return entries_of(model)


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

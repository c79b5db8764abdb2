"""Making one `Config` of the Trainer's arguments and ours, and refusing what contradicts."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from transformers import TrainingArguments

from zeroshard import Config, ConfigError
from zeroshard._config import Verdict, explain

Source = Config | Mapping[str, Any] | str | os.PathLike[str] | None

_SHARD_KEYWORDS = ("units", "keep_fp32", "optimizer_scope")
_HALF_SWITCHES = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}
_SCHEDULERS = {"constant_with_warmup": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}
_OTHER_ENGINES = ("deepspeed", "fsdp", "parallelism_config")


def reconcile(source: Source, args: TrainingArguments) -> dict[str, Any]:
    """The keywords for `shard`."""
    keywords: dict[str, Any] = {}
    if isinstance(source, Mapping):
        keywords = {name: source[name] for name in _SHARD_KEYWORDS if name in source}
        source = {name: value for name, value in source.items() if name not in keywords}
    problems: list[str] = []
    if source is None or isinstance(source, Config):
        config = source or Config()
    else:
        explanation = explain(source)
        if explanation.config is None:
            refused = [f"{each.key}: {each.detail}" for each in explanation.findings if each.verdict is Verdict.REFUSED]
            raise ConfigError("\n".join([f"zeroshard=, read in {explanation.form}'s form:", *refused]))
        config, values = explanation.config, {each.key: each.value for each in explanation.findings}
        for key, half in _HALF_SWITCHES.items():
            if values.get(key) == "auto" and getattr(args, half) and config.precision is None:
                config = config.model_copy(update={"precision": half})
        problems += _deepspeed_conflicts(values, args)
    problems += _conflicts(config, args)
    if problems:
        raise ConfigError("\n".join(["The TrainingArguments do not fit zeroshard=:", *problems]))
    return {"config": config, **keywords}


def _conflicts(config: Config, args: TrainingArguments) -> Iterator[str]:
    for name in _OTHER_ENGINES:
        if getattr(args, name):
            yield f"{name}= and zeroshard= would both split the model. Remove {name}=."
    precision = f"zeroshard's precision={config.precision!r}"
    if config.precision == "fp16" and not args.fp16:
        yield f"{precision} needs the Trainer's loss scaling, but fp16=False. Set fp16=True and bf16=False."
    if config.precision == "bf16" and args.fp16:
        yield f"fp16=True, but {precision}. Choose one."
    for half in ("bf16", "fp16"):
        if getattr(args, f"{half}_full_eval") and config.precision != half:
            yield f"{half}_full_eval=True would convert the shards, as {precision}. Set precision={half!r}."
    for name in ("activation_checkpointing", "use_cache"):
        if getattr(args, name) and config.activation_checkpointing:
            yield f"{name}=True does not go with zeroshard's activation_checkpointing. Switch one off."
    if args.auto_find_batch_size:
        yield "auto_find_batch_size=True restarts training on one rank alone, which zeroshard= cannot follow."
    if args.save_on_each_node:
        yield "save_on_each_node=True does not go with zeroshard=, whose checkpoints need one shared folder."
    if args.n_gpu > 1:
        yield f"The Trainer would use DataParallel on {args.n_gpu} GPUs, but zeroshard= needs torchrun."
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if args.world_size != ranks:
        yield f"The Trainer sees {args.world_size} process, and zeroshard= {ranks}. On CPUs, set use_cpu=True."


def _deepspeed_conflicts(values: Mapping[str, Any], args: TrainingArguments) -> Iterator[str]:
    """The Trainer owns the loop, so what a DeepSpeed file says of the loop must be "auto" or agree with it."""
    batch, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    optimizer = str(getattr(args.optim, "value", args.optim))
    schedule = str(getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type))
    optimizers = ["adam", "adamw", "fusedadam"] if optimizer.startswith("adamw") else [optimizer]
    agreeing: dict[str, tuple[str, Any]] = {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", batch),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", accumulation),
        "train_batch_size": (
            "per_device_train_batch_size * gradient_accumulation_steps * world_size",
            batch * accumulation * args.world_size,
        ),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm),
        "dataloader_drop_last": ("dataloader_drop_last", args.dataloader_drop_last),
        "optimizer.params.lr": ("learning_rate", args.learning_rate),
        "optimizer.params.betas": ("[adam_beta1, adam_beta2]", [args.adam_beta1, args.adam_beta2]),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
        "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
        "scheduler.params.warmup_num_steps": ("warmup_steps", args.warmup_steps),
        "scheduler.params.total_num_steps": ("max_steps", args.max_steps),
        "torch_autocast.enabled": ("bf16 or fp16", args.bf16 or args.fp16),
        **{key: (half, getattr(args, half)) for key, half in _HALF_SWITCHES.items()},
    }
    given = {key: value for key, value in values.items() if value not in (None, "auto")}
    for key, (name, theirs) in agreeing.items():
        if key in given and _numbers(given[key]) != _numbers(theirs):
            yield f'{name}={theirs!r}, but the config has {key}={given[key]!r}. Make them agree, or write "auto".'
    if "optimizer.type" in given and str(given["optimizer.type"]).lower() not in optimizers:
        yield f"optim={optimizer!r}, but the config has optimizer.type={given['optimizer.type']!r}. Remove one."
    if "scheduler.type" in given and given["scheduler.type"] != _SCHEDULERS.get(schedule):
        yield (
            f"lr_scheduler_type={schedule!r}, but the config has scheduler.type={given['scheduler.type']!r}. "
            "Make them agree, or remove that section."
        )


def _numbers(value: Any) -> Any:
    """Files give numbers in quotes too."""
    if isinstance(value, list | tuple):
        return [_numbers(item) for item in value]
    try:
        return float(value)
    except (TypeError, ValueError):
        return value

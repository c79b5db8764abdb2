"""The keys of DeepSpeed's JSON that are the training loop's own business, and the line that each asks for.

A line holds only checked numbers and names of ours. A value that is "auto" or absent appears as a variable.
"""

from typing import Any

from pydantic import FiniteFloat

from zeroshard._config.messages import show
from zeroshard._config.translation import Document, Outcome, Rule, convert, each, left_to_loop, not_needed

_OPTIMIZERS = {
    "adam": "AdamW",  # DeepSpeed's Adam decouples weight decay, unless adam_w_mode is false.
    "adamw": "AdamW",
    "fusedadam": "AdamW",
    "adagrad": "Adagrad",
    "sgd": "SGD",
    "muon": "Muon",
}
_ARGUMENTS: dict[str, Any] = {
    "lr": FiniteFloat,
    "betas": tuple[FiniteFloat, FiniteFloat],
    "eps": FiniteFloat,
    "weight_decay": FiniteFloat,
    "momentum": FiniteFloat,
    "nesterov": bool,
    "amsgrad": bool,
}
_DECAYS = {
    "WarmupLR": "1.0",
    "WarmupDecayLR": "max(0.0, ({total} - step) / max(1, {total} - {warmup}))",
    "WarmupCosineLR": "(1 + math.cos(math.pi * (step - {warmup}) / max(1, {total} - {warmup}))) / 2",
}


def _literal(kind: Any, value: Any, variable: str) -> str:
    return variable if value in (None, "auto") else repr(convert(kind, value))


def _argument(kind: Any, document: Document, key: str, variable: str) -> str:
    """The literal for another key than the one being judged, which a refusal must therefore name."""
    try:
        return _literal(kind, document.get(key), variable)
    except ValueError as error:
        raise ValueError(f"its {key} {error}") from None


def _count(value: Any, variable: str) -> str:
    if value != "auto" and (isinstance(value, bool) or convert(int, value) < 1):
        raise ValueError(f"should be a whole number of at least 1; got {show(value)}.")
    return _literal(int, value, variable)


def _clipping(value: Any, _: Document) -> Outcome:
    if value != "auto" and convert(FiniteFloat, value) <= 0:
        return not_needed("Clipping is switched off.")
    line = f"torch.nn.utils.clip_grad_norm_(model.parameters(), {_literal(FiniteFloat, value, 'max_grad_norm')})"
    return left_to_loop("Clip before each step.", line)


def _accumulation(value: Any, _: Document) -> Outcome:
    steps = _count(value, "accumulation_steps")
    if steps == "1":
        return not_needed("Every batch is a step.")
    return left_to_loop(f"Step once every {steps} batches.", f"(loss / {steps}).backward()")


def _micro_batch(value: Any, _: Document) -> Outcome:
    line = f"loader = DataLoader(data, batch_size={_count(value, 'batch_size')}, sampler=DistributedSampler(data))"
    return left_to_loop("The loader sets each rank's batch.", line)


def _global_batch(value: Any, _: Document) -> Outcome:
    line = f"batch_size = {_count(value, 'global_batch_size')} // (world_size * accumulation_steps)"
    return left_to_loop("The batch of a step is that of all ranks and accumulated passes.", line)


def _drop_last(value: Any, _: Document) -> Outcome:
    if not convert(bool, value):
        return not_needed("It is switched off.")
    return left_to_loop("The loader drops a short last batch.", "loader = DataLoader(data, batch_size, drop_last=True)")


def _autocast(value: Any, document: Document) -> Outcome:
    if value != "auto" and not convert(bool, value):
        return not_needed("It is switched off.")
    half = str(document.get("torch_autocast.dtype")).removeprefix("torch.") in ("fp16", "float16", "half")
    line = f"with torch.autocast(device.type, torch.{'float16' if half else 'bfloat16'}): loss = model(batch)"
    return left_to_loop("Run forward under autocast.", line)


def _optimizer(value: Any, document: Document) -> Outcome:
    name = _OPTIMIZERS.get(str(value).lower())
    if name is None:
        line = 'zeroshard.shard(model, optimizer, config, optimizer_scope="tensor")'
        return left_to_loop(f"Build {show(value)} yourself. A class from outside torch.optim needs its scope.", line)
    if name == "AdamW" and str(value).lower() != "adamw" and document.get("optimizer.params.adam_w_mode") is False:
        name = "Adam"
    given = {
        key: _argument(kind, document, f"optimizer.params.{key}", key)
        for key, kind in _ARGUMENTS.items()
        if document.get(f"optimizer.params.{key}") is not None
    }
    if name == "AdamW":
        given.setdefault("weight_decay", "0.0")  # DeepSpeed's default; PyTorch's is 0.01.
    arguments = "".join(f", {key}={item}" for key, item in given.items())
    return left_to_loop("Build it before shard.", f"optimizer = torch.optim.{name}(model.parameters(){arguments})")


def _scheduler(value: Any, document: Document) -> Outcome:
    decay = _DECAYS.get(str(value))
    if decay is None:
        line = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)"
        return left_to_loop(f"Build {show(value)} yourself, and step it after the optimizer.", line)
    warmup = _argument(int, document, "scheduler.params.warmup_num_steps", "warmup_steps")
    total = _argument(int, document, "scheduler.params.total_num_steps", "total_steps")
    factor = f"step / {warmup} if step < {warmup} else {decay.format(warmup=warmup, total=total)}"
    return left_to_loop(
        "Step it after the optimizer. This one warms up linearly from 0 to the optimizer's lr; DeepSpeed's default is "
        "logarithmic.",
        f"scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: {factor})",
    )


CLIPS_BY_DEFAULT = left_to_loop(
    "It is absent, and then DeepSpeed 0.20 clips at 1.0.", "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
)

LOOP_RULES: dict[str, Rule] = {
    "train_batch_size": _global_batch,
    "train_micro_batch_size_per_gpu": _micro_batch,
    "gradient_accumulation_steps": _accumulation,
    "gradient_clipping": _clipping,
    "dataloader_drop_last": _drop_last,
    "torch_autocast.enabled": _autocast,
    **each("torch_autocast", "dtype lower_precision_safe_modules", left_to_loop("It belongs to torch.autocast.")),
    "optimizer.type": _optimizer,
    **each("optimizer", "legacy_fusion", not_needed("The optimizer is your own.")),
    **each(
        "optimizer.params",
        f"{' '.join(_ARGUMENTS)} adam_w_mode torch_adam fused bias_correction max_grad_norm max_coeff min_coeff "
        "freeze_step cuda_aware comm_backend_name",
        left_to_loop("It belongs to the optimizer."),
    ),
    "scheduler.type": _scheduler,
    **each(
        "scheduler.params",
        "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type warmup_min_ratio cos_min_ratio total_num_steps "
        "last_batch_iteration cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size "
        "cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum cycle_min_mom cycle_max_mom "
        "decay_mom_rate lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase",
        left_to_loop("It belongs to the scheduler."),
    ),
}

"""What each key of the sectioned FairScale form means here. A section that is not null is switched on."""

from typing import Any

from zeroshard._config.messages import show
from zeroshard._config.translation import (
    Document,
    Form,
    Outcome,
    Rule,
    convert,
    each,
    if_on,
    left_to_loop,
    mapped,
    not_needed,
    refused_if_on,
    scaled_fp16,
    to,
)

_CHECKPOINTING = "activation_checkpointing"
_SCALER_KEYS = "init_scale growth_factor backoff_factor growth_interval enabled"
_MEMORY_KEYS = (
    "cpu_offloading parameter_offloading optimizer_offloading gradient_compression memory_defragmentation "
    "lazy_parameter_init offload_dir compression_bits step_on_device activation_offloading"
)
_UNITS_LINE = "zeroshard.shard(model, optimizer, config, units=[Block])"


def _oss(_: Any, document: Document) -> Outcome:
    return mapped({"stage": 1}) if document.get("fsdp") is None else not_needed("fsdp shards the optimizer too.")


def _mixed_precision(value: Any, document: Document) -> Outcome:
    if not convert(bool, value):
        return not_needed("It is switched off.")
    if document.get("fsdp.compute_dtype") is not None:
        return not_needed("fsdp.compute_dtype gives the precision.")
    return _compute_dtype("fp16", document)


def _compute_dtype(value: Any, _: Document) -> Outcome:
    name = str(value).strip().lower().removeprefix("torch.")
    if name in ("fp32", "float32"):
        return not_needed("Dtypes are left alone by default.")
    return scaled_fp16() if name in ("fp16", "float16", "half") else mapped({"precision": value})


def _wrap_policy(value: Any, _: Document) -> Outcome:
    if value in ("SizeBased", "None"):
        return not_needed("zeroshard chooses units by size and structure.")
    return left_to_loop(f"For the policy {show(value)}, pass the modules or classes to gather as one.", _UNITS_LINE)


def _wrapper_classes(value: Any, _: Document) -> Outcome:
    return left_to_loop(f"A file cannot hold classes: pass {show(value)} yourself.", _UNITS_LINE)


def _checkpointing(_: Any, document: Document) -> Outcome:
    if document.get(f"{_CHECKPOINTING}.strategy") == "None":
        return mapped({_CHECKPOINTING: False})
    if document.get(f"{_CHECKPOINTING}.checkpoint_every_n_layers") is None:
        return mapped({_CHECKPOINTING: True})
    return not_needed("checkpoint_every_n_layers says which units to recompute.")


def _strategy(value: Any, _: Document) -> Outcome:
    if value not in ("Uniform", "None"):
        raise ValueError(
            f"should be 'Uniform' or 'None'; got {show(value)}. To choose layers yourself, use torch.utils.checkpoint."
        )
    return not_needed("Units are recomputed at even intervals, or not at all.")


def _interval(value: Any, document: Document) -> Outcome:
    if document.get(f"{_CHECKPOINTING}.strategy") == "None":
        return not_needed("The strategy is 'None'.")
    return mapped({_CHECKPOINTING: value})


def _pipeline(*_: object) -> Outcome:
    raise ValueError("asks for pipeline stages, which torch.distributed.pipelining makes. Set it to null.")


_TRANSFERS = not_needed("zeroshard sizes and schedules transfers by unit.")
_OFFLOAD_ALL = if_on({"memory.parameter_offloading": True, "memory.optimizer_offloading": True})

_RULES: dict[str, Rule] = {
    "fsdp": lambda *_: mapped({"stage": 3}),
    "fsdp.reshard_after_forward": to("reshard_after_forward"),
    "fsdp.mixed_precision": _mixed_precision,
    "fsdp.compute_dtype": _compute_dtype,
    "fsdp.fp32_reduce_scatter": if_on({"reduce_dtype": "fp32"}),
    # FairScale steps on the CPU when the parameters rest there.
    "fsdp.move_params_to_cpu": _OFFLOAD_ALL,
    "fsdp.cpu_offload": _OFFLOAD_ALL,
    "fsdp.move_grads_to_cpu": if_on({"memory.optimizer_offloading": True}),
    "fsdp.auto_wrap_policy": _wrap_policy,
    "fsdp.wrapper_cls": _wrapper_classes,
    **each("fsdp", "min_num_params", not_needed("zeroshard chooses units by size and structure.")),
    **each("fsdp", "flatten_parameters bucket_cap_mb disable_reshard_on_root gradient_predivide_factor", _TRANSFERS),
    **each("fsdp", "buffer_dtype", not_needed("Buffers are never cast.")),
    **each(
        "fsdp",
        "state_dict_device state_dict_on_rank_0_only no_broadcast_optim_state",
        not_needed("state_dict() gives whole CPU tensors to the rank that calls it."),
    ),
    **each("fsdp", "verbose clear_autocast_cache", not_needed("It tunes a part that zeroshard does not have.")),
    "oss": _oss,
    **each("oss", "broadcast_buffer_size force_broadcast_object", _TRANSFERS),
    "oss.broadcast_fp16": refused_if_on("zeroshard sends parameters in their own dtype. Remove it, or set precision."),
    **{f"sharded_grad_scaler.{name}": to(f"grad_scaler.{name}") for name in _SCALER_KEYS.split()},
    **{f"memory_optimization.{name}": to(f"memory.{name}") for name in _MEMORY_KEYS.split()},
    _CHECKPOINTING: _checkpointing,
    f"{_CHECKPOINTING}.strategy": _strategy,
    f"{_CHECKPOINTING}.checkpoint_every_n_layers": _interval,
    f"{_CHECKPOINTING}.offload_to_cpu": if_on({"memory.activation_offloading": True}),
    "pipeline_parallelism": _pipeline,
}

FAIRSCALE = Form("FairScale", _RULES)

"""What each key of DeepSpeed's JSON means here."""

from typing import Any

from zeroshard._config.deepspeed_loop import CLIPS_BY_DEFAULT, LOOP_RULES
from zeroshard._config.messages import show
from zeroshard._config.translation import (
    Document,
    Form,
    Outcome,
    Rule,
    Verdict,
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

_ZERO = "zero_optimization"
_STAGE_0 = mapped({"stage": 1}, "Stage 0, DeepSpeed's default, shards nothing. Stage 1 trains alike in less memory.")


def _unless_auto(rule: Rule, example: str = "") -> Rule:
    """`"auto"` asks a trainer for the value, so the setting stays unset. `example` shows how to pass it."""

    def wrapped(value: Any, document: Document) -> Outcome:
        if value != "auto":
            return rule(value, document)
        if not example:
            return not_needed('"auto" leaves the default.')
        line = f"zeroshard.shard(model, optimizer, config, {example})"
        return left_to_loop('"auto" leaves it unset, for your script or trainer to give.', line)

    return wrapped


def _stage(value: Any, _: Document) -> Outcome:
    return _STAGE_0 if value in (0, "0") else mapped({"stage": value})


def _precision(name: str) -> Rule:
    def rule(value: Any, _: Document) -> Outcome:
        if not convert(bool, value):
            return not_needed("It is switched off.")
        return scaled_fp16() if name == "fp16" else mapped({"precision": name})

    return _unless_auto(rule, f'precision="{name}"')


def _scaling(rule: Rule, *, dynamic: bool) -> Rule:
    """The rule of a loss-scaling key, which counts only under fp16 and, if `dynamic`, with no fixed scale."""

    def wrapped(value: Any, document: Document) -> Outcome:
        enabled = document.get("fp16.enabled")
        if enabled != "auto" and not convert(bool, enabled or False):
            return not_needed("fp16 is switched off.")
        fixed = document.get("fp16.loss_scale")
        if dynamic and fixed not in (None, "auto") and convert(float, fixed):
            return not_needed("fp16.loss_scale fixes the scale.")
        return rule(value, document)

    return _unless_auto(wrapped)


def _loss_scale(value: Any, _: Document) -> Outcome:
    if convert(float, value) == 0:
        return not_needed("0 asks for a dynamic scale, which is the default.")
    settings = {"grad_scaler.init_scale": value, "grad_scaler.growth_interval": 2**31 - 1}
    return mapped(settings, "The scale does not grow, but it still backs off after an overflow.")


def _scale_power(value: Any, _: Document) -> Outcome:
    if not 0 <= (power := convert(int, value)) <= 127:
        raise ValueError(f"should be from 0 to 127, as the scale is 2 to this power; got {show(value)}.")
    return mapped({"grad_scaler.init_scale": 2.0**power})


def _offload_rules(section: str, setting: str, switch: str) -> dict[str, Rule]:
    """The rules of one offload section, and of `switch`, its older spelling."""
    section = f"{_ZERO}.{section}"

    def offload(on: bool, document: Document) -> Outcome:
        if setting == "parameter_offloading" and document.get(f"{_ZERO}.stage") in (None, 0, 1, 2, "0", "1", "2"):
            return not_needed("Only stage 3 offloads parameters, in DeepSpeed too.")
        share = document.get(f"{section}.ratio")
        return mapped({f"memory.{setting}": on and (share in (None, "auto") or share)})

    def device(value: Any, document: Document) -> Outcome:
        if value not in ("none", "cpu", "nvme"):
            raise ValueError(f"should be 'none', 'cpu' or 'nvme'; got {show(value)}.")
        if value == "nvme" and document.get(f"{section}.nvme_path") in (None, "auto"):
            raise ValueError(f"'nvme' needs a directory in {section}.nvme_path.")
        return offload(value != "none", document)

    def path(value: Any, document: Document) -> Outcome:
        if document.get(f"{section}.device") != "nvme":
            return not_needed("The device is not 'nvme'.")
        if (outcome := offload(True, document)).verdict is not Verdict.MAPPED:
            return outcome
        return mapped({"memory.offload_dir": value}, "All that is offloaded goes there.")

    def older(value: Any, document: Document) -> Outcome:
        return offload(True, document) if convert(bool, value) else not_needed("It is switched off.")

    tuning = "pin_memory buffer_count buffer_size max_in_cpu pipeline_read pipeline_write fast_init"
    return {
        f"{section}.device": _unless_auto(device, f'memory={{"{setting}": True}}'),
        f"{section}.nvme_path": _unless_auto(path),
        f"{_ZERO}.{switch}": _unless_auto(older, f'memory={{"{setting}": True}}'),
        **each(section, f"{tuning} super_offload cpuadam_cores_perc", not_needed("zeroshard manages offload buffers.")),
        **each(section, "ratio", not_needed("It is the share in the setting that the device maps to.")),
    }


def _shard_size(value: Any, _: Document) -> Outcome:
    return mapped({"shard_size": value}) if convert(int, value) > 0 else not_needed("It is switched off.")


def _only(allowed: tuple[object, ...], reason: str) -> Rule:
    def rule(value: Any, _: Document) -> Outcome:
        if value not in allowed:
            raise ValueError(reason)
        return not_needed("That is what zeroshard does.")

    return rule


def _stage3(names: str, outcome: Outcome) -> dict[str, Rule]:
    """Keys that DeepSpeed takes with or without the prefix `stage3_`."""
    return each(_ZERO, " ".join(f"{name} stage3_{name}" for name in names.split()), outcome)


_TRANSFERS = not_needed("zeroshard sizes and schedules transfers by unit.")
_INTERNAL = not_needed("It tunes a part of DeepSpeed that zeroshard does not have.")
_MONITORING = not_needed("It is for DeepSpeed's own reports. See zeroshard.stats and torch.profiler.")
_CHECKPOINTS = not_needed("zeroshard.save has one format, which loads on any number of ranks.")
_MASTER_WEIGHTS = refused_if_on("zeroshard keeps master weights and optimizer state in fp32. Remove the key.")
_BY_MESH = "zeroshard leaves that to PyTorch. Remove the key, split the model yourself, and pass mesh= to shard."
_NO_SUCH_FEATURE = refused_if_on("zeroshard has no such feature. Remove the key.")

_RULES: dict[str, Rule] = {
    **LOOP_RULES,
    f"{_ZERO}.stage": _unless_auto(_stage, "stage=3"),
    f"{_ZERO}.overlap_comm": _unless_auto(to("overlap.enabled")),
    f"{_ZERO}.zero_quantized_gradients": _unless_auto(to("memory.gradient_compression")),
    f"{_ZERO}.mics_shard_size": _unless_auto(_shard_size),
    **_offload_rules("offload_optimizer", "optimizer_offloading", "cpu_offload"),
    **_offload_rules("offload_param", "parameter_offloading", "cpu_offload_param"),
    **each(
        _ZERO,
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions "
        "allgather_bucket_size round_robin_gradients sub_group_size zero_hpz_partition_size "
        "mics_hierarchical_params_gather",
        _TRANSFERS,
    ),
    **_stage3(
        "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
        "max_reuse_distance module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential",
        _TRANSFERS,
    ),
    **_stage3(
        "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save",
        not_needed("state_dict() and zeroshard.export always give whole weights."),
    ),
    **each(_ZERO, "elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint", _CHECKPOINTS),
    **each(_ZERO, "ignore_unused_parameters", not_needed("Unused parameters are found by default.")),
    **each(f"{_ZERO}.leaf_module", "classes names name_suffixes", not_needed("Ranks may run different modules.")),
    **each(
        _ZERO,
        "cpu_offload_use_pin_memory legacy_stage1 parameter_alignment memory_efficient_linear override_module_apply "
        "log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory compute_grad_norm "
        "retain_gpu_grad_partition_until_step",
        _INTERNAL,
    ),
    **{
        f"{_ZERO}.{name}": _NO_SUCH_FEATURE
        for name in ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zenflow", "reflow")
    },
    "fp16.enabled": _precision("fp16"),
    "fp16.loss_scale": _scaling(_loss_scale, dynamic=False),
    "fp16.initial_scale_power": _scaling(_scale_power, dynamic=True),
    "fp16.loss_scale_window": _scaling(to("grad_scaler.growth_interval"), dynamic=True),
    "fp16.fp16_master_weights_and_grads": _MASTER_WEIGHTS,
    **each(
        "fp16",
        "hysteresis consecutive_hysteresis min_loss_scale",
        not_needed("PyTorch's scaler backs off at every overflow, with no floor."),
    ),
    **each("fp16", "auto_cast", _INTERNAL),
    **{
        key: rule
        for section in ("bf16", "bfloat16")
        for key, rule in {
            f"{section}.enabled": _precision("bf16"),
            f"{section}.bf16_master_weights_and_grads": _MASTER_WEIGHTS,
            f"{section}.bf16_optimizer_states": _MASTER_WEIGHTS,
            **each(section, "immediate_grad_update check_grad_overflow check_overflow", _INTERNAL),
        }.items()
    },
    "communication_data_type": _unless_auto(to("reduce_dtype")),
    "gradient_allreduce_op": _only(("mean",), "zeroshard averages gradients. For a sum, scale the loss by the ranks."),
    **each(
        "data_types",
        "grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules",
        not_needed("precision and reduce_dtype decide the dtypes, and buffers are never cast."),
    ),
    **each("", "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather", _TRANSFERS),
    **each(
        "",
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_python_gc vocabulary_size "
        "managed_gradient_accumulation",
        _INTERNAL,
    ),
    **each(
        "aio",
        "block_size queue_depth thread_count intra_op_parallelism single_submit overlap_events use_gds",
        _INTERNAL,
    ),
    **each(
        "activation_checkpointing",
        "partition_activations contiguous_memory_optimization number_checkpoints synchronize_checkpoint_boundary "
        "profile",
        not_needed("It switches nothing on in DeepSpeed either. To recompute, pass activation_checkpointing=True."),
    ),
    "activation_checkpointing.cpu_checkpointing": _unless_auto(if_on({"memory.activation_offloading": True})),
    **each("checkpoint", "tag_validation load_universal use_node_local_storage parallel_write", _CHECKPOINTS),
    **each("", "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers", _MONITORING),
    **each("tensorboard", "enabled output_path job_name", _MONITORING),
    **each("csv_monitor", "enabled output_path job_name", _MONITORING),
    **each("wandb", "enabled team group project", _MONITORING),
    **each(
        "comet",
        "enabled samples_log_interval project workspace api_key experiment_name experiment_key online mode",
        _MONITORING,
    ),
    **each(
        "flops_profiler",
        "enabled recompute_fwd_factor profile_step module_depth top_modules detailed output_file",
        _MONITORING,
    ),
    **each("comms_logger", "enabled verbose prof_all prof_ops debug", _MONITORING),
    "pipeline": refused_if_on(f"asks for pipeline stages, and {_BY_MESH}"),
    "tensor_parallel": refused_if_on(_BY_MESH),
    "expert_parallel": refused_if_on(_BY_MESH),
    "sequence_parallel_size": _only((1,), _BY_MESH),
    "amp": refused_if_on("Apex's mixed precision is not supported. Use the bf16 or the fp16 section."),
    "autotuning": refused_if_on('zeroshard needs no trial runs. Remove the key, and pass memory_budget="auto".'),
    **dict.fromkeys(
        (
            "compression_training",
            "curriculum_learning",
            "data_efficiency",
            "elasticity",
            "hybrid_engine",
            "progressive_layer_drop",
            "sparse_attention",
            "weight_quantization",
        ),
        _NO_SUCH_FEATURE,
    ),
}

DEEPSPEED = Form(
    "DeepSpeed",
    _RULES,
    if_absent={
        f"{_ZERO}.stage": _STAGE_0,
        "gradient_clipping": CLIPS_BY_DEFAULT,
    },
)

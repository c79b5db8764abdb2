"""What each key of Accelerate's YAML means here. Of its sections, only the one that `distributed_type` names counts."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from zeroshard._config.deepspeed import DEEPSPEED
from zeroshard._config.documents import read_document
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
    scaled_fp16,
    to,
    translate,
)

_OFF = not_needed("It is switched off.")
_FOR_LAUNCH = not_needed("It is no setting, but `zeroshard launch` follows it.")
_LAUNCHERS_OWN = not_needed("It tunes `accelerate launch`.")
_SHARDING_TYPES = ("DEEPSPEED", "FSDP")

# Accelerate's name for a key of DeepSpeed's own file.
_DEEPSPEED_KEYS = {
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_optimizer_nvme_path": "zero_optimization.offload_optimizer.nvme_path",
    "offload_param_device": "zero_optimization.offload_param.device",
    "offload_param_nvme_path": "zero_optimization.offload_param.nvme_path",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
}

# In the order of their numbers, from 1, which older files give.
_FSDP_STRATEGIES: dict[str, Outcome] = {
    "FULL_SHARD": mapped({"stage": 3}),
    "SHARD_GRAD_OP": mapped({"stage": 2}),
    "NO_SHARD": mapped({"stage": 1}, "It shards nothing. Stage 1 trains alike in less memory."),
    "HYBRID_SHARD": mapped({"stage": 3}),
    "HYBRID_SHARD_ZERO2": mapped({"stage": 2}),
}


def _type_of(document: Document) -> str:
    return str(document.get("distributed_type")).upper()


def _strategy_of(document: Document) -> Any:
    """FSDP 1 has it under two keys, and the older one wins. FSDP 2 has a switch under the newer one."""
    return document.get("fsdp_config.fsdp_sharding_strategy") or document.get("fsdp_config.fsdp_reshard_after_forward")


def _distributed_type(value: Any, document: Document) -> Outcome:
    kind = _type_of(document)
    if kind == "FSDP" and _strategy_of(document) is None:
        return mapped({"stage": 3})
    if kind in _SHARDING_TYPES:
        return not_needed("Its section gives the settings.")
    if kind in ("NO", "FALSE") or kind.startswith("MULTI_"):  # YAML reads an unquoted NO as false
        return not_needed("It shards nothing, so the stage is left unset.")
    raise ValueError(f"should be DEEPSPEED, FSDP, MULTI_GPU or the like; got {show(value)}.")


def _mixed_precision(value: Any, document: Document) -> Outcome:
    name = str(value).lower()
    if name in ("no", "false"):
        return _OFF
    if name not in ("bf16", "fp16"):
        raise ValueError(f"should be 'no', 'bf16' or 'fp16'; got {show(value)}.")
    if _type_of(document) not in _SHARDING_TYPES:
        detail = "Without DeepSpeed or FSDP it means autocast, which `zeroshard launch` passes on to Accelerate."
        return left_to_loop(detail, f'accelerator = zeroshard.hf.Accelerator(mixed_precision="{name}")')
    return scaled_fp16() if name == "fp16" else mapped({"precision": name})


def _deepspeed_key(key: str) -> Rule:
    def rule(value: Any, document: Document) -> Outcome:
        own_file: dict[str, Any] = {}
        for name, dotted in _DEEPSPEED_KEYS.items():
            *sections, leaf = dotted.split(".")
            section = own_file
            for part in sections:
                section = section.setdefault(part, {})
            section[leaf] = document.get(f"deepspeed_config.{name}")
        if own_file["zero_optimization"]["stage"] is None:
            own_file["zero_optimization"]["stage"] = "auto"
        return _OFF if str(value).lower() == "none" else DEEPSPEED.rules[key](value, Document(own_file))

    return rule


def _deepspeed_file(value: Any, _: Document) -> Outcome:
    """As for Accelerate, a relative path starts from the working directory."""
    if str(value).lower() == "none":
        return _OFF
    data = read_document(Path(os.path.expanduser(convert(str, value))))
    fields, findings = translate(DEEPSPEED, data, lambda name, setting: setting)  # our caller checks the values
    if refused := [f"{found.key}: {found.detail}" for found in findings if found.verdict is Verdict.REFUSED]:
        raise ValueError(f"{show(value)} has {' '.join(refused)}")
    settings = {name: item for name, item in fields.items() if not isinstance(item, dict)}
    for name in fields.keys() - settings.keys():
        settings |= {f"{name}.{leaf}": item for leaf, item in fields[name].items()}
    outcome = mapped(dict(sorted(settings.items())), "From DeepSpeed's file, which `zeroshard config` explains too.")
    parts = {name: text for found in findings for name, text in found.parts.items()}
    return replace(outcome, line="\n".join(found.line for found in findings if found.line), parts=parts)


def _fsdp_strategy(value: Any, document: Document) -> Outcome:
    if value != _strategy_of(document):
        return not_needed("fsdp_sharding_strategy decides.")
    name = str(value).upper()
    if name in ("TRUE", "FALSE"):
        return mapped({"stage": 3, "reshard_after_forward": name == "TRUE"})
    name = {str(number): known for number, known in enumerate(_FSDP_STRATEGIES, 1)}.get(name, name)
    if name not in _FSDP_STRATEGIES:
        raise ValueError(f"should be true, false or one of {', '.join(_FSDP_STRATEGIES)}; got {show(value)}.")
    outcome = _FSDP_STRATEGIES[name]
    hosts = convert(PositiveInt, document.get("num_machines") or 1)
    if name.startswith("HYBRID") and hosts > 1:  # sharded within each host
        size = convert(PositiveInt, document.get("num_processes")) // hosts
        return mapped({**outcome.settings, "shard_size": size})
    return outcome


def _section(kind: str, rules: dict[str, Rule]) -> dict[str, Rule]:
    """The rules of the section for one `distributed_type`."""
    idle = not_needed(f"distributed_type is not {kind}.")

    def gated(rule: Rule) -> Rule:
        return lambda value, document: rule(value, document) if _type_of(document) == kind else idle

    return {f"{kind.lower()}_config.{name}": gated(rule) for name, rule in rules.items()}


def _refused_unless_empty(reason: str) -> Rule:
    def rule(value: Any, _: Document) -> Outcome:
        if value:
            raise ValueError(f"{reason} Remove the key.")
        return _OFF

    return rule


def _parallelism(value: Any, _: Document) -> Outcome:
    for name, size in convert(dict[str, Any], value).items():
        if name.endswith(("tp_size", "cp_size", "sp_size")) and size not in (None, 1):
            raise ValueError(f"{name} is {show(size)}, and under Accelerate zeroshard is data parallel only.")
    if value.get("parallelism_config_dp_replicate_size") not in (None, 1):
        return mapped({"shard_size": value.get("parallelism_config_dp_shard_size") or 1})
    return not_needed("All ranks share one copy.")


def _dynamo(value: Any, _: Document) -> Outcome:
    if str(convert(dict[str, Any], value).get("dynamo_backend", "no")).lower() in ("no", "false"):
        return _OFF
    detail = "`zeroshard launch` passes it on to Accelerate. Otherwise compile with PyTorch."
    return left_to_loop(detail, "model.compile()", compile="model.compile()")


_UNITS = not_needed("zeroshard chooses units by size and structure, and follows a model's _no_split_modules.")
_FSDP_INTERNAL = not_needed("It tunes a part of FSDP that zeroshard does not have.")

_RULES: dict[str, Rule] = {
    "distributed_type": _distributed_type,
    "mixed_precision": _mixed_precision,
    **each(
        "",
        "num_processes num_machines machine_rank main_process_ip main_process_port gpu_ids use_cpu rdzv_backend",
        _FOR_LAUNCH,
    ),
    **each(
        "",
        "compute_environment debug same_network main_training_function enable_cpu_affinity downcast_bf16 ipex_config "
        "mpirun_config tpu_name tpu_zone tpu_use_cluster tpu_use_sudo tpu_vm tpu_env command_file commands "
        "num_cpu_threads_per_process",
        _LAUNCHERS_OWN,
    ),
    "dynamo_config": _dynamo,
    "dynamo_backend": lambda value, document: _dynamo({"dynamo_backend": value}, document),
    "parallelism_config": _parallelism,
    "megatron_lm_config": _refused_unless_empty("Megatron-LM would split the model too."),
    "fp8_config": _refused_unless_empty("zeroshard does not train in 8 bits."),
    **_section(
        "DEEPSPEED",
        {
            **{name: _deepspeed_key(key) for name, key in _DEEPSPEED_KEYS.items()},
            "deepspeed_config_file": _deepspeed_file,
            **each("", "zero3_init_flag", not_needed("`zeroshard launch` always leaves pretrained weights on disk.")),
            **each("", "zero3_save_16bit_model", not_needed("state_dict() always gives whole weights.")),
            **each("", "deepspeed_moe_layer_cls_names", not_needed("Ranks may run different modules.")),
            **each(
                "",
                "deepspeed_multinode_launcher deepspeed_hostfile deepspeed_inclusion_filter deepspeed_exclusion_filter",
                not_needed("Start `zeroshard launch` on each host."),
            ),
        },
    ),
    **_section(
        "FSDP",
        {
            "fsdp_sharding_strategy": _fsdp_strategy,
            "fsdp_reshard_after_forward": _fsdp_strategy,
            "fsdp_offload_params": if_on({"memory.cpu_offloading": True}),
            "fsdp_activation_checkpointing": to("activation_checkpointing"),
            "fsdp_ignored_modules": _refused_unless_empty("zeroshard shards every module of a prepared model."),
            **each("", "fsdp_auto_wrap_policy fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params", _UNITS),
            **each("", "fsdp_state_dict_type", not_needed("Checkpoints are sharded, and state_dict() is whole.")),
            **each(
                "",
                "fsdp_version fsdp_backward_prefetch fsdp_backward_prefetch_policy fsdp_forward_prefetch "
                "fsdp_use_orig_params fsdp_sync_module_states fsdp_cpu_ram_efficient_loading",
                _FSDP_INTERNAL,
            ),
        },
    ),
}

ACCELERATE = Form("Accelerate", _RULES)

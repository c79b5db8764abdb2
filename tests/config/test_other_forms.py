import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard._config import Config, Verdict, explain, resolve, write_program
from zeroshard._config.loading import _FORMS
from zeroshard._config.settings import OWN_FORM
from zeroshard._errors import ConfigError

SAMPLES = Path(__file__).parent / "samples"


def deepspeed(zero=(), **sections):
    return {"zero_optimization": {"stage": 2, **dict(zero)}, **sections}


def findings(source):
    return {found.key: found for found in explain(source).findings}


def leaves(data, prefix=""):
    for name, value in data.items():
        yield from leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]


def test_a_deepspeed_file_becomes_our_settings():
    assert Config.from_file(SAMPLES / "deepspeed.json") == Config(
        stage=3,
        precision="fp16",
        reduce_dtype="fp32",
        memory={"parameter_offloading": True, "optimizer_offloading": True, "offload_dir": "/mnt/nvme"},
        grad_scaler={"init_scale": 1024, "growth_interval": 200},
    )


def test_a_fairscale_file_becomes_our_settings():
    assert Config.from_file(SAMPLES / "fairscale.json") == Config(
        stage=3,
        precision="fp16",
        reshard_after_forward=False,
        activation_checkpointing=3,
        memory={"cpu_offloading": True, "optimizer_offloading": False},
        grad_scaler={"init_scale": 256, "growth_factor": 4},
    )


@pytest.mark.parametrize(
    ("name", "form"), [("ours.json", "zeroshard"), ("deepspeed.json", "DeepSpeed"), ("fairscale.json", "FairScale")]
)
def test_every_key_of_a_file_gets_a_verdict_and_a_dict_reads_the_same(name, form):
    data, explanation = json.loads((SAMPLES / name).read_bytes()), explain(SAMPLES / name)
    assert explanation.form == form
    assert explanation.config == Config.from_file(SAMPLES / name) == resolve(data, {})
    assert set(leaves(data)) <= set(findings(data))


@pytest.mark.parametrize("name", ["ours.json", "deepspeed.json", "fairscale.json"])
def test_no_key_can_be_misspelt_unnoticed(name):
    text = (SAMPLES / name).read_text(encoding="utf-8")
    for match in re.finditer(r'(\w+)":', text):
        misspelt = json.loads(f"{text[: match.end(1)]}x{text[match.end(1) :]}")
        with pytest.raises(ConfigError, match=rf"{match[1]}x: unknown key. Did you mean '[\w.]*{match[1]}'"):
            resolve(misspelt, {})


def test_a_misspelt_key_alone_is_matched_to_its_form():
    with pytest.raises(ConfigError, match="Did you mean 'zero_optimization'"):
        resolve({"zero_optimisation": {"stage": 2}}, {})


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        (deepspeed(bf16={"enabled": True}, fp16={"enabled": False, "loss_scale_window": 9}), {"precision": "bf16"}),
        (deepspeed(bf16={"enabled": "auto"}, fp16={"enabled": "auto", "loss_scale": "auto"}), {}),
        (deepspeed(fp16={"enabled": "auto", "initial_scale_power": 3}), {"grad_scaler": {"init_scale": 8}}),
        (
            deepspeed(fp16={"enabled": True, "loss_scale": 128, "initial_scale_power": 3}),
            {"precision": "fp16", "grad_scaler": {"init_scale": 128, "growth_interval": 2**31 - 1}},
        ),
        (deepspeed({"stage": "auto", "overlap_comm": False}), {"overlap": {"enabled": False}}),
        (deepspeed({"cpu_offload": True}), {"memory": {"optimizer_offloading": True}}),
        (deepspeed({"offload_param": {"device": "nvme", "nvme_path": "/n"}}), {}),
        (
            deepspeed({"offload_optimizer": {"device": "cpu", "nvme_path": "/n"}}),
            {"memory": {"optimizer_offloading": True}},
        ),
        (
            deepspeed({"mics_shard_size": 4, "max_live_parameters": 0, "stage3_max_live_parameters": 1}),
            {"shard_size": 4},
        ),
        (deepspeed({"zero_quantized_gradients": True}), {"memory": {"gradient_compression": True}}),
        (deepspeed(activation_checkpointing={"partition_activations": True}, amp={"enabled": False}), {}),
        (deepspeed({"stage": 0, "offload_param": {"device": "cpu"}}), {"stage": 1}),
        ({"bf16": {"enabled": True}}, {"stage": 1, "precision": "bf16"}),
        (deepspeed(compile={"deepcompile": True, "offload_activation": False}), {}),
        (deepspeed({"offload_optimizer": {"device": "cpu", "ratio": 0.3}}), {"memory": {"optimizer_offloading": 0.3}}),
        (deepspeed({"offload_optimizer": {"device": "none", "ratio": 0.3}}), {"memory": {"optimizer_offloading": 0}}),
        (deepspeed(activation_checkpointing={"cpu_checkpointing": True}), {"memory": {"activation_offloading": True}}),
        (
            {"activation_checkpointing": {"offload_to_cpu": True}},
            {"activation_checkpointing": True, "memory": {"activation_offloading": True}},
        ),
        ({"oss": {}}, {"stage": 1}),
        ({"oss": {}, "fsdp": {}}, {"stage": 3}),
        ({"fsdp": {"mixed_precision": True, "compute_dtype": "bfloat16"}}, {"stage": 3, "precision": "bf16"}),
        (
            {"fsdp": {"move_params_to_cpu": True}},
            {"stage": 3, "memory": {"parameter_offloading": True, "optimizer_offloading": True}},
        ),
        ({"activation_checkpointing": {"strategy": "Uniform"}}, {"activation_checkpointing": True}),
        ({"activation_checkpointing": {"strategy": "None", "checkpoint_every_n_layers": 2}}, {}),
    ],
)
def test_keys_map_to_what_they_mean_at_home(source, fields):
    assert resolve(source, {}) == Config(**fields)


@pytest.mark.parametrize(
    ("source", "key", "reason"),
    [
        (deepspeed({"stage": 4}), "zero_optimization.stage", "1, 2 or 3"),
        (deepspeed(pipeline={"stages": 2}), "pipeline", "pipeline stages"),
        (deepspeed(bf16={"enabled": True}, fp16={"enabled": True}), "fp16.enabled", "but bf16.enabled means"),
        (deepspeed(optimizer={"type": "SGD", "params": {"lr": "n/a"}}), "optimizer.type", "optimizer.params.lr should"),
        (deepspeed(fp16=True), "fp16", "should be a section"),
        (deepspeed(gradient_clipping="lots"), "gradient_clipping", "valid number"),
        (deepspeed(gradient_accumulation_steps=0), "gradient_accumulation_steps", "at least 1"),
        (deepspeed({"zero_quantized_weights": True}), "zero_optimization.zero_quantized_weights", "no such feature"),
        (
            deepspeed({"offload_optimizer": {"device": "nvme"}}),
            "zero_optimization.offload_optimizer.device",
            "nvme_path",
        ),
        (deepspeed({"offload_optimizer": {"device": "ssd"}}), "zero_optimization.offload_optimizer.device", "'cpu'"),
        ({"fsdp": {}, "pipeline_parallelism": {"stages": 2}}, "pipeline_parallelism", "pipeline stages"),
        (
            deepspeed({"offload_optimizer": {"device": "cpu", "ratio": 30}}),
            "zero_optimization.offload_optimizer.device",
            "share between 0 and 1; got 30",
        ),
        (deepspeed(autotuning={"enabled": True}), "autotuning", "memory_budget"),
        (
            deepspeed(scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": "1,5e-4"}}),
            "scheduler.type",
            "scheduler.params.warmup_max_lr should",
        ),
        ({"sharded_grad_scaler": {"growth_factor": 0.5}}, "sharded_grad_scaler.growth_factor", "greater than 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(source, key, reason):
    with pytest.raises(ConfigError, match=f"\n{key}: .*{reason}"):
        resolve(source, {})
    assert explain(source).config is None
    assert findings(source)[key].verdict is Verdict.REFUSED


def test_stage_0_and_a_compile_section_get_verdicts():
    found = findings(deepspeed({"stage": 0}, compile={"deepcompile": True, "passes": ["z1"]}))
    assert found["zero_optimization.stage"].verdict is Verdict.MAPPED
    assert "shards nothing" in found["zero_optimization.stage"].detail
    assert (found["compile"].verdict, found["compile"].line) == (Verdict.LOOP, "model.compile()")
    assert (
        findings(deepspeed(compile={"deepcompile": False, "debug_log": True}))["compile"].verdict is Verdict.NOT_NEEDED
    )


@pytest.mark.parametrize(
    ("theirs", "ours"), [("memory_optimization", "memory"), ("sharded_grad_scaler", "grad_scaler")]
)
def test_fairscales_sections_take_every_field_of_ours(theirs, ours):
    assert resolve({theirs: Config().model_dump()[ours]}, {}) == Config()


def test_deepspeeds_default_clipping_is_pointed_out():
    assert findings(deepspeed())["gradient_clipping"].line.endswith("(model.parameters(), 1.0)")
    assert findings(deepspeed(gradient_clipping=0))["gradient_clipping"].verdict is Verdict.NOT_NEEDED


def test_loading_logs_what_is_left_to_the_loop_on_rank_0_alone(caplog, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        Config.from_file(SAMPLES / "deepspeed.json")
        Config.from_file(SAMPLES / "ours.json")
    (message,) = caplog.messages
    assert "clip_grad_norm_(model.parameters(), 0.5)" in message
    assert "ShardedGradScaler" in message
    assert "bucket" not in message


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["auto", "nvme", "Adam", "\x1b", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["enabled", 1]), inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.parametrize("form", [OWN_FORM, *_FORMS], ids=lambda form: form.name)
@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(data=st.data())
def test_any_values_give_a_config_or_a_config_error_and_explain_agrees(form, data):
    source = deepspeed() if form.name == "DeepSpeed" else {}
    for key, value in data.draw(st.dictionaries(st.sampled_from(form.keys()), VALUES, max_size=6)).items():
        *sections, leaf = key.split(".")
        place = source
        for name in sections:
            place[name] = dict(place[name]) if isinstance(place.get(name), dict) else {}
            place = place[name]
        place[leaf] = value

    def outcome(read):
        try:
            return read()
        except ConfigError as error:
            assert "\x1b" not in str(error)
            return None

    assert outcome(lambda: resolve(source, {})) == outcome(lambda: explain(source).config)
    if config := outcome(lambda: resolve(source, {})):
        compile(write_program(config.model_dump(mode="json"), explain(source).findings), "the loop", "exec")

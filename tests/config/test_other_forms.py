import json
import math
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard._config import Config, Verdict, explain, resolve
from zeroshard._config.loading import _FORMS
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
        (deepspeed({"stage": 0}), "zero_optimization.stage", "shards nothing"),
        ({"bf16": {"enabled": True}}, "zero_optimization.stage", "is missing"),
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
        ({"activation_checkpointing": {"offload_to_cpu": True}}, "activation_checkpointing.offload_to_cpu", "offload"),
        ({"sharded_grad_scaler": {"growth_factor": 0.5}}, "sharded_grad_scaler.growth_factor", "greater than 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(source, key, reason):
    with pytest.raises(ConfigError, match=f"\n{key}: .*{reason}"):
        resolve(source, {})
    assert explain(source).config is None
    assert findings(source)[key].verdict is Verdict.REFUSED


def test_the_lines_for_the_loop_run_and_do_what_the_file_says():
    found, model = findings(SAMPLES / "deepspeed.json"), torch.nn.Linear(1, 1, bias=False)
    names = {"torch": torch, "model": model, "loss": 8 * model.weight.sum()}
    exec(found["gradient_accumulation_steps"].line, names)
    assert model.weight.grad.item() == 2
    for key in ("gradient_clipping", "optimizer.type", "scheduler.type"):
        assert found[key].verdict is Verdict.LOOP
        exec(found[key].line, names)
    assert model.weight.grad.item() == pytest.approx(0.5)
    optimizer = names["optimizer"]
    assert type(optimizer) is torch.optim.AdamW
    assert [optimizer.defaults[name] for name in ("lr", "betas", "weight_decay")] == [2e-4, (0.8, 0.95), 0]
    assert [names["scheduler"].lr_lambdas[0](step) for step in range(7)] == [0, 0.5, 1, 0.75, 0.5, 0.25, 0]


@pytest.mark.parametrize(("kind", "factors"), [("WarmupLR", [0, 1, 1, 1]), ("WarmupCosineLR", [0, 1, 0.5, 0])])
def test_auto_values_appear_in_a_line_as_variables(kind, factors):
    source = deepspeed(scheduler={"type": kind, "params": {"warmup_num_steps": "auto", "total_num_steps": "auto"}})
    optimizer = torch.optim.SGD([torch.zeros(1)])
    names = {"torch": torch, "math": math, "optimizer": optimizer, "warmup_steps": 2, "total_steps": 6}
    exec(findings(source)["scheduler.type"].line, names)
    assert [names["scheduler"].lr_lambdas[0](step) for step in (0, 2, 4, 6)] == pytest.approx(factors)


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


@pytest.mark.parametrize("form", _FORMS, ids=lambda form: form.name)
@settings(derandomize=True, deadline=None, max_examples=100, database=None)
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

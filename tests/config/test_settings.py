import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from zeroshard._config import (
    Config,
    GradScalerConfig,
    MemoryOptimizationConfig,
    OverlapConfig,
    ZeroStage,
    offloads_optimizer,
    offloads_parameters,
    resolve,
)
from zeroshard._config.settings import SECTIONS, setting_names
from zeroshard._errors import ConfigError

QUICK = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def nested(name, value):
    section, _, leaf = name.rpartition(".")
    return {section: {leaf: value}} if section else {leaf: value}


def test_defaults_are_stage_2_with_overlap_and_nothing_else():
    config = Config()
    assert config.stage is ZeroStage.STAGE2
    assert (config.precision, config.reduce_dtype, config.shard_size) == (None, None, None)
    assert (config.reshard_after_forward, config.transport, config.activation_checkpointing) == (True, "auto", False)
    assert list(config.overlap.model_dump().values()) == [True, 4, 600, True]
    assert config.memory.model_dump(exclude_none=True) == {"compression_bits": 8}
    assert config.grad_scaler.model_dump(exclude_none=True) == {}


@pytest.mark.parametrize("value", [3, 3.0, "3", "Stage3", "STAGE3", "stage_3", ZeroStage.STAGE3])
def test_a_stage_is_a_number_or_a_name(value):
    assert Config(stage=value).stage is ZeroStage(value) is ZeroStage.STAGE3


@pytest.mark.parametrize(
    ("value", "name"),
    [(torch.bfloat16, "bf16"), ("bfloat16", "bf16"), ("BF16", "bf16"), (torch.half, "fp16"), ("torch.float16", "fp16")],
)
def test_a_dtype_may_be_torchs_or_its_name(value, name):
    config = Config(precision=value, reduce_dtype=value)
    assert (config.precision, config.reduce_dtype) == (name, name)


def test_gradients_may_be_summed_in_a_wide_dtype():
    assert [Config(reduce_dtype=dtype).reduce_dtype for dtype in (torch.float32, torch.float64)] == ["fp32", "fp64"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("stage", value) for value in (0, 4, True, 2.5, "three", [3])],
        *[("precision", value) for value in ("fp32", torch.int8, True)],
        *[("shard_size", value) for value in (0, True, 1.5)],
        *[("activation_checkpointing", value) for value in (0, -1, "often")],
        *[("overlap.sync_timeout_secs", value) for value in (0, float("inf"), float("nan"), 1e300)],
        *[("memory.offload_dir", value) for value in ("", 7, "a\0b")],
        ("reduce_dtype", "int8"),
        ("transport", "nccl"),
        ("reshard_after_forward", "sometimes"),
        ("overlap", False),
        ("overlap.max_pending_syncs", 0),
        ("memory.compression_bits", 4),
        ("grad_scaler.init_scale", 0),
        ("grad_scaler.growth_factor", 1),
        ("grad_scaler.backoff_factor", 0),
        ("grad_scaler.backoff_factor", 1),
        ("grad_scaler.growth_interval", 0),
    ],
)
def test_a_bad_value_names_its_field_however_the_config_is_built(name, value):
    fields = nested(name, value)
    section, _, leaf = name.rpartition(".")
    for build in (
        lambda: Config(**fields),
        lambda: Config.model_validate(fields),
        lambda: Config().model_copy(update=fields),
        lambda: resolve(None, fields),
        lambda: SECTIONS.get(section, Config)(**{leaf: value}),
    ):
        with pytest.raises(ConfigError, match=f"^{name}: should"):
            build()


def test_bad_json_text_is_a_config_error():
    with pytest.raises(ConfigError, match=r"^stage: "):
        Config.model_validate_json('{"stage": 7}')
    with pytest.raises(ConfigError, match="Invalid JSON"):
        Config.model_validate_json("{")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stgae": 3}, "stgae: unknown key. Did you mean 'stage'?"),
        ({"presicion": None}, "Did you mean 'precision'?"),
        ({"overlap": {"enbled": True}}, "Did you mean 'overlap.enabled'?"),
        ({"cpu_offload": True}, "Did you mean 'memory.cpu_offloading'? It belongs in the 'memory' section."),
        ({"memory": {"stage": 3}}, "Did you mean 'stage'? It belongs at the top level."),
        ({"memory.offload_dir": "x"}, "Write it as 'offload_dir' inside a section 'memory'."),
        ({"overlap": {1: 2}}, "overlap.1: unknown key. The keys here are enabled, max_pending_syncs,"),
    ],
)
def test_an_unknown_key_gets_a_suggestion(fields, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        resolve(fields, {})


def test_all_faults_are_reported_at_once():
    with pytest.raises(ConfigError, match=r"^stage: .*\noverlap.enabled: .*\nbogus: "):
        Config(stage=9, overlap={"enabled": 7}, bogus=1)


@pytest.mark.parametrize(
    ("stage", "memory", "expected"),
    [
        (3, {}, (False, False)),
        (3, {"cpu_offloading": True}, (True, True)),
        (1, {"cpu_offloading": True}, (False, True)),
        (3, {"cpu_offloading": True, "parameter_offloading": False}, (False, True)),
        (3, {"cpu_offloading": False, "parameter_offloading": True}, (True, False)),
        (3, {"offload_dir": "d"}, (True, True)),
        (2, {"offload_dir": "d"}, (False, True)),
        (3, {"offload_dir": "d", "optimizer_offloading": True}, (False, True)),
        (3, {"offload_dir": "d", "optimizer_offloading": False}, (True, False)),
    ],
)
def test_offload_switches_add_up(stage, memory, expected):
    config = Config(stage=stage, memory=memory)
    assert (offloads_parameters(config), offloads_optimizer(config)) == expected


@pytest.mark.parametrize(
    ("stage", "memory", "name"),
    [
        (2, {"parameter_offloading": True}, "parameter_offloading"),
        (3, {"offload_dir": "d", "cpu_offloading": False}, "offload_dir"),
        (3, {"offload_dir": "d", "parameter_offloading": False, "optimizer_offloading": False}, "offload_dir"),
        (2, {"offload_dir": "d", "optimizer_offloading": False}, "offload_dir"),
    ],
)
def test_a_contradiction_is_refused(stage, memory, name):
    with pytest.raises(ConfigError, match=f"^memory.{name}: "):
        Config(stage=stage, memory=memory)


def test_a_tilde_in_the_offload_dir_is_the_home_directory():
    assert MemoryOptimizationConfig(offload_dir="~/x").offload_dir == Path.home() / "x"


def test_settings_are_frozen():
    config = Config()
    with pytest.raises(ValueError, match="frozen"):
        config.overlap.enabled = False


def test_a_dict_merges_into_its_section_and_a_model_replaces_it():
    overlap = OverlapConfig(max_pending_syncs=2)
    for base in (Config(overlap=overlap), {"overlap": overlap}, {"overlap": {"max_pending_syncs": 2}}):
        before = copy.deepcopy(base)
        merged = resolve(base, {"stage": 1, "overlap": {"enabled": False}})
        assert merged == Config(stage=1, overlap={"enabled": False, "max_pending_syncs": 2})
        assert resolve(base, {"overlap": OverlapConfig(enabled=False)}).overlap.max_pending_syncs == 4
        assert base == before


def test_settings_count_before_contradictions_are_judged():
    assert offloads_parameters(resolve({"memory": {"parameter_offloading": True}}, {"stage": 3}))


def test_none_unsets_a_field():
    base = Config(stage=3, precision="bf16", grad_scaler=GradScalerConfig(init_scale=2))
    assert resolve(base, {"stage": None, "precision": None, "grad_scaler": None}) == Config()


def test_a_config_of_another_type_is_refused():
    with pytest.raises(ConfigError, match="config: should be a Config, a dict or the path of a file; got 3"):
        resolve(3, {})


def some(**fields):
    return st.fixed_dictionaries({}, optional={name: st.none() | values for name, values in fields.items()})


COUNTS = st.integers(1, 10**6)
SWITCHES = [name for name, field in MemoryOptimizationConfig.model_fields.items() if field.annotation == bool | None]
FIELDS = some(
    stage=st.sampled_from([1, 2, 3, "Stage3"]),
    precision=st.sampled_from(["bf16", torch.float16]),
    reduce_dtype=st.sampled_from(["fp32", "fp64", "bf16", "fp16"]),
    reshard_after_forward=st.booleans(),
    transport=st.sampled_from(["auto", "shared_memory", "network"]),
    shard_size=COUNTS,
    activation_checkpointing=st.booleans() | COUNTS,
    overlap=some(enabled=st.booleans(), max_pending_syncs=COUNTS, sync_timeout_secs=st.floats(1e-9, 1e7)),
    memory=some(
        **dict.fromkeys(SWITCHES, st.booleans()),
        offload_dir=st.sampled_from(["/mnt/é", "C:\\off load", "a//b/*c*/#d,}", "1e3x"]),
        compression_bits=st.sampled_from([8, 16]),
    ),
    grad_scaler=some(init_scale=st.floats(1e-30, 1e30), backoff_factor=st.floats(0.01, 0.99), growth_interval=COUNTS),
)


@QUICK
@given(FIELDS)
def test_any_config_survives_copying_and_every_round_trip(tmp_path_factory, fields):
    try:
        config = Config(**fields)
    except ConfigError as error:
        assume(not str(error).startswith(("memory.parameter_offloading: needs", "memory.offload_dir: is set")))
        raise
    folder = tmp_path_factory.mktemp("round_trip")
    (folder / "c.json").write_text(config.model_dump_json(), encoding="utf-8")
    (folder / "c.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json", exclude_none=True)))
    for twin in (
        copy.deepcopy(config),
        config.model_copy(),
        pickle.loads(pickle.dumps(config)),
        Config.model_validate_json(config.model_dump_json()),
        Config.model_validate_json(config.model_dump_json(exclude_unset=True)),
        Config.from_file(folder / "c.json"),
        Config.from_file(folder / "c.yaml"),
        resolve(config.model_dump(), {}),
    ):
        assert (twin, hash(twin), repr(twin)) == (config, hash(config), repr(config))


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in setting_names() if f"`{name.rpartition('.')[2]}`" not in manual] == []

"""`zeroshard.hf.Trainer` on several ranks, against the stock Trainer in one process with the same global batch."""

import json
import os
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate.state import AcceleratorState, GradientState

import zeroshard
import zeroshard.hf
from tests import devices
from tests.hf.tiny import FAMILIES, build, dataset, with_lora
from tests.reference import full, on_each_device

GLOBAL_BATCH = 6
DEFAULTS = {
    "max_steps": 4,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    forget_accelerate()


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def make_trainer(folder, config, family="llama", lora=None, base=tf.Trainer, **arguments):
    """With no `config`, the stock one."""
    forget_accelerate()
    torch.manual_seed(0)
    model = build(family) if lora is None else with_lora(build(family), **lora)
    batch = GLOBAL_BATCH // int(os.environ.get("WORLD_SIZE", 1))
    arguments = {**DEFAULTS, "per_device_train_batch_size": batch, "per_device_eval_batch_size": batch, **arguments}
    if devices.current().type != "cpu":
        arguments |= {"use_cpu": False, "dataloader_pin_memory": True}
    seq2seq = base is tf.Seq2SeqTrainer
    args = (tf.Seq2SeqTrainingArguments if seq2seq else tf.TrainingArguments)(folder, **arguments)
    given = {"model": model, "args": args, "train_dataset": dataset(36, 1), "eval_dataset": dataset(12, 2)}
    if config is None:
        return base(**given)
    return (type("Both", (zeroshard.hf.Trainer, base), {}) if seq2seq else zeroshard.hf.Trainer)(
        **given, zeroshard=config
    )


def fit(folder, config, resume=None, **options):
    trainer = make_trainer(folder, config, **options)
    trainer.train(resume)
    if config is not None:
        assert zeroshard.stats(trainer.model).world_size == dist.get_world_size()
    return outcome(trainer)


def outcome(trainer):
    kept = ("loss", "grad_norm", "eval_loss", "learning_rate")
    history = [{key: entry[key] for key in kept if key in entry} for entry in trainer.state.log_history]
    return history, {name: value.clone() for name, value in trainer.model.state_dict().items()}


def launched(function, *args, **kwargs):
    """With the variables that torchrun would set. The group is running already."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, variables):
        try:
            return function(*args, **kwargs)
        finally:
            forget_accelerate()


def assert_same(results, expected, tolerance=2e-5):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=10 * tolerance, atol=tolerance)


RUNS = {
    "stage1": ({"stage": 1}, {"gradient_accumulation_steps": 2}),
    "short_last_step": ({"stage": 2}, {"gradient_accumulation_steps": 4, "family": "gpt2"}),
    "no_clipping": ({"stage": 3, "transport": "network"}, {"max_grad_norm": 0, "activation_checkpointing": True}),
    "evaluation": ({"stage": 3}, {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}),
    "recomputed": ({"stage": 3, "activation_checkpointing": True}, {"family": "mixtral", "eval_on_start": True}),
    "lora": ({"stage": 3, "transport": "network"}, {"lora": {}, "gradient_accumulation_steps": 2}),
    "adafactor": ({"stage": 3}, {"optim": "adafactor"}),
    "offloaded": ({"stage": 3, "memory": {"cpu_offloading": True}}, {}),
    "compiled": ({"stage": 3}, {"torch_compile_backend": "eager", "max_steps": 2, "family": "gpt2"}),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [
        (name, device)
        if device == ("cpu", "emu")[index % 2] and name not in ("compiled", "stage1", "adafactor", "no_clipping")
        else full(name, device)
        for index, name in enumerate(RUNS)
        for device in ("cpu", "emu")
    ],
)
def test_losses_norms_and_weights_match_the_stock_trainer(ranks, tmp_path, name, device):
    config, options = RUNS[name]
    assert_same(ranks(2, device).run(launched, fit, tmp_path, config, **options), fit(tmp_path, None, **options))


@pytest.mark.parametrize(
    ("precision", "flag", "device"),
    [
        full(None, "bf16", "cpu"),
        full("bf16", "bf16", "cpu"),
        full("fp16", "fp16", "cpu"),
        full(None, "bf16", "emu"),
        ("bf16", "bf16", "emu"),
        full("fp16", "fp16", "emu"),
    ],
)
def test_half_precision_stays_near_the_stock_trainer(ranks, tmp_path, precision, flag, device):
    expected, exact = fit(tmp_path, None, **{flag: True})[0], fit(tmp_path, None)[0]
    config = {"stage": 3, "precision": precision, "grad_scaler": {"init_scale": 256}}
    for history, weights in ranks(2, device).run(launched, fit, tmp_path, config, **{flag: True}):
        assert_same([history], expected, tolerance=4e-3)
        assert history[0]["grad_norm"] != pytest.approx(exact[0]["grad_norm"], rel=1e-6)
        assert {value.dtype for value in weights.values()} == {torch.float32}


@on_each_device
def test_an_fp16_overflow_skips_the_step_on_every_rank(ranks, tmp_path, device):
    config = {"stage": 3, "precision": "fp16", "grad_scaler": {"init_scale": 2.0**40}}
    results = ranks(2, device).run(launched, fit, tmp_path, config, fp16=True, max_steps=2, **SAVING)
    assert_same([weights for _, weights in results], make_trainer(tmp_path, None).model.state_dict(), tolerance=0)
    assert torch.load(tmp_path / "checkpoint-2/scaler.pt")["scale"] == 2.0**38


@pytest.mark.parametrize(
    ("size", "lora", "device"),
    [full(3, None, "cpu"), full(3, {}, "cpu"), full(3, None, "emu"), (2, {}, "emu")],
    ids=str,
)
def test_a_run_resumes_at_another_stage_or_on_another_number_of_ranks(ranks, tmp_path, size, lora, device):
    """A further pool would have to import transformers, which takes longer than all else here."""
    ranks(size, device).run(launched, fit, tmp_path, {"stage": 3}, lora=lora, **SAVING)
    resumed = ranks(2, device).run(launched, fit, tmp_path, {"stage": 2}, tmp_path / "checkpoint-2", lora=lora)
    assert_same(resumed, fit(tmp_path, None, lora=lora))


def test_a_run_of_the_stock_trainer_resumes_sharded(ranks, tmp_path):
    expected = fit(tmp_path, None, **SAVING)
    assert_same(ranks(2).run(launched, fit, tmp_path, {"stage": 3}, tmp_path / "checkpoint-2"), expected)


ONLY_ADAPTER = {"save_only_model": True, "lora": {}}


@pytest.mark.parametrize(
    ("options", "device"),
    [({}, "cpu"), full(ONLY_ADAPTER, "cpu"), full({}, "emu"), full(ONLY_ADAPTER, "emu")],
    ids=str,
)
def test_the_best_checkpoint_is_kept_and_loaded(ranks, tmp_path, options, device):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, **options}
    options |= {"load_best_model_at_end": True, "save_total_limit": 2, "learning_rate": 0.1}  # it overfits at once
    results = ranks(2, device).run(launched, fit, tmp_path / "ours", {"stage": 3}, **options)
    assert_same(results, fit(tmp_path / "stock", None, **options), tolerance=2e-4)
    kept = sorted(os.listdir(tmp_path / "ours"))
    assert kept == sorted(os.listdir(tmp_path / "stock"))
    assert len(kept) == 2
    assert json.loads((tmp_path / "ours/checkpoint-4/trainer_state.json").read_text())["best_global_step"] < 4


def fit_and_save(folder, config, **options):
    trainer = make_trainer(folder, config, **options)
    trainer.train()
    trainer.save_model()
    return outcome(trainer)[1]


@pytest.mark.parametrize(
    ("family", "device"), [full("gpt2", "cpu"), ("gpt2", "emu"), full("t5", "cpu"), ("mixtral", "cpu")]
)
def test_save_model_writes_a_folder_that_from_pretrained_loads(ranks, tmp_path, family, device):
    weights = ranks(2, device).run(launched, fit_and_save, tmp_path, {"stage": 3}, family=family, max_steps=1)
    model, report = FAMILIES[family][0].from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same(weights, model.state_dict(), tolerance=0)


@pytest.mark.parametrize("precision", [full(None), "bf16"])
def test_save_model_writes_an_adapter_that_peft_loads(ranks, tmp_path, precision):
    config, lora = {"stage": 3, "precision": precision}, {"modules_to_save": ["lm_head"]}
    weights = ranks(2).run(launched, fit_and_save, tmp_path, config, lora=lora, max_steps=2)[0]
    model = peft.PeftModel.from_pretrained(build("llama"), tmp_path, is_trainable=True)
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    assert_same([{name: weights[name] for name in trained}], trained, tolerance=0)


def evaluate_first(folder, config):
    trainer = make_trainer(folder, config, family="gpt2", base=tf.Seq2SeqTrainer, predict_with_generate=True)
    before = trainer.evaluate(max_new_tokens=2)["eval_loss"]
    trainer.train()
    return before, outcome(trainer), trainer.predict(dataset(6, 3), min_new_tokens=3, max_new_tokens=3).predictions


@pytest.mark.parametrize("device", ["cpu", full("emu")])
def test_a_subclass_evaluates_then_trains_then_generates(ranks, tmp_path, device):
    results = ranks(2, device).run(launched, evaluate_first, tmp_path, {"stage": 3})
    assert_same(results, evaluate_first(tmp_path, None))


def train_twice(folder, config, anew):
    trainer = make_trainer(folder, config, max_steps=2)
    if anew:
        trainer.model_init = lambda: build("llama")
    trainer.train()
    trainer.train()
    return outcome(trainer)


@pytest.mark.parametrize("anew", [False, True], ids=["same_model", "model_init"])
def test_train_can_be_called_again(ranks, tmp_path, anew):
    assert_same(ranks(2).run(launched, train_twice, tmp_path, {"stage": 3}, anew), train_twice(tmp_path, None, anew))


def two_trainers(folder):
    first = make_trainer(folder, {"stage": 3})
    first.train()
    given = {"model": first.model, "args": first.args, "eval_dataset": first.eval_dataset}
    with pytest.raises(zeroshard.ConfigError, match="already sharded"):
        zeroshard.hf.Trainer(**given, zeroshard={"stage": 1}).evaluate()
    return [trainer.evaluate()["eval_loss"] for trainer in (first, zeroshard.hf.Trainer(**given))]


def test_a_second_trainer_takes_the_sharded_model_as_it_is(ranks, tmp_path):
    for first, second in ranks(2).run(launched, two_trainers, tmp_path):
        assert first == second


def deepspeed(**keys):
    return {"zero_optimization": {"stage": 3}, **keys}


def dtype_and_stage(folder, config, **options):
    trainer = make_trainer(folder, config, **options)
    trainer.evaluate()
    return trainer.model.dtype, zeroshard.stats(trainer.model).stage


@pytest.mark.parametrize(("bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_in_a_deepspeed_file_follows_the_arguments(ranks, tmp_path, bf16, dtype):
    auto = {"enabled": "auto"}
    config = deepspeed(bf16=auto, fp16=auto, gradient_clipping="auto", train_batch_size=GLOBAL_BATCH)
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    assert ranks(2).run(launched, dtype_and_stage, tmp_path, path, bf16=bf16) == [(dtype, 3)] * 2


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"precision": "bf16"}, {"fp16": True}, "fp16=True.*precision='bf16'"),
        ({"precision": "fp16"}, {"bf16": True}, "precision='fp16'.*fp16=False"),
        ({}, {"bf16_full_eval": True}, "bf16_full_eval=True.*precision=None"),
        ({"activation_checkpointing": 2}, {"activation_checkpointing": True}, "=True.*zeroshard's activation_check"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size=True.*zeroshard="),
        (deepspeed(gradient_clipping=1), {}, "max_grad_norm=0.5.*gradient_clipping=1"),
        (deepspeed(gradient_accumulation_steps=2), {}, "gradient_accumulation_steps=1.*steps=2"),
        (deepspeed(train_batch_size=64), {}, "world_size=6.*train_batch_size=64"),
        (deepspeed(bf16={"enabled": False}), {"bf16": True}, "bf16=True.*bf16.enabled=False"),
        (deepspeed(optimizer={"type": "AdamW", "params": {"lr": "3e-4"}}), {}, "learning_rate=0.01.*params.lr"),
        (deepspeed(optimizer={"type": "SGD"}), {}, "optim='adamw.*optimizer.type='SGD'"),
        (deepspeed(scheduler={"type": "WarmupLR"}), {}, "lr_scheduler_type='linear'.*scheduler.type='WarmupLR'"),
        (deepspeed(pipeline={"stages": 2}), {}, "pipeline: "),
        ({"stgae": 3}, {}, "stgae.*stage"),
    ],
)
def test_a_conflict_is_an_error_that_names_both_sides(tmp_path, config, arguments, message):
    with pytest.raises(zeroshard.ConfigError, match=message):
        make_trainer(tmp_path, config, **arguments)


def test_ranks_that_the_trainer_does_not_see_are_an_error(tmp_path, monkeypatch):
    args = tf.TrainingArguments(tmp_path, **DEFAULTS)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    with pytest.raises(zeroshard.ConfigError, match="use_cpu=True"):
        zeroshard.hf.Trainer(build("gpt2"), args)

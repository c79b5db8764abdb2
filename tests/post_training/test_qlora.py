"""Quantised models: loading them, and QLoRA through the trainers. Also `ignore=` and budgets, as they pass those."""

import contextlib
import gc
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as tf
from accelerate import Accelerator
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter

import zeroshard
import zeroshard.hf
from tests import devices
from tests.handoff.test_generation import peak_of
from tests.memory.measure import resident, trim_heap
from tests.post_training import runs
from tests.post_training.runs import STAGE3, arguments, assert_close, check_against_ddp, finish, run, sentences
from tests.post_training.test_loading import needs_proc, place_of
from tests.post_training.test_trl import dataset, lora
from tests.reference import full
from zeroshard._plan.packed import is_packed, is_wrapper, with_parts

KINDS = ["nf4", "int8", "torchao"]


@pytest.fixture(scope="module")
def wide(hub):
    return hub["wide"]


def quantisation(kind):
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return tf.TorchAoConfig(Int8WeightOnlyConfig())
    if kind == "int8":
        return tf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


@contextlib.contextmanager
def as_on_a_gpu():
    """For bitsandbytes the loader chooses the accelerator by itself, if it is of a kind that it knows."""
    from transformers.quantizers import quantizer_bnb_4bit, quantizer_bnb_8bit

    def choose(self, device_map):
        return device_map or {"": devices.current()}

    with (
        mock.patch.object(quantizer_bnb_4bit.Bnb4BitHfQuantizer, "update_device_map", choose),
        mock.patch.object(quantizer_bnb_8bit.Bnb8BitHfQuantizer, "update_device_map", choose),
    ):
        yield


def load(path, kind, explicit=False, **options):
    """With no `kind`, the folder holds quantised weights."""
    options |= {"quantization_config": quantisation(kind)} if kind else {}
    options.setdefault("dtype", torch.float32)
    with as_on_a_gpu():
        if explicit:
            return zeroshard.hf.from_pretrained(tf.AutoModelForCausalLM, path, **options)
        return tf.AutoModelForCausalLM.from_pretrained(path, **options)


def loaded(path, kind, explicit=False, in_files=False):
    """The logits before anything has sharded the model."""
    from transformers import core_model_loading

    stock, unquantised, most = core_model_loading._materialize_copy, [], [0]

    def watched(*args, **kwargs):
        most[0] = max(most[0], sum(storage() is not None for storage in unquantised))
        unquantised.append(weakref.ref((tensor := stock(*args, **kwargs)).untyped_storage()))
        return tensor

    with mock.patch.object(core_model_loading, "_materialize_copy", watched):
        model = load(path, kind, explicit).train()
    if in_files:
        assert len(unquantised) > 20 and most[0] <= 2, most
        assert sum(map(is_packed, model.parameters())) == 14
        for parameter in list(model.parameters())[devices.current().type != "cpu" :]:  # the first gives `model.device`
            large = [each for each in with_parts(parameter) if not is_wrapper(each) and each.nbytes >= 4096]
            assert all(each.is_cpu and place_of(each) for each in large)
    with torch.no_grad():
        return model(torch.arange(3, 9, device="cpu" if kind == "torchao" else devices.current())[None]).logits


@needs_proc
@pytest.mark.parametrize("device", ["cpu", full("emu")])
@pytest.mark.parametrize("kind", ["nf4", full("int8"), full("torchao")])
def test_a_tensor_is_quantised_at_a_time_and_waits_in_a_file_with_its_true_values(ranks, wide, kind, device):
    pool = ranks(2, device)
    expected = pool.run(run, None, loaded, wide, kind)
    assert_close(pool.run(run, STAGE3, loaded, wide, kind, in_files=True), expected, tolerance=0)
    assert_close(pool.run(run, None, loaded, wide, kind, explicit=True, in_files=True), expected, tolerance=0)


def peak_of_loading(path, placed):
    """On the device, or else on the host, where the pages of mapped files count too."""
    device = devices.current()
    options = {"dtype": "auto"} | ({"device_map": {"": device}} if placed else {})
    gc.collect()
    if device.type != "cpu":
        return peak_of(lambda: load(path, "nf4", **options))[0]
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before, model = resident(), load(path, "nf4", **options)
    assert place_of(model.lm_head.weight)
    return resident("VmHWM") - before


@needs_proc
@pytest.mark.full
@pytest.mark.parametrize(("device", "placed"), [("cpu", False), ("emu", False), ("emu", True)])
def test_the_peak_of_loading_does_not_grow_with_the_model(ranks, tmp_path, device, placed):
    sizes, peaks = [], []
    for layers in (2, 8, 48 if device == "cpu" else 16):  # the first meets the libraries' own needs
        shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": layers}
        tf.LlamaForCausalLM(tf.LlamaConfig(**runs._SIZES | shape)).bfloat16().save_pretrained(tmp_path / str(layers))
        sizes.append((tmp_path / f"{layers}/model.safetensors").stat().st_size)
        peaks.append(max(ranks(1, device).run(run, STAGE3, peak_of_loading, tmp_path / str(layers), placed)))
    print([sizes, peaks])
    assert peaks[2] - peaks[1] < 0.2 * (sizes[2] - sizes[1])  # the quantised model alone would be 0.26


def never_prepared(path):
    model = load(path, "nf4", device_map={"": devices.current()})
    tokens = model.generate(torch.arange(3, 9, device=model.device)[None], max_new_tokens=3)
    assert {each.device for each in (tokens, *model.parameters())} == {devices.current()}
    return tokens


@pytest.mark.full
def test_a_quantised_model_that_is_never_prepared_generates_on_the_device(ranks, wide):
    pool = ranks(2, "emu")
    assert_close(pool.run(run, STAGE3, never_prepared, wide), pool.run(run, None, never_prepared, wide), tolerance=0)


def device_while_loading(path):
    seen = []
    torch.accelerator.set_device_index(0)
    with on_new_parameter(lambda *_: seen.append(torch.accelerator.current_device_index())):
        tf.AutoModelForCausalLM.from_pretrained(path)
    torch.accelerator.set_device_index(devices.current().index)
    return set(seen)


@pytest.mark.full
def test_each_rank_loads_on_its_own_device_though_the_script_has_chosen_none(ranks, wide):
    assert ranks(2, "emu").run(run, STAGE3, device_while_loading, wide) == [{0}, {1}]


def qlora(folder, resume, path, kind):
    from trl import SFTConfig, SFTTrainer

    data, args = dataset(text=sentences(32, 6, 0)), SFTConfig(**arguments(folder, gradient_accumulation_steps=2))
    tokenizer = tf.AutoTokenizer.from_pretrained(path)
    trainer = SFTTrainer(load(path, kind), args, train_dataset=data, processing_class=tokenizer, peft_config=lora())
    if kind == "torchao":  # DDP cannot broadcast these
        packed = [name for name, parameter in trainer.model.named_parameters() if is_packed(parameter)]
        trainer.model._ddp_params_and_buffers_to_ignore = packed
    return finish(trainer, resume)


@pytest.mark.parametrize(
    ("kind", "stage", "device"),
    [
        ("nf4", 3, "cpu"),
        *(full(kind, 3, "cpu") for kind in KINDS[1:]),
        *(full(kind, 3, "emu") for kind in KINDS[:2]),
        full("nf4", 2, "cpu"),
        full("int8", 1, "cpu"),
    ],
)
def test_qlora_with_trl_equals_ddp_and_resumes(ranks, tmp_path, wide, kind, stage, device):
    check_against_ddp(ranks(2, device), tmp_path, qlora, wide, kind, settings=STAGE3 | {"stage": stage})


@pytest.mark.full
@pytest.mark.parametrize(("kind", "device"), [("nf4", "cpu"), ("nf4", "emu"), ("int8", "emu")])
def test_qlora_starts_from_a_folder_of_quantised_weights(ranks, tmp_path, wide, kind, device):
    load(wide, kind).save_pretrained(tmp_path / "base")
    tf.AutoTokenizer.from_pretrained(wide).save_pretrained(tmp_path / "base")
    check_against_ddp(ranks(2, device), tmp_path, qlora, tmp_path / "base", None)


def by_name(folder, resume, path, trainer):
    """TRL loads the model itself, and uses it with the adapter off as the reference."""
    import trl

    options = {"model_init_kwargs": {"quantization_config": quantisation("nf4"), "dtype": torch.float32}}
    data, rewards = dataset(prompt=sentences(16, 3, 0), chosen=sentences(16, 3, 1), rejected=sentences(16, 4, 2)), {}
    if trainer == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        rewards = {"reward_funcs": lambda completions, **_: [float(len(set(text))) for text in completions]}
    args = getattr(trl, f"{trainer}Config")(**arguments(folder, **options))
    with as_on_a_gpu():
        made = getattr(trl, f"{trainer}Trainer")(path, args=args, train_dataset=data, peft_config=lora(), **rewards)
    return finish(made, resume)


@pytest.mark.full
@pytest.mark.parametrize("trainer", ["DPO", "GRPO"])
def test_qlora_with_preferences_or_rewards_equals_ddp_and_resumes(ranks, tmp_path, wide, trainer):
    check_against_ddp(ranks(2), tmp_path, by_name, wide, trainer)


def qlora_by_hand(folder, resume, path, explicit):
    """As PEFT's guide has it, with generation at the end."""
    import peft

    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(load(path, "nf4", explicit)), lora())
    rows = torch.randint(3, 32, (16, 6), generator=torch.Generator().manual_seed(0))
    options = {
        "args": tf.TrainingArguments(**arguments(folder)),
        "train_dataset": [{"input_ids": r, "labels": r} for r in rows],
    }
    trainer = zeroshard.hf.Trainer(model, zeroshard=STAGE3, **options) if explicit else tf.Trainer(model, **options)
    return finish(trainer, resume), model.generate(input_ids=rows[:1].to(devices.current()), max_new_tokens=3)


@pytest.mark.full
def test_qlora_with_the_explicit_loader_and_trainer_equals_ddp(ranks, tmp_path, wide):
    expected = ranks(2).run(run, None, qlora_by_hand, tmp_path / "ddp", None, wide, False)
    assert_close(ranks(2).run(run, None, qlora_by_hand, tmp_path / "ours", None, wide, True), expected)


def merging(folder, resume, path, kind):
    import peft

    model = peft.get_peft_model(load(path, kind), lora())
    model._ddp_params_and_buffers_to_ignore = [name for name, each in model.named_parameters() if is_wrapper(each)]
    rows = torch.randint(3, 32, (16, 6), generator=torch.Generator().manual_seed(0))
    args = tf.TrainingArguments(**arguments(folder, max_steps=2, save_strategy="no"))
    tf.Trainer(model, args, train_dataset=[{"input_ids": r, "labels": r} for r in rows]).train()
    model = model.merge_and_unload()
    gc.collect()
    model.save_pretrained(folder, is_main_process=args.should_save)
    args.distributed_state.wait_for_everyone()
    return [each(rows[:1].to(devices.current())).logits.detach() for each in (model, model, load(folder, None))]


@pytest.mark.full
@pytest.mark.parametrize(("kind", "device"), [*((kind, "cpu") for kind in KINDS), ("nf4", "emu"), ("int8", "emu")])
def test_merged_adapters_run_and_save_as_under_ddp(ranks, tmp_path, wide, kind, device):
    check_against_ddp(ranks(2, device), tmp_path, merging, wide, kind, resumes=False)


def ignoring(folder, resume, path, through):
    """A frozen part, which so stays equal on all ranks."""
    model = tf.AutoModelForCausalLM.from_pretrained(path)
    ignored = [model.model.layers[0].requires_grad_(False), model.model.norm.weight.requires_grad_(False)]
    rows = torch.randint(3, 32, (16, 6), generator=torch.Generator().manual_seed(0))
    options = {
        "args": tf.TrainingArguments(**arguments(folder)),
        "train_dataset": [{"input_ids": r, "labels": r} for r in rows],
    }
    if through == "enable":
        zeroshard.hf.enable(**STAGE3, ignore=ignored)
    if through == "argument":
        trainer = zeroshard.hf.Trainer(model, zeroshard={**STAGE3, "ignore": ignored}, **options)
    else:
        trainer = tf.Trainer(model, **options)
    history, _ = finish(trainer, resume)
    assert {type(p) for p in (*ignored[0].parameters(), ignored[1])} == {nn.Parameter}
    assert (type(model.lm_head.weight) is nn.Parameter) == (through is None)
    return history, tf.AutoModelForCausalLM.from_pretrained(folder / "final").state_dict()


@pytest.mark.parametrize(("through", "device"), [("enable", "emu"), full("argument", "cpu")])
def test_ignored_parts_stay_whole_and_are_placed_by_the_trainer(ranks, tmp_path, hub, through, device):
    pool = ranks(2, device)
    expected = pool.run(run, None, ignoring, tmp_path / "ddp", None, hub["llama"], None)
    assert_close(actual := pool.run(run, None, ignoring, tmp_path / "ours", None, hub["llama"], through), expected)
    resumed = pool.run(run, None, ignoring, tmp_path / "again", tmp_path / "ours/checkpoint-2", hub["llama"], through)
    assert_close(resumed, actual, tolerance=0)


def ignoring_in_one_of_two():
    first, second = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    zeroshard.hf.enable(**STAGE3, ignore=second[0])
    Accelerator().prepare(first, second)
    zeroshard.hf.enable(ignore="0")
    with pytest.raises(zeroshard.ConfigError, match="ignore= takes modules"):
        Accelerator().prepare(nn.Linear(2, 2))
    return [type(layer.weight) is nn.Parameter for layer in (*first, *second)]


def test_each_prepared_model_takes_its_own_entries_of_ignore(ranks):
    assert ranks(2).run(run, None, ignoring_in_one_of_two) == [[False, False, True, False]] * 2


def budgeted(folder, path):
    from trl import DPOConfig, DPOTrainer

    gc.collect()
    data = dataset(prompt=sentences(16, 3, 0), chosen=sentences(16, 3, 1), rejected=sentences(16, 4, 2))
    (trainer := DPOTrainer(path, args=DPOConfig(**arguments(folder)), train_dataset=data)).train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, zeroshard.hf._sharding.is_sharded(trainer.model) and zeroshard.stats(trainer.model).chosen_settings


@pytest.mark.full
def test_a_budget_chooses_the_settings_of_an_unchanged_script(ranks, tmp_path, hub):
    (expected, _), _ = ranks(2, "emu").run(run, None, budgeted, tmp_path, hub["llama"])
    (losses, chosen), _ = ranks(2, "emu").run(run, {"memory_budget": "1GiB"}, budgeted, tmp_path, hub["llama"])
    assert "stage" in chosen and losses == pytest.approx(expected, abs=1e-4)

"""Other subclasses of the stock Trainer, against the same script under DDP."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import save_file

import zeroshard
import zeroshard.hf
from tests.checkpoint import switching
from tests.checkpoint.test_deepspeed import KEPT
from tests.post_training.runs import (
    STAGE3,
    arguments,
    assert_close,
    check_against_ddp,
    check_placed,
    finish,
    on_each_device,
    run,
    saved_tensors,
    sentences,
)


def tokens(count, seed):
    rows = torch.randint(3, 32, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in rows]


def seq2seq(folder, resume, model):
    given = arguments(folder, predict_with_generate=True, generation_max_length=5, eval_strategy="steps", eval_steps=2)
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(model, dropout_rate=0.0)
    trainer = tf.Seq2SeqTrainer(model, tf.Seq2SeqTrainingArguments(**given), None, tokens(16, 0), tokens(4, 1))
    return *finish(trainer, resume), trainer.predict(tokens(4, 2)).predictions


@on_each_device
def test_seq2seq_generates_as_under_ddp_and_resumes(ranks, tmp_path, hub, device):
    check_against_ddp(ranks(2, device), tmp_path, seq2seq, hub["t5"])


def two_steps(folder, resume, model, **more):
    given = tf.TrainingArguments(**arguments(folder, max_steps=2, **more))
    tf.Trainer(tf.AutoModelForSeq2SeqLM.from_pretrained(model), given, None, tokens(16, 0)).train(resume)


def refuses_to_resume(folder, model):
    with pytest.raises(zeroshard.CheckpointError, match="which may be newer"):
        two_steps(folder, True, model)


def test_an_earlier_runs_state_in_the_same_folder_is_not_resumed(ranks, tmp_path, hub):
    for settings in (STAGE3, None):
        ranks(2).run(run, settings, two_steps, tmp_path, None, hub["t5"])
    ranks(2).run(run, STAGE3, refuses_to_resume, tmp_path, hub["t5"])
    ranks(2).run(run, STAGE3, two_steps, tmp_path, None, hub["t5"])
    assert not (tmp_path / "checkpoint-2/optimizer.pt").exists()
    ranks(2).run(run, STAGE3, two_steps, tmp_path, None, hub["t5"], save_only_model=True)
    assert not (tmp_path / "checkpoint-2/zeroshard").exists()


def embedding(folder, resume, path, explicit=False):
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer as Model
    from sentence_transformers import SentenceTransformerTrainer as Trainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    if explicit:
        Trainer = type("Both", (zeroshard.hf.Trainer, Trainer), {})
    model, data = Model(path), Dataset.from_dict({"anchor": sentences(16, 4, 0), "positive": sentences(16, 4, 1)})
    args = Arguments(**arguments(folder, ddp_find_unused_parameters=True))
    result = finish(Trainer(model, args, data, loss=MultipleNegativesRankingLoss(model)), resume)
    texts = sentences(2, 4, 2)
    assert_close(Model(str(folder / "final")).encode(texts), model.encode(texts))
    return result


@pytest.mark.full
@pytest.mark.parametrize(("device", "explicit"), [("cpu", False), ("cpu", True), ("emu", False)])
def test_sentence_transformers_equals_ddp_and_reloads_what_it_saved(ranks, tmp_path, hub, device, explicit):
    pool = ranks(2, device)
    expected = check_against_ddp(pool, tmp_path, embedding, hub["bert"], resumes=not explicit)
    if explicit:
        assert_close(pool.run(run, STAGE3, embedding, tmp_path / "explicit", None, hub["bert"], True), expected)


def embedding_with_adapters(folder, resume, path):
    import peft
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    torch.manual_seed(0)
    (model := st.SentenceTransformer(path)).add_adapter(peft.LoraConfig(r=2, target_modules=["query"]))
    data = Dataset.from_dict({"anchor": sentences(16, 4, 0), "positive": sentences(16, 4, 1)})
    args = st.SentenceTransformerTrainingArguments(**arguments(folder))
    return finish(st.SentenceTransformerTrainer(model, args, data, loss=MultipleNegativesRankingLoss(model)), resume)


@pytest.mark.full
def test_adapters_inside_another_librarys_model_are_checkpointed_without_the_base(ranks, tmp_path, hub):
    check_against_ddp(ranks(2), tmp_path, embedding_with_adapters, hub["bert"])
    shards = saved_tensors(tmp_path / "ours/checkpoint-2/zeroshard")
    weights = [name for path, file in shards.items() if "-model-" in path for name in file if "layer" in name]
    assert weights and all("lora_" in name for name in weights)


class OwnFile(tf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            save_file(self.model.model.state_dict(), Path(output_dir, "model.safetensors"))


class OwnFileAndExplicit(zeroshard.hf.Trainer, OwnFile):
    pass


class SavesOnRank0(tf.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        if self.is_world_process_zero():
            super().save_model(output_dir, _internal_call)


class Renaming(tf.LlamaForCausalLM):
    def save_pretrained(self, folder, state_dict=None, **kwargs):
        state = {f"own.{name}": value for name, value in (state_dict or self.state_dict()).items()}
        save_file(state, Path(folder, "model.safetensors"))


def causal(folder, resume, path, trainer_class=tf.Trainer, model_class=tf.LlamaForCausalLM):
    args = tf.TrainingArguments(**arguments(folder, max_steps=2))
    result = finish(trainer_class(model_class.from_pretrained(path), args, train_dataset=tokens(16, 0)), resume)
    files = saved_tensors(folder / "checkpoint-2")
    return result, files["model.safetensors"]


@pytest.mark.parametrize(
    ("stock", "ours", "model_class"),
    [
        (OwnFile, OwnFile, tf.LlamaForCausalLM),
        (OwnFile, OwnFileAndExplicit, tf.LlamaForCausalLM),
        (SavesOnRank0, SavesOnRank0, tf.LlamaForCausalLM),
        (tf.Trainer, zeroshard.hf.Trainer, Renaming),
    ],
)
def test_a_subclass_saves_in_its_own_way(ranks, tmp_path, hub, stock, ours, model_class):
    expected = ranks(2).run(run, None, causal, tmp_path / "ddp", None, hub["llama"], stock, model_class)
    assert_close(ranks(2).run(run, STAGE3, causal, tmp_path / "ours", None, hub["llama"], ours, model_class), expected)


def save_alone(folder, path):
    """A script for GPUs does not say `use_cpu`."""
    args = tf.TrainingArguments(**arguments(folder, use_cpu=False))
    trainer = tf.Trainer(tf.AutoModelForCausalLM.from_pretrained(path), args)
    assert args.world_size == dist.get_world_size()
    trainer.evaluate(tokens(4, 0))
    check_placed(trainer.model)
    if dist.get_rank() == 0:
        trainer.save_model()


def test_a_stock_script_may_save_on_rank_0_alone(ranks, tmp_path, hub):
    ranks(2).run(run, STAGE3, save_alone, tmp_path, hub["llama"])
    assert_close(saved_tensors(tmp_path), saved_tensors(hub["llama"]), tolerance=0)


def sampling_first(folder, resume, path):
    model, args = tf.AutoModelForCausalLM.from_pretrained(path), tf.TrainingArguments(**arguments(folder, max_steps=2))
    trainer = tf.Trainer(model, args, train_dataset=tokens(16, 0))
    sample = model.generate(torch.arange(3, 9, device=model.device)[None], max_new_tokens=2)
    assert sample.device == args.device
    return sample, finish(trainer, resume)


@pytest.mark.full
def test_a_script_may_generate_on_the_device_before_it_trains(ranks, tmp_path, hub):
    check_against_ddp(ranks(2, "emu"), tmp_path, sampling_first, hub["llama"], resumes=False)


def trainer_of(model, folder, trainer_class=tf.Trainer):
    return trainer_class(
        model, tf.TrainingArguments(**arguments(folder, max_steps=2)), None, tokens(16, 0), tokens(4, 1)
    )


def evaluating_a_checkpoint(folder, resume, path):
    trainer_of(tf.AutoModelForCausalLM.from_pretrained(path), folder).train()
    dist.barrier()
    trainer = trainer_of(tf.AutoModelForCausalLM.from_pretrained(path), folder)
    trainer._load_from_checkpoint(str(folder / "checkpoint-2"))
    return trainer.evaluate()["eval_loss"]


class ReturnsNoOptimizer(tf.Trainer):
    def create_optimizer(self):
        super().create_optimizer()


def changed_after_evaluating(folder, resume, path):
    model = tf.AutoModelForCausalLM.from_pretrained(path)
    model.model.requires_grad_(False)
    trainer = trainer_of(model, folder, ReturnsNoOptimizer)
    if isinstance(trainer.accelerator, zeroshard.hf.Accelerator):  # after this the stock Trainer would leave out DDP
        trainer.evaluate()
    model.requires_grad_(True)
    trainer.args.learning_rate = 0.03
    return finish(trainer, resume)


def adapters_on_a_trained_model(folder, resume, path):
    import peft

    trainer_of(model := tf.AutoModelForCausalLM.from_pretrained(path), folder / "first").train()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]))
    trainer = tf.Trainer(model, tf.TrainingArguments(**arguments(folder)), train_dataset=tokens(16, 0))
    trainer.train(resume and str(resume))
    return model.state_dict()


@pytest.mark.full
@pytest.mark.parametrize("script", [evaluating_a_checkpoint, changed_after_evaluating, adapters_on_a_trained_model])
def test_scripts_that_do_more_than_train_equal_ddp(ranks, tmp_path, hub, script):
    check_against_ddp(ranks(2), tmp_path, script, hub["llama"], resumes=script is adapters_on_a_trained_model)


def resume_from_deepspeed(folder):
    model, optimizer = switching.start(1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    trainer = tf.Trainer(model, tf.TrainingArguments(**arguments(folder)), optimizers=(optimizer, schedule))
    if dist.get_rank() == 0:
        torch.save(schedule.state_dict(), folder / "scheduler.pt")
    dist.barrier()
    trainer._load_from_checkpoint(str(folder))
    trainer._load_optimizer_and_scheduler(str(folder))
    return switching.state(*switching.train(model, optimizer, range(3, 6)))


@pytest.mark.full
def test_a_checkpoint_that_holds_deepspeeds_state_resumes_with_it(ranks, tmp_path):
    for result in ranks(2).run(run, STAGE3, resume_from_deepspeed, shutil.copytree(KEPT / "stage-3", tmp_path / "run")):
        switching.assert_close(result, switching.never_switched())


def without_a_hook(folder, path):
    model, args = tf.AutoModelForCausalLM.from_pretrained(path), tf.TrainingArguments(**arguments(folder))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(zeroshard.UnsupportedError) as gone:
        patch.delattr(tf.Trainer, "_save_optimizer_and_scheduler")
        tf.Trainer(model, args)
    assert gone.match(r"transformers \d.*_save_optimizer_and_scheduler is gone.*pip install")
    with (
        mock.patch.object(tf.Trainer, "_save", lambda self, state_dict, output_dir: None),
        pytest.raises(zeroshard.UnsupportedError, match=r"_save no longer takes \(output_dir, state_dict\)"),
    ):
        zeroshard.hf.Trainer(model, args)


def test_a_release_without_a_hook_that_is_overridden_is_refused(ranks, tmp_path, hub):
    ranks(2).run(run, STAGE3, without_a_hook, tmp_path, hub["llama"])

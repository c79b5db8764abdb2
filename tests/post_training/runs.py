"""Running one stock script on pooled ranks: under DDP, or after `zeroshard.hf.enable`."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import zeroshard
import zeroshard.hf
from tests import devices
from zeroshard.hf._request import Request

STAGE3 = {"stage": 3, "transport": "network"}
WORDS = [f"w{number}" for number in range(3, 32)]
_SPECIAL = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, **_SPECIAL}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**_SIZES)),
    "wide": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**_SIZES | {"hidden_size": 64, "intermediate_size": 128})),
    "reward": lambda: tf.LlamaForSequenceClassification(tf.LlamaConfig(num_labels=1, **_SIZES)),
    "bert": lambda: tf.BertModel(tf.BertConfig(max_position_embeddings=32, **_NO_DROPOUT, **_SIZES)),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, decoder_start_token_id=0, **_SPECIAL)
    ),
}

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("emu", marks=pytest.mark.full)])


def store(name, folder, dtype=torch.float32):
    """A tiny random model with a tokenizer, as on the hub."""
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    torch.manual_seed(len(name))
    MODELS[name]().to(dtype).save_pretrained(folder)
    return str(folder)


def sentences(count, length, seed):
    numbers = torch.randint(len(WORDS), (count, length), generator=torch.Generator().manual_seed(seed))
    return [" ".join(WORDS[number] for number in row) + " " for row in numbers]


def run(settings, script, *args, **kwargs):
    """With no `settings`, the script runs as it would without zeroshard."""
    with _as_a_new_process():
        if settings is None:
            os.environ["ACCELERATE_USE_CPU"] = str(devices.current().type == "cpu")
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # models this small need no loader threads
        else:
            zeroshard.hf.enable(**settings)
        result = script(*args, **kwargs)
        dist.barrier()
        return result


@contextmanager
def _as_a_new_process():
    """With the variables that torchrun would set, and offline: TRL would report each trainer to the hub."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    variables["USE_HUB_KERNELS"] = "NO"  # they come from the hub, which has none for the emulated device
    offline = {"HF_HUB_OFFLINE": True, "HF_HUB_DISABLE_TELEMETRY": True}
    with (
        mock.patch.dict(os.environ, variables | dict.fromkeys(offline, "1")),
        mock.patch.multiple(huggingface_hub.constants, **offline),
        mock.patch.object(Request, "enabled", None),
        torch.compiler.set_stance("force_eager"),  # bitsandbytes would compile its kernels
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def check_placed(*modules):
    """Each is on this rank's device, and sharded as `enable` was told."""
    for module in modules:
        assert {parameter.device for parameter in module.parameters()} == {devices.current()}
        if Request.enabled is not None:
            stats = zeroshard.stats(module)
            assert (stats.stage, stats.world_size) == (Request.enabled.config.stage, dist.get_world_size())
            assert stats.stage < 3 or stats.memory_savings > 0.3


def arguments(folder, **more):
    return {
        "output_dir": str(folder),
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "max_grad_norm": 0.5,
        "bf16": False,
        "use_cpu": devices.current().type == "cpu",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "report_to": "none",
        **more,
    }


def finish(trainer, resume, *frozen):
    """Train and save. Returns what was logged, and the tensors in the saved folder."""
    trainer.train(resume_from_checkpoint=resume and str(resume))
    check_placed(trainer.model, *frozen)
    folder = Path(trainer.args.output_dir, "final")
    trainer.save_model(str(folder))
    dist.barrier()
    kept = ("loss", "grad_norm", "eval_loss", "reward", "kl", "rewards/margins")
    history = [{key: float(entry[key]) for key in kept if key in entry} for entry in trainer.state.log_history]
    assert sum("grad_norm" in entry for entry in history) == trainer.args.max_steps
    return history, saved_tensors(folder)


def saved_tensors(folder):
    files = {str(path.relative_to(folder)): load_file(path) for path in sorted(Path(folder).rglob("*.safetensors"))}
    assert files
    return {path: {name: value.clone() for name, value in file.items()} for path, file in files.items()}


def assert_close(actual, expected, tolerance=3e-5):
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)


def check_against_ddp(pool, folder, script, *args, settings=STAGE3, resumes=True, **kwargs):
    """The script takes its output folder and a checkpoint to resume from first."""
    expected = pool.run(run, None, script, folder / "ddp", None, *args, timeout=280, **kwargs)
    actual = pool.run(run, settings, script, folder / "ours", None, *args, **kwargs)
    assert_close(actual, expected)
    if resumes:
        resumed = pool.run(run, settings, script, folder / "resumed", folder / "ours/checkpoint-2", *args, **kwargs)
        assert_close(resumed, actual, tolerance=0)
    return actual

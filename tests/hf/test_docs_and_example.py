"""The code on the docs page and `examples/finetune.py`, on a tiny model with a tokenizer of its own."""

import contextlib
import io
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from accelerate import Accelerator
from tokenizers import Tokenizer, models, pre_tokenizers

import zeroshard
from tests.hf.test_pretrained import stored
from tests.hf.test_trainer import forget_accelerate, launched
from tests.hf.tiny import VOCABULARY, batch, build
from tests.reference import compare, full

ROOT = Path(__file__).parents[2]
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog"]


@pytest.fixture
def pretrained(tmp_path):
    words = ["<pad>", "<s>", "</s>", *WORDS]
    words += [f"word{number}" for number in range(len(words), VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "pretrained")
    return stored("gpt2", tmp_path / "pretrained")


def loss_of(folder, text):
    tokens = tf.AutoTokenizer.from_pretrained(folder.parent / "pretrained")(text, return_tensors="pt").input_ids
    return tf.AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.item()


def run_page(pretrained):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/huggingface.md").read_text(), re.DOTALL)
    names = {}
    with contextlib.chdir(pretrained.parent):
        for block in blocks:
            forget_accelerate()
            exec(block.replace("distilbert/distilgpt2", str(pretrained)), names)
            assert zeroshard.stats(names["trainer"].model if "Trainer" in block else names["model"]).stage == 3
    dist.barrier()


def test_each_example_of_the_page_trains_and_saves(ranks, pretrained, tmp_path):
    ranks(2).run(launched, run_page, pretrained)
    (tmp_path / "run/final").rename(tmp_path / "final")
    zeroshard.export(tmp_path / "accelerated", tmp_path / "exported")
    shutil.copy(pretrained / "config.json", tmp_path / "exported")
    text = "the quick brown fox jumps over the lazy dog"
    for folder in ("tuned", "merged", "final", "exported"):
        assert loss_of(tmp_path / folder, text) < loss_of(pretrained, text), folder


def accelerated(job):
    """The reference makes no use of Accelerate."""
    model, optimizer = job.prepare(build("llama"))
    norms = []
    if job.sharded:
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        optimizer = accelerator.prepare(optimizer)
        for _ in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch()).loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
        return model, norms
    for _ in range(2):
        job.backward((model(**batch()).loss + model(**batch()).loss) / 2)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
    return model, norms


def launched_accelerated(job):
    return launched(accelerated, job)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.full), 3])
def test_accelerates_loop_matches_the_unsharded_one(ranks, stage):
    compare(ranks, launched_accelerated, {"ranks": 2, "stage": stage})


def finetune(*arguments):
    """What the example prints."""
    script = str(ROOT / "examples/finetune.py")
    with (
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as refusal:
            print(refusal)
    return out.getvalue()


def losses(output):
    return [float(number) for number in re.findall(r"Held-out loss \w+: (\S+)", output)]


@pytest.mark.parametrize("mode", [pytest.param((), marks=pytest.mark.full), ("--lora",)], ids=["whole", "lora"])
def test_the_example_matches_its_unsharded_run_and_resumes(ranks, pretrained, tmp_path, mode):
    (tmp_path / "text.txt").write_text("\r\n".join([" ".join(WORDS)] * 40), encoding="utf-8-sig")
    arguments = ["--model", pretrained, "--text", tmp_path / "text.txt", "--output", tmp_path, *mode]
    arguments += ["--steps=4", "--save-every=2", "--context=8", "--held-out=3", "--batch-size=6"]
    arguments += ["--learning-rate=0.01", "--device=cpu"]
    before, after = expected = losses(finetune(*arguments, "--unsharded"))
    assert after < before - 0.02
    assert losses(ranks(2).run(finetune, *arguments)[0]) == pytest.approx(expected, abs=2e-4)

    shutil.rmtree(tmp_path / "checkpoints/step-000004")  # as if it had been stopped in step 3
    shutil.rmtree(tmp_path / "model")
    assert "Repeat those" in ranks(2).run(finetune, *arguments, "--steps=9")[0]
    resumed = ranks(2).run(finetune, *arguments)[0]
    assert "Resuming after step 2" in resumed
    assert losses(resumed) == pytest.approx(expected, abs=2e-4)
    assert loss_of(tmp_path / "model", " ".join(WORDS)) == pytest.approx(after, abs=2e-4)


def tiny(folder):
    (folder / "text.txt").write_text(" ".join(WORDS * 10))
    return ["--tiny", "--text", folder / "text.txt", "--output", folder, "--steps=2", "--context=8", "--held-out=2"]


@pytest.mark.parametrize(("size", "options"), [full(2, []), full(2, ["--offload"]), full(1, [])], ids=str)
def test_the_example_takes_the_emulated_accelerator_and_reaches_the_unsharded_loss(ranks, tmp_path, size, options):
    before, after = expected = losses(finetune(*tiny(tmp_path), "--unsharded", "--device=cpu"))
    output = ranks(size, device="emu").run(finetune, *tiny(tmp_path), *options)[0]
    assert f"Training on emu. Ranks: {size}." in output
    assert after < before - 0.1 and losses(output) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("example", ["finetune.py", "train_gpt.py"])
def test_an_example_says_why_it_takes_the_cpu(example, monkeypatch):
    choose_device = runpy.run_path(str(ROOT / "examples" / example))["choose_device"]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert "no accelerator" in choose_device(None)[1]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert choose_device(None) == ("cuda", "")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert choose_device(None) == ("cpu", ", NOT on cuda: this host has 2 ranks and 1 such devices")

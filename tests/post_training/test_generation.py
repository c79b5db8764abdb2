"""transformers' `generate`, through the wrappers of PEFT and TRL."""

import pytest
import torch
import torch.distributed as dist
import transformers as tf

import zeroshard
from tests import emulator
from tests.handoff.test_generation import CPU, EMU, in_use, peak_of, traffic
from tests.hf.tiny import VOCABULARY, build, with_lora
from tests.post_training.runs import STAGE3, arguments, assert_close, on_each_device, run, sentences
from tests.post_training.test_qlora import load
from tests.post_training.test_trl import dataset, lora
from tests.reference import compare, full
from tests.reference import run as run_job


def generating(job, family, options):
    model = with_lora(build("llama"), init_lora_weights=False) if family == "lora" else build(family)
    model, _ = job.shard(model.eval())
    prompts, outputs = torch.randint(3, VOCABULARY, (2, 3)).to(job.device), []

    def generate(count):
        outputs.append(model.generate(input_ids=prompts, min_new_tokens=count, max_new_tokens=count, **options))

    for count in (2, 7):
        if job.sharded:
            assert traffic(model, lambda count=count: generate(count)) < 1.05
        else:
            generate(count)
    return outputs


@pytest.mark.parametrize("setup", [CPU, full(EMU)], ids=["cpu", "emu"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("lora", {"do_sample": True}),
        full("t5", {"num_beams": 2}),
        full("gpt2", {"cache_implementation": "static"}),
        full("mixtral", {}),
    ],
    ids=str,
)
def test_each_unit_is_gathered_once_and_the_tokens_are_the_references(ranks, setup, family, options):
    compare(ranks, generating, setup, family, options)


def with_a_growing_cache(job):
    """The keys and values outgrow the model."""
    config = tf.LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=4, eos_token_id=None)
    config.num_attention_heads = config.num_key_value_heads = 2
    config.head_dim = 16
    models = []
    for keeps in (False, True):
        torch.manual_seed(0)
        models += job.shard(tf.LlamaForCausalLM(config).eval(), gather_for_generation=keeps)[:1]
    prompts, outputs = torch.randint(32, (16, 2)).to(job.device), []

    def generate(model):
        torch.manual_seed(job.rank)
        outputs.append(model.generate(prompts, max_new_tokens=20, do_sample=True).cpu())

    need, always = peak_of(lambda: traffic(models[0], lambda: generate(models[0])))
    with emulator.memory_limit(in_use() + need):
        sometimes = traffic(models[1], lambda: generate(models[1]))
    assert torch.equal(*outputs) and 1.5 < sometimes < 0.6 * always, (sometimes, always)


def test_units_make_way_for_the_cache_in_the_least_memory_that_fits_without_keeping(ranks):
    run_job(ranks, with_a_growing_cache, EMU)


def sent_by_grpo(folder, model, tokens, adapter):
    from trl import GRPOConfig, GRPOTrainer

    lengths = {"max_completion_length": tokens, "generation_kwargs": {"min_new_tokens": tokens}}
    args = GRPOConfig(**arguments(folder, num_generations=2, max_steps=3, save_strategy="no", **lengths))
    data = {"train_dataset": dataset(prompt=sentences(16, 3, 0)), "peft_config": lora() if adapter else None}
    trainer = GRPOTrainer(model, lambda completions, **_: [float(len(text)) for text in completions], args, **data)
    trainer.train()
    dist.barrier()
    return zeroshard.stats(trainer.model).bytes_sent


@on_each_device
@pytest.mark.parametrize("adapter", [False, full(True)], ids=["whole", "lora"])
def test_grpo_sends_no_more_for_longer_completions(ranks, tmp_path, hub, device, adapter):
    few, many = (ranks(2, device).run(run, STAGE3, sent_by_grpo, tmp_path, hub["llama"], n, adapter) for n in (6, 24))
    assert few == many


def handed_to_vllm(folder, path, kind):
    """What TRL would send, read as vLLM's own code does. vLLM itself needs a GPU."""
    from trl import SFTConfig, SFTTrainer
    from trl.distributed import DistributedBackend
    from trl.generation.vllm_generation import VLLMGeneration

    model = load(path, "nf4") if kind == "qlora" else tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    options = {"train_dataset": dataset(text=sentences(8, 6, 0)), "peft_config": None if kind == "whole" else lora()}
    (trainer := SFTTrainer(model, SFTConfig(**arguments(folder, max_steps=1, save_strategy="no")), **options)).train()
    sender = object.__new__(VLLMGeneration)
    sender.model, sender._dist = trainer.model, DistributedBackend(trainer.accelerator)
    sent = {}
    for name, tensor in sender._iter_named_params():
        if dist.get_rank() == 0:  # as in server mode
            packed = torch.cat([tensor.contiguous().view(torch.uint8).view(-1)])
            sent[name] = packed.view(tensor.dtype).view(tensor.shape)
    return sent


@pytest.mark.full
@pytest.mark.parametrize("kind", ["whole", "lora", "qlora"])
def test_trl_hands_vllm_the_weights_that_it_would_under_ddp(ranks, tmp_path, hub, kind):
    actual, expected = (ranks(2).run(run, each, handed_to_vllm, tmp_path, hub["wide"], kind) for each in (STAGE3, None))
    assert len(expected[0]) == 21
    assert_close(actual, expected)

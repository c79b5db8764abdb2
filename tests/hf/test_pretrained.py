"""`from_pretrained`, against transformers' own."""

import os

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import zeroshard
import zeroshard.hf
from tests.hf.test_own_loop import ON_EACH_DEVICE, STAGE3, train
from tests.hf.tiny import FAMILIES, VOCABULARY, batch, build, with_lora
from tests.memory.measure import mapping_of
from tests.reference import compare, full, sampled


def stored(family, folder, dtype=torch.float32, **options):
    torch.manual_seed(7)
    build(family).to(dtype).save_pretrained(folder, **options)
    return folder


def load(job, auto_class, folder, **kwargs):
    if job.sharded:
        return zeroshard.hf.from_pretrained(auto_class, folder, **kwargs)
    return auto_class.from_pretrained(folder, **kwargs)


def tuning(job, family, folder, lora=None):
    model = load(job, FAMILIES[family][0], folder, dtype=torch.float32)
    torch.manual_seed(job.rank)
    model = model if lora is None else with_lora(model, **lora)
    torch.manual_seed(job.rank)
    model, optimizer = job.prepare(model.train())
    return train(job, model, optimizer), model, list(model.buffers()), len(list(model.parameters()))


@sampled(ON_EACH_DEVICE, count=1, every=3, family=FAMILIES)
@pytest.mark.parametrize("dtype", [full(torch.float32), torch.bfloat16], ids=["as_stored", "converted"])
def test_a_loaded_model_trains_as_the_stock_one(ranks, tmp_path, family, dtype, setup):
    compare(ranks, tuning, setup, family, stored(family, tmp_path, dtype, max_shard_size="8KB"))


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}])
@pytest.mark.parametrize("dtype", [torch.float32, full(torch.bfloat16)], ids=["as_stored", "converted"])
def test_adapters_can_be_added_before_shard(ranks, tmp_path, lora, dtype):
    compare(ranks, tuning, STAGE3, "llama", stored("llama", tmp_path, dtype), lora)


def test_a_head_that_differs_from_its_embedding_stays_untied_on_every_rank(ranks, tmp_path):
    path = stored("gpt2", tmp_path, torch.bfloat16) / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file({**tensors, "lm_head.weight": -tensors["transformer.wte.weight"]}, path, {"format": "pt"})
    for _, weights, _, count in compare(ranks, tuning, STAGE3, "gpt2", tmp_path):
        assert count == len(weights)


def with_new_head(job, folder):
    model = load(job, tf.AutoModelForSequenceClassification, folder, num_labels=3, dtype=torch.float32)
    model, _ = job.prepare(model)
    return model, model(batch()["input_ids"]).logits


def test_a_new_head_gets_rank_0s_initialisation(ranks, tmp_path):
    compare(ranks, with_new_head, STAGE3, stored("bert", tmp_path, torch.bfloat16))


def resized(job, folder):
    model = load(job, tf.AutoModelForCausalLM, folder, dtype=torch.float32)
    model.resize_token_embeddings(VOCABULARY + 4)
    return job.prepare(model)[0]


def test_embeddings_can_be_resized_before_shard(ranks, tmp_path):
    compare(ranks, resized, STAGE3, stored("llama", tmp_path, torch.bfloat16))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_weights_stay_in_files_whether_converted_or_not(tmp_path):
    model = zeroshard.hf.from_pretrained(tf.AutoModelForCausalLM, stored("mixtral", tmp_path))
    for name, parameter in model.named_parameters():
        assert mapping_of(parameter).endswith("(deleted)" if "experts" in name else "model.safetensors"), name
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_another_way_of_placing_weights_is_refused(tmp_path):
    with pytest.raises(zeroshard.ConfigError, match="device_map="):
        zeroshard.hf.from_pretrained(tf.AutoModel, tmp_path, device_map="auto")
    with pytest.raises(zeroshard.ConfigError, match="model class first"):
        zeroshard.hf.from_pretrained("gpt2", tf.AutoModel)

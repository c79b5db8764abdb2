import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import zeroshard
from tests.checkpoint.runs import Run, same, trained_and_saved
from tests.checkpoint.test_atomic import disk_full
from tests.checkpoint.test_damage import flip
from tests.models import Net
from tests.reference import full
from zeroshard import CheckpointError


def read(directory):
    return {name: tensor for path in directory.glob("*.safetensors") for name, tensor in load_file(path).items()}


def exported(path, settings, **options):
    run = Run(**settings).train(2)
    run.save(path / "checkpoint")
    assert all(file.exists() for file in zeroshard.export(run.model, path / "live", **options))
    weights = run.state()[0]
    run.train(1)
    return {name: tensor for name, tensor in weights.items() if name not in ("head.weight", "_extra_state")}


@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 1},
        full({"stage": 2, "precision": "bf16", "transport": "network"}),
        full({"stage": 3}),
        {"stage": 3, "precision": "bf16", "transport": "network"},
        full({"stage": 3, "shard_size": 1}),
        full({"stage": 1, "device": "emu"}),
        full({"stage": 3, "device": "emu"}),
        {"stage": 3, "device": "emu", "precision": "bf16", "memory": {"cpu_offloading": True}},
    ],
    ids=str,
)
def test_a_live_model_and_its_checkpoint_export_the_state_dict(ranks, tmp_path, settings):
    expected = ranks(3, settings.get("device", "cpu")).run(exported, tmp_path, settings)[0]
    assert zeroshard.export(tmp_path / "checkpoint", tmp_path / "later") == [tmp_path / "later" / "model.safetensors"]
    assert same(read(tmp_path / "live"), expected) and same(read(tmp_path / "later"), expected)


def test_a_large_export_is_cast_split_and_indexed(ranks, tmp_path):
    weights = ranks(2).run(exported, tmp_path, {"stage": 3}, dtype="bf16", max_file_size=300)[0]
    expected = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
    assert same(read(tmp_path / "live"), expected)
    index = json.loads((tmp_path / "live" / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    files = {path.name: load_file(path) for path in (tmp_path / "live").glob("model-0*-of-0*.safetensors")}
    assert index["weight_map"] == {name: file for file, tensors in files.items() for name in tensors}
    assert all(len(own) == 1 or sum(tensor.nbytes for tensor in own.values()) <= 300 for own in files.values())


def exported_under_the_promise(path, transport):
    model = Net()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    zeroshard.shard(model, stage=3, transport=transport, overlap={"detect_unused_parameters": False})
    zeroshard.export(model, path, max_file_size=1000)
    return weights


@pytest.mark.parametrize("transport", ["shared_memory", "network"])
def test_export_keeps_the_promise_that_no_rank_reads_alone(ranks, tmp_path, transport):
    expected = ranks(2).run(exported_under_the_promise, tmp_path, transport)[0]
    assert same(read(tmp_path), expected)


def adapter(path):
    model = Net(width=64).requires_grad_(False)
    model.head.requires_grad_()
    zeroshard.shard(model, stage=3, transport="network")
    model(torch.ones(1, 64))
    before = zeroshard.stats(model).bytes_sent
    zeroshard.export(model, path / "live", trainable_only=True)
    sent = zeroshard.stats(model).bytes_sent - before
    zeroshard.save(path / "checkpoint", model)
    return sent, dict(model.head.state_dict(prefix="head."))


def test_trainable_weights_are_exported_without_gathering_the_rest(ranks, tmp_path):
    for sent, expected in ranks(2).run(adapter, tmp_path):
        assert sent <= sum(tensor.nbytes for tensor in expected.values())
    zeroshard.export(tmp_path / "checkpoint", tmp_path / "later", trainable_only=True)
    assert same(read(tmp_path / "live"), expected) and same(read(tmp_path / "later"), expected)


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "config.json").touch()
    for size, count in ((10, 4), (40, 3), (10**6, 1), (10, 4)):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        files = zeroshard.export(model, tmp_path, max_file_size=size)
        assert set(tmp_path.iterdir()) == {tmp_path / "config.json", *files} and len(files) in (count, count + 1)
        assert same(read(tmp_path), dict(model.state_dict()))
    with mock.patch("os.fsync", lambda _: disk_full()), pytest.raises(CheckpointError, match="No space"):
        zeroshard.export(nn.Linear(2, 2), tmp_path)
    assert set(tmp_path.iterdir()) == {tmp_path / "config.json", *files}
    save_file({"theirs": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"model.safetensors was not written by export"):
        zeroshard.export(model, tmp_path, max_file_size=10)
    assert "theirs" in read(tmp_path)


def test_a_checkpoint_is_checked_before_it_is_exported(ranks, tmp_path):
    ranks(2).run(trained_and_saved, tmp_path / "checkpoint")
    seen = []
    zeroshard.export(tmp_path / "checkpoint", tmp_path / "good", progress=lambda *counts: seen.append(counts))
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1]
    (file,) = (tmp_path / "checkpoint").glob("*model-00001*")
    flip(file, -1)
    with pytest.raises(CheckpointError, match=file.name):
        zeroshard.export(tmp_path / "checkpoint", tmp_path / "bad")
    assert not os.path.exists(tmp_path / "bad")


@pytest.mark.parametrize("options", [{"dtype": torch.int8}, {"dtype": "half-ish"}, {"max_file_size": "5GB"}], ids=str)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(zeroshard.ConfigError, match=next(iter(options))):
        zeroshard.export(nn.Linear(1, 1), tmp_path, **options)


def test_transformers_loads_a_split_export_of_a_tied_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))
    zeroshard.save(tmp_path / "checkpoint", model)
    zeroshard.export(tmp_path / "checkpoint", tmp_path, max_file_size=600)
    model.config.save_pretrained(tmp_path)
    assert same(transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())

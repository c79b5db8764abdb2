"""Tensor parallelism as pre-training scripts set it up, on a model of transformers'."""

import contextlib
import copy

import pytest
import torch
import transformers as tf
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

import zeroshard
from tests import devices
from tests.meshes.layouts import Pair, adamw, mesh_of, whole
from tests.meshes.test_training import SETUPS, run
from tests.reference import sampled

VOCABULARY = 16


def llama(tied):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = tf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, tie_word_embeddings=tied, **sizes)
    return tf.LlamaForCausalLM(config).to(devices.current())


def split(model, mesh, way):
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    parallel_loss = way == "parallel loss"
    layout = Shard(-1) if parallel_loss else Replicate()
    plan["lm_head"] = ColwiseParallel(output_layouts=layout, use_local_output=not parallel_loss)
    parallelize_module(model, mesh, plan)
    if way == "tied":
        model.lm_head.weight = model.model.embed_tokens.weight


def loss_of(model, step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    tokens = torch.randint(VOCABULARY, (2, 5), generator=generator).to(devices.current())
    return nn.functional.cross_entropy(model(tokens, use_cache=False).logits.flatten(0, 1), tokens.flatten())


def trains(settings, way):
    mesh = mesh_of(dp=2, tp=2)
    torch.manual_seed(0)
    model = llama(way == "tied")
    plain, rank = copy.deepcopy(model), mesh["dp"].get_local_rank()
    split(model, mesh["tp"], way)
    if way == "recomputed":
        model.gradient_checkpointing_enable()
    if way == "partly frozen":
        for each in (model, plain):
            each.model.layers[0].requires_grad_(False)
    if way != "late optimizer":
        optimizer = adamw(model.parameters())
    zeroshard.shard(model, None if way == "late optimizer" else optimizer, mesh=mesh["dp"], **settings)
    if way == "late optimizer":
        optimizer = adamw(model.parameters())
    optimizers = optimizer, adamw(plain.parameters())
    for step in range(0, 4, 2):
        with loss_parallel() if way == "parallel loss" else contextlib.nullcontext():
            with model.no_sync():
                loss_of(model, step, rank).backward()
            loss_of(model, step + 1, rank).backward()
        sum(loss_of(plain, step + half, each) for half in range(2) for each in range(2)).div(2).backward()
        torch.testing.assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in (model, plain)))
        for each in optimizers:
            each.step()
            each.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False, rtol=2e-4, atol=2e-5)


@sampled(SETUPS, count=1, every=3, way=["tied", "recomputed", "partly frozen", "parallel loss", "late optimizer"])
def test_llama_trains_as_one_process(ranks, way, setup):
    run(ranks, setup, trains, way)


def optimizer_named(name):
    if name == "schedule-free":
        from schedulefree import AdamWScheduleFree

        def make(parameters):
            optimizer = AdamWScheduleFree(parameters, lr=0.01, eps=1e-4)
            optimizer.train()
            return optimizer

        return make
    options = {"fused": {"fused": True}, "foreach": {"foreach": True}}[name]
    return lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-4, **options)


def steps_with(settings, name):
    pair = Pair("tensor", settings, optimizer_named(name))
    pair.train()
    pair.check()


@pytest.mark.full
@sampled(SETUPS, count=1, name=["schedule-free", "fused", "foreach"])
def test_other_optimizers_step_plain_tensors_and_dtensors_together(ranks, name, setup):
    run(ranks, setup, steps_with, name)


def compiles_its_blocks(settings, layout):
    torch.compiler.reset()
    pair = Pair(layout, settings, block=lambda block: torch.compile(block, fullgraph=True, backend="aot_eager"))
    pair.train()
    pair.check()
    torch.compiler.reset()


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "setup"),
    [
        ("sequence", {"stage": 3, "device": "cpu"}),
        ("tensor", {"stage": 3, "device": "cpu", "precision": "bf16", "activation_checkpointing": True}),
        ("tensor", {"stage": 1, "device": "cpu"}),
    ],
    ids=str,
)
def test_blocks_with_dtensors_compile_as_whole_graphs(ranks, layout, setup):
    run(ranks, setup, compiles_its_blocks, layout)


def averages(settings):
    pair = Pair("sequence", settings)
    means = [torch.optim.swa_utils.AveragedModel(model) for model in (pair.model, pair.plain)]
    for _ in range(3):
        pair.train(1)
        for mean, model in zip(means, (pair.model, pair.plain), strict=True):
            mean.update_parameters(model)
    pair.same(*([whole(p.detach()) for p in mean.parameters()] for mean in means))


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"stage": 2}, {"stage": 3}, {"stage": 3, "precision": "bf16"}], ids=str)
def test_a_moving_average_follows_the_weights(ranks, settings):
    ranks(4).run(averages, settings)

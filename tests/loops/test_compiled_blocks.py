"""Blocks that are compiled as one graph each, before `shard`, need no `units=`."""

import pytest
import torch
from torch import nn

import zeroshard
from tests.models import WIDTH, Block, Net, train
from tests.reference import compare, full, run
from zeroshard._plan.sites import find_sites

CPU, EMU = {"ranks": 2, "transport": "network"}, {"ranks": 2, "device": "emu"}


def compile_blocks(model, how, backend="aot_eager"):
    for index, block in enumerate(model.blocks):
        if how == "wrapped":
            model.blocks[index] = torch.compile(block, fullgraph=True, backend=backend)
        elif how == "in place":
            block.compile(fullgraph=True, backend=backend)
    return model


def training(job, how, stock=False):
    """Each of the two blocks is nearly half of the model, and would be opened."""
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model = Net(depth=2)
    model.blocks.append(nn.Sequential(nn.Linear(WIDTH, 40), nn.Tanh(), nn.Linear(40, WIDTH))) if stock else None
    model, optimizer = job.prepare(compile_blocks(model, how if job.sharded else None, counting))
    losses = train(job, model, optimizer)
    if job.sharded and how:
        assert len(graphs) == 1 + stock, "the blocks should share one graph, in all steps"
    torch.compiler.reset()
    return losses, list(model.state_dict().values())


@pytest.mark.parametrize(
    ("how", "setup"),
    [
        ("wrapped", {**CPU, "stage": 3}),
        full("wrapped", {**EMU, "stage": 3, "activation_checkpointing": True}),
        full("wrapped", {**CPU, "stage": 1}),
        full("in place", {**EMU, "stage": 3}),
        ("in place", {**CPU, "stage": 3, "activation_checkpointing": True}),
        full("in place", {**CPU, "stage": 2}),
    ],
)
def test_blocks_that_are_one_graph_train_as_they_do_unsharded(ranks, how, setup):
    compare(ranks, training, setup, how)


@pytest.mark.full
def test_a_block_may_be_one_of_pytorchs_containers(ranks):
    compare(ranks, training, {**CPU, "stage": 3}, "wrapped", True)


@pytest.mark.parametrize(
    ("how", "stage", "recomputed"),
    [("wrapped", 3, True), full("wrapped", 2, False), full("in place", 3, True), full("in place", 3, False)],
)
def test_under_precision_compiling_changes_only_the_rounding(ranks, how, stage, recomputed):
    setup = {**CPU, "stage": stage, "precision": "bf16", "activation_checkpointing": recomputed}
    compiled, eager = run(ranks, training, setup, how), run(ranks, training, setup, None)
    torch.testing.assert_close(compiled, eager, rtol=0.02, atol=0.002)


@pytest.mark.parametrize("how", ["wrapped", "in place"])
@pytest.mark.parametrize("units", [None, [Block]])
def test_such_a_block_is_one_site(how, units):
    sites = find_sites(compile_blocks(Net(depth=2), how), units)
    assert [site.path for site in sites if site.block] == ["blocks.0", "blocks.1"]
    assert [site.path for site in sites if not site.block] == ["", "stem", "head"]


def test_units_inside_one_graph_are_refused():
    with pytest.raises(zeroshard.ConfigError, match=r"blocks\.0\.up, but blocks\.0 is compiled with fullgraph"):
        find_sites(compile_blocks(Net(), "wrapped"), [nn.Linear])

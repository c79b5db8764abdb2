"""Every schedule of torch.distributed.pipelining gives the numbers of one unsharded process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import zeroshard
from tests import devices
from tests.pipelines.runs import MICRO_BATCHES, SCHEDULES, Alone, Pipeline, V, batch, grid, whole_model
from tests.reference import full
from zeroshard._engine import sharded_of

NETWORK = {"transport": "network"}
QUICK = {("Interleaved1F1B", 2, "cpu"), ("DualPipeV", 1, "emu")}


def trains_as_one_process(name, holding="each", tolerance=2e-5, scaled=False, **settings):
    scaler = torch.amp.GradScaler(devices.current().type, init_scale=64.0, enabled=scaled)
    pipeline, alone = Pipeline(name, holding, scaler=scaler, **settings), Alone()
    torch.testing.assert_close(pipeline.train(range(3)), alone.train(range(3)), rtol=10 * tolerance, atol=0)
    pipeline.assert_equals(alone.model, tolerance)
    # PyTorch cannot evaluate under a V-shaped schedule.
    if SCHEDULES[name] is not V and (outputs := pipeline.run(9, "eval")) is not None:
        expected = alone.model(batch(9, pipeline.mesh["dp"].get_local_rank())[0])
        torch.testing.assert_close(outputs.float(), expected, rtol=0, atol=30 * tolerance)


@pytest.mark.parametrize(
    ("name", "stage", "device"),
    [
        case if case in QUICK else full(*case)
        for case in ((name, stage, device) for device in ("cpu", "emu") for name in SCHEDULES for stage in (1, 2, 3))
    ],
)
def test_each_schedule_trains_as_one_process(ranks, name, stage, device):
    holding = ("each", "one", "more")[(stage + list(SCHEDULES).index(name)) % 3]
    ranks(4, device).run(trains_as_one_process, name, holding, stage=stage, **NETWORK)


FEATURES = {
    "precision": {"precision": "bf16", "tolerance": 0.02},
    "recomputation": {"activation_checkpointing": True},
    "offload": {"memory": {"cpu_offloading": True}},
    "scaling": {"scaled": True},
    "kept": {"reshard_after_forward": False},
}


@pytest.mark.parametrize(
    ("feature", "name", "stage"),
    [("recomputation", "InterleavedZeroBubble", 3), full("offload", "ZBVZeroBubble", 2)]
    + [full(feature, *case) for feature in FEATURES for case in [("DualPipeV", 3), ("ZBVZeroBubble", 1), ("1F1B", 2)]],
)
def test_the_features_combine_with_pipelines(ranks, feature, name, stage):
    ranks(4, "emu").run(trains_as_one_process, name, "one", stage=stage, **FEATURES[feature])


@pytest.mark.full
def test_a_split_backward_pass_works_in_shared_memory(ranks):
    ranks(4).run(trains_as_one_process, "DualPipeV", stage=3, transport="shared_memory")


def overflows_in_the_first_module(name, holding, **settings):
    scaler = torch.amp.GradScaler(devices.current().type, init_scale=64.0)
    pipeline, alone = Pipeline(name, holding, scaler=scaler, **settings), Alone()
    pipeline.train([0])
    spoil = dist.get_rank() == 1 and pipeline.parts[0].layers["0"].up.bias.register_hook(lambda given: given / 0)
    pipeline.train([1])
    if spoil:
        spoil.remove()
    pipeline.train([2])
    alone.train([0, 2])
    pipeline.assert_equals(alone.model)
    return scaler.get_scale()


@pytest.mark.parametrize(("name", "holding", "stage"), [("LoopedBFS", "each", 2), full("ZBVZeroBubble", "one", 3)])
def test_an_overflow_on_one_rank_makes_the_whole_pipeline_skip_the_step(ranks, name, holding, stage):
    assert ranks(4).run(overflows_in_the_first_module, name, holding, stage=stage) == [32.0] * 4


def bytes_of_a_step(name, holding):
    pipeline = Pipeline(name, holding, stage=1, **NETWORK)
    models = pipeline.parts if holding == "each" else [pipeline.listed]

    def sent_by(action):
        before = sum(zeroshard.stats(model).bytes_sent for model in models)
        action()
        return sum(zeroshard.stats(model).bytes_sent for model in models) - before

    def one_pass():
        sum(part(batch(0, 0)[0]).sum() for part in pipeline.parts).backward()

    return sent_by(lambda: pipeline.run(0)), sent_by(one_pass)


@pytest.mark.parametrize(
    ("name", "holding"), [full("1F1B", "each"), ("ZBVZeroBubble", "one"), full("LoopedBFS", "each")]
)
def test_stage_1_reduces_once_a_step(ranks, name, holding):
    for schedule, one_pass in ranks(4).run(bytes_of_a_step, name, holding):
        assert schedule == one_pass > 0


def rounds_of_a_steady_step(name, stage):
    pipeline = Pipeline(name, "one", depth=16, stage=stage, units=[nn.Linear], **NETWORK)
    line = sharded_of(pipeline.listed).engine.session.line
    pipeline.train(range(3))
    before = line.rounds
    pipeline.train([3])
    return line.rounds - before


@pytest.mark.parametrize(
    ("name", "stage", "passes"),
    [
        ("1F1B", 3, 2),
        full("GPipe", 3, 2),
        full("Interleaved1F1B", 2, 2),
        full("ZBVZeroBubble", 1, 0),
        full("ZBVZeroBubble", 3, 6),
        full("DualPipeV", 3, 6),
    ],
)
def test_a_steady_step_takes_a_round_for_each_pass_that_sends_and_10_more(ranks, name, stage, passes):
    rounds = ranks(4).run(rounds_of_a_steady_step, name, stage)
    assert max(rounds) <= passes * MICRO_BATCHES + 10


def sharded_over_the_pipeline():
    model, _ = zeroshard.shard(whole_model())
    with pytest.raises(zeroshard.ConfigError, match=r"different parts of the pipeline.*mesh\["):
        pipelining.PipelineStage(model, dist.get_rank() // 2, 2, devices.current(), group=grid("pp", "dp").get_group(0))


def test_sharding_over_the_ranks_of_the_pipeline_is_refused(ranks):
    ranks(4).run(sharded_over_the_pipeline)

"""The stages of a pipeline save into one folder, which loads on any other layout."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import zeroshard
from tests.models import Block
from tests.pipelines.runs import Alone, Pipeline, adamw, grid
from tests.reference import full
from zeroshard import CheckpointError
from zeroshard._checkpoint import describe, save_without_base


def after(steps):
    (alone := Alone()).train(range(steps))
    return alone.model


def train_and_save(path, name, holding, blocking=True, **settings):
    (pipeline := Pipeline(name, holding, **settings)).train(range(2))
    future = zeroshard.save(path, pipeline.parts, pipeline.optimizers, dist.get_rank(), blocking)
    assert blocking or future.result() == path
    zeroshard.export(pipeline.parts, path.with_name("live"), max_file_size=2000)


def resume(path, name, holding, **settings):
    pipeline = Pipeline(name, holding, seed=5, **settings)
    extra = zeroshard.load(path, pipeline.parts, pipeline.optimizers)
    pipeline.train([2])
    pipeline.assert_equals(after(3))
    return extra


def resume_alone(path):
    alone = Alone(seed=5)
    zeroshard.load(path, alone.model, alone.optimizer)
    alone.train([2])
    torch.testing.assert_close(alone.model.state_dict(), after(3).state_dict(), rtol=0, atol=2e-5)


def exported(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.mark.parametrize(
    ("device", "saver", "loader"),
    [
        ("cpu", ("ZBVZeroBubble", "each", {"stage": 3, "blocking": False}), ("1F1B", "each", {"stage": 1})),
        full("emu", ("GPipe", "each", {"stage": 2}), ("LoopedBFS", "each", {"memory": {"cpu_offloading": True}})),
        full("cpu", ("LoopedBFS", "more", {"stage": 1}), ("DualPipeV", "one", {"stage": 3, "shard_size": 1})),
    ],
)
def test_a_pipelines_checkpoint_loads_in_another_and_in_one_process(ranks, tmp_path, device, saver, loader):
    ranks(4, device).run(train_and_save, path := tmp_path / "saved", *saver[:2], **saver[2])
    assert ranks(4, device).run(resume, path, *loader[:2], **loader[2]) == [0, 1, 2, 3]
    resume_alone(path)
    assert (found := describe(path)).version == 2 and found.optimizers == ["AdamW"] and found.ranks == 4
    zeroshard.export(path, tmp_path / "from-path")
    for folder in ("live", "from-path"):
        torch.testing.assert_close(exported(tmp_path / folder), dict(after(2).state_dict()), rtol=0, atol=2e-5)


@pytest.mark.full
def test_the_checkpoint_of_one_process_loads_in_a_pipeline(ranks, tmp_path):
    (alone := Alone()).train(range(2))
    zeroshard.save(tmp_path, alone.model, alone.optimizer, "extra")
    assert describe(tmp_path).version == 1
    assert ranks(4).run(resume, tmp_path, "Interleaved1F1B", "more", stage=2) == ["extra"] * 4


def through_dcp(path):
    (pipeline := Pipeline("LoopedBFS", "each", stage=3)).train(range(2))
    dcp.save(zeroshard.sharded_state_dict(pipeline.parts, pipeline.optimizers), checkpoint_id=path)
    pipeline = Pipeline("GPipe", "each", seed=5, stage=2)
    dcp.load(zeroshard.sharded_state_dict(pipeline.parts, pipeline.optimizers), checkpoint_id=path)
    pipeline.train([2])
    pipeline.assert_equals(after(3))


@pytest.mark.full
def test_a_pipeline_saves_and_loads_with_torch_distributed_checkpoint(ranks, tmp_path):
    ranks(4).run(through_dcp, tmp_path)
    ranks(4).run(resume, tmp_path, "ZBVZeroBubble", "one", stage=1)
    resume_alone(tmp_path)


def refusals(folder):
    pipeline, second = Pipeline("GPipe", stage=3), dist.get_rank() >= 2
    (part,), (optimizer,) = pipeline.parts, pipeline.optimizers
    zeroshard.save(folder / "whole", part, optimizer)
    before = part.state_dict()
    pipeline.train([0])
    trained = part.state_dict()
    part.register_buffer("more", torch.zeros(1), persistent=second)
    with pytest.raises(CheckpointError, match="the checkpoint lacks more"):
        zeroshard.load(folder / "whole", part, optimizer)
    del part.more
    with pytest.raises(CheckpointError, match=r"saved with AdamW for layers\.4\..*, not SGD"):
        zeroshard.load(folder / "whole", part, torch.optim.SGD(part.parameters()) if second else optimizer)
    torch.testing.assert_close(part.state_dict(), trained, rtol=0, atol=0)

    part.gain += second
    with pytest.raises(CheckpointError, match="different tensors under the name gain"):
        zeroshard.save(folder / "whole", part, optimizer)
    zeroshard.save(folder / f"stage-{second}", part, optimizer)  # each by itself
    zeroshard.load(folder / "whole", part)
    torch.testing.assert_close(part.state_dict(), before, rtol=0, atol=0)
    zeroshard.load(folder / f"stage-{second}", part, optimizer)
    assert float(part.gain) == pytest.approx(0.9 + second)


def test_what_does_not_fit_one_stage_is_refused_on_all_and_stages_may_save_apart(ranks, tmp_path):
    ranks(4).run(refusals, tmp_path)
    assert describe(tmp_path / "stage-True").version == 1


def fine_tuning(path):
    def start(seed):
        pipeline = Pipeline("GPipe", seed=seed, stage=3)
        for layer in pipeline.parts[0].layers.values():
            layer.up.requires_grad_(False)
        return pipeline.parts[0]

    save_without_base(path, start(0))
    zeroshard.load(path, part := start(0))
    if dist.get_rank() >= 2:
        with torch.no_grad():
            part.layers["6"].up.weight.mul_(2)
    with pytest.raises(CheckpointError, match=r"another base model.*layers\.6\.up\.weight differ"):
        zeroshard.load(path, part)


@pytest.mark.full
def test_each_stage_checks_its_part_of_a_frozen_base(ranks, tmp_path):
    ranks(4).run(fine_tuning, tmp_path)


def through_the_mesh_alone(path):
    mesh = grid("pp", "dp")
    part = Alone(seed=5).model.part(mesh["pp"].get_local_rank(), 2)
    zeroshard.load(path / "whole", *(run := zeroshard.shard(part, adamw(part), mesh=mesh["dp"], stage=3)))
    zeroshard.save(path / "parts", *run)


def test_the_parts_find_each_other_through_their_mesh_before_there_is_a_pipeline(ranks, tmp_path):
    (alone := Alone()).train(range(2))
    zeroshard.save(tmp_path / "whole", alone.model, alone.optimizer)
    ranks(4).run(through_the_mesh_alone, tmp_path)
    resume_alone(tmp_path / "parts")


def loads_without_knowing_the_pipeline(path):
    part = nn.ModuleDict({"layers": nn.ModuleDict({"0": Block()})})
    zeroshard.shard(part, adamw(part), process_group=grid("pp", "dp").get_group("dp"))
    with pytest.raises(CheckpointError, match=r"the model lacks gain.*make the PipelineStage before load"):
        zeroshard.load(path, part)


def test_a_part_of_a_model_that_is_in_no_pipeline_is_told_how_to_load(ranks, tmp_path):
    zeroshard.save(tmp_path, Alone().model)
    ranks(4).run(loads_without_knowing_the_pipeline, tmp_path)

"""Checkpoints that were saved with tensor or expert parallelism, and are loaded with another or with none.

The folder `version-2` was written by `python -m tests.checkpoint.test_layouts`.
"""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import PrepareModuleInputOutput, parallelize_module

import zeroshard
from tests import devices
from tests.meshes import layouts
from tests.meshes.layouts import mesh_of, whole
from tests.ranks import RankPool
from tests.reference import full
from zeroshard import CheckpointError
from zeroshard._checkpoint import describe, save_without_base

KEPT = Path(__file__).with_name("version-2")
OFFLOAD = {"memory": {"cpu_offloading": True}}


def build(seed, depth=2):
    """Three experts, so that some ranks have fewer or none. The weights do not depend on PyTorch's generator."""
    model = layouts.Model(3, depth)
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.view(-1).copy_(torch.arange(parameter.numel()).add(number + 50 * seed).square().sin() / 3)
    return model.to(devices.current())


def split_sequence(model, mesh):
    layouts.split_tensors(model, mesh, sequence=True)
    whole_sequence = PrepareModuleInputOutput(
        input_layouts=(Shard(1), None),
        desired_input_layouts=(Replicate(), None),
        use_local_input=True,
        output_layouts=Replicate(),
        desired_output_layouts=Shard(1),
    )
    parallelize_module(model, mesh, {"blocks.*.experts": whole_sequence})


def lay_out(model, layout):
    """Returns the mesh of the data-parallel ranks."""
    ranks = dist.get_world_size()
    if layout == "data":
        return mesh_of(all=ranks)
    if layout == "wide-tensor":
        split_sequence(model, (mesh := mesh_of(dp=ranks // 4, tp=4))["tp"])
        return mesh["dp"]
    if layout == "experts+tensor":
        layouts.split_tensors(model, (mesh := mesh_of(replicate=2, shard=ranks // 4, tp=2))["tp"])
        layouts.split_experts(model, mesh["shard"])
        return mesh["replicate", "shard"]._flatten()
    mesh = mesh_of(dp=ranks // 2, tp=2)
    if layout in ("tensor", "sequence"):
        (split_sequence if layout == "sequence" else layouts.split_tensors)(model, mesh["tp"])
        return mesh["dp"]
    layouts.split_experts(model, {"wide-experts": mesh_of(all=ranks), "experts-2d": mesh}.get(layout, mesh["tp"]))
    return mesh if layout == "experts+replicas" else mesh_of(all=ranks)


def start(layout=None, seed=0, depth=2, **settings):
    model = build(seed, depth)
    mesh = layout and lay_out(model, layout)
    run = model, layouts.adamw(model.parameters())
    return zeroshard.shard(*run, mesh=mesh, **settings) if layout else run


def train(model, optimizer, steps):
    """All ranks get the same batch, so their number does not matter."""
    for step in steps:
        model(((torch.arange(8) * (step + 2) + step) % 11).view(2, 4).to(devices.current())).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def state(model, optimizer):
    moments = {key: {name: whole(v) for name, v in own.items()} for key, own in optimizer.state_dict()["state"].items()}
    return {name: whole(value) for name, value in model.state_dict().items()}, moments


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance, check_device=False)


def never_switched(steps=6, depth=2):
    return state(*train(*start(depth=depth), range(steps)))


def saves(path, layout, blocking=True, **settings):
    run = train(*start(layout, **settings), range(3))
    future = zeroshard.save(path, *run, dist.get_rank(), blocking)
    assert blocking or future.result() == path
    zeroshard.export(run[0], path.with_name("live"))
    return state(*run)


def resumes(path, layout=None, **settings):
    zeroshard.load(path, *(run := start(layout, 1, **settings)))
    return state(*run), state(*train(*run, range(3, 6)))


@pytest.mark.parametrize(
    ("size", "device", "saver", "loader"),
    [
        (4, "cpu", ("sequence", {"stage": 3, "blocking": False}), ("experts", {"stage": 1})),
        full(4, "cpu", ("wide-experts", {"stage": 2}), ("wide-tensor", {"stage": 3})),
        full(4, "cpu", ("experts-2d", {"stage": 3}), ("data", {"stage": 3, "transport": "network"})),
        full(4, "cpu", ("experts+replicas", {"stage": 1}), ("wide-experts", {"stage": 3})),
        full(4, "cpu", ("data", {"stage": 3}), ("sequence", {"stage": 2})),
        full(4, "emu", ("tensor", {"stage": 3, **OFFLOAD}), ("experts+replicas", {"stage": 2, **OFFLOAD})),
        full(4, "emu", ("experts", {"stage": 3, "blocking": False}), ("tensor", {"stage": 1})),
        full(8, "cpu", ("experts+tensor", {"stage": 3}), ("wide-tensor", {"stage": 2})),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else None,
)
def test_three_more_steps_on_another_layout_equal_a_run_that_never_switched(
    ranks, tmp_path, size, device, saver, loader
):
    saved = ranks(size, device).run(saves, path := tmp_path / "saved", saver[0], **saver[1])[0]
    for loaded, trained in [*ranks(size, device).run(resumes, path, loader[0], **loader[1]), resumes(path)]:
        assert_close(loaded, saved, 0)
        assert_close(trained, never_switched())
    found = describe(path)
    assert (found.version, found.ranks, found.steps) == (1 if saver[0] == "data" else 2, size, 3)
    assert {entry.name: entry.shape for entry in found.weights} == {n: [*t.shape] for n, t in saved[0].items()}
    for files in (zeroshard.export(path, tmp_path / "from-path"), (tmp_path / "live").iterdir()):
        assert_close(load_file(*files), saved[0], 0)


def resumes_exactly(path, layout, **settings):
    zeroshard.save(path, *train(*(run := start(layout, **settings)), range(2)), dist.get_rank())
    other = start(layout, 1, **settings)
    assert zeroshard.load(path, *other) == dist.get_rank()
    assert_close(state(*train(*other, range(2, 4))), state(*train(*run, range(2, 4))), 0)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["tensor", "experts"])
def test_on_the_same_layout_the_run_goes_on_bit_for_bit(ranks, tmp_path, layout):
    ranks(4).run(resumes_exactly, tmp_path, layout, stage=3, precision="bf16")


def test_a_plain_model_writes_version_1_and_that_loads_on_a_mesh(ranks, tmp_path):
    zeroshard.save(tmp_path, *train(*start(), range(3)))
    manifest = json.loads((tmp_path / "zeroshard-manifest.json").read_text())
    assert manifest["version"] == 1 and "stages" not in manifest
    assert {*manifest["weights"][0]} == {"names", "shape", "dtype", "stored_as", "kind", "pieces"}
    assert_close(ranks(4).run(resumes, tmp_path, "sequence", stage=3)[3][1], never_switched())


def test_the_kept_checkpoint_of_version_2_still_loads():
    assert describe(KEPT).version == 2
    assert_close(resumes(KEPT, depth=1)[1], never_switched(depth=1))


def random_placements(path, seed):
    def model_of(generator, mesh, offset):
        model, shapes = nn.ParameterList(), random.Random(seed)
        for _ in range(12):
            shape = [shapes.randint(1, 5) for _ in range(shapes.randint(1, 3))]
            values = torch.arange(torch.Size(shape).numel()).view(shape) + offset
            placement = generator.choice([None, Replicate(), *map(Shard, range(len(shape)))])
            model.append(values if placement is None else distribute_tensor(values, mesh["tp"], [placement]))
        return zeroshard.shard(model, mesh=mesh["dp"], stage=generator.randint(1, 3))[0]

    generator = random.Random(seed + 1)
    meshes = generator.sample([mesh_of(dp=2, tp=2), mesh_of(dp=1, tp=4), mesh_of(dp=2, tp=2)], 2)
    zeroshard.save(path, saved := model_of(generator, meshes[0], 0.5))
    zeroshard.load(path, loaded := model_of(generator, meshes[1], 100.0))
    assert_close(loaded.state_dict(), saved.state_dict(), 0)


@pytest.mark.parametrize("seed", [0, *map(full, range(1, 12))])
def test_any_placements_load_from_any_others(ranks, tmp_path, seed):
    ranks(4).run(random_placements, tmp_path, seed)


def under_fsdp2(seed):
    mesh = lay_out(model := build(seed), "sequence")
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model, layouts.adamw(model.parameters())


def fsdp2_saves(path):
    weights, moments = get_state_dict(*train(*under_fsdp2(0), range(3)))
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=path)


def fsdp2_resumes(path):
    weights, moments = get_state_dict(*(run := under_fsdp2(1)))
    dcp.load(both := {"model": weights, "optimizer": moments}, checkpoint_id=path)
    set_state_dict(*run, model_state_dict=both["model"], optim_state_dict=both["optimizer"])
    return state(*train(*run, range(3, 6)))


def dcp_saves(path, layout, **settings):
    dcp.save(zeroshard.sharded_state_dict(*train(*start(layout, **settings), range(3))), checkpoint_id=path)


def dcp_loads(path, layout, **settings):
    dcp.load(zeroshard.sharded_state_dict(*(run := start(layout, 1, **settings))), checkpoint_id=path)
    return state(*train(*run, range(3, 6)))


@pytest.mark.full
def test_a_run_of_fsdp2_with_tensor_parallelism_is_taken_over(ranks, tmp_path):
    ranks(4).run(fsdp2_saves, tmp_path)
    assert_close(resumes(tmp_path)[1], never_switched())
    assert_close(ranks(4).run(resumes, tmp_path, "wide-tensor", stage=3)[3][1], never_switched())
    assert_close(ranks(4).run(dcp_loads, tmp_path, "experts", stage=2)[3], never_switched())
    assert_close(load_file(*zeroshard.export(tmp_path, tmp_path / "out")), never_switched(3)[0])


@pytest.mark.parametrize(
    ("device", "saver", "loader"), [("cpu", "tensor", "wide-experts"), full("emu", "wide-experts", "sequence")]
)
def test_the_sharded_state_dict_of_dtensors_goes_to_another_layout(ranks, tmp_path, device, saver, loader):
    ranks(4, device).run(dcp_saves, tmp_path, saver, stage=3)
    assert_close(ranks(4, device).run(dcp_loads, tmp_path, loader, stage=1)[3], never_switched())
    assert_close(resumes(tmp_path)[1], never_switched())


@pytest.mark.full
def test_fsdp2_with_tensor_parallelism_resumes_from_the_sharded_state_dict(ranks, tmp_path):
    ranks(4).run(dcp_saves, tmp_path, "experts", stage=2)
    assert_close(ranks(4).run(fsdp2_resumes, tmp_path)[3], never_switched())


def frozen(layout, seed=0):
    model = build(seed).requires_grad_(False)
    mesh = lay_out(model, layout)
    model.requires_grad_(False).head.requires_grad_()
    return zeroshard.shard(model, mesh=mesh, stage=3)[0]


def checks_its_base(path):
    save_without_base(path, frozen("sequence"))
    for layout in ("data", "wide-experts"):
        zeroshard.load(path, frozen(layout))
    with pytest.raises(CheckpointError, match="another base model"):
        zeroshard.load(path, frozen("tensor", 1))


@pytest.mark.full
def test_the_checksums_of_a_frozen_base_do_not_depend_on_the_layout(ranks, tmp_path):
    ranks(4).run(checks_its_base, tmp_path)


def refusals(path):
    zeroshard.save(path / "good", *(run := train(*start("tensor", stage=3), [0])))
    before = state(*train(*run, [1]))
    if dist.get_rank() == 0:
        file = next((path / "good").glob("*optimizer-00001*"))
        file.write_bytes(file.read_bytes()[:-9] + b"x" * 9)
    with pytest.raises(CheckpointError, match=r"optimizer-00001.*checksum"):
        zeroshard.load(path / "good", *run)
    assert_close(state(*run), before, 0)
    with pytest.raises(CheckpointError, match="same folder"):
        zeroshard.save(path / str(dist.get_rank() % 2), *run)

    model, _ = zeroshard.shard(build(dist.get_rank() % 2), process_group=mesh_of(dp=2, tp=2).get_group("dp"))
    if dist.get_rank() % 2 == 0:
        zeroshard.save(path / "shared", model)
    dist.barrier()
    if dist.get_rank() % 2:
        with pytest.raises(CheckpointError, match="Ranks 1 and 0 save different models"):
            zeroshard.save(path / "shared", model)
    zeroshard.load(path / "shared", model)
    assert_close(model.state_dict(), build(0).state_dict(), 0)


def test_damage_and_folders_that_do_not_fit_the_ranks_are_refused_on_all(ranks, tmp_path):
    ranks(4).run(refusals, tmp_path)


def ignoring(seed, layout="data", **settings):
    model = build(seed)
    mesh = lay_out(model, layout)
    ignore = [block.experts for block in model.blocks] if layout == "wide-experts" else model.head
    return zeroshard.shard(model, layouts.adamw(model.parameters()), mesh=mesh, ignore=ignore, **settings)


def saves_what_is_ignored(path, layout, differs):
    run = ignoring(0, layout, stage=3)
    if differs:
        run[0].head.bias.data += dist.get_rank()
    zeroshard.save(path, *train(*run, range(2)))
    zeroshard.export(run[0], path / "live")
    saved = state(*run)
    zeroshard.load(path, *(other := ignoring(1, layout, stage=2)))
    assert_close(state(*train(*other, [2, 3])), state(*train(*run, [2, 3])))
    return saved


@pytest.mark.parametrize(("layout", "differs"), [("data", True), full("data", False), full("wide-experts", False)])
def test_what_is_ignored_is_saved_with_its_optimizers_state(ranks, tmp_path, layout, differs):
    saved = ranks(4).run(saves_what_is_ignored, tmp_path, layout, differs)[0]
    for files in (zeroshard.export(tmp_path, tmp_path / "from-path"), (tmp_path / "live").iterdir()):
        assert_close(load_file(*files), saved[0], 0)
    if differs:
        with pytest.raises(CheckpointError, match=r"head\.\w+ was not sharded, and differed among the 4 ranks"):
            resumes(tmp_path)
    else:
        assert_close(resumes(tmp_path)[0], saved, 0)


def saves_the_kept_one():
    zeroshard.save(KEPT, *train(*start("sequence", depth=1, stage=3), range(3)))


if __name__ == "__main__":
    (pool := RankPool(4)).run(saves_the_kept_one)
    pool.close()

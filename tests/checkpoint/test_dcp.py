"""Folders of torch.distributed.checkpoint's, which FSDP2 writes during the test, and the way back."""

import argparse
import pickle
import random
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import zeroshard
from tests.checkpoint.runs import Run, same
from tests.checkpoint.switching import (
    MakesAFolder,
    assert_close,
    damaged_at_random,
    make_model,
    make_optimizer,
    never_switched,
    refusal,
    start,
    state,
    takes_over,
    train,
)
from tests.checkpoint.test_resume import on_disk
from tests.optimizers.handwritten import Lookahead
from tests.reference import full
from zeroshard import CheckpointError
from zeroshard._checkpoint import describe
from zeroshard._checkpoint.boxes import boxes_of, cover_once

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

EXTRA = {"step": 3, "loader": {"seen": torch.arange(3)}, "scheduler": {"milestones": {30: 1, 80: 1}}}


def under_fsdp2(seed=0, kind="adamw"):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard((model := make_model(seed)).convolution, mesh=mesh)
    return fully_shard(model, mesh=mesh), make_optimizer(model, kind)


def fsdp2_saves(path, form="usual", kind="adamw"):
    model, optimizer = train(*under_fsdp2(kind=kind), range(3))
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flat")
    weights, moments = get_state_dict(model, optimizer, options=options)
    forms = {
        "usual": {"model": weights, "optimizer": moments, **EXTRA},
        "nested": {"app": {"model": weights, "optim": moments}, **EXTRA},
        "flat": {**weights, "optimizer": moments, **EXTRA},  # as torchtitan has it
        "numbered": {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **EXTRA},
    }
    dcp.save(forms[form], checkpoint_id=path)


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    ranks(2).run(fsdp2_saves, path := tmp_path_factory.mktemp("fsdp2"))
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("size", "device", "options"),
    [
        (3, "cpu", {"stage": 3}),
        (2, "emu", {"stage": 2, "memory": {"cpu_offloading": True}}),
        full(2, "cpu", {"stage": 1}),
        full(3, "emu", {"stage": 3}),
    ],
)
def test_three_more_steps_equal_those_of_a_run_that_never_switched(ranks, original, size, device, options):
    for result, extra in ranks(size, device).run(takes_over, original, **options):
        assert_close(result, never_switched())
        assert same(extra, EXTRA)


@pytest.mark.parametrize(("form", "kind"), [("nested", "sgd"), ("flat", "adam"), ("numbered", "nadam")])
def test_each_usual_form_of_the_state_dict_is_understood(ranks, tmp_path, form, kind):
    ranks(3).run(fsdp2_saves, tmp_path, form, kind)
    result, extra = takes_over(tmp_path, kind)
    assert_close(result, never_switched(kind=kind))
    assert same(extra, EXTRA)


def accelerate_saves(path):
    from accelerate.utils import FullyShardedDataParallelPlugin, save_fsdp_model, save_fsdp_optimizer

    model, optimizer = train(*under_fsdp2(), range(3))
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = argparse.Namespace(num_processes=2, process_index=dist.get_rank(), is_fsdp2=True)
    with pytest.MonkeyPatch.context() as patch:  # an Accelerator refuses FSDP on CPUs, and its logger wants one
        patch.setattr("accelerate.utils.fsdp_utils.logger.info", lambda *_: None)
        save_fsdp_model(plugin, accelerator, model, path)
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, path)


def test_a_folder_of_accelerates_is_taken_over(ranks, tmp_path):
    ranks(2).run(accelerate_saves, tmp_path)
    assert_close(takes_over(tmp_path)[0], never_switched())


def saves_columns(path):
    from torch.distributed.tensor import distribute_tensor

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weights = {name: distribute_tensor(t, mesh, [Shard(t.dim() - 1)]) for name, t in make_model().state_dict().items()}
    dcp.save(weights, checkpoint_id=path)


def loads_weights(path, **options):
    zeroshard.load(path, model := start(1, **options)[0])
    return dict(model.state_dict())


def test_tensors_that_were_cut_along_another_dimension_load(ranks, tmp_path):
    ranks(2).run(saves_columns, tmp_path)
    assert same(ranks(3).run(loads_weights, tmp_path, stage=3)[0], dict(make_model().state_dict()))
    assert "holds no optimizer" in refusal(tmp_path)


def test_it_is_described_and_exported(original, tmp_path):
    found = describe(original)
    assert (found.format, found.ranks, found.steps) == ("torch.distributed.checkpoint", 2, 3)
    assert found.optimizers == ["AdamW"]
    assert_close(load_file(*zeroshard.export(original, tmp_path)), never_switched(3)[0])


def test_a_partial_folder_is_refused_on_all_ranks(ranks, path):
    (path / "__1_0.distcp").unlink()
    (error,) = set(ranks(2).run(refusal, path, stage=3))
    assert "__1_0.distcp" in error


@pytest.mark.parametrize("trials", [25, full(1500)])
def test_random_damage_is_refused_or_harmless(path, trials):
    assert damaged_at_random(path, random.Random(0), trials) > trials / 3


def test_another_model_or_optimizer_is_refused(original):
    assert "saved with AdamW" in refusal(original, "sgd") and "saved with AdamW" in refusal(original, "adam")
    with pytest.raises(CheckpointError, match=r"shift has shape \[5\] in it, and \[6\]"):
        zeroshard.load(original, make_model(width=6))
    model, optimizer = start()
    with pytest.raises(CheckpointError, match="Lookahead keeps more than"):
        zeroshard.load(original, model, Lookahead(optimizer))
    with pytest.raises(CheckpointError, match="differ in lr"):
        zeroshard.load(original, model, torch.optim.AdamW(model.parameters()))
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    with pytest.raises(CheckpointError, match=r"does not train head\.weight"):
        zeroshard.load(original, model, make_optimizer(model))


def test_a_pickle_runs_no_code_and_what_is_not_allowed_is_named(path, tmp_path):
    (path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    assert "'posix.mkdir', which is not on the list" in refusal(path)
    weights, moments = get_state_dict(*start())
    dcp.save({"model": weights, "optimizer": moments, "note": MakesAFolder(tmp_path / "made")}, checkpoint_id=path)
    assert "'posix.mkdir', which is not on the list" in refusal(path)
    assert not (tmp_path / "made").exists()


def saves_for_fsdp2(path, kind="adamw", **options):
    kept = zeroshard.sharded_state_dict(*(run := start(kind=kind, **options)))
    train(*run, range(3))
    dcp.save(kept, checkpoint_id=path)


def fsdp2_resumes(path, kind):
    model, optimizer = under_fsdp2(1, kind)
    weights, moments = get_state_dict(model, optimizer)
    dcp.load(both := {"model": weights, "optimizer": moments}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=both["model"], optim_state_dict=both["optimizer"])
    train(model, optimizer, range(3, 6))
    return {name: getattr(value, "full_tensor", value.clone)() for name, value in model.state_dict().items()}


@pytest.mark.parametrize(
    ("device", "kind", "options"),
    [
        ("cpu", "adamw", {"stage": 3}),
        ("emu", "sgd", {"stage": 1, "shard_size": 1}),
        full("emu", "nadam", {"stage": 3, "memory": {"cpu_offloading": True}}),
    ],
)
def test_fsdp2_resumes_from_the_sharded_state_dict(ranks, tmp_path, device, kind, options):
    ranks(3 if device == "cpu" else 2, device).run(saves_for_fsdp2, tmp_path, kind, **options)
    assert_close(ranks(2).run(fsdp2_resumes, tmp_path, kind)[0], never_switched(kind=kind)[0])
    assert_close(takes_over(tmp_path, kind)[0], never_switched(kind=kind))


def fills_in_place(path, **options):
    model, optimizer = start(1, **options)
    optimizer.param_groups[1]["lr"] = 1.0
    dcp.load(zeroshard.sharded_state_dict(model, optimizer), checkpoint_id=path)
    return state(*train(model, optimizer, range(3, 6)))


@pytest.mark.parametrize(("size", "device", "stage"), [(3, "cpu", 3), (2, "emu", 2), full(2, "cpu", 1)])
def test_dcp_load_fills_the_shards_of_a_run_that_has_taken_no_step(ranks, original, size, device, stage):
    for result in ranks(size, device).run(fills_in_place, original, stage=stage):
        assert_close(result, never_switched())


def refuses_other_groups(path):
    optimizer = make_optimizer(model := make_model(1))
    optimizer.param_groups.reverse()
    before = state(*(run := zeroshard.shard(model, optimizer, stage=3)))
    with pytest.raises(CheckpointError, match="In group 0 of the AdamW, the checkpoint differs"):
        dcp.load(both := zeroshard.sharded_state_dict(*run), checkpoint_id=path)
    assert same(state(*run), before)
    dcp.load({"model": both["model"]}, checkpoint_id=path)
    assert_close(state(*run)[0], never_switched(3)[0])


def test_dcp_load_leaves_the_weights_alone_if_the_optimizer_does_not_fit(ranks, original):
    ranks(2).run(refuses_other_groups, original)


def differs_from_the_checkpoint(seed, case, **settings):
    """With seed 0 it is the run that saves. Its last parameter is used only after the checkpoint."""
    model = make_model(seed)
    model.spare = nn.Parameter(torch.ones_like(model.shift))
    model.convolution.requires_grad_(not (seed and case == "frozen"))
    options = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}}.get(case, {}) if seed == 0 else {}
    optimizer = getattr(torch.optim, case, torch.optim.RMSprop)(model.parameters(), lr=0.01, **options)
    optimizer.param_groups[0].update({} if seed else {"initial_lr": 0.5})
    return zeroshard.shard(model, optimizer, **settings) if settings else (model, optimizer)


def goes_on(model, optimizer):
    model.convolution.requires_grad_(True)
    model.spare.grad = torch.full_like(model.shift, 0.5)
    return state(*train(model, optimizer, range(3, 5))), optimizer.param_groups[0]["initial_lr"]


def resumes_with_other_state(path, case):
    saving = train(*differs_from_the_checkpoint(0, case, stage=3), range(3))
    other = zeroshard.sharded_state_dict(*train(*start(stage=2), [0]))
    dcp.save({"run": zeroshard.sharded_state_dict(*saving), "other": other}, checkpoint_id=path)
    run = differs_from_the_checkpoint(1, case, stage=2)
    dcp.load({"run": zeroshard.sharded_state_dict(*run)}, checkpoint_id=path)
    (weights, moments), rate = goes_on(*run)
    (expected, expected_moments), _ = goes_on(*train(*differs_from_the_checkpoint(0, case), range(3)))
    assert_close([weights, {key: moments[key] for key in expected_moments}, rate], [expected, expected_moments, 0.5])


@pytest.mark.parametrize("case", ["frozen", "SGD", "Adam", "NAdam", full("ASGD"), full("Rprop")])
def test_dcp_load_takes_the_state_that_the_checkpoint_has_whatever_the_optimizer_has_now(ranks, tmp_path, case):
    ranks(2).run(resumes_with_other_state, tmp_path, case)


def test_dcp_load_refuses_to_drop_a_group(original):
    model, optimizer = start(1)
    del optimizer.param_groups[1]
    with pytest.raises(CheckpointError, match="more groups than the optimizer"):
        dcp.load(zeroshard.sharded_state_dict(model, optimizer), checkpoint_id=original)


@pytest.mark.parametrize("case", ["frozen", "SGD"])
def test_state_that_was_listed_before_dcp_load_is_refused_if_it_may_lack_some(tmp_path, case):
    dcp.save(zeroshard.sharded_state_dict(*train(*differs_from_the_checkpoint(0, case), [0])), checkpoint_id=tmp_path)
    both = zeroshard.sharded_state_dict(*differs_from_the_checkpoint(1, case))
    dcp.load(listed := both.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match="may hold state for"):
        both.load_state_dict(listed)


def round_trip(path, **options):
    """Tied, frozen, unused, scalar and empty parameters, extra state, and two optimizers."""
    run = Run(**options).train(2)
    dcp.save({"run": zeroshard.sharded_state_dict(run.model, run.optimizers), "step": 2}, checkpoint_id=path)
    other = Run(5, **{**options, "stage": 2})
    both = {"run": zeroshard.sharded_state_dict(other.model, other.optimizers), "step": 0}
    dcp.load(both, checkpoint_id=path)
    assert both["step"] == 2 and other.model.note == 2
    (weights, optimizers, *_), (loaded, loaded_optimizers, *_) = run.state(), other.state()
    assert same(loaded, weights)
    for saved, found in zip(optimizers, loaded_optimizers, strict=True):
        assert same(saved["param_groups"], found["param_groups"])
        for key, own in found["state"].items():
            assert same(own, saved["state"][key]) if key in saved["state"] else not any(t.any() for t in own.values())
        assert saved["state"].keys() <= found["state"].keys()


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 3, "precision": "bf16"},
        {"stage": 1, "optimizer": "muon"},
        full({"stage": 3, "optimizer": "adafactor"}),
        full({"stage": 3, "optimizer": "sgd"}),
    ],
)
def test_any_model_goes_through_dcp_save_and_load(ranks, tmp_path, options):
    ranks(2).run(round_trip, tmp_path, **options)


def test_state_that_rests_on_the_disk_goes_through_dcp_save_and_load(ranks, tmp_path):
    ranks(2).run(round_trip, tmp_path / "checkpoint", **on_disk({"stage": 3, "memory": "disk"}, tmp_path))


def test_the_sharded_state_dict_refuses_other_uses(tmp_path):
    model, optimizer = start()
    with pytest.raises(CheckpointError, match="cannot be pickled"):
        torch.save(zeroshard.sharded_state_dict(model), tmp_path / "file")
    with pytest.raises(CheckpointError, match=r"only for dcp\.save"):
        zeroshard.sharded_state_dict(model)["model"].state_dict()["shift"].sum()
    with pytest.raises(CheckpointError, match=r"Use zeroshard\.save"):
        zeroshard.sharded_state_dict(model, Lookahead(optimizer)).state_dict()


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
@settings(derandomize=True, deadline=None, max_examples=50)
def test_the_boxes_of_a_range_hold_its_elements_in_order(shape, data):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    cut = data.draw(st.integers(0, whole.numel()))
    boxes = [*boxes_of(shape, 0, cut), *boxes_of(shape, cut, whole.numel())]
    parts = [whole[tuple(map(slice, box.offsets, box.ends))].flatten() for box in boxes]
    assert torch.equal(torch.cat(parts), whole.flatten())
    assert cover_once(boxes, shape) and not cover_once(boxes[1:], shape) and not cover_once([*boxes, boxes[0]], shape)

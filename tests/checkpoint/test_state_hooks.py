"""Hooks and overrides of `state_dict()`, in each way that weights leave a model and come back."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import zeroshard
from tests import devices
from tests.reference import full
from zeroshard import CheckpointError


class Transposed(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self.weight.detach().t()

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "weight" in state:
            state[prefix + "weight"] = state[prefix + "weight"].t()
        super()._load_from_state_dict(state, prefix, *rest)


class WithoutKeywords(nn.Sequential):
    def state_dict(self):
        return {name: value.detach().cpu().clone() for name, value in super().state_dict().items()}


def split(module, state, prefix, _):
    state[prefix + "q"], state[prefix + "k"] = state.pop(prefix + "weight").chunk(2)


def join(module, state, prefix, *_):
    if prefix + "q" in state:
        state[prefix + "weight"] = torch.cat([state.pop(prefix + "q"), state.pop(prefix + "k")])


def scale(module, state, prefix, _):
    state[prefix + "weight"] = state[prefix + "weight"].clone().mul_(state[prefix + "factor"])


def unscale(module, state, prefix, *_):
    if prefix + "weight" in state:
        state[prefix + "weight"] = state[prefix + "weight"] / 2


def detach(module, state, prefix, _):
    state[prefix + "weight"], state[prefix + "bias"] = state[prefix + "weight"].detach(), module.bias.data


HOOKS = {"split": (split, join), "scale": (scale, unscale), "detach": (detach, lambda *_: None)}
UNCHANGED = ("detach", "keywords")


def make(kind, seed):
    torch.manual_seed(seed)
    first = (Transposed if kind == "override" else nn.Linear)(4, 4)
    first.register_buffer("factor", torch.full((4,), 2.0))
    if kind in HOOKS:
        first.register_state_dict_post_hook(HOOKS[kind][0])
        first.register_load_state_dict_pre_hook(HOOKS[kind][1])
    return (WithoutKeywords if kind == "keywords" else nn.Sequential)(first, nn.Linear(4, 3))


def every_way(path, kind, settings):
    expected = dict(make(kind, 0).state_dict())

    def start(seed):
        model = make(kind, seed)
        return zeroshard.shard(model, torch.optim.Adam(model.parameters()), device=devices.current(), **settings)

    def check(entries):
        torch.testing.assert_close({name: value.cpu() for name, value in entries}, expected, rtol=0, atol=0)

    model, optimizer = start(0)
    if kind != "detach":  # whose hook reads a parameter itself, and so its 16-bit values
        check(model.state_dict().items())
    check(streamed := list(zeroshard.stream_weights(model)))
    assert {value.device for _, value in streamed} == {devices.current()}
    check(load_file(*zeroshard.export(model, path / "exported")).items())
    zeroshard.save(path / "ours", model)
    dcp.save(zeroshard.sharded_state_dict(model), checkpoint_id=path / "dcp")
    for folder in ("ours", "dcp"):
        zeroshard.load(path / folder, other := start(1)[0])
        check(zeroshard.stream_weights(other))
    dcp.load(zeroshard.sharded_state_dict(other := start(1)[0]), checkpoint_id=path / "dcp")
    check(zeroshard.stream_weights(other))
    if kind in UNCHANGED:
        zeroshard.save(path / "ours", model, optimizer)
    else:
        with pytest.raises(CheckpointError, match=r"changes or drops 0\.weight"):
            zeroshard.save(path / "ours", model, optimizer)
        with pytest.raises(CheckpointError, match="Leave out trainable_only"):
            zeroshard.export(model, path / "exported", trainable_only=True)
    dist.barrier()


@pytest.mark.parametrize("kind", [*HOOKS, "override", "keywords"])
@pytest.mark.parametrize(
    ("device", "stage", "precision"), [("emu", 3, "bf16"), ("cpu", 2, "bf16"), full("cpu", 3, None)]
)
def test_every_way_out_and_back_has_the_values_of_the_unsharded_model(ranks, tmp_path, kind, device, stage, precision):
    ranks(2, device).run(every_way, tmp_path, kind, {"stage": stage, "precision": precision})


def loads_without_values(path):
    zeroshard.save(path, zeroshard.shard(make("split", 0), stage=3)[0])
    with torch.device("meta"):
        model = make("split", 1)
    model[0].factor = torch.zeros(4)
    zeroshard.load(path, zeroshard.shard(model, stage=3)[0])
    torch.testing.assert_close(model.state_dict(), make("split", 0).state_dict(), rtol=0, atol=0)


def test_a_model_from_the_meta_device_loads_through_its_hooks(ranks, tmp_path):
    ranks(2).run(loads_without_values, tmp_path)


def test_an_entry_that_no_hook_takes_back_is_refused(tmp_path):
    (model := nn.Linear(4, 4)).register_state_dict_post_hook(split)
    zeroshard.save(tmp_path, model)
    with pytest.raises(CheckpointError, match="weight has not been loaded"):
        zeroshard.load(tmp_path, model)


def loads_the_first_releases(stage):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
        model[0].register_state_dict_post_hook(detach)
        return model

    zeroshard.load(Path(__file__).parent / "version-1-detached", model := zeroshard.shard(build(1), stage=stage)[0])
    torch.testing.assert_close(dict(zeroshard.stream_weights(model)), dict(build(0).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_weight_that_the_first_release_saved_as_extra_state_loads(ranks, stage):
    ranks(2).run(loads_the_first_releases, stage)

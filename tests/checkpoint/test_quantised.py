"""Checkpoints of quantised parameters hold their packed values and their scales."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import zeroshard
from tests import devices
from tests.quantised.models import KINDS, build, data, plain_parts
from tests.reference import full
from zeroshard import CheckpointError
from zeroshard._checkpoint import describe, save_without_base


def start(kind, seed, **settings):
    model = build(kind, seed, depth=2, device=devices.current())
    run = model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    settings |= {"ignore": model[0].base} if settings.pop("ignore", False) else {}
    return zeroshard.shard(*run, **settings) if settings else run


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        losses.append(model(data(step, 0)).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach().cpu()


def saves(path, kind, **settings):
    train(*(run := start(kind, 0, **settings)), range(2))
    zeroshard.save(path / "whole", *run)
    save_without_base(path / "adapters", *run)
    dcp.save(zeroshard.sharded_state_dict(*run), checkpoint_id=path / "dcp")
    zeroshard.export(run[0], path / "live", dtype="bf16")
    return {name: value.clone() for name, value in plain_parts(run[0].state_dict()).items()}, train(*run, range(2, 5))


def resumes(path, kind, **settings):
    """The first two have another base."""
    zeroshard.load(path / "whole", *(whole := start(kind, 1, **settings)))
    if dist.is_initialized():
        dcp.load(zeroshard.sharded_state_dict(*(filled := start(kind, 1, **settings))), checkpoint_id=path / "dcp")
    else:
        zeroshard.load(path / "dcp", *(filled := start(kind, 1)))
    with pytest.raises(CheckpointError, match=r"another base model.*0\.base\."):
        zeroshard.load(path / "adapters", *start(kind, 1, **settings))
    zeroshard.load(path / "adapters", *(adapters := start(kind, 0, **settings)))
    return [train(*run, range(2, 5)) for run in (whole, filled, adapters)]


@pytest.mark.parametrize(
    ("kind", "device", "saver", "loader"),
    [
        ("nested-fp4", "cpu", {"stage": 3}, {"stage": 1, "ignore": True}),
        *(full(kind, "cpu", {"stage": 2, "ignore": True}, {"stage": 3}) for kind in KINDS),
        *(full(kind, "emu", {"stage": 3, "memory": {"cpu_offloading": True}}, {"stage": 2}) for kind in KINDS[2:4]),
    ],
)
def test_a_run_goes_on_from_each_kind_of_checkpoint_and_is_exported(ranks, tmp_path, kind, device, saver, loader):
    saved, expected = ranks(2, device).run(saves, tmp_path, kind, **saver)[0]
    alone = resumes(tmp_path, kind) if device == "cpu" else []  # bitsandbytes rounds otherwise on each device
    for losses in (*ranks(2, device).run(resumes, tmp_path, kind, **loader)[1], *alone):
        torch.testing.assert_close(losses, expected)
    assert describe(tmp_path / "whole").version == 1
    assert describe(tmp_path / "adapters").size < describe(tmp_path / "whole").size - 16_000
    cast = {n: t.bfloat16() if n.split(".")[1] != "base" or n.endswith("bias") else t for n, t in saved.items()}
    from_path = zeroshard.export(tmp_path / "whole", tmp_path / "out", dtype="bf16")
    for files in (from_path, (tmp_path / "live").iterdir()):
        torch.testing.assert_close(load_file(*files), cast, rtol=0, atol=0)
    adapters = load_file(*zeroshard.export(tmp_path / "adapters", tmp_path / "out", trainable_only=True))
    assert sorted(adapters) == ["0.a.weight", "0.b.weight", "1.a.weight", "1.b.weight"]


def test_another_kind_of_quantisation_is_refused(tmp_path):
    zeroshard.save(tmp_path, build("nf4", 0))
    for kind in ("nested-fp4", "int8"):
        with pytest.raises(CheckpointError, match=r"0\.base\.weight is 'nf4 of shape \[128, 128\] in blocks of 64' in"):
            zeroshard.load(tmp_path, build(kind, 0))

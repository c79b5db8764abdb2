import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import zeroshard
from tests import devices
from tests.checkpoint.runs import Model, Run, loaded, rank, same, trained_and_saved
from tests.models import WIDTH, Block, Net
from tests.reference import full, on_each_device

VERSION_1 = Path(__file__).parent / "version-1"
ON_THE_HOST = {"cpu_offloading": True}


def on_disk(settings, tmp_path):
    memory = {"cpu_offloading": True, "offload_dir": str(tmp_path / "offload")}
    return {**settings, "memory": memory} if settings.get("memory") == "disk" else settings


def straight_and_resumed(path, blocking, settings):
    straight = Run(**settings).train(10).state()
    run = Run(**settings)
    run.save(path / "start")
    future = run.train(5).save(path / "half", blocking=blocking)
    undisturbed = run.train(5).state()
    assert future is None if blocking else future.result() == path / "half"
    resumed = Run(1, **settings).train(1).load(path / "half").train(5).state()
    restarted = Run(2, **settings).train(2).load(path / "start").train(10).state()
    return [same(straight, other) for other in (undisturbed, resumed, restarted)]


@pytest.mark.parametrize(
    ("size", "blocking", "settings"),
    [
        full(2, True, {"stage": 1}),
        full(3, False, {"stage": 2, "optimizer": "sgd", "transport": "network"}),
        full(2, False, {"stage": 3}),
        full(2, True, {"stage": 3, "transport": "network", "precision": "bf16", "memory": "disk"}),
        full(2, False, {"stage": 2, "precision": "fp16", "memory": "disk"}),
        (2, True, {"stage": 2, "transport": "network", "memory": {"gradient_compression": True}}),
        full(3, True, {"stage": 3, "optimizer": "muon"}),
        full(2, False, {"stage": 2, "optimizer": "adafactor", "shard_size": 1}),
        full(2, False, {"stage": 3, "device": "emu"}),
        (2, False, {"stage": 3, "device": "emu", "precision": "bf16", "memory": ON_THE_HOST}),
        full(2, True, {"stage": 1, "device": "emu", "optimizer": "muon"}),
        full(3, False, {"stage": 2, "device": "emu", "memory": "disk"}),
    ],
    ids=str,
)
def test_a_resumed_run_is_bit_identical_and_saving_changes_nothing(ranks, tmp_path, size, blocking, settings):
    pool = ranks(size, settings.get("device", "cpu"))
    assert pool.run(straight_and_resumed, tmp_path, blocking, on_disk(settings, tmp_path)) == [[True] * 3] * size


def passed_on(source, target, **settings):
    run = Run(9, **settings).load(source)
    run.save(target)
    state = run.state()
    run.train(1)
    return state


@pytest.mark.parametrize("optimizer", ["adamw", full("adafactor"), full("muon")])
def test_any_layout_loads_any_other(ranks, tmp_path, optimizer):
    chain = [
        (3, {"stage": 1, "units": [nn.Linear]}),
        (4, {"stage": 3, "shard_size": 2, "transport": "network"}),
        (2, {"stage": 3, "device": "emu"}),
        (2, {"stage": 2, "device": "emu", "memory": ON_THE_HOST}),
        (1, {"stage": 2}),
        (2, {"stage": 3, "units": [Block], "memory": "disk"}),
        (1, {"plain": True}),
        (3, {"stage": 3}),
    ]
    if optimizer == "adamw":  # the quick case starts no further pools
        chain = [link for link in chain if link[0] in (2, 3)]
    expected = ranks(2).run(trained_and_saved, tmp_path / "0", stage=2, optimizer=optimizer)[0]
    for index, (size, settings) in enumerate(chain):
        paths = tmp_path / str(index), tmp_path / str(index + 1)
        pool = ranks(size, settings.get("device", "cpu"))
        for state in pool.run(passed_on, *paths, optimizer=optimizer, **on_disk(settings, tmp_path)):
            assert same(state, expected), settings


def test_master_weights_survive_a_change_of_precision(ranks, tmp_path):
    half = ranks(2).run(trained_and_saved, tmp_path / "a", stage=2, precision="bf16")[0]
    weight = half[0]["embedding.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())
    assert same(loaded(tmp_path / "a", plain=True), half)
    assert same(ranks(3).run(passed_on, tmp_path / "a", tmp_path / "b", stage=3)[0], half)
    assert same(ranks(2).run(loaded, tmp_path / "b", stage=3, precision="bf16")[1], half)


def test_replicas_and_tied_weights_are_written_once_as_ordinary_safetensors(ranks, tmp_path):
    ranks(4).run(trained_and_saved, tmp_path, stage=3, shard_size=2)
    files = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    weights = [t for name, file in files.items() if "-model-" in name for key, t in file.items() if key != "__tree__"]
    model = Model()
    assert sum(t.numel() for t in weights) == sum(p.numel() for p in model.parameters()) + WIDTH + 1 + 6
    assert sorted(re.findall(r"(\w+)-0000([23])", " ".join(files))) == [("rank", "2"), ("rank", "3")]


def weights_alone(path):
    run = Run(5, stage=3).train(1)
    before, random_state = run.state(), torch.get_rng_state()
    zeroshard.load(path, run.model)
    assert torch.equal(random_state, torch.get_rng_state()) and same(before[1], run.state()[1])
    return run.state()[0]


def test_weights_load_alone_even_without_the_optimizers_files(ranks, tmp_path):
    expected = ranks(3).run(trained_and_saved, tmp_path, stage=1)[0]
    for path in tmp_path.glob("*-optimizer-*"):
        path.unlink()
    assert same(ranks(2).run(weights_alone, tmp_path)[1], expected[0])


def own_extra(path, saves):
    run = Run(int(saves))
    if saves:
        zeroshard.save(path, run.model, run.optimizers, {"rank": rank()})
    return zeroshard.load(path, run.model, run.optimizers)["rank"], torch.rand((), device=run.device).item()


@pytest.mark.parametrize("device", [full("cpu"), "emu"])
def test_extra_and_random_state_are_each_ranks_own(ranks, tmp_path, device):
    saved = ranks(2, device).run(own_extra, tmp_path, True)
    assert [extra for extra, _ in saved] == [0, 1]
    assert ranks(2, device).run(own_extra, tmp_path, False) == saved
    extras, draws = zip(*ranks(3, device).run(own_extra, tmp_path, False), strict=True)
    assert extras == (0, 0, 0) and draws[:2] == (saved[0][1], saved[1][1]) and len(set(draws)) == 3


def late_optimizer(path):
    def make(order):
        model, _ = zeroshard.shard(Net(), stage=3)
        return model, torch.optim.AdamW(list(model.named_parameters())[::order])

    def step(model, optimizer):
        model(torch.ones(2, WIDTH)).square().sum().backward()
        optimizer.step()
        model.zero_grad()
        return dict(model.state_dict())

    first, (model, optimizer) = make(1), make(-1)
    step(*first)
    zeroshard.save(path, *first)
    zeroshard.load(path, torch.compile(model), optimizer)
    return same(step(*first), step(model, optimizer)), optimizer.param_groups[0]["param_names"][0]


def test_an_optimizer_made_after_shard_loads_by_name_through_a_compiled_wrapper(ranks, tmp_path):
    assert ranks(2).run(late_optimizer, tmp_path) == [(True, "head.bias")] * 2


def thawed(path):
    def make():
        run = Run(stage=2, precision="bf16")
        run.optimizers[0].add_param_group({"params": run.model.blocks[2].requires_grad_().parameters()})
        run.scheduler = torch.optim.lr_scheduler.StepLR(run.optimizers[0], 2)
        return run

    first = make().train(2)
    first.save(path)
    return same(first.train(2).state(), make().load(path).train(2).state())


def test_a_unit_that_was_frozen_at_first_keeps_its_master_weights(ranks, tmp_path):
    assert all(ranks(2).run(thawed, tmp_path))


def edited(path, stage):
    run = Run(stage=stage, precision="bf16", transport="network")
    run.model.embedding.weight.data.fill_(3)
    other = Run(1, stage=stage)
    with torch.inference_mode():
        zeroshard.save(path, run.model, extra=run.model.embedding.weight)
        extra = zeroshard.load(path, other.model)
    values = other.model.state_dict()["head.weight"].unique().tolist(), extra.unique().tolist()
    other.train(1)
    return values


@pytest.mark.parametrize("stage", [2, 3])
@on_each_device
def test_an_edit_since_the_last_step_is_saved_as_is_a_parameter_in_extra(ranks, tmp_path, stage, device):
    assert ranks(2, device).run(edited, tmp_path, stage) == [([3.0], [3.0])] * 2


def large(path, saves):
    torch.manual_seed(saves)
    model = nn.Sequential(nn.Linear(1001, 703), nn.Linear(703, 5))
    model, optimizer = zeroshard.shard(model, torch.optim.AdamW(model.parameters()), stage=3)
    if saves:
        model(torch.randn(2, 1001).to(devices.current())).sum().backward()
        optimizer.step()
        zeroshard.save(path, model, optimizer, blocking=False).result()
    else:
        zeroshard.load(path, model, optimizer)
    return dict(model.state_dict()), optimizer.state_dict()["state"]


@on_each_device
def test_tensors_of_several_chunks_are_cut_anew(ranks, tmp_path, device):
    saved = ranks(2, device).run(large, tmp_path, True)[0]
    torch.testing.assert_close(ranks(3, device).run(large, tmp_path, False)[2], saved, rtol=0, atol=0)


def in_subgroups(path):
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank() // 2]
    run, own = Run(stage=3, process_group=group).train(1), path / str(rank() // 2)
    run.save(own, blocking=False).result()
    return same(run.state(), loaded(own, stage=1, process_group=group))


@pytest.mark.parametrize("device", ["cpu", full("emu")])
def test_models_on_separate_process_groups_save_separately(ranks, tmp_path, device):
    assert all(ranks(4, device).run(in_subgroups, tmp_path))


def version_1(path):
    """The kept checkpoint was saved by two ranks at stage 3, after one SGD step on a gradient of ones."""
    model = nn.Linear(5, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.1)
    extra = zeroshard.load(path, model, optimizer)
    return model, optimizer, extra


@pytest.mark.parametrize("resaved", [False, True])
def test_a_checkpoint_of_format_version_1_opens(tmp_path, resaved):
    path = shutil.copytree(VERSION_1, tmp_path / "a copy, 100% é")
    if resaved:  # as an editor on Windows leaves it
        manifest = path / "zeroshard-manifest.json"
        manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b",", b",\r\n") + b"\r\n")
    model, optimizer, extra = version_1(path)
    assert model.weight.flatten().tolist() == [value - 0.5 for value in range(15)]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1.0] * 5] * 3
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.5, 0.9)
    assert extra == {"step": 1, "betas": (0.9, 0.99)}

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from tests import devices
from tests.quantised.models import KINDS, WIDTH, Adapted, build, data, plain_parts
from tests.reference import sampled

SETUPS = [{"stage": stage, "device": device} for stage in (1, 2, 3) for device in ("cpu", "emu")]
SETUPS += [
    {"stage": 3, "transport": "network", "device": "cpu"},
    {"stage": 3, "device": "emu", "memory": {"cpu_offloading": True}},
    {"stage": 3, "device": "emu", "activation_checkpointing": True},
]


def run(ranks, setup, function, *args):
    settings = dict(setup)
    return ranks(2, settings.pop("device")).run(function, settings, *args)


def sharded(kind, settings, **options):
    """Each rank builds other weights, and the optimizer is given the frozen ones too."""
    model = build(kind, dist.get_rank(), **options)
    return zeroshard.shard(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4), **settings)


def same_state(model, reference):
    actual, expected = plain_parts(model.state_dict()), plain_parts(reference.state_dict())
    assert {type(value) for value in actual.values()} == {torch.Tensor}
    # A layer of bitsandbytes' rounds its bias for good.
    torch.testing.assert_close({key: value.to(expected[key].dtype) for key, value in actual.items()}, expected)


def trains(settings, kind):
    (model, optimizer), reference = sharded(kind, settings), build(kind, 0, device=devices.current())
    plain_optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-4)
    for step in range(3):
        loss = model(data(step, dist.get_rank())).square().mean()
        losses = torch.stack([reference(data(step, rank)).square().mean() for rank in range(2)])
        torch.testing.assert_close(loss, losses[dist.get_rank()])
        for each, its_optimizer in ((loss, optimizer), (losses.mean(), plain_optimizer)):
            each.backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    same_state(model, reference)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(data(9, 0)), reference.eval()(data(9, 0)))
    dist.barrier(devices.host_group())


@sampled(SETUPS, kind=KINDS)
def test_adapters_over_it_train_as_unsharded(ranks, kind, setup):
    run(ranks, setup, trains, kind)


def is_handled(settings, kind):
    (model, _), reference = sharded(kind, settings), build(kind, 0, device=devices.current())
    x, classes = data(0, 0), [type(p).__name__ for p in reference.parameters()]
    expected = reference(x)
    assert type(model[0].base.weight).__name__ in classes
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False), strict=False)
    torch.testing.assert_close(model.to(devices.current())(x), expected)
    with zeroshard.gathered(model):
        torch.testing.assert_close(model(x), expected)
    duplicate, alive = copy.deepcopy(model), weakref.ref(model)
    same_state(model, reference)
    dist.barrier(devices.host_group())
    del model, _
    gc.collect()
    assert alive() is None
    dist.barrier(devices.host_group())
    torch.testing.assert_close(duplicate(x), expected)


@sampled(SETUPS, count=1, kind=KINDS)
def test_it_can_be_reloaded_gathered_copied_and_dropped(ranks, kind, setup):
    run(ranks, setup, is_handled, kind)


def measures(settings, kind):
    whole = sum(value.nbytes for value in plain_parts(build(kind, 0, depth=12).state_dict()).values())
    model = build(kind, 0, depth=12)
    zeroshard.shard(model, units=Adapted, **settings)
    estimated = zeroshard.estimate(build(kind, 0, depth=12), 2, units=Adapted, **settings).param_bytes
    before = torch.accelerator.memory_allocated()
    output = model(data(0, 0)[:1])
    held, stats = torch.accelerator.memory_allocated() - before, zeroshard.stats(model)
    output.sum().backward()
    return stats.param_bytes / whole, stats.bytes_sent / whole, held / whole, estimated / stats.param_bytes


@pytest.mark.parametrize("kind", ["nf4", "torchao-nf4"])
def test_stage_3_holds_and_sends_half_of_the_packed_bytes(ranks, kind):
    for rests, sent, held, estimated in run(ranks, {"stage": 3, "device": "emu"}, measures, kind):
        assert rests == pytest.approx(0.5, abs=0.02)
        assert sent == pytest.approx(0.5, abs=0.05)
        assert held < 0.35  # the last block, and the activations
        assert estimated == 1


def packs(settings):
    import bitsandbytes as bnb

    torch.manual_seed(0)
    model = nn.Sequential(bnb.nn.Linear4bit(WIDTH, WIDTH), bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False))
    reference = copy.deepcopy(model).to(devices.current())
    zeroshard.shard(model, **settings)
    torch.testing.assert_close(model(data(0, 0)), reference(data(0, 0)))
    assert [layer.weight.dtype for layer in model] == [torch.uint8, torch.int8]
    with pytest.raises(zeroshard.UnsupportedError, match=r"weight is a Int8Params that is trained.*ignore="):
        zeroshard.shard(bnb.nn.Linear8bitLt(8, 8), **settings)


@sampled(SETUPS, count=1)
def test_shard_packs_what_a_move_to_the_device_would(ranks, setup):
    run(ranks, setup, packs)


def trains_in_bf16(settings, kind):
    (model, optimizer), reference = sharded(kind, settings), build(kind, 0, device=devices.current())
    before = plain_parts(reference.state_dict())
    loss = model(data(0, 0)).float().square().mean()
    torch.testing.assert_close(loss, reference(data(0, 0)).square().mean(), rtol=0.03, atol=0)
    loss.backward()
    optimizer.step()
    for key, value in plain_parts(model.state_dict()).items():  # neither the packed values nor the scales are rounded
        assert "bias" in key or torch.equal(value, before[key]) == (".base." in key), key


@sampled(SETUPS, count=1, every=3, kind=KINDS)
def test_precision_leaves_it_as_it_is(ranks, kind, setup):
    run(ranks, {**setup, "precision": "bf16"}, trains_in_bf16, kind)


def is_read(settings, kind):
    (model, _), reference = sharded(kind, settings), build(kind, 0, device=devices.current())
    ours, theirs = model[1].base.weight, reference[1].base.weight
    if kind in ("nf4", "nested-fp4"):
        from bitsandbytes.functional import dequantize_4bit

        torch.testing.assert_close(*(dequantize_4bit(each.data, each.quant_state) for each in (ours, theirs)))
    elif kind != "int8":
        method = "dequantize" if kind == "torchao-int8" else "get_original_weight"
        torch.testing.assert_close(getattr(ours, method)(), getattr(theirs, method)())
    assert ours.to(ours.device).shape == theirs.shape
    if settings["stage"] == 3:  # on an ordinary parameter, bitsandbytes would take the scales away from the original
        torch.testing.assert_close(plain_parts({"": ours.cpu()}), plain_parts({"": copy.deepcopy(theirs).cpu()}))
    torch.testing.assert_close(model(data(0, 0)), reference(data(0, 0)))
    dist.barrier(devices.host_group())


@sampled(SETUPS, count=1, every=3, kind=KINDS)
def test_it_can_be_dequantised_and_copied_to_the_host(ranks, kind, setup):
    run(ranks, setup, is_read, kind)

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn

import zeroshard
from tests.loops.setups import EACH_STAGE, at_each_stage
from tests.memory.mixed import loss_of
from tests.models import Net
from tests.reference import OPTIMIZERS, compare, on_each_device, run, sampled
from zeroshard import Config, GradScalerConfig, ShardedGradScaler

FIELDS = {"init_scale": 64.0, "growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 2}
SCALES = [64.0, 16.0, 16.0, 64.0, 16.0, 16.0]


def scaler_for(job, kind="ours", **fields):
    stock = functools.partial(torch.amp.GradScaler, job.device.type)
    make = ShardedGradScaler if job.sharded and kind == "ours" else stock
    return make(**{**FIELDS, **fields})


def overflows(job, kind="ours", clip=True, fused=False):
    """One element of one gradient overflows on the last rank: in step 1's first pass, and in step 4's second."""
    model = Net(depth=1).to(job.device)
    optimizer = (
        torch.optim.AdamW(model.parameters(), eps=1e-4, fused=True) if fused else job.optimizer(model.parameters())
    )
    job.shard(model, optimizer)
    scaler, scales = scaler_for(job, kind), []
    for step in range(6):
        for part in range(2):
            loss = loss_of(job, model)
            if job.rank == job.size - 1 and (step, part) in ((1, 0), (4, 1)):
                loss = loss + model.stem.weight[0, 0].float() * (float("inf"), float("nan"))[part]
            with job.no_sync(model) if part == 0 else contextlib.nullcontext():
                job.backward(scaler.scale(loss))
        if clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]]) if step in (1, 4) else None
        scaler.step(optimizer)
        if before:
            torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == SCALES
    return model, optimizer


@sampled(EACH_STAGE, count=1)
def test_an_overflow_on_one_rank_makes_all_skip_the_step_and_back_off(ranks, setup):
    compare(ranks, overflows, setup)


@sampled(EACH_STAGE, count=1, variant=["stock", "ours fused", "stock clipped fused"])
def test_the_stock_scaler_and_fused_optimizers_work_too(ranks, setup, variant):
    compare(ranks, overflows, setup, variant.split()[0], "clipped" in variant, "fused" in variant)


NETWORK = [{"ranks": 2, "stage": s, "transport": "network", "device": d} for s in (1, 2, 3) for d in ("cpu", "emu")]


@sampled(NETWORK, count=1)
def test_an_overflow_is_seen_in_fp16_and_through_offload(ranks, setup, tmp_path):
    compare(ranks, overflows, setup, precision="fp16", memory={"offload_dir": tmp_path}, tolerance=1e-4)


@sampled(NETWORK, count=1, shard_size=[2, 1])
def test_an_overflow_is_seen_through_compression_and_replicas(ranks, setup, shard_size):
    compare(ranks, overflows, setup, memory={"gradient_compression": True}, shard_size=shard_size, tolerance=5e-3)


def two_optimizers(job):
    model = Net(depth=2)
    optimizers = [
        OPTIMIZERS["adamw"]([*model.stem.parameters(), *model.blocks.parameters()]),
        OPTIMIZERS["sgd"](model.head.parameters()),
    ]
    job.shard(model, optimizers)
    scaler = scaler_for(job)
    for step in range(4):
        loss = loss_of(job, model)
        job.backward(scaler.scale(loss + model.head.bias[0] * float("inf") if (step, job.rank) == (1, 0) else loss))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        state, scaler = scaler.state_dict(), scaler_for(job, init_scale=1.0, growth_interval=9)
        scaler.load_state_dict(state)
    return model, optimizers, state


@at_each_stage
def test_only_the_optimizer_that_overflowed_skips_and_a_loaded_scaler_goes_on(ranks, setup):
    compare(ranks, two_optimizers, setup)


def without_a_batch(job):
    model, optimizer = job.prepare(Net(depth=1))
    scaler = scaler_for(job)
    if not job.sharded:
        scaler.scale(torch.ones((), device=job.device))
    job.skip_backward(model) if job.rank else job.backward(scaler.scale(loss_of(job, model)))
    scaler.step(optimizer)
    scaler.update()
    return model, scaler.state_dict()


@on_each_device
def test_a_rank_that_has_had_no_batch_can_step(ranks, device):
    compare(ranks, without_a_batch, {"ranks": 2, "stage": 2, "device": device})


def inherits(job):
    early = ShardedGradScaler(growth_interval=7)
    model, _ = job.prepare(nn.Linear(2, 2), grad_scaler={"init_scale": 8, "growth_interval": 3})
    teacher = job.shard(nn.Linear(2, 2))[0]
    assert early.scale(torch.ones(())) == 8
    assert (early.get_growth_interval(), early.get_backoff_factor()) == (7, 0.5)
    assert copy.deepcopy(ShardedGradScaler({"init_scale": 2})).state_dict()["growth_interval"] == 3
    late = ShardedGradScaler()
    late.set_growth_interval(11)
    assert (late.get_scale(), late.get_growth_interval()) == (8, 11)

    other, optimizer = job.prepare(nn.Linear(2, 2), grad_scaler={"enabled": False})
    off, before = ShardedGradScaler(), other.weight.clone()
    loss = other(torch.ones(2)).sum()
    assert off.scale(loss) is loss
    loss.backward()
    off.unscale_(optimizer)
    off.step(optimizer)
    off.update()
    assert off.state_dict() == {} and not torch.equal(other.weight, before)
    del model, teacher


def test_fields_without_a_value_come_from_the_model_that_is_being_trained(ranks):
    run(ranks, inherits, {"ranks": 2})


@pytest.mark.parametrize("config", [FIELDS, GradScalerConfig(**FIELDS), Config(grad_scaler=FIELDS)])
def test_settings_come_as_a_dict_a_section_or_a_config_and_fields_override_them(config):
    expected = torch.amp.GradScaler("cpu", **{**FIELDS, "growth_factor": 3}).state_dict()
    assert ShardedGradScaler(config, growth_factor=3, enabled=True).state_dict() == expected


@pytest.mark.parametrize(
    ("args", "fields", "words"),
    [
        ((), {"init_scale": 0}, "init_scale"),
        (({"growth_factor": 1},), {}, "growth_factor"),
        ((), {"growth_intervall": 1}, "Did you mean"),
        (("cuda",), {}, "GradScalerConfig"),
    ],
)
def test_bad_settings_are_refused_at_once(args, fields, words):
    with pytest.raises(zeroshard.ConfigError, match=words):
        ShardedGradScaler(*args, **fields)

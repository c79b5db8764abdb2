"""`sleep` and `wake`."""

import contextlib
import copy
import gc
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from tests import emulator
from tests.handoff.test_generation import EMU, in_use
from tests.logs import warnings_logged
from tests.models import WIDTH, Net, loss_of, train
from tests.reference import CPU_SETUPS, EMULATOR_SETUPS, SETUPS, compare, everywhere, full, run, sampled


class Normalised(torch.optim.Optimizer):
    """It couples all tensors, so every rank keeps all of its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        graded = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(p.grad.square().sum() for p in graded).sqrt()
        for p in graded:
            p.sub_(self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad / norm), alpha=0.1)


OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01),
    "adafactor": torch.optim.Adafactor,
    "whole_state": Normalised,
}


def network(width=WIDTH):
    model = Net(4, width)
    model.blocks.append(nn.BatchNorm1d(width))
    model.stem.requires_grad_(False)
    model.register_buffer("positions", torch.arange(5).expand(1, -1))
    return model


def napping(job, folder, seed):
    """Sleeps at random points of the loop, and returns all that should be as if it had not."""
    model, optimizer = job.prepare(network())
    generator, losses = random.Random(seed), []

    def nap():
        if seed is not None and generator.random() < 0.5:
            zeroshard.sleep(model, generator.choice([None, folder]))
            zeroshard.wake(model)

    for number in range(4):
        nap()
        with model.no_sync():
            loss_of(model, job).backward()
            nap()
        loss = loss_of(model, job)
        nap()
        loss.backward()
        nap()
        losses += [loss.detach(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
        optimizer.step()
        nap()
        if number != 1:
            model.zero_grad(set_to_none=number != 2)
    return losses, model, optimizer


@sampled(SETUPS, precision=[None, "bf16"])
def test_training_goes_on_bit_for_bit_wherever_the_loop_sleeps(ranks, tmp_path, setup, precision):
    expected = run(ranks, napping, setup, tmp_path, None, precision=precision)
    for seed in (0, 1):
        torch.testing.assert_close(
            run(ranks, napping, setup, tmp_path, seed, precision=precision), expected, rtol=0, atol=0
        )
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("setup", [{"ranks": 2, "stage": 3}, full({"ranks": 2, "stage": 2}), full(EMU)], ids=str)
def test_state_that_is_offloaded_to_a_file_stays_there(ranks, tmp_path, setup):
    memory = {"cpu_offloading": True, "offload_dir": str(tmp_path)}
    expected = run(ranks, napping, setup, tmp_path, None, memory=memory)
    torch.testing.assert_close(run(ranks, napping, setup, tmp_path, 0, memory=memory), expected, rtol=0, atol=0)


def freed(job, name, folder):
    gc.collect()
    results = []
    for sleeps in (False, True):
        torch.manual_seed(job.rank)
        model = network(64)
        model, optimizer = job.shard(model, OPTIMIZERS[name]([p for p in model.parameters() if p.requires_grad]))

        (loss := model(job.data(4, 64)).square().mean()).backward()  # the variable keeps the graph's nodes
        optimizer.step()
        if sleeps:
            awake, held = in_use(), zeroshard.stats(model)
            zeroshard.sleep(model, folder)
            resident = held.param_bytes + held.grad_bytes + held.optimizer_bytes + held.buffer_bytes
            assert awake - in_use() >= resident
            asleep = zeroshard.stats(model)
            assert (asleep.param_bytes, asleep.optimizer_bytes, asleep.memory_savings) == (0, 0, 1)
            assert asleep.offloaded_bytes >= held.offloaded_bytes + 0.99 * resident  # step counts are on the host
            zeroshard.wake(model)
            assert zeroshard.stats(model).param_bytes == held.param_bytes
        model(job.data(4, 64)).square().mean().backward()
        optimizer.step()
        results.append((model, [loss.detach(), model.state_dict()]))
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)


@sampled(EMULATOR_SETUPS, count=1, name=OPTIMIZERS)
def test_the_device_is_freed_with_any_optimizer(ranks, tmp_path, setup, name):
    run(ranks, freed, setup, name, tmp_path if setup["ranks"] == 3 else None)


def to_the_last_byte(job):
    earlier, _ = job.shard(Net())
    zeroshard.defragment(earlier)
    gc.collect()
    dist.barrier()
    before = in_use()
    model, optimizer = job.prepare(network())
    train(job, model, optimizer)
    loss_of(model, job).backward()
    zeroshard.sleep(model)
    return in_use() - before


@sampled(EMULATOR_SETUPS, precision=[None, "bf16"], count=1)
def test_no_byte_stays_on_the_device(ranks, setup, precision):
    assert max(run(ranks, to_the_last_byte, setup, precision=precision)) <= 0


def resident():
    with open("/proc/self/status") as file:
        return sum(int(line.split()[1]) << 10 for line in file if line.startswith(("RssAnon", "RssShmem")))


def on_the_host(job, folder):
    model, optimizer = job.prepare(Net(4, 1024))
    model(job.data(2, 1024)).sum().backward()
    optimizer.step()
    held, before = zeroshard.stats(model), resident()
    zeroshard.sleep(model, folder)
    return (before - resident()) / (held.param_bytes + held.grad_bytes + held.optimizer_bytes)


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
@sampled([each for each in CPU_SETUPS if each.values[0]["ranks"] == 2], count=1)
def test_cpu_ranks_give_their_memory_back_for_a_file(ranks, tmp_path, setup):
    assert min(run(ranks, on_the_host, setup, tmp_path)) > 0.9


def misused(job, folder):
    model, optimizer = job.prepare(network())
    train(job, model, optimizer, 1)
    loss_of(model, job).backward()
    weight, other = model.head.weight, job.prepare(Net())
    gradient, moment = weight.grad, next(iter(optimizer.state[weight].values()))
    moment = optimizer.state[weight].get("exp_avg", moment)
    zeroshard.sleep(model)
    zeroshard.sleep(model)
    uses = [
        lambda: loss_of(model, job),
        lambda: model.blocks[1].up(job.data(2, WIDTH)),
        lambda: weight.sum(),
        lambda: weight.data.add_(1),
        lambda: weight.tolist(),
        lambda: gradient.norm(),
        lambda: moment.clone(),
        lambda: model.blocks[-1].running_mean + 1,
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1),
        optimizer.step,
        optimizer.state_dict,
        model.state_dict,
        lambda: model.load_state_dict(network().state_dict()),
        lambda: copy.deepcopy(model),
        lambda: zeroshard.gathered(model).__enter__(),
        lambda: zeroshard.stream_weights(model),
        lambda: zeroshard.save(folder / "saved", model, optimizer),
        lambda: zeroshard.export(model, folder / "exported"),
    ]
    for use in uses:
        with pytest.raises((zeroshard.ZeroShardError, RuntimeError), match=r"asleep\. Call zeroshard\.wake"):
            use()
    assert isinstance(weight, nn.Parameter) and (weight.shape, weight.device) == ((3, WIDTH), job.device)
    train(job, *other, 1)
    zeroshard.wake(model)
    zeroshard.wake(model)
    train(job, model, optimizer, 1)


@everywhere
def test_every_use_of_a_sleeping_model_is_refused(ranks, tmp_path, setup):
    run(ranks, misused, setup, tmp_path)


@contextlib.contextmanager
def asleep(job, model, folder):
    if job.sharded:
        zeroshard.sleep(model, folder)
    yield
    if job.sharded:
        zeroshard.wake(model)


def with_things_kept(job, folder):
    model, optimizer = job.prepare(network())
    model.head.weight.register_hook(lambda gradient: 2 * gradient)
    train(job, model, optimizer, 1)
    views = [model.blocks[0].up.weight.detach()[1], model.blocks[-1].running_var[2:]]
    job.backward(loss_of(model, job))
    with asleep(job, model, folder):
        model.zero_grad()
    train(job, model, optimizer, 1)
    with asleep(job, model, folder):
        pass
    with torch.no_grad():
        model.head.bias.add_(1)
        model.blocks[2].up.bias.data = torch.ones(2 * WIDTH - 1, device=job.device)
    with asleep(job, model, folder):
        pass
    return train(job, model, optimizer, 2), [view.clone() for view in views], model


@everywhere
def test_views_hooks_edits_and_zero_grad_mean_what_they_do_awake(ranks, tmp_path, setup):
    compare(ranks, with_things_kept, setup, tmp_path)


def warned(job):
    model, _ = job.prepare(Net(2, 512))
    view = model.blocks[0].up.weight.detach()
    with warnings_logged() as warnings:
        zeroshard.sleep(model)
    assert view.isfinite().all() and zeroshard.stats(model).param_bytes >= view.nbytes
    return list(warnings)


def test_memory_that_a_view_holds_is_reported(ranks):
    assert "views of the model's tensors are kept" in run(ranks, warned, EMU, stage=2)[0][0]


def failing(job, folder):
    model, optimizer = job.prepare(network())
    train(job, model, optimizer, 1)
    if job.sharded:
        with pytest.raises((zeroshard.StorageError, zeroshard.RankError), match="Cannot make"):
            zeroshard.sleep(model, folder / "file/inside" if job.rank else folder)
    train(job, model, optimizer, 1)
    if job.sharded:
        zeroshard.sleep(model)
        before = in_use()
        with (
            emulator.memory_limit(before + (2048 if job.rank else 1 << 30)),
            pytest.raises((torch.OutOfMemoryError, zeroshard.RankError), match="out of memory") as caught,
        ):
            zeroshard.wake(model)
        assert in_use() == before, caught
        zeroshard.wake(model)
    return train(job, model, optimizer, 1), model


@sampled(EMULATOR_SETUPS, count=1)
def test_a_failure_on_one_rank_changes_nothing_on_any(ranks, tmp_path, setup):
    (tmp_path / "file").touch()
    compare(ranks, failing, setup, tmp_path)


def at_the_wrong_time(job):
    (model, _), (other, _) = job.prepare(Net()), job.prepare(Net())
    with (
        zeroshard.gathered(model),
        pytest.raises(zeroshard.UnsupportedError, match=r"inside `with zeroshard\.gathered"),
    ):
        zeroshard.sleep(model)
    with pytest.raises(zeroshard.UnsupportedError, match="for different models"):
        zeroshard.sleep(other if job.rank else model)
    with pytest.raises(zeroshard.ConfigError, match="takes a path"):
        zeroshard.sleep(model, True)
    with pytest.raises(zeroshard.ConfigError, match="has not been through shard"):
        zeroshard.wake(Net())
    model.blocks[1].up.register_forward_hook(lambda *_: zeroshard.sleep(model))
    with pytest.raises(zeroshard.UnsupportedError, match="inside a forward"):
        loss_of(model, job)


def test_mistakes_are_named(ranks):
    run(ranks, at_the_wrong_time, {"ranks": 2, "stage": 3})

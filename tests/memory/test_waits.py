"""What `stats` says that the last step waited for. On the emulator the times are modelled, so they are exact."""

import importlib
import time
from unittest import mock

import pytest
import torch

import zeroshard
from tests.memory.mixed import step, wide
from tests.reference import run

CAUSES = ("gather", "reduce", "offload", "rank")
BYTES = 4 * 4 * 128 * 129  # of the model's weights
SLOW = 1e6  # bytes a second, at which all else takes next to no time


def waits_of(model):
    stats = zeroshard.stats(model)
    return {cause: getattr(stats, f"{cause}_wait_secs") for cause in CAUSES}


def modelled(job, rate, steps=3):
    from tests import emulator

    model, optimizer = job.prepare(wide(128, 4))
    before = waits_of(model)
    with emulator.set_rate(rate, SLOW):
        for _ in range(steps):
            torch.accelerator.synchronize()
            start = emulator.clock()
            step(model, optimizer)
        torch.accelerator.synchronize()
    assert set(before.values()) == {0}
    return waits_of(model), emulator.clock() - start


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_slow_link_shows_as_gathers_and_reductions_that_add_up_to_the_step(ranks, stage):
    for waits, seconds in run(ranks, modelled, {"ranks": 2, "stage": stage, "device": "emu"}, "link_bandwidth"):
        assert waits["gather"] + waits["reduce"] == pytest.approx(seconds, rel=0.02)
        assert min(waits["gather"], waits["reduce"]) > 0.1 * seconds and waits["offload"] == 0
        if stage < 3:  # each rank sends half of the gradients, and half of the new weights
            assert [waits["gather"], waits["reduce"]] == pytest.approx([BYTES / 2 / SLOW] * 2, rel=0.05)


@pytest.mark.parametrize(
    ("stage", "memory", "rate"),
    [
        (2, {"optimizer_offloading": True}, "copy_bandwidth"),
        (2, {"optimizer_offloading": True}, "thread_bandwidth"),
        (3, {"parameter_offloading": True}, "copy_bandwidth"),
        (3, {"cpu_offloading": True, "step_on_device": True}, "copy_bandwidth"),
        (3, {"activation_offloading": True}, "copy_bandwidth"),
    ],
    ids=str,
)
def test_slow_copies_or_a_slow_host_show_as_offload(ranks, stage, memory, rate):
    for waits, seconds in run(ranks, modelled, {"ranks": 2, "stage": stage, "device": "emu"}, rate, memory=memory):
        assert 0.6 * seconds < waits["offload"] <= seconds
        assert waits["gather"] + waits["reduce"] < 0.1 * seconds


def with_late_steps(job):
    """The host steps on a thread, and the next forward pass comes before it is done."""
    from tests import emulator

    module = importlib.import_module("torch.optim.sgd")
    model, optimizer = job.prepare(wide(128, 4))
    late = lambda *args, sgd=module.sgd, **kwargs: (time.sleep(0.2), sgd(*args, **kwargs))  # noqa: E731
    with emulator.set_rate("thread_bandwidth", SLOW), mock.patch.object(module, "sgd", late):
        for _ in range(3):
            step(model, optimizer)
        return waits_of(model)


def test_waiting_for_a_step_that_runs_beside_forward_shows_as_offload(ranks):
    for waits in run(
        ranks, with_late_steps, {"ranks": 2, "stage": 3, "device": "emu"}, memory={"cpu_offloading": True}
    ):
        assert waits["offload"] > BYTES / 2 / SLOW > 10 * (waits["gather"] + waits["reduce"])


def stops_of_the_host(job):
    from tests import emulator

    model, optimizer = job.prepare(wide(128, 4))
    x = job.data(2, 128)
    for _ in range(4):
        before = len(emulator.syncs()) + len(emulator.polls())
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return len(emulator.syncs()) + len(emulator.polls()) - before, waits_of(model)["reduce"] > 0


@pytest.mark.parametrize("stage", [1, 3])
def test_timing_the_waits_never_stops_the_host(ranks, stage):
    assert run(ranks, stops_of_the_host, {"ranks": 2, "stage": stage, "device": "emu"}) == [[0, True]] * 2


def with_a_late_rank(job, seconds):
    model, optimizer = job.prepare(wide(128, 4))
    step(model, optimizer)
    model(job.data(2, 128)).sum().backward()
    time.sleep(seconds * job.rank)
    optimizer.step()
    late = waits_of(model)
    start = time.perf_counter()
    step(model, optimizer)
    return late, waits_of(model), time.perf_counter() - start


@pytest.mark.parametrize("link", [{"transport": "shared_memory"}, {"transport": "network"}, {"device": "emu"}], ids=str)
def test_a_late_rank_shows_on_the_others_and_only_for_that_step(ranks, link):
    late, following, seconds = run(ranks, with_a_late_rank, {"ranks": 2, "stage": 3, **link}, 0.6)[0]
    assert late["rank"] > 0.3 and following["rank"] <= seconds


@pytest.mark.parametrize("offloaded", [False, True])
def test_cpu_ranks_time_their_transfers_and_their_files(ranks, tmp_path, offloaded):
    memory = {"offload_dir": tmp_path} if offloaded else {}
    setup = {"ranks": 2, "stage": 3, "transport": "network", "memory": memory}
    for _, waits, seconds in run(ranks, with_a_late_rank, setup, 0):
        assert waits["gather"] > 0 and waits["reduce"] > 0 and (waits["offload"] > 0) == offloaded
        assert waits["gather"] + waits["reduce"] + waits["offload"] < seconds

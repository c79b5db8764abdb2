import contextlib
import errno
from unittest import mock

import pytest
from torch import nn

import zeroshard
from tests.logs import warnings_logged
from tests.models import WIDTH, Net, train
from tests.reference import compare, full, on_each_device, run
from zeroshard._engine import sharded_of
from zeroshard._engine.comm.segment import Neighbour


def bytes_of_a_step(job):
    """Over the bytes of the parameters, times (N - 1) / N."""
    model = nn.Sequential(nn.Linear(WIDTH, 64), Net(width=64))
    size = sum(parameter.nbytes for parameter in model.parameters())
    model, optimizer = job.prepare(model)
    train(job, model, optimizer, steps=1)
    before = zeroshard.stats(model).bytes_sent
    train(job, model, optimizer, steps=2)
    return (zeroshard.stats(model).bytes_sent - before) / 2 / (size * (job.size - 1) / job.size)


@on_each_device
@pytest.mark.parametrize("size", [2, full(3)])
@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({"stage": 1}, 1.96, 2.04),
        ({"stage": 2}, 1.96, 2.04),
        ({"stage": 3}, 2.5, 3.0),
        ({"stage": 3, "reshard_after_forward": False}, 1.96, 2.04),
    ],
    ids=str,
)
def test_a_step_sends_the_parameters_twice_and_at_stage_3_at_most_thrice(ranks, size, device, settings, least, most):
    for times in run(ranks, bytes_of_a_step, {"ranks": size, "transport": "network"}, device=device, **settings):
        assert least <= times <= most


def asks_to_keep_units_gathered(job):
    with warnings_logged() as warnings:
        job.prepare(Net(), reshard_after_forward=False)
    return warnings


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ({"stage": 2}, 1),
        ({"stage": 3, "transport": "shared_memory"}, 1),
        ({"stage": 3, "shard_size": 1}, 1),
        ({"stage": 3, "transport": "network"}, 0),
    ],
    ids=str,
)
def test_keeping_units_gathered_says_once_that_it_does_nothing_where_none_is(ranks, settings, lines):
    first, second = run(ranks, asks_to_keep_units_gathered, {"ranks": 2, **settings})
    assert len(first) == lines and not second
    assert all("reshard_after_forward=False does nothing" in line for line in first)


def transport_of(model):
    return sharded_of(model).engine.transports[0].name


def without_shared_memory(job, obstacle):
    target = mock.patch("os.memfd_create") if obstacle == "create" else mock.patch.object(Neighbour, "open")
    with warnings_logged() as warnings, target if job.rank == 1 else contextlib.nullcontext() as broken:
        if broken is not None:
            broken.side_effect = OSError(errno.EPERM, "not in this container")
        model, optimizer = job.prepare(Net())
        train(job, model, optimizer, steps=2)
    if job.sharded:
        assert transport_of(model) == "network"
        assert len(warnings) == (job.rank == 0)
        assert all("network" in line and "not in this container" in line for line in warnings)
    return model


@pytest.mark.parametrize("obstacle", ["create", "open"])
@pytest.mark.parametrize("transport", ["auto", "shared_memory"])
def test_if_one_rank_cannot_share_memory_all_use_the_network_with_one_warning(ranks, obstacle, transport):
    compare(ranks, without_shared_memory, {"ranks": 3, "stage": 3, "transport": transport}, obstacle)


def transport_name(job):
    return transport_of(job.prepare(Net())[0])


def test_cpu_ranks_of_one_host_share_memory_unless_told_otherwise(ranks):
    assert run(ranks, transport_name, {"ranks": 2}) == ["shared_memory"] * 2
    assert run(ranks, transport_name, {"ranks": 2}, transport="network") == ["network"] * 2

"""The emulator has teeth: each line that orders streams is taken out in turn, and it must then report a race."""

import contextlib
import inspect
import pkgutil
import sys
import textwrap
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests import devices, emulator
from tests.memory.measure import drop_old_models
from tests.memory.mixed import step, wide
from tests.ranks import RankPool
from tests.reference import run
from zeroshard._engine import sharded_of

WIDTH = 64
OFFLOAD = {"memory": {"cpu_offloading": True}}
OPTIMIZER_ONLY = {"stage": 2, **OFFLOAD}


def trains(job):
    model, optimizer = job.prepare(wide(WIDTH, 4))
    for _ in range(3):
        step(model, optimizer)
    return model


def stops_with_a_prefetch_in_flight(job, stream=None):
    model = trains(job)
    engine = sharded_of(model).engine
    for unit in engine.units:  # so that it learns what follows
        engine.unsharder.parameters(unit)
    engine.unsharder.rest()
    engine.unsharder.parameters(engine.units[0])  # outside a pass, at whose end later transfers would be awaited
    with stream or contextlib.nullcontext():
        engine.unsharder.rest()
    torch.zeros(WIDTH, device=job.device)


def goes_on_in_another_stream(job):
    stops_with_a_prefetch_in_flight(job, torch.Stream())


def reads_alone(job):
    """A norm, since the emulator sees the host compute on a download, and does not see gloo send one."""
    model = trains(job)
    if job.rank == 0:
        torch.linalg.vector_norm(model[0].weight.detach())
    dist.barrier(devices.host_group())


ACCELERATOR = "device.devices:Accelerator"
SAFEGUARDS = {
    "a transfer follows compute": (ACCELERATOR, "launch", "side.wait_stream(compute)", trains, {}),
    "compute follows a transfer": (ACCELERATOR, "wait", "compute.wait_event(work.event)", trains, {}),
    "so does the allocating stream": (
        *(ACCELERATOR, "wait", "work.origin.wait_event(work.event)"),
        *(goes_on_in_another_stream, {}),
    ),
    "a download follows the step": (ACCELERATOR, "to_host", "self.synchronize(after)", reads_alone, {}),
    "a send follows its download": (ACCELERATOR, "to_host", "self.synchronize(Work(", reads_alone, {}),
    "a gather is awaited": ("runtime.unsharder:Unsharder", "_arrived", "self._transfers.wait(", trains, {}),
    "so is an unused prefetch": (
        *("runtime.unsharder:Unsharder", "_abandon", "self._arrived"),
        *(stops_with_a_prefetch_in_flight, {}),
    ),
    "a reduction is awaited": ("runtime.reductions:Reductions", "drain", "self._transfers.wait(", trains, {}),
    "new weights are awaited": ("runtime.stepper:Stepper", "_finish", "self._transfers.wait(", trains, {"stage": 2}),
    "the host awaits gradients": (
        *("runtime.meetings:Meetings", "finalize", "transfers.device.synchronize("),
        *(trains, OFFLOAD),
    ),
    "the host awaits weights": (
        *("runtime.stepper:Stepper", "_opened", "self._device.synchronize("),
        *(trains, OPTIMIZER_ONLY),
    ),
    "a gather awaits the host's step": (
        *("runtime.offers:Offers", "_stored", "self._transfers.await_update("),
        *(trains, OFFLOAD),
    ),
}


def races_of(job, name, removed):
    """With `removed`, the safeguard's call only evaluates its arguments."""
    path, method, call, loop, _ = SAFEGUARDS[name]
    owner = pkgutil.resolve_name(f"zeroshard._engine.{path}")
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert source.count(call) == 1, f"{method} has changed"
    function = call.partition("(")[0]
    changed = source.replace(call, call.replace(function, "(lambda *_: None)")) if removed else source
    exec(changed, vars(sys.modules[owner.__module__]), made := {})
    with mock.patch.object(owner, method, made[method]):
        loop(job)
        dist.barrier(devices.host_group())
    torch.accelerator.synchronize()
    drop_old_models()
    races = emulator.races()
    emulator.reset()
    return len(races)


@pytest.fixture(scope="module")
def own_ranks():
    """What races may leave behind must not reach other tests."""
    pool = RankPool(2, "emu")
    yield lambda *_: pool
    pool.close()


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_there_is_a_race_without_the_safeguard_and_none_with_it(own_ranks, name):
    setup = {"ranks": 2, "device": "emu", "stage": 3, "optimizer": "adamw", "overlap": {"sync_timeout_secs": 20}}
    setup |= SAFEGUARDS[name][-1]
    assert run(own_ranks, races_of, setup, name, False) == [0, 0]
    assert any(run(own_ranks, races_of, setup, name, True))

"""Memory is given back only when the device has finished with it. A race fails any test on the emulator."""

import contextlib

import pytest
import torch

import zeroshard
from tests.memory.measure import device_growth, drop_old_models
from tests.memory.mixed import step, wide
from tests.reference import full, run

WIDTH = 64
UNIT = 4 * WIDTH * (WIDTH + 1)


def forward_only(model, x):
    model(x)


def half_a_forward_pass(model, x):
    model[1](model[0](x))


def failed_forward_pass(model, x):
    model[2].register_forward_pre_hook(lambda *_: {}["missing"])
    with contextlib.suppress(KeyError):
        model(x)


def backward_without_a_step(model, x):
    model(x).sum().backward()


def forward_and_defragment(model, x):
    model(x)
    zeroshard.defragment(model)
    torch.zeros(UNIT, device=x.device)


def is_deleted_after(job, last_use):
    with device_growth() as memory:
        model, optimizer = job.prepare(wide(WIDTH, 5))
        for _ in range(2):  # the second one prefetches, since it knows the order of the units
            step(model, optimizer)
        last_use(model, job.data(2, WIDTH))
        del model, optimizer
        drop_old_models()
        torch.zeros(UNIT, device=job.device)  # it may get the blocks that have just been freed
    return memory.end


@pytest.mark.parametrize("offload", [True, full(False)])
@pytest.mark.parametrize(
    "last_use",
    [forward_only, half_a_forward_pass, failed_forward_pass, backward_without_a_step, forward_and_defragment],
)
def test_a_model_may_be_deleted_with_transfers_in_flight_and_leaves_no_memory(ranks, last_use, offload):
    setup = {"ranks": 2, "device": "emu", "stage": 3, "memory": {"cpu_offloading": offload}}
    assert max(run(ranks, is_deleted_after, setup, last_use)) < UNIT / 2

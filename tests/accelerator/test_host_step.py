"""The step that a thread makes on the host, during the next forward pass."""

import copy
import functools
import threading

import pytest
import torch

from tests.models import Net, loss_of
from tests.reference import compare
from zeroshard._engine import sharded_of

OFFLOADED = {"ranks": 2, "device": "emu", "stage": 3, "memory": {"cpu_offloading": True}}
EDITS = {
    "a tensor": ({"weight_decay": torch.tensor(1.0)}, lambda group: group["weight_decay"].mul_(3)),
    "tensors in a tuple": (
        {"betas": (torch.tensor(0.9), torch.tensor(0.99))},
        lambda group: group["betas"][0].mul_(0.5),
    ),
    "a list": ({"betas": [0.9, 0.99]}, lambda group: group["betas"].__setitem__(0, group["betas"][0] / 2)),
}


def edits_a_setting(job, case):
    settings, edit = EDITS[case]
    model = Net(depth=1)
    model, optimizer = job.shard(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, foreach=False))
    optimizer.param_groups[0].update(copy.deepcopy(settings))
    for _ in range(3):
        job.backward(loss_of(model, job))
        edited = threading.Event()
        if job.sharded:  # the thread is busy until the edit has been made
            sharded_of(model).engine.transfers.context.steps.submit(functools.partial(edited.wait, 10))
        optimizer.step()
        edit(optimizer.param_groups[0])
        edited.set()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("case", EDITS)
def test_it_has_the_settings_of_the_moment_of_the_call(ranks, case):
    compare(ranks, edits_a_setting, OFFLOADED, case)

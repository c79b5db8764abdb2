import pytest
import torch

import zeroshard
from tests.models import Net, train
from tests.reference import compare, run


class NormalisedSgd(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * parameter.grad / parameter.grad.norm()


def _replace_the_optimizer(job):
    model, optimizer = job.prepare(Net())
    held = []
    for _ in range(3):
        train(job, model, optimizer)
        held.append(zeroshard.stats(model).optimizer_bytes)
        optimizer = job.optimizer(model.parameters())
    return held


def test_a_dropped_optimizer_gives_its_state_back(ranks):
    for held in run(ranks, _replace_the_optimizer, {"ranks": 2, "stage": 2, "optimizer": "adamw"}):
        assert held[0] == held[1] == held[2] > 0


def _declare_the_scope_first(job):
    model, _ = job.shard(Net(), optimizer_scope="tensor")
    train(job, model, NormalisedSgd(model.parameters()))
    return model


@pytest.mark.parametrize("stage", [1, 3])
def test_a_declared_scope_holds_for_an_optimizer_made_later(ranks, stage):
    compare(ranks, _declare_the_scope_first, {"ranks": 2, "stage": stage})


class RebindingSgd(NormalisedSgd):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


def _rebind(job):
    model = Net()
    train(job, *job.shard(model, RebindingSgd(model.parameters()), optimizer_scope="element"))
    return model


@pytest.mark.parametrize("stage", [1, 3])
def test_an_optimizer_may_assign_to_data(ranks, stage):
    compare(ranks, _rebind, {"ranks": 3, "stage": stage})


def _read_half_cleared_state(job):
    model, optimizer = job.prepare(Net())
    train(job, model, optimizer, steps=1)
    if job.rank == 0:
        optimizer.state.clear()
        with pytest.raises(zeroshard.UnsupportedError) as caught:
            optimizer.state_dict()
    torch.distributed.barrier()
    return str(caught.value) if job.rank == 0 else None


def test_state_that_only_some_ranks_hold_is_not_given_out_as_whole(ranks):
    assert "Only some ranks" in run(ranks, _read_half_cleared_state, {"ranks": 2, "stage": 2})[0]

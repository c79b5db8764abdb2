"""`ignore=`: each rank keeps its own values, gradients and state for what it names."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from tests import devices
from tests.meshes.test_training import SignDescent
from tests.reference import everywhere, run


def build(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), nn.Linear(6, 2))


def keeps_its_own(job, stock):
    make = job.optimizer if stock else SignDescent
    model = build(job.rank).to(job.device)
    references = [build(rank).to(job.device) for rank in range(job.size)]
    for reference in references[1:]:
        reference[0], reference[2].weight = references[0][0], references[0][2].weight
    shared = [*references[0][0].parameters(), references[0][2].weight]
    plain = make(nn.ModuleList(references).parameters())
    own = model[1][0].weight
    model, optimizer = job.shard(model, make(model.parameters()), ignore=[model[1], model[2].bias])
    assert type(own) is nn.Parameter and "__deepcopy__" not in vars(model[1])
    for step in range(3):
        batches = torch.randn(job.size, 4, 6, generator=torch.Generator().manual_seed(step)).to(job.device)
        model(batches[job.rank]).square().mean().backward()
        sum(reference(x).square().mean() for reference, x in zip(references, batches, strict=True)).backward()
        for parameter in shared:
            parameter.grad /= job.size
        norms = [nn.utils.get_total_norm([p.grad for p in m.parameters()]) for m in (model, references[job.rank])]
        torch.testing.assert_close(*norms)
        for each, parameters in ((optimizer, model.parameters()), (plain, nn.ModuleList(references).parameters())):
            nn.utils.clip_grad_value_(parameters, 0.2)
            each.step()
            each.zero_grad()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    expected = references[job.rank].state_dict()
    torch.testing.assert_close(model.state_dict(), expected, check_device=False, rtol=1e-3, atol=1e-4)
    dist.barrier(devices.host_group())


@pytest.mark.parametrize("stock", [True, False])
@everywhere
def test_ignored_parts_train_on_their_own_ranks_data(ranks, setup, stock):
    run(ranks, keeps_its_own, setup, stock)


def computes_in_its_own_dtype(job):
    model = build(0)
    job.shard(model, ignore=model[1], precision="bf16")
    return model(job.data(4, 6)).dtype, model[1][0].weight.dtype


def test_precision_leaves_an_ignored_module_in_fp32(ranks):
    assert run(ranks, computes_in_its_own_dtype, {"ranks": 2, "stage": 3}) == [[torch.bfloat16, torch.float32]] * 2


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        ("0.weight", "takes modules, module classes and parameters, not '0.weight'"),
        ([nn.Conv2d], "names Conv2d, but the model holds no such module"),
        ([torch.ones(3)], r"shape \[3\] that is no parameter"),
    ],
)
def test_what_is_not_in_the_model_is_refused(ignore, message):
    with pytest.raises(zeroshard.ConfigError, match=message):
        zeroshard.shard(build(0), ignore=ignore)

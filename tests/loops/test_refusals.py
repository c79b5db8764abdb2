"""What cannot give the reference's result is refused by name, and training can go on afterwards."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.loops.setups import at_each_stage, at_stage_3
from tests.models import WIDTH, Net, loss_of, train
from tests.reference import compare, everywhere, run
from zeroshard import UnsupportedError


def misuse(job):
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=1)
    assert model.float().to(job.device.type).to(f"{job.device.type}:{job.device.index or 0}") is model
    if job.sharded:
        with pytest.raises(UnsupportedError, match=r"stem\.weight is sharded"):
            model.double()
        with pytest.raises(UnsupportedError, match=r"blocks\.1\.norm\.weight is sharded"):
            model.blocks[1].to_empty(device="meta")
        for again in (model, model.blocks[0], nn.Sequential(model)):
            with pytest.raises(UnsupportedError, match="already sharded"):
                job.shard(again)
        with pytest.raises(UnsupportedError, match="DistributedDataParallel"):
            DistributedDataParallel(model)
        model.head.extra = nn.Parameter(torch.ones(2, device=job.device))
        with pytest.raises(UnsupportedError, match=r"head\.extra was added"):
            optimizer.step()
        with pytest.raises(UnsupportedError, match="before shard"):
            optimizer.add_param_group({"params": [model.head.extra]})
        del model.head.extra
    train(job, model, optimizer, steps=2)
    return model, optimizer


@everywhere
def test_changes_that_would_part_the_ranks_are_refused_and_harm_nothing(ranks, setup):
    compare(ranks, misuse, setup)


def gradients_by_hand(job):
    model, optimizer = job.prepare(Net(depth=2))
    parameters = list(model.parameters())
    own = torch.autograd.grad(loss_of(model, job), parameters)
    assert all(p.grad is None for p in parameters)
    for parameter, gradient in zip(parameters, own, strict=True):
        parameter.grad = gradient.clone()
    if not job.sharded:
        job.average()
    optimizer.step()
    model.zero_grad()
    job.backward(loss_of(model, job), inputs=list(model.blocks[1].parameters()))
    optimizer.step()
    return own, model


@at_each_stage
def test_autograd_grad_is_this_ranks_own_and_is_averaged_once_assigned(ranks, setup):
    compare(ranks, gradients_by_hand, setup)


@pytest.mark.filterwarnings("ignore")
def unshardable(job):
    for values in (
        torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        torch.ones(3).to_sparse(),
    ):
        model = Net(depth=2)
        model.head.bias = nn.Parameter(values, requires_grad=False)
        with pytest.raises(UnsupportedError, match=r"head\.bias is a"):
            job.prepare(model)
        assert all(type(p) is nn.Parameter for p in model.stem.parameters())


def test_parameters_that_are_not_plain_and_dense_are_refused_at_shard(ranks):
    run(ranks, unshardable, {"ranks": 2, "stage": 3})


def hooks_that_need_a_whole_gradient(job):
    model, optimizer = job.prepare(Net(depth=2))
    with pytest.raises(UnsupportedError, match="create_graph"):
        loss_of(model, job).backward(create_graph=True)
    handle = model.head.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(UnsupportedError, match=r"head\.bias has a post-accumulate"):
        loss_of(model, job).backward()
    handle.remove()
    model.zero_grad()
    handle = model.stem.weight.register_hook(lambda _: model.head.bias.grad.norm())
    with pytest.raises(UnsupportedError, match=r"head\.bias\.grad .* before backward has ended"):
        loss_of(model, job).backward()
    handle.remove()
    model.zero_grad()
    train(job, model, optimizer)


@at_each_stage
def test_uses_of_a_gradient_in_the_middle_of_backward_are_refused(ranks, setup):
    run(ranks, hooks_that_need_a_whole_gradient, setup)


def parametrizing_late(job):
    model, optimizer = job.prepare(Net(depth=2))
    with pytest.raises(UnsupportedError, match=r"head\.weight.* is sharded"):
        nn.utils.parametrizations.spectral_norm(model.head)
        train(job, model, optimizer)


@at_each_stage
def test_a_parametrization_after_shard_is_refused(ranks, setup):
    run(ranks, parametrizing_late, setup)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def writing_in_forward(job):
    for layer, x in [
        (Clamping(WIDTH, WIDTH), job.data(2, WIDTH)),
        (nn.Embedding(5, WIDTH, max_norm=0.1), torch.tensor([job.rank], device=job.device)),
    ]:
        model, _ = job.prepare(nn.Sequential(layer))
        with pytest.raises(UnsupportedError, match=r"0\.weight.* inside forward"):
            model(x)


@at_stage_3
def test_stage_3_refuses_a_write_to_a_weight_inside_forward(ranks, setup):
    run(ranks, writing_in_forward, setup)

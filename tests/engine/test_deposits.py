"""Weights that are large enough for backward to write their gradients straight into the unit's buffer."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import zeroshard
from tests.loops.setups import at_each_stage
from tests.reference import compare, run

SIDE = 513


class Flipped(nn.Module):
    """A weight of shape (in, out), as GPT-2's layers have."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(SIDE, SIDE + 2) / SIDE**0.5)
        self.bias = nn.Parameter(torch.randn(SIDE + 2))

    def forward(self, x):
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).unflatten(0, x.shape[:2])


class Doubled(nn.Linear):
    """Uses its weight a second time, in a way that is left to autograd."""

    def forward(self, x):
        return super().forward(x) + self.weight[:, 0]


class Recomputing(nn.Linear):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False).clone()


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(SIDE + 5, SIDE, padding_idx=-1)
        self.layers = nn.ModuleList(
            [nn.Linear(SIDE, SIDE), Flipped(), Doubled(SIDE + 2, SIDE), Recomputing(SIDE, SIDE)]
        )
        self.head = nn.Linear(SIDE, SIDE + 5, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, call=lambda layer, x: layer(x)):
        x = self.embedding(tokens)
        for layer in [self.layers[0], *self.layers]:
            x = call(layer, x).tanh_()
        return self.head(x).mul_(0.1)


def tokens():
    return torch.cat([torch.randint(4, (2, 3)), torch.full((2, 1), SIDE + 4)], dim=1)  # repeats, and padding


def plain(job, model):
    return model(tokens()).square().mean()


def recomputed(job, model):
    def call(layer, x):
        return checkpoint(layer, x, use_reentrant=bool(job.rank)).clone()

    return model(tokens(), call).square().mean()


def hooked_after_forward(job, model):
    loss = plain(job, model)
    hook = model.layers[0].weight.register_hook(lambda gradient: hook.remove() or gradient.clamp(-1e-3, 1e-3))
    return loss


def frozen_after_forward(job, model):
    loss = plain(job, model.requires_grad_())
    model.layers[0].weight.requires_grad_(False)
    return loss


def hooked_inside_forward(job, model):
    def call(layer, x):
        result = layer(x)
        if layer is model.layers[0]:
            hook = layer.weight.register_hook(lambda gradient: hook.remove() or gradient * 2)
        return result

    return model(tokens(), call).square().mean()


def overwritten_in_backward(job, model):
    """The last layer has used a gradient, and an input, by the time that a hook overwrites both."""

    def call(layer, x):
        if layer is not model.layers[0]:
            return layer(x)
        own, beside = x.clone(), x * 1
        beside.register_hook(lambda gradient: (own.data.zero_(), gradient.data.mul_(2))[1])
        return beside + layer(own)

    return model(tokens(), call).square().mean()


def counted_in_forward_only(job, model):
    def call(layer, x):
        with FlopCounterMode(display=False):
            return checkpoint(layer, x, use_reentrant=False).clone()

    return model(tokens(), call).square().mean()


def penalised(job, model):
    loss = plain(job, model)
    gradients = torch.autograd.grad(loss, [model.layers[1].weight, model.embedding.weight], create_graph=True)
    return loss + sum(gradient.square().sum() for gradient in gradients)


def probed_first(job, model):
    loss = plain(job, model)
    (gradient,) = torch.autograd.grad(loss, model.layers[0].weight, retain_graph=True)
    return loss * gradient.norm()


def training(job, loss_of):
    model, optimizer = job.prepare(Wide())
    for _ in range(2):
        with job.no_sync(model):
            job.backward(loss_of(job, model))
        job.backward(loss_of(job, model))
        gradients = [None if p.grad is None else p.grad[::37].clone() for p in model.parameters()]
        optimizer.step()
        model.zero_grad()
    return gradients, [p.detach()[::37].clone() for p in copy.deepcopy(model).parameters()]


@at_each_stage
@pytest.mark.parametrize(
    "loss_of",
    [
        plain,
        recomputed,
        hooked_after_forward,
        hooked_inside_forward,
        overwritten_in_backward,
        counted_in_forward_only,
        frozen_after_forward,
        penalised,
        probed_first,
    ],
)
def test_large_weights_get_the_references_gradients(ranks, setup, loss_of):
    compare(ranks, training, setup, loss_of, optimizer="sgd")


def largest_allocation(job):
    model, _ = job.prepare(nn.Sequential(nn.Embedding(SIDE, SIDE), nn.Linear(SIDE, SIDE), Flipped()))
    loss = model(torch.randint(SIDE, (2, 3))).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        loss.backward()
    return max(event.cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_backward_allocates_no_gradient_for_them(ranks, stage):
    for nbytes in run(ranks, largest_allocation, {"ranks": 2, "stage": stage}):
        assert 0 < nbytes < SIDE * SIDE


def changes_a_shared_gradient(job):
    model, _ = job.prepare(nn.Sequential(nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE)), units=[nn.Sequential])
    first = model[0](job.data(SIDE))
    first.register_hook(lambda gradient: gradient.mul_(2))
    with pytest.raises(zeroshard.UnsupportedError) as error:
        (first + model[1].bias).square().sum().backward()
    return str(error.value)


def test_a_gradient_that_a_hook_overwrites_before_it_is_used_is_refused_by_name(ranks):
    for text in run(ranks, changes_a_shared_gradient, {"ranks": 2, "stage": 2}):
        assert "1.bias" in text

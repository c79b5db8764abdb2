"""Stage 3 lets go of a unit's weights after its forward pass, and of every copy of them that autograd would keep."""

import contextlib

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import zeroshard
from tests import emulator
from tests.memory.measure import allocated, drop_old_models
from tests.reference import compare, full, run

STAGE_3 = {"ranks": 2, "device": "emu", "stage": 3}
WIDTH, DEPTH = 128, 12
UNIT = 4 * 4 * WIDTH * WIDTH  # each block has four square matrices, or as many elements
MOST_UNITS = 3.5  # the half is for activations


class Block(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, x):
        return x + self.run(self.layer, x).tanh()


def linear():
    return Block(nn.Linear(WIDTH, 4 * WIDTH), lambda layer, x: layer(x)[:, :WIDTH])


def convolution():
    return Block(nn.Conv1d(WIDTH, WIDTH, 4, padding=2), lambda layer, x: layer(x.T)[:, :2].T)


def attention():
    return Block(nn.MultiheadAttention(WIDTH, 1), lambda layer, x: layer(x, x, x, need_weights=False)[0])


def transposed():
    """Autocast is given a view of the weight, which it never caches."""
    return Block(nn.Linear(WIDTH, 4 * WIDTH, bias=False), lambda layer, x: (x @ layer.weight.T)[:, :WIDTH])


def stack(block):
    return nn.Sequential(*(block() for _ in range(DEPTH)))


def tied():
    model = stack(linear)
    model[-1].layer.weight = model[0].layer.weight
    return model


MODELS = {
    "linear": lambda: stack(linear),
    "convolution": lambda: stack(convolution),
    "attention": lambda: stack(attention),
    "transposed": lambda: stack(transposed),
    "tied": tied,
    "frozen": lambda: nn.Sequential(linear(), *stack(linear).requires_grad_(False)),
}


@contextlib.contextmanager
def autocast_inside_hooks():
    with CONTEXTS["hooks"](), CONTEXTS["bf16"]():
        yield


CONTEXTS = {
    "plain": contextlib.nullcontext,
    "bf16": lambda: torch.autocast("emu", torch.bfloat16),
    "fp16": lambda: torch.autocast("emu", torch.float16),
    "bf16, no cache": lambda: torch.autocast("emu", torch.bfloat16, cache_enabled=False),
    "hooks": lambda: saved_tensors_hooks(lambda tensor: [tensor.detach()], lambda packed: packed[0]),
    "save_on_cpu": save_on_cpu,
    "hooks, bf16": autocast_inside_hooks,
}


def units_beside_the_shards(model, start):
    stats = zeroshard.stats(model)
    return (allocated() - start - stats.param_bytes - stats.grad_bytes - stats.optimizer_bytes) / UNIT


def trains_inside(job, name, context):
    if job.sharded:
        drop_old_models()
    start = allocated()
    model, optimizer = job.prepare(MODELS[name](), units=[Block])
    losses = []
    for _ in range(2):
        downloaded = emulator.counters()["bytes_to_host"]
        with CONTEXTS[context]():
            loss = model(job.data(2, WIDTH)).float().square().mean()
            if job.sharded:  # here, since autocast empties its cache on the way out
                on_the_host = (emulator.counters()["bytes_to_host"] - downloaded) / UNIT
                held = units_beside_the_shards(model, start) + on_the_host
                assert held <= MOST_UNITS, f"{held:.1f} units are held after forward"
                assert on_the_host > 0 or context != "save_on_cpu", "the activations have stayed on the device"
        job.backward(loss)
        optimizer.step()
        model.zero_grad()
        losses.append(loss.detach())
    return losses, model


QUICK = {"linear": ["plain", "hooks, bf16", "save_on_cpu"], "tied": ["bf16"], "attention": ["bf16"]}


@pytest.mark.parametrize(
    ("name", "context"),
    [
        (name, context) if context in QUICK.get(name, ()) else full(name, context)
        for name in MODELS
        for context in CONTEXTS
    ],
)
def test_at_most_three_units_are_held_after_forward_and_the_numbers_stay(ranks, name, context):
    # Unsharded, autocast's cache makes one copy for both uses of a tied weight, and so sums their gradients in 16 bits.
    rounded = name == "tied" and context in ("bf16", "fp16", "hooks, bf16")
    compare(ranks, trains_inside, STAGE_3, name, context, tolerance=2e-3 if rounded else 2e-5)


def held_after_evaluating(job):
    drop_old_models()
    start, held = allocated(), []
    model, optimizer = job.prepare(stack(linear), units=[Block])
    for mode in (torch.inference_mode, torch.no_grad):
        model(job.data(2, WIDTH)).sum().backward()
        model(job.data(2, WIDTH))
        optimizer.step()
        with mode(), CONTEXTS["bf16"]():
            model(job.data(2, WIDTH))
        held.append(units_beside_the_shards(model, start))
    return max(held)


def test_no_unit_stays_gathered_after_an_evaluation(ranks):
    assert max(run(ranks, held_after_evaluating, STAGE_3)) < 0.5

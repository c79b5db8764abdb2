"""A run that starts under a peer and goes on under zeroshard, or the other way round."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import zeroshard
from tests import devices
from tests.checkpoint.runs import same
from tests.optimizers.runs import numbers
from zeroshard import CheckpointError

OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01, eps=1e-4),
    "adam": lambda groups: torch.optim.Adam(groups, lr=0.01, eps=1e-4, weight_decay=0.1, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9),
    "nadam": lambda groups: torch.optim.NAdam(groups, eps=1e-4),
}


class Model(nn.Module):
    """Tied and frozen parameters, a buffer, and sizes that no number of ranks divides."""

    def __init__(self, width=5):
        super().__init__()
        self.embedding = nn.Embedding(7, width)
        self.convolution = nn.Conv1d(width, width, 3, padding=1)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.narrow = nn.Linear(width, 1)
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(width))

    def forward(self, tokens):
        x = self.frozen(self.convolution(self.embedding(tokens).T).T.tanh() + self.shift.to(self.head.weight.dtype))
        return (self.head(x) * self.narrow(x)).float().square().mean()


def make_model(seed=0, **options):
    torch.manual_seed(seed)
    return Model(**options).to(devices.current())


def make_adapted(seed=0):
    """Its tied weight is frozen, one module is held twice, and another is wrapped."""
    model = make_model(seed)
    model.embedding.requires_grad_(False)
    wrapped = checkpoint_wrapper(model.narrow, checkpoint_fn=lambda module, x: module(x))
    model.narrow = nn.Sequential(twice := nn.Linear(5, 5), twice, wrapped).to(devices.current())
    return model


def make_optimizer(model, kind="adamw"):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() > 1]}, {"params": [p for p in trained if p.dim() == 1]}]
    groups[1]["lr"] = 0.02
    return OPTIMIZERS[kind](groups)


def start(seed=0, kind="adamw", **settings):
    optimizer = make_optimizer(model := make_model(seed), kind)
    return zeroshard.shard(model, optimizer, **settings) if settings else (model, optimizer)


def batch(step):
    """All ranks get the same, so their number does not matter."""
    return ((torch.arange(9) * (step + 2) + step) % 7).to(devices.current())


def train(model, optimizer, steps):
    for step in steps:
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def state(model, optimizer):
    return numbers([model.state_dict(), optimizer.state_dict()["state"]])


def never_switched(steps=6, kind="adamw"):
    return state(*train(*start(kind=kind), range(steps)))


def takes_over(path, kind="adamw", **settings):
    """Loads a checkpoint of three steps into a run with other weights and another learning rate, and takes three."""
    model, optimizer = start(1, kind, **settings)
    optimizer.param_groups[1]["lr"] = 1.0
    extra = zeroshard.load(path, model, optimizer)
    return state(*train(model, optimizer, range(3, 6))), extra


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def refusal(path, kind="adamw", **settings):
    before = state(*train(*(run := start(1, kind, **settings)), [0]))
    with pytest.raises(CheckpointError) as error:
        zeroshard.load(path, *run)
    assert same(state(*run), before)
    return str(error.value)


def damaged_at_random(path, generator, trials):
    """Changes a byte or cuts a file short. Each load must be refused with nothing changed, or give what was saved."""
    zeroshard.load(path, *(run := start(1)))
    saved, files, refused = state(*run), sorted(p for p in path.rglob("*") if p.is_file()), 0
    for _ in range(trials):
        data = bytearray(original := (file := generator.choice(files)).read_bytes())
        position = generator.randrange(len(data))
        data[position] ^= 1 << generator.randrange(8)
        file.write_bytes(data if generator.random() < 0.8 else original[:position])
        before = state(*(run := start(1)))
        try:
            zeroshard.load(path, *run)
        except CheckpointError as error:
            refused += 1
            assert same(state(*run), before) and str(error).isprintable(), (file, position)
        else:
            assert same(state(*run), saved), (file, position)
        file.write_bytes(original)
    return refused


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)

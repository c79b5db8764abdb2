"""Running a program on real ranks, and in one unsharded process that plays all ranks."""

import contextlib
import functools
import logging
import random
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeroshard
from tests import strict
from tests.fuzz.programs import WIDTH

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3),
    "adafactor": functools.partial(torch.optim.Adafactor, eps=(1e-3, 1e-3)),  # of tensor scope
}
MEETINGS = {"backward", "skip", "clip", "step", "zero_grad", "shrink", "shrink_gathered"}


class Layer(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up = nn.Parameter(torch.randn(WIDTH, hidden))
        self.down = nn.Linear(hidden, WIDTH, bias=False)
        self.scale = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x, half=False):
        return x * self.scale if half else x * self.scale + self.down(torch.tanh(x @ self.up))


class Runner:
    """One rank's actions on ordinary models."""

    def __init__(self, program, rank):
        torch.manual_seed(program.seed)
        self.layers = [Layer(layer.hidden).requires_grad_(not layer.frozen) for layer in program.layers]
        self.models = [nn.ModuleList() for _ in program.settings]
        for layer, module in zip(program.layers, self.layers, strict=True):
            self.models[layer.model].append(module)
            if layer.tied_to is not None:
                module.scale = self.layers[layer.tied_to].scale
        self.parameters = [parameter for model in self.models for parameter in model.parameters()]
        self.optimizers = [OPTIMIZERS[program.optimizer](model.parameters()) for model in self.models]
        self.seen = []  # everything that the rank reads
        self._data = torch.Generator().manual_seed(program.seed * 4 + rank)

    def do(self, action):
        self.pause()
        getattr(self, action[0])(*action[1:])

    def pause(self):
        """Where a real rank may be late."""

    def collective(self, group):
        """They carry nothing that the program uses."""

    def accumulate(self, path):
        self.backward(path)

    def backward(self, path):
        loss = self._forward(path).square().mean()
        loss.backward()
        self.seen.append(loss.detach())

    def skip(self):
        pass

    def evaluate(self, path):
        with torch.no_grad():
            self.seen.append(self._forward(path))

    def forget(self, path):
        self.seen.append(self._forward(path).detach())

    def read(self, layer):
        self.seen.append(self.layers[layer].up.detach().clone())

    def state_dict(self):
        self.seen += [value.clone() for model in self.models for value in model.state_dict().values()]

    def gradient(self, layer):
        self.seen += [None if p.grad is None else p.grad.clone() for p in self.layers[layer].parameters()]

    def norm(self):
        self.seen.append(nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None]))

    def clip(self, order):
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters, 0.2, order))

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none):
        for model in self.models:
            model.zero_grad(set_to_none)

    def shrink(self, layer):
        with torch.no_grad():
            self.layers[layer].down.weight.mul_(0.5)

    def shrink_gathered(self, layer):
        self.shrink(layer)

    def _forward(self, path):
        x = torch.randn(2, WIDTH, generator=self._data).requires_grad_()
        for how, what in path:
            self.pause()
            if how == "collective":
                self.collective(what)
            elif how == "collective_back":
                x = x.clone()
                x.register_hook(lambda _, group=what: self.collective(group))
            elif how == "outside":
                x = x * self.layers[what].scale
            elif how in ("checkpoint", "reentrant") and torch.is_grad_enabled():
                x = checkpoint(self.layers[what], x, use_reentrant=how == "reentrant", preserve_rng_state=False)
            else:
                x = self.layers[what](x, half=how == "half")
            if x.requires_grad:
                x.register_hook(lambda _: self.pause())
        return x


class ShardedRunner(Runner):
    def __init__(self, program, rank, delays, folder):
        super().__init__(program, rank)
        self._delays = random.Random(f"{program.seed} {rank} {delays}")
        self._groups, self._blocking, self._collectives = _groups(), program.blocking, []
        for model, optimizer, settings in zip(self.models, self.optimizers, program.settings, strict=True):
            settings = settings | {"units": [Layer] if settings["units"] else None}
            if settings["memory"]["cpu_offloading"]:
                settings["memory"] = settings["memory"] | {"offload_dir": folder}
            zeroshard.shard(model, optimizer, **settings)

    def pause(self):
        if self._delays.random() < 0.03:
            time.sleep(self._delays.choice([0.001, 0.003, 0.06]))  # the last outlasts the arbiter's first probe

    def collective(self, group):
        value, group = torch.ones(1), self._groups[group]
        self._collectives.append((dist.all_reduce(value, group=group, async_op=not self._blocking), value, group))

    def finish(self):
        for work, value, group in self._collectives:
            if work is not None:
                work.wait()
            assert value == dist.get_world_size(group)
        dist.barrier()

    def accumulate(self, path):
        with contextlib.ExitStack() as stack:
            for model in self.models:
                stack.enter_context(model.no_sync())
            self.backward(path)

    def skip(self):
        zeroshard.skip_backward(self.models[0])

    def shrink_gathered(self, layer):
        with zeroshard.gathered(self.layers[layer]):
            self.shrink(layer)


@functools.cache
def _groups():
    return {"world": None, "pair": dist.new_group([0, 1]) if dist.get_world_size() > 2 else None}


def run_sharded(program, delays):
    """On each rank. Returns what it read, and its strict transport's record."""
    rank = dist.get_rank()
    logging.getLogger("zeroshard").setLevel(logging.ERROR)  # some drawn settings do nothing, and say so
    try:
        with strict.installed(program.strict) if program.strict else contextlib.nullcontext() as record:
            runner = ShardedRunner(program, rank, delays, tempfile.gettempdir())
        for action in [*program.actions[rank], ("state_dict",)]:
            runner.do(action)
        runner.finish()
    finally:
        logging.getLogger("zeroshard").setLevel(logging.NOTSET)
    return _plain(runner.seen), record


def run_reference(program):
    """What each rank should have read."""
    runners = [Runner(program, rank) for rank in range(program.ranks)]
    remaining = [iter([*actions, ("state_dict",)]) for actions in program.actions]
    while True:
        stops = [_up_to_meeting(runner, actions) for runner, actions in zip(runners, remaining, strict=True)]
        if stops[0] is None:
            return [_plain(runner.seen) for runner in runners]
        if stops[0] in ("backward", "skip"):
            for copies in zip(*(runner.parameters for runner in runners), strict=True):
                if present := [copy.grad for copy in copies if copy.grad is not None]:
                    mean = sum(present) / program.ranks
                    for copy in copies:
                        copy.grad = mean.clone()


def _up_to_meeting(runner, actions):
    for action in actions:
        runner.do(action)
        if action[0] in MEETINGS:
            return action[0]
    return None


def _plain(seen):
    """Each thing read as a list of floats, which hold its bits exactly and are quick to send."""
    return [[] if value is None else value.flatten().tolist() for value in seen]


def verify(program, pool):
    """Assert that the program gives the reference's values, the same bits twice, and keeps the launch rules."""
    expected = run_reference(program)
    runs = [list(zip(*pool.run(run_sharded, program, delays, timeout=90), strict=True)) for delays in range(2)]
    for _, records in runs if program.strict else ():
        strict.check(records)
    for rank, (seen, wanted) in enumerate(zip(runs[0][0], expected, strict=True)):
        for index, (ours, theirs) in enumerate(zip(seen, wanted, strict=True)):
            limit = 1e-4 * max([1.0, *map(abs, theirs)])
            close = len(ours) == len(theirs) and all(abs(a - b) <= limit for a, b in zip(ours, theirs, strict=True))
            assert close, f"Reading {index} of rank {rank} is {ours}, and in the reference {theirs}"
    assert runs[0][0] == runs[1][0], "Two runs with different delays differ"

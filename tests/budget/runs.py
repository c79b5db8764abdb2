"""A model that is hard to recompute, and a loop that reports its bits and its memory."""

import contextlib
import random
import re
from dataclasses import dataclass

import torch
from torch import nn

import zeroshard
from tests import emulator
from tests.logs import warnings_logged
from tests.memory.measure import drop_old_models
from tests.models import Block, Net
from tests.reference import run

WIDTH, ROWS = 48, 64
SETUP = {"ranks": 2, "device": "emu", "optimizer": "adamw"}
FRUGAL = {
    "stage": 3,
    "recomputed_blocks": 99,
    "prefetch_units": 0,
    "overlap": {"max_pending_syncs": 1},
    "memory": {"cpu_offloading": True, "activation_offloading": True, "step_on_device": True},
}


class Restless(Block):
    """It draws from each kind of generator, keeps statistics, and goes by a count of its calls."""

    def __init__(self):
        super().__init__(WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.calls, self.generator = 0, torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        scale = random.uniform(0.5, 1) + torch.rand((), generator=self.generator).item() / self.calls
        return super().forward(nn.functional.dropout(self.batch_norm(x) * scale, 0.2))


def build(depth=6):
    model = Net(depth=0, width=WIDTH)
    model.blocks.extend(Restless() for _ in range(depth))
    return model


@dataclass
class Outcome:
    values: list  # all that training has computed
    peak: int  # from `shard` on
    chosen: list  # after each forward pass
    lines: list


def trains(job, rows=(ROWS,) * 3, passes=1, limit=None, make=build):
    """Each of `rows` is a step's batch: a number, or one for each rank."""
    random.seed(job.rank)
    if emulated := job.device.type == "emu":
        drop_old_models()
        torch.accelerator.reset_peak_memory_stats()
    losses, chosen, model = [], [], make()
    with emulator.memory_limit(limit) if emulated else contextlib.nullcontext(), warnings_logged() as lines:
        model, optimizer = job.prepare(model)
        for count in rows:
            for _ in range(passes):
                loss = model(job.data(count if isinstance(count, int) else count[job.rank], WIDTH)).square().mean()
                chosen.append(zeroshard.stats(model).chosen_settings)
                loss.backward()
                losses.append(loss.item())
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    peak = zeroshard.stats(model).peak_bytes
    draws = [random.random(), job.data(1).item(), torch.rand(1, device=job.device).item()]
    calls = [getattr(block, "calls", 0) for block in model.blocks]
    return Outcome([losses, draws, calls, model.state_dict(), optimizer.state_dict()["state"]], peak, chosen, lines)


def within(ranks, budget, rows=(ROWS,) * 3, passes=1, make=build, setup=SETUP, **settings):
    """On a device of that size."""
    outcomes = run(ranks, trains, setup, rows, passes, budget, make, memory_budget=budget, **settings)
    assert peak_of(outcomes) <= budget
    return outcomes


def peak_of(outcomes):
    return max(outcome.peak for outcome in outcomes)


def refusal(job, *args):
    """The message of the `ConfigError`, or None."""
    try:
        trains(job, *args)
    except zeroshard.ConfigError as error:
        return str(error)
    return None


def least_in(message):
    return int(re.search(r"least that would do is (\d+) bytes", message)[1])


def assert_same_bits(outcomes, others):
    torch.testing.assert_close([each.values for each in outcomes], [each.values for each in others], rtol=0, atol=0)

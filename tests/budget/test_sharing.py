"""Two trained models under one budget."""

import pytest
import torch

import zeroshard
from tests import emulator
from tests.budget.runs import FRUGAL, ROWS, SETUP, WIDTH
from tests.logs import warnings_logged
from tests.memory.measure import drop_old_models
from tests.models import Net
from tests.reference import compare, full, run


def two_models(job, kind, limit=None, steps=4):
    drop_old_models()
    with emulator.memory_limit(limit), warnings_logged() as lines:
        (a, first), (b, second) = job.prepare(Net(4, WIDTH)), job.prepare(Net(4, WIDTH))
        for step in range(steps):
            x = job.data(ROWS, WIDTH)
            if kind == "adversaries":
                fake = a(x)
                job.backward((b(x) - fake.detach()).square().mean())
                second.step()
                second.zero_grad()
                job.backward((b(x) - fake).square().mean())
                first.step()
                del fake
            elif kind == "steps last":
                job.backward(a(x).square().mean())
                job.backward(b(x).square().mean())
                first.step()
                second.step()
            elif kind == "the larger second":
                job.backward(a(x[:4]).square().mean())
                first.step()
                job.backward(b(x.repeat(3, 1)).square().mean())
                second.step()
            else:  # the second is only tried out
                if step == 0:
                    b(x)
                job.backward(a(x).square().mean())
                first.step()
            first.zero_grad()
            second.zero_grad()
    return a, b, lines


def weights(job, *args):
    return two_models(job, *args)[:2]


def usage(job, *args):
    drop_old_models()
    torch.accelerator.reset_peak_memory_stats()
    *models, lines = two_models(job, *args)
    stats = [zeroshard.stats(model) for model in models]
    return max(each.peak_bytes for each in stats), [each.chosen_settings for each in stats], lines


@pytest.mark.parametrize("times", [full(1.2), full(1.6), 2.3, full(3)])
@pytest.mark.parametrize("kind", ["adversaries", "steps last", full("the larger second")])
def test_a_budget_above_the_frugal_peak_is_met(ranks, kind, times):
    budget = int(times * max(peak for peak, *_ in run(ranks, usage, SETUP, kind, None, 2, **FRUGAL)))
    compare(ranks, weights, SETUP, kind, None, memory_budget=budget)
    for peak, _, lines in run(ranks, usage, SETUP, kind, budget, memory_budget=budget):
        assert peak <= budget and not any("too little" in line for line in lines)


def test_with_room_both_relax_and_say_so_once(ranks):
    (_, chosen, lines), _ = run(ranks, usage, SETUP, "adversaries", memory_budget="1GiB")
    assert chosen == [{"stage": 2, "memory": {"step_on_device": True}}] * 2
    assert len(lines) == 2 and not any("recomputed" in line for line in lines)


def test_a_model_that_is_never_stepped_does_not_keep_the_other_frugal(ranks):
    for _, (chosen, _), _ in run(ranks, usage, SETUP, "tried out", None, 12, memory_budget="1GiB"):
        assert "recomputed_blocks" not in chosen

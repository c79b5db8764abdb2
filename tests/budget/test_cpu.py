"""On CPU ranks a budget counts tensors."""

import itertools

import pytest
import torch
from torch import nn

import zeroshard
from tests.budget.runs import ROWS, SETUP, assert_same_bits, least_in, refusal, trains
from tests.models import Net
from tests.reference import full, run

CPU = SETUP | {"device": "cpu"}
STEPS = (4 * ROWS,) * 2


def least(ranks, setup):
    (from_shard,) = set(run(ranks, refusal, setup, (), memory_budget=1))
    (from_step,) = set(run(ranks, refusal, setup, STEPS, memory_budget=least_in(from_shard)))
    assert "offloading" not in from_step
    return least_in(from_step)


@pytest.mark.parametrize(
    "settings", [{}, full({"transport": "network"}), full({"precision": "bf16"}), full({"ranks": 1})], ids=str
)
def test_less_memory_means_more_recomputation_and_the_same_bits(ranks, settings):
    setup = CPU | settings
    expected, smallest, counts = run(ranks, trains, setup, STEPS, stage=3), least(ranks, setup), []
    for budget in (smallest, int(1.4 * smallest), 4 * smallest):
        outcomes = run(ranks, trains, setup, STEPS, memory_budget=budget)
        assert_same_bits(outcomes, expected)
        chosen = outcomes[0].chosen[-1]
        assert len(outcomes[0].lines) == 1 and "memory" not in chosen
        counts.append(chosen.get("recomputed_blocks", 0))
    assert counts[0] > counts[1] > counts[2] == 0
    assert not run(ranks, trains, setup, STEPS, **chosen)[0].lines  # none of them is idle


@pytest.mark.full
def test_a_larger_batch_makes_it_frugal_again(ranks):
    rows = (ROWS, ROWS, 4 * ROWS, ROWS)
    outcomes = run(ranks, trains, CPU, rows, memory_budget=int(1.2 * least(ranks, CPU)))
    frugal, relaxed, again, after = (chosen.get("recomputed_blocks", 0) for chosen in outcomes[0].chosen)
    assert (frugal, relaxed, again) == (6, 0, 6) and after > 0
    assert_same_bits(outcomes, run(ranks, trains, CPU, rows, stage=3))


@pytest.mark.parametrize("memory", [{}, full({"cpu_offloading": True}), full({"offload_dir": None})], ids=str)
def test_a_file_that_is_meant_for_gpus_works_on_a_laptop(ranks, tmp_path, memory):
    memory = {name: str(tmp_path) if value is None else value for name, value in memory.items()}
    (path := tmp_path / "job.yaml").write_text(f"memory_budget: auto\nmemory: {memory}\n")
    outcomes = run(ranks, trains, CPU, STEPS, config=path)
    assert outcomes[0].chosen[-1].keys() - {"memory"} == {"stage"}
    assert_same_bits(outcomes, run(ranks, trains, CPU, STEPS))


def allocates(job):
    """The most that PyTorch's allocator has handed out, and the number of blocks that are recomputed in the end."""
    with torch.profiler.profile(profile_memory=True) as profile:
        model, optimizer = job.prepare(Net(depth=8, width=64))
        for _ in range(3):
            model(job.data(1024, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)), zeroshard.stats(model).chosen_settings.get("recomputed_blocks", 0)


@pytest.mark.full
@pytest.mark.parametrize("budget", [7 << 20, 9 << 20])
def test_the_count_is_a_little_above_what_is_allocated(ranks, budget):
    for peak, recomputed in run(ranks, allocates, CPU, memory_budget=budget):
        assert 0.6 * budget < peak <= budget and 0 < recomputed < 8


class Fails(nn.Linear):
    def forward(self, x):
        raise torch.OutOfMemoryError("out of memory")


def runs_out(job):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        job.prepare(Fails(2, 2))[0](job.data(2))
    return caught.value.__notes__


def test_an_out_of_memory_error_gets_its_note_there_too(ranks):
    (note,), _ = run(ranks, runs_out, CPU)
    assert "parameters" in note and 'memory_budget="auto"' in note

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeroshard
from tests import emulator
from tests.budget.runs import ROWS, SETUP, WIDTH, assert_same_bits, build, least_in, peak_of, refusal, trains, within
from tests.logs import warnings_logged
from tests.memory.measure import drop_old_models
from tests.models import Net, train
from tests.optimizers.handwritten import Lion
from tests.reference import compare, full, run

FRUGAL = {"recomputed_blocks": 6, "prefetch_units": 0}


@functools.cache
def plain(ranks):
    return run(ranks, trains, SETUP, stage=3)


def ordinary_steps(job):
    model, optimizer = job.prepare(Net(width=7))
    return train(job, model, optimizer, 4), model, optimizer


@pytest.mark.parametrize("budget", [full(50_000), 80_000, full("1GiB"), full("auto")])
def test_training_under_a_budget_is_the_references(ranks, budget):
    run(ranks, empties_the_device, SETUP)
    compare(ranks, ordinary_steps, SETUP, memory_budget=budget)


def empties_the_device(job):
    drop_old_models()


@pytest.mark.parametrize("share", [full(1.3), full(0.9), 0.6, full(0.45), full(0.3)])
def test_a_budget_holds_from_shard_on_and_changes_no_bit(ranks, share):
    outcomes = within(ranks, int(share * peak_of(plain(ranks))))
    assert_same_bits(outcomes, plain(ranks))
    assert outcomes[0].chosen == outcomes[1].chosen
    first, *_, last = outcomes[0].chosen
    assert first.items() >= FRUGAL.items() and first != last


@pytest.mark.parametrize(
    "settings",
    [
        full({"precision": "bf16"}),
        full({"stage": 1}),
        full({"stage": 2, "precision": "bf16"}),
        full({"ranks": 1}),
        full({"ranks": 3, "optimizer": "sgd"}),
        full({"ranks": 4, "shard_size": 2}),
        full({"memory": {"gradient_compression": True}}),
        full({"activation_checkpointing": False}),
        full({"memory": {"activation_offloading": False}}),
        full({"reshard_after_forward": False}),
        full({"overlap": {"enabled": False}}),
        full({"overlap": {"detect_unused_parameters": False}}),
        full({"memory": {"optimizer_offloading": 0.5}}),
    ],
    ids=str,
)
def test_with_other_settings_too_and_with_accumulation_and_batches_that_grow(ranks, settings):
    rows = (ROWS, ROWS, (ROWS, 2 * ROWS, ROWS, ROWS)[: settings.get("ranks", 2)][::-1], ROWS)
    setup = SETUP | settings
    expected = run(ranks, trains, {"stage": 3} | setup, rows, 2)
    assert_same_bits(within(ranks, int(0.8 * peak_of(expected)), rows, 2, setup=setup), expected)


def test_the_one_log_line_and_stats_give_settings_that_do_the_same(ranks):
    budget = int(0.5 * peak_of(plain(ranks)))
    first, second = outcomes = within(ranks, budget)
    (line,), chosen = first.lines, first.chosen[-1]
    assert not second.lines
    assert eval(f"dict({line.partition('chose: ')[2]})") == chosen
    pasted = run(ranks, trains, SETUP, **chosen)
    assert_same_bits(pasted, outcomes)
    assert peak_of(pasted) == pytest.approx(peak_of(outcomes), rel=0.05) and peak_of(pasted) <= budget


def test_a_larger_batch_on_one_rank_makes_it_frugal_before_it_runs_over(ranks):
    """With three ranks, a sum that was split in two would round differently."""
    setup, rows = SETUP | {"ranks": 3}, (ROWS, ROWS, ROWS, ROWS, (ROWS, 4 * ROWS, ROWS), ROWS)
    outcomes = within(ranks, int(1.1 * peak_of(plain(ranks))), rows, setup=setup)
    assert_same_bits(outcomes, run(ranks, trains, setup, rows, stage=3))
    before, during, after = outcomes[1].chosen[3:]
    assert not FRUGAL.items() & before.items() and during.items() >= FRUGAL.items()
    assert outcomes[0].chosen[4] == before and outcomes[0].chosen[5] == after != during


def test_a_roomy_budget_spares_nothing_and_what_the_user_gave_stays(ranks):
    assert within(ranks, 1 << 30)[0].chosen[-1] == {"stage": 2, "memory": {"step_on_device": True}}
    given = {"stage": 3, "activation_checkpointing": 2, "kept_units": 1, "memory": {"optimizer_offloading": True}}
    for chosen in within(ranks, 1 << 30, (ROWS, ROWS), **given)[0].chosen:
        assert chosen.pop("memory")["optimizer_offloading"] is True
        assert {name: chosen[name] for name in given if name != "memory"}.items() <= given.items()
        assert chosen.keys().isdisjoint({"precision", "recomputed_blocks"})


def test_a_budget_that_cannot_be_met_names_the_least_that_would_do(ranks):
    (from_shard,) = set(run(ranks, refusal, SETUP, (), memory_budget="1KiB"))
    assert "1.0 KiB is too little" in from_shard and "the largest being blocks.0" in from_shard
    (from_step,) = set(run(ranks, refusal, SETUP, (ROWS,), memory_budget=least_in(from_shard)))
    assert "activations" in from_step and "Raise the budget, or" in from_step
    assert peak_of(within(ranks, least := least_in(from_step))) > 0.9 * least


def on_a_device_of(job, nbytes):
    return trains(job, limit=nbytes * (1 + job.rank))


@pytest.mark.full
def test_auto_goes_by_the_rank_with_the_least_room(ranks):
    first, second = run(ranks, on_a_device_of, SETUP, size := int(0.6 * peak_of(plain(ranks))), memory_budget="auto")
    assert first.chosen == second.chosen and max(first.peak, second.peak) <= 0.9 * size


def runs_out(job, phase):
    model, optimizer = job.prepare(build())

    def short_of_memory(now):
        return emulator.memory_limit(torch.accelerator.memory_allocated() + 2048 if now else None)

    batch = job.data(ROWS, WIDTH)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        with short_of_memory(phase == "forward"):
            loss = model(batch).sum()
        with short_of_memory(phase == "backward"):
            loss.backward()
        with short_of_memory(phase == "step"):
            optimizer.step()
    return caught.value.__notes__


@pytest.mark.parametrize("phase", ["forward", "backward", "step"])
@pytest.mark.parametrize(
    ("settings", "advice"),
    [({}, 'memory_budget="auto"'), full({"memory_budget": "1GiB"}, "nothing more to spare, so set stage=3")],
)
def test_running_out_of_memory_gets_a_breakdown_and_a_remedy(ranks, phase, settings, advice):
    if settings and phase == "step":  # by then it has brought the state back
        advice = "Lower memory_budget"
    ((note,),) = run(ranks, runs_out, SETUP | {"ranks": 1}, phase, **settings)
    assert all(words in note for words in ("parameters", "gradients", "activations", advice))


class Wrapped(nn.Module):
    """It hides the batch's size from the root, runs its blocks from last to first, and checkpoints one itself."""

    def __init__(self):
        super().__init__()
        self.net = Net(depth=6, width=WIDTH)
        self.blocks = self.net.blocks

    rounds = 1

    def forward(self, batch):
        x = self.net.stem(batch())
        for index, block in enumerate([*reversed(self.blocks)] * self.rounds):
            x = checkpoint(block, x, use_reentrant=index == 4) if index in (2, 4) else block(x=x)
        return self.net.head(x)


def fails_on_a_large_batch(job, model):
    def fail(*_):
        raise torch.OutOfMemoryError

    with model.blocks[0].up.register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        model(functools.partial(job.data, 2 * ROWS, WIDTH))


def odd_loop(job, kind, limit):
    drop_old_models()
    torch.accelerator.reset_peak_memory_stats()
    model, kept, losses = Wrapped(), [], []
    if kind == "frozen":
        for block in model.blocks:
            block.up.requires_grad_(False)
    if kind == "thawed":
        model.blocks.requires_grad_(False)
    halves = [list(model.blocks[:3].parameters()), [*model.blocks[3:].parameters(), *model.net.head.parameters()]]
    optimizers = {"two optimizers": lambda: [job.optimizer(half) for half in halves], "late": list}.get(
        kind, lambda: [(Lion if kind == "handwritten" else job.optimizer)(model.parameters())]
    )()
    with emulator.memory_limit(limit), warnings_logged():
        job.shard(model, optimizers or None)
        optimizers = optimizers or [job.optimizer(model.parameters())]
        for step in range(5):
            late = step >= 3
            rows = ROWS * (2 if late and kind in ("hidden size", "failure") else 1)
            calls = 2 if kind == "pairs" or (late and kind == "late pairs") else 1
            model.rounds = 2 if late and kind == "more rounds" else 1
            if late and kind == "thawed":
                model.requires_grad_(True)
            if step == 0 and kind == "failure":
                fails_on_a_large_batch(job, model)
            if late and kind == "evaluation":
                with torch.no_grad():
                    batch = job.data(6 * ROWS, WIDTH)
                    model.net(batch)
                    del batch
            if step == 3 and kind == "growth":
                kept.append(torch.empty(40_000, dtype=torch.uint8, device="emu"))
            loss = sum(model(functools.partial(job.data, rows, WIDTH)).square().mean() for _ in range(calls))
            if kind == "teacher":
                with torch.no_grad():
                    loss.add_(model(functools.partial(job.data, 2 * rows, WIDTH)).mean())
            loss.backward()
            losses.append(loss.item())
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
    return zeroshard.stats(model).peak_bytes, losses, model


KINDS = [
    "hidden size",
    "pairs",
    "late pairs",
    "evaluation",
    "growth",
    "teacher",
    "two optimizers",
    "late",
    "handwritten",
    "frozen",
    "thawed",
    "more rounds",
    "failure",
]


@pytest.mark.parametrize("kind", [KINDS[0], *map(full, KINDS[1:])])
def test_a_budget_holds_in_other_loops(ranks, kind):
    expected = run(ranks, odd_loop, SETUP, kind, None, stage=3)
    budget = int((0.95 if kind == "handwritten" else 0.8) * max(peak for peak, *_ in expected))
    found = run(ranks, odd_loop, SETUP, kind, budget, memory_budget=budget)
    torch.testing.assert_close([values for _, *values in found], [values for _, *values in expected], rtol=0, atol=0)


def resumes(job, folder, budget):
    def prepared():
        drop_old_models()
        torch.manual_seed(0)
        return job.prepare(Net(width=WIDTH), memory_budget=budget)

    def step(model, optimizer):
        model(torch.ones(ROWS, WIDTH, device="emu")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with warnings_logged():
        step(*(first := prepared()))
        zeroshard.save(folder, *first)
        step(*first)
        expected, first = first[0].state_dict(), None
        with emulator.memory_limit(budget):
            zeroshard.load(folder, *(second := prepared()))
            step(*second)
    torch.testing.assert_close(second[0].state_dict(), expected, rtol=0, atol=0)
    return zeroshard.stats(second[0]).chosen_settings


@pytest.mark.full
def test_a_run_resumes_within_its_budget(ranks, tmp_path):
    assert 0 < run(ranks, resumes, SETUP, tmp_path, 500_000)[0]["memory"]["optimizer_offloading"] < 1

"""Ranks that are divided into groups, as for experts, with collectives of each group inside the passes."""

import random

import pytest
import torch
import torch.distributed as dist

from tests.coordination.table import Table
from tests.coordination.test_rounds import SETTLING, Stack, rounds_of
from tests.models import WIDTH, Block
from tests.reference import compare, run, sampled
from zeroshard._engine.schedule import Ask, Request

LINKS = [{"transport": "network"}, {"device": "emu"}]
SETUPS = [{"ranks": 4, "stage": stage, **link} for stage in (2, 3) for link in LINKS]


def mixed(x, group):
    dist.all_reduce(mean := x.detach().mean().reshape(1), group=group)
    return x + mean


class Mixing(Stack):
    """After each block, the ranks of a pair trade a number in both passes."""

    def forward(self, x, pair, detour=lambda index, x: (x, True, True)):
        for index, block in enumerate(self.blocks):
            x, runs, mixes = detour(index, x)
            x = block(x) if runs else x.clone()
            if mixes:
                (x := mixed(x, pair)).register_hook(lambda gradient: mixed(gradient, pair))
        return x


def in_pairs(job):
    pair, across = (dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    model, optimizer = job.prepare(Mixing(), units=[Block])

    def step(*detour):
        job.backward(model(job.data(4, WIDTH), pair, *detour).square().mean() / 100)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(SETTLING):
        step()
    return model, step, pair, across


def steady_rounds(job):
    model, step, _, _ = in_pairs(job)
    return rounds_of(model, step)


@sampled(SETUPS[2:], count=1)
def test_collectives_of_the_groups_add_no_rounds(ranks, setup):
    assert max(run(ranks, steady_rounds, setup)) <= 5


def leaves_the_record(job, oddity):
    model, step, pair, across = in_pairs(job)
    rng = random.Random(oddity)

    def detour(index, x):
        here, odd_pair = index == place, job.rank // 2 == odd // 2
        if here and oddity == "extra" and odd_pair:
            x = mixed(x, pair)
        if here and oddity == "one reads" and job.rank == odd:
            x = x + sum(p.detach().mean() for p in model.blocks[(index + 3) % 6].parameters())
        if index == place + 1 and oddity in ("world", "across"):
            x = mixed(x, across if oddity == "across" else None)
        if here and oddity == "one sends" and job.rank % 2 == odd % 2:
            (dist.send if odd_pair else dist.recv)(torch.ones(1, device=job.device), job.rank ^ 2)
        skips = odd_pair and ((here and oddity in ("skip", "world", "across")) or (index and oddity == "skip all"))
        return x, not (skips or (here and oddity == "one skips" and job.rank == odd)), not skips

    for _ in range(2):
        place, odd = rng.randint(1, 4), rng.randrange(4)
        step(detour)
        for _ in range(SETTLING):
            step()
    return model


@sampled(SETUPS, count=0, oddity=["skip all", "extra", "world", "one reads", "one sends"])
def test_the_ranks_leave_a_steady_stretch_in_rarer_ways(ranks, setup, oddity):
    compare(ranks, leaves_the_record, setup, oddity)


@sampled(SETUPS, count=1, oddity=["skip", "across", "one skips"])
def test_a_group_or_one_of_its_ranks_leaves_a_steady_stretch(ranks, setup, oddity):
    compare(ranks, leaves_the_record, setup, oddity)


@pytest.mark.parametrize(
    ("counts", "grouped"),
    [
        ([{"3+": 2, "f": 9}, {"3+": 2, "f": 9}, {"c+": 1, "f": 9}, {"c+": 1, "f": 9}], True),
        ([{"3": 2, "5": 1}, {"3": 2, "a": 1}, {"c": 2, "5": 1}, {"c": 2, "a": 1}], True),
        ([{"3": 2, "5": 3}, {"3": 2}, {"c": 2, "5": 3}, {"c": 2}], False),
        ([{"3": 1}, {"3": 1}, {}, {}], False),
        ([{"f": 1}] * 4, False),
    ],
)
def test_the_ranks_are_grouped_only_if_their_busiest_groups_divide_them(counts, grouped):
    table = Table(4)
    for rank, own in enumerate(counts):
        responses = table.tell(rank, request=vars(Request(Ask.MEET, ["step"], "in step", counts=own)))
    assert [response.grouped for response in responses] == [grouped]


def test_a_mark_is_skipped_only_by_the_whole_group():
    table = Table(4)
    table.seen(2, collectives=1, blocked=True)
    table.ask(3, Ask.END, [], collectives=1)
    assert not table.ask(0, Ask.SKIP, [0b11]) and not table.wait(30) and table.failure is None
    assert [(each.ranks, each.granted) for each in table.ask(1, Ask.SKIP, [0b11])] == [(0b11, True)]
    assert not table.ask(0, Ask.SKIP, [0b11], collectives=1)
    assert [(each.ranks, each.granted) for each in table.seen(1, collectives=2)] == [(0b1, False)]

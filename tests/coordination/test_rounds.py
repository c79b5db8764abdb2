"""A steady loop agrees once for each pass, and a rank that is late or leaves the record changes no result."""

import contextlib
import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import emulator
from tests.coordination.crew import run_to_the_end
from tests.models import WIDTH, Block, Net, loss_of, train
from tests.reference import compare, full, run, sampled
from zeroshard._engine import sharded_of

LINKS = [{"transport": "network"}, {"transport": "shared_memory"}, {"device": "emu"}]
STAGES = [{"ranks": 2, "stage": stage, **link} for stage in (1, 2, 3) for link in LINKS]
GATHERING = [{"ranks": ranks, "stage": 3, **link} for ranks in (2, 3) for link in (LINKS[0], LINKS[2])]
SETTLING = 3  # steps until prefetching and the records have been learnt


def blocks(job, count):
    layers = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))
    model, optimizer = job.prepare(nn.Sequential(*layers), units=[nn.Linear])
    assert not job.sharded or len(sharded_of(model).engine.units) == count
    return model, optimizer


def rounds_of(model, action):
    line = sharded_of(model).engine.session.line
    before = line.rounds
    action()
    return line.rounds - before


def all_reduce(job):
    dist.all_reduce(total := torch.ones(1, device=job.device))
    return total


def steady_rounds(job, units, collectives):
    """Those of a step with one batch; then with a second inside `no_sync()`, outside it, and with an evaluation."""
    model, optimizer = blocks(job, units)

    def reduce_in_both_passes(module, args, output):
        all_reduce(job)
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * all_reduce(job))

    def batch(context=contextlib.nullcontext):
        with context():
            loss = loss_of(model, job)
            if collectives:
                all_reduce(job)
            if loss.requires_grad:
                loss.backward()

    def step(*more):
        for context in more:
            batch(context)
        batch()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    if collectives:
        model[units // 2].register_forward_hook(reduce_in_both_passes)
    return [
        [rounds_of(model, lambda more=more: step(*more)) for _ in range(SETTLING + 2)][-1]
        for more in ([], [model.no_sync], [contextlib.nullcontext], [torch.no_grad])
    ]


@sampled(STAGES, count=1, every=3, collectives=[False, True], units=[4, 32])
def test_a_steady_step_takes_8_rounds_and_each_further_pass_2(ranks, setup, units, collectives):
    for plain, unsynced, synced, evaluating in run(ranks, steady_rounds, setup, units, collectives):
        assert plain <= 8
        assert unsynced <= plain + 2
        assert synced <= plain + 3  # two passes, and the meeting that makes `.grad` final
        assert evaluating <= plain + 1


class Branching(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.trunk = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, head=0, repeats=1):
        for _ in range(repeats):
            x = self.trunk(x)
        return self.heads[head](x)


def two_forwards(job, model, step):
    job.backward((model(job.data(4, WIDTH)) * model(job.data(4, WIDTH))).mean())


def recurrent(job, model, step):
    job.backward(model(job.data(4, WIDTH), repeats=3).square().mean())


def heads_in_turn(job, model, step):
    job.backward(model(job.data(4, WIDTH), step % 2).square().mean())


def reads_at_times(job, model, step):
    if step % 3 == 2:
        model.state_dict()
    job.backward(model(job.data(4, WIDTH)).square().mean())


PASSES = {each.__name__: each for each in (two_forwards, recurrent, heads_in_turn, reads_at_times)}


def other_loops(job, name):
    passes = PASSES[name]
    model, optimizer = job.prepare(Branching(12), units=[nn.Linear])
    line = sharded_of(model).engine.session.line if job.sharded else None
    for step in range(SETTLING + 7):
        before = line and line.rounds
        passes(job, model, step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        if line and step > SETTLING + 3 and not (passes is reads_at_times and step % 3 == 2):
            assert line.rounds - before <= 8 + 2 * (passes is two_forwards)
    return model


@sampled([*GATHERING, STAGES[3]], 1, passes=list(PASSES))
def test_so_do_loops_whose_passes_repeat_units_or_take_turns(ranks, setup, passes):
    compare(ranks, other_loops, setup, passes)


def settled(job, **settings):
    """Its short patience is a fifth of a second."""
    model, optimizer = job.prepare(Net(3), **settings)
    train(job, model, optimizer, SETTLING)
    if job.sharded:
        sharded_of(model).engine.device.patience = 0.2
    return model, optimizer


def sent_aside(model):
    return sharded_of(model).engine.side.bytes_sent


def one_is_late(job, seconds, settings):
    train(job, *job.prepare(Net(1)), steps=1)  # a first step is slow, and must not run into a short timeout
    model, optimizer = settled(job, **settings)
    steady, before = rounds_of(model, lambda: train(job, model, optimizer, 1)), sent_aside(model)
    time.sleep(seconds * (job.rank == 1))
    late = rounds_of(model, lambda: train(job, model, optimizer, 1))
    return steady, late, sent_aside(model) - before, rounds_of(model, lambda: train(job, model, optimizer, 1))


@sampled(GATHERING, 1)
def test_a_recorded_forward_waits_for_a_late_rank(ranks, setup):
    for steady, late, aside, after in run(ranks, one_is_late, setup, 1, {}):
        assert (late, aside, after) == (steady, 0, steady)


@sampled(GATHERING, count=1)
def test_a_rank_that_is_later_than_the_grace_is_served_aside_and_the_record_is_kept(ranks, setup):
    results = run(ranks, one_is_late, setup, 4.5, {"overlap": {"sync_timeout_secs": 6}})  # the grace is half of it
    assert results[1][2] > 0
    assert all(after == steady for steady, _, _, after in results)


def goes_alone(job, where):
    """Were rank 1 waited for, the run would take the whole grace."""
    model, optimizer = settled(job)
    steady, start = rounds_of(model, lambda: train(job, model, optimizer, 1)), time.monotonic()
    if job.rank == 0:
        loss_of(model, job)
    waited = time.monotonic() - start
    if where == "ended":
        print("waited", "long" if waited > 30 else "briefly")
        return None
    dist.barrier() if where == "collective" else optimizer.step()
    return waited, steady, [rounds_of(model, lambda: train(job, model, optimizer, 1)) for _ in range(SETTLING + 2)][-1]


@sampled(GATHERING, where=["collective", "meeting"])
def test_a_recorded_forward_does_not_wait_for_a_rank_that_cannot_come(ranks, setup, where):
    for waited, steady, after in run(ranks, goes_alone, setup, where):
        assert waited < 30 and after == steady


@pytest.mark.parametrize("device", ["cpu", full("emu")])
def test_a_recorded_forward_does_not_wait_for_a_rank_that_has_ended(tmp_path, device):
    for ending in run_to_the_end(tmp_path, 2, goes_alone, "ended", device=device, stage=3, transport="network"):
        assert (ending.status, "waited briefly" in ending.output) == (0, True), ending.output


def exchange(job, kind, x):
    """A collective that the loop has never made before. Its result enters the loss."""
    value = x.detach().mean().reshape(1)
    if kind != "batch":
        dist.all_reduce(value, group=dist.new_group() if kind == "in a new group" else None)
        return value
    theirs, ring = torch.empty_like(value), [(job.rank + offset) % job.size for offset in (1, -1)]
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, value, ring[0]), dist.P2POp(dist.irecv, theirs, ring[1])]
    ):
        work.wait()
    return theirs


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(6))

    def forward(self, x, skip=False, midway=None):
        for index, block in enumerate(self.blocks):
            x = x if skip and index == 2 else block(x)
            x = midway(x) if midway and index == 2 else x
        return x


def leaves_a_steady_stretch(job, kind, when):
    """Rank 1 skips a block, so it comes to the collective before the others, which have prefetched the next."""
    model, optimizer = job.prepare(Stack(), units=[Block])

    def midway(x):
        if when == "forward":
            return x + exchange(job, kind, x)
        (x := x.clone()).register_hook(lambda gradient: gradient + exchange(job, kind, gradient))
        return x

    for step in range(SETTLING + 4):
        odd = step == SETTLING + 1
        job.backward(model(job.data(4, WIDTH), odd and job.rank == 1, odd and midway).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return model


@sampled([*GATHERING, *STAGES[:6]], kind=["all-reduce", "batch", "in a new group"], when=["forward", "backward"])
def test_one_rank_skips_a_block_and_then_all_make_a_collective_never_seen_before(ranks, setup, kind, when):
    compare(ranks, leaves_a_steady_stretch, setup, kind, when)


def drops_another_model(job):
    """It has gradients that were never sent, and is freed at about the time of the backward pass's meeting."""
    model, optimizer = blocks(job, 4)
    for step in range(12):
        other, _ = blocks(job, 4)
        with job.no_sync(other):
            job.backward(loss_of(other, job))
        loss = loss_of(model, job)
        if step % 3 or job.rank:  # at times rank 0 keeps it for longer
            del other, _
        gc.collect()
        job.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


@sampled(STAGES[:3], 1)
def test_a_model_may_be_dropped_while_another_trains(ranks, setup):
    compare(ranks, drops_another_model, setup)


def rounds_after_a_drop(job):
    other, _ = blocks(job, 2)
    model, optimizer = blocks(job, 8)
    train(job, model, optimizer, SETTLING)
    steady, engine = rounds_of(model, lambda: train(job, model, optimizer, 1)), sharded_of(other).engine
    del other, _
    gc.collect()
    while not engine.released:
        time.sleep(0.01)
    return steady, rounds_of(model, lambda: train(job, model, optimizer, 1))


def test_the_moment_at_which_it_is_freed_changes_no_grant_and_so_no_sum(ranks):
    for steady, after in run(ranks, rounds_after_a_drop, STAGES[3]):
        assert after == steady


def runs_out_of_memory(job, when):
    """The device stays full while the exception lives, so the transfers that the pass still owes find no room."""
    model, optimizer = blocks(job, 6)
    train(job, model, optimizer, SETTLING)
    with contextlib.ExitStack() as limit:

        def fill_up(*_):
            limit.enter_context(emulator.memory_limit(1))
            torch.empty(1000, device=job.device)

        def fill_up_later(module, args, output):
            output.register_hook(fill_up)

        hook = model[2 + job.rank % 2].register_forward_hook(fill_up if when == "forward" else fill_up_later)
        with pytest.raises(torch.OutOfMemoryError), hook:
            job.backward(loss_of(model, job))
        optimizer.zero_grad()
    return train(job, model, optimizer, 2), model


@sampled([setup for setup in [*STAGES, GATHERING[3]] if "device" in setup], when=["forward", "backward"])
def test_training_goes_on_after_all_ranks_run_out_of_memory_in_a_granted_pass(ranks, setup, when):
    compare(ranks, runs_out_of_memory, setup, when)

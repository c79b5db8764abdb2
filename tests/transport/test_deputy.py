"""CPU ranks, whose votes and transfers run beside the user's thread."""

from datetime import timedelta

import pytest
import torch.distributed as dist
from torch import nn

import zeroshard
from tests.models import Block, Net, loss_of, train
from tests.reference import compare, run
from zeroshard._engine import engine_of

transports = pytest.mark.parametrize("transport", ["shared_memory", "network"])


def one_rank_lags(job, path):
    """Rank 1 starts backward only when rank 0 is past the head, which it could not be if it had to stop at a vote."""
    model, optimizer = job.prepare(Net(), units=[Block, nn.Linear])
    store = dist.FileStore(f"{path}-{job.sharded}")

    def mark(module, args, output):
        output.register_hook(lambda _: store.set("past the head", ""))

    if job.rank == 0:
        model.blocks[-1].register_forward_hook(mark)
    loss = loss_of(model, job)
    if job.rank == 1:
        store.wait(["past the head"], timedelta(seconds=60))
    job.backward(loss)
    optimizer.step()
    return model


@transports
def test_a_rank_goes_on_while_its_reduction_waits_for_a_slower_one(ranks, transport, tmp_path):
    compare(ranks, one_rank_lags, {"ranks": 2, "stage": 2, "transport": transport}, str(tmp_path / "store"))


def buffers_over_a_unit(job):
    model, optimizer = job.prepare(nn.Sequential(*(Block(384) for _ in range(5))), units=[Block])
    for _ in range(3):
        job.backward(model(job.data(2, 384)).sum())
        optimizer.step()
        model.zero_grad()
    return zeroshard.stats(model).buffer_bytes / (4 * engine_of(model).largest_unit)


@transports
@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_of_one_host_need_one_buffer_and_one_more_to_gather_ahead(ranks, stage, transport):
    expected = 2 if (stage, transport) == (3, "network") else 1
    assert run(ranks, buffers_over_a_unit, {"ranks": 2, "stage": stage, "transport": transport}) == [expected] * 2


def most_in_flight(job):
    model, optimizer = job.prepare(Net(), units=[Block])
    coordinator, futures, counts = engine_of(model).coordinator, [], []

    def defer(want, job):
        counts.append(1 + sum(not future.done() for future in futures))
        futures.append(type(coordinator).defer(coordinator, want, job))
        return futures[-1]

    coordinator.defer = defer
    try:
        train(job, model, optimizer)
    finally:
        del coordinator.defer
    return max(counts)


@pytest.mark.parametrize("most", [1, 2])
def test_the_deputy_holds_at_most_max_pending_syncs_reductions(ranks, most):
    counts = run(ranks, most_in_flight, {"ranks": 3, "stage": 1}, overlap={"max_pending_syncs": most})
    assert max(counts) <= most

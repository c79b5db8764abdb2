import time
from unittest import mock

import pytest
import torch.distributed as dist

from tests.models import Net, loss_of, train
from tests.reference import compare, run
from zeroshard import RankError
from zeroshard._engine.runtime.side import SidePath


def _discard_uneven_passes(job, barrier):
    model, optimizer = job.prepare(Net())
    with job.no_sync(model):
        for _ in range(1 + job.rank):
            job.backward(loss_of(model, job))
    if barrier:
        dist.barrier()
    model.zero_grad()
    train(job, model, optimizer)
    return model


def _refused(job, loop, *args):
    with pytest.raises(RankError) as caught:
        loop(job, *args)
    return str(caught.value)


@pytest.mark.parametrize("stage", [2, 3])
def test_uneven_passes_are_discarded_rightly_or_refused(ranks, stage):
    setup = {"ranks": 2, "stage": stage}
    compare(ranks, _discard_uneven_passes, setup, True)
    assert all("dist.barrier()" in text for text in run(ranks, _refused, setup, _discard_uneven_passes, False))


def _discard_with_a_slow_owner(job):
    receive = SidePath.serve_reduce

    def slowly(*args):
        yield from receive(*args)
        time.sleep(0.05 * (job.rank == 0))

    with mock.patch.object(SidePath, "serve_reduce", slowly):
        return _discard_uneven_passes(job, barrier=True)


def test_a_barrier_is_enough_however_late_an_owner_adds_what_it_has_received(ranks):
    compare(ranks, _discard_with_a_slow_owner, {"ranks": 2, "stage": 2})


def _clear_late(job):
    """Ranks 0 and 1 have gone on to a collective, so rank 2's gradients do not wait for them."""
    model, _ = job.prepare(Net())
    barrier = job.rank < 2 and dist.barrier(async_op=True)
    while barrier and model.head.weight.grad is None:
        time.sleep(0.01)
    try:
        model.zero_grad()
        job.backward(loss_of(model, job))
    finally:
        barrier.wait() if barrier else dist.barrier(async_op=True).wait()


def test_clearing_gradients_that_another_rank_has_just_sent_is_refused(ranks):
    assert all("zero_grad()" in text for text in run(ranks, _refused, {"ranks": 3, "stage": 2}, _clear_late))

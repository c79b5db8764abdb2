"""The strict transport finds the mistakes that it is there to find."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests import strict
from zeroshard._coordination import coordinator_for
from zeroshard._engine import assembly
from zeroshard._transport import Peers, Transfer


def one_gather(mistake):
    rank = dist.get_rank()
    with strict.installed("direct") as record:
        peers = Peers(coordinator_for(dist.group.WORLD), (0, 1), 60)
        transport = assembly.over_network(peers, torch.device("cpu"), retain=True)
    shard, out = torch.full((2,), float(rank)), torch.zeros(4)
    pending = []

    def launch(tag=0, out=out):
        pending.append(transport.gather(Transfer((0, 2, 4), torch.float32, (0, 1), tag), shard, out))

    if mistake == "collective" and rank == 0:
        dist.barrier(async_op=True)
    if mistake == "thread":
        (thread := threading.Thread(target=launch)).start()
        thread.join()
    elif mistake == "order":
        launch(rank)
        launch(1 - rank, torch.zeros(4))
    else:
        launch()
    early = out.clone()
    if mistake == "write":
        shard += 1
    if mistake == "collective" and rank == 1:
        dist.barrier()
    for each in pending:
        each.wait()
    return record, early, out, transport.pool.take(3, torch.bfloat16)


def test_a_buffer_holds_nan_until_it_is_filled_and_waited_for(ranks):
    records, early, late, fresh = zip(*ranks(2).run(one_gather, None), strict=True)
    strict.check(records)
    assert all(values.isnan().all() for values in early + fresh)
    assert [values.tolist() for values in late] == [[0, 0, 1, 1]] * 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("thread", "on the thread"),
        ("order", "orders"),
        ("write", "written to"),
        ("collective", "sides of a collective"),
    ],
)
def test_a_broken_launch_rule_is_found(ranks, mistake, message):
    with pytest.raises(AssertionError, match=message):
        strict.check([record for record, *_ in ranks(2).run(one_gather, mistake)])

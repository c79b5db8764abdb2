import threading
from unittest import mock

import torch
import torch.distributed as dist

from zeroshard._coordination import coordinator_for


def _meet_while_another_thread_counts():
    """The service thread holds this lock while it answers a probe."""
    coordinator = coordinator_for(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
    expected, holding = coordinator.tally.read(wait=True), threading.Event()

    def hold():
        with coordinator.tally.uncounted():
            holding.set()
            threading.Event().wait(0.2)

    threading.Thread(target=hold).start()
    holding.wait()
    with mock.patch.object(coordinator._channel, "send", wraps=coordinator._channel.send) as send:
        coordinator.meet("a test", timeout=60)
    return send.call_args.args[0]["want"]["counts"], expected


def test_a_want_always_carries_the_ranks_count_of_collectives(ranks):
    for sent, expected in ranks(2).run(_meet_while_another_thread_counts):
        assert sent == expected != {}

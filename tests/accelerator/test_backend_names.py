"""A device's collectives return before they are done, whatever the backend calls itself."""

import contextlib
from unittest import mock

import pytest
import torch.distributed as dist

from tests import emulator
from tests.coordination.crew import run_to_the_end
from tests.models import Net, loss_of, train
from tests.reference import full
from zeroshard import RankError

TEXT = "the optimizer is on fire"


def goes_on_after_a_failed_step(job, name):
    """Rank 0 may have launched the gathers of the new weights, which rank 1 then never joins."""
    emulator.install(backend_name=name)
    group = dist.new_group(backend="eccl")
    model, optimizer = job.prepare(Net(depth=2), process_group=group)
    job.backward(loss_of(model, job))
    failing = mock.patch("torch.optim.sgd.sgd", side_effect=ValueError(TEXT))
    with failing if job.rank else contextlib.nullcontext(), contextlib.suppress(ValueError, RankError):
        optimizer.step()
    model.zero_grad()
    print("\nwent on to", float(train(job, model, optimizer, steps=1)[0]), flush=True)


@pytest.mark.parametrize("name", [full("nccl"), "nccl2", full("nccl-lazy"), full("xccl")])
def test_ranks_that_catch_a_failure_never_go_on_with_their_launches_out_of_step(tmp_path, name):
    endings = run_to_the_end(tmp_path, 2, goes_on_after_a_failed_step, name, device="emu", stage=2, timeout=60)
    if any(ending.status for ending in endings):
        for ending in endings:
            assert ending.status == 1 and "\nwent on to" not in ending.output
            assert "Rank 1 failed" in ending.output and TEXT in ending.output, ending.output

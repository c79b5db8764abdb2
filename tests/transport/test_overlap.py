"""When transfers start and end, as the strict transport records it."""

import pytest
import torch

from tests.models import Block, Net, loss_of, train
from tests.reference import compare, run
from tests.strict import KINDS, strictly

DEPTH = 5
stages = pytest.mark.parametrize("stage", [1, 2, 3])


def marked_steps(job):
    """Two steps. In the second, the record shows where each block's forward and backward begin."""
    model, optimizer = job.prepare(Net(DEPTH), units=[Block])
    train(job, model, optimizer, steps=1)
    if job.sharded:
        job.record.events.clear()

        def mark(module, args, output):
            job.record.events.append("forward")
            output.register_hook(lambda _: job.record.events.append("backward"))

        for block in model.blocks:
            block.norm.register_forward_hook(mark)
    train(job, model, optimizer, steps=1)
    return model


def recorded(job, kind):
    strictly(job, marked_steps, kind)
    return job.record


def records(ranks, stage, kind="collective", **settings):
    return run(ranks, recorded, {"ranks": 2, "stage": stage}, kind, **settings)


@stages
@pytest.mark.parametrize(("kind", "size"), [("collective", 2), ("collective", 3), ("direct", 3)])
def test_transfers_that_finish_as_late_as_they_may_give_the_references_weights(ranks, stage, kind, size):
    compare(ranks, strictly, {"ranks": size, "stage": stage}, marked_steps, kind)


@stages
def test_gradients_are_reduced_while_backward_runs(ranks, stage):
    for record in records(ranks, stage):
        during_blocks = record.in_flight("reduce", before="backward")
        assert len(during_blocks) == DEPTH
        assert all(during_blocks[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_stage_3_gathers_the_next_unit_while_one_runs(ranks, kind):
    for record in records(ranks, 3, kind):
        assert all(record.in_flight("gather", before="forward"))
        assert all(record.in_flight("gather", before="backward")[:-1])


@stages
@pytest.mark.parametrize("most", [1, 2, 4])
def test_reductions_in_flight_reach_max_pending_syncs_and_never_exceed_it(ranks, stage, most):
    for record in records(ranks, stage, overlap={"max_pending_syncs": most}):
        assert max(record.in_flight("reduce")) == most


@stages
def test_without_overlap_every_transfer_is_waited_for_at_once(ranks, stage):
    for record in records(ranks, stage, overlap={"enabled": False}):
        transfers = [index for index, event in enumerate(record.events) if event in ("gather", "reduce")]
        assert len(transfers) > 2 * DEPTH
        assert all(record.events[index + 1] == f"wait {record.events[index]}" for index in transfers)


def passes_inside_no_sync(job):
    model, _ = job.prepare(Net())
    job.record.events.clear()
    with model.no_sync():
        job.backward(loss_of(model, job))
    return job.record.events.count("reduce")


@stages
def test_only_stage_1_sends_no_gradients_inside_no_sync(ranks, stage):
    for reductions in run(ranks, strictly, {"ranks": 2, "stage": stage}, passes_inside_no_sync, "collective"):
        assert (reductions == 0) == (stage == 1)


def profiled_step(job):
    model, optimizer = job.prepare(Net(), units=[Block])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(job, model, optimizer, steps=1)
    return {event.name for event in profile.events()}


@stages
def test_phases_appear_in_the_profiler_with_their_units_path(ranks, stage):
    for names in run(ranks, profiled_step, {"ranks": 2, "stage": stage}, transport="network"):
        for phase in ("gather", "reduce", "wait", "step"):
            assert any(name.startswith(f"zeroshard::{phase}(") and "blocks.2" in name for name in names), phase

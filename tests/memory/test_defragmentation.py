import pytest
import torch

import zeroshard
from tests.memory.measure import drop_old_models, resident
from tests.memory.mixed import step, wide
from tests.models import Net, loss_of
from tests.reference import compare, run
from zeroshard._engine import engine_of


def allocations_after_warm_up(job):
    model, optimizer = job.prepare(wide(64))
    counts = []
    for rows in (1, 5, 2, 9, 3, 7, 4, 8):
        step(model, optimizer, rows)
        counts.append(sum(pool.allocations for pool in engine_of(model).pools))
    return counts[-1] - counts[2]


@pytest.mark.parametrize("transport", ["shared_memory", "network"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_no_transfer_buffer_is_allocated_after_warm_up(ranks, stage, transport):
    assert run(ranks, allocations_after_warm_up, {"ranks": 2, "stage": stage, "transport": transport}) == [0, 0]


def test_with_the_switch_off_each_step_allocates_its_buffers(ranks):
    assert min(run(ranks, allocations_after_warm_up, {"ranks": 2}, memory={"memory_defragmentation": False})) >= 5 * 8


def largest_gap_in_a_units_state(job):
    model, optimizer = job.prepare(wide())
    step(model, optimizer)
    engine, gaps = engine_of(model), []
    for unit in engine.units:
        spans = sorted((t.data_ptr(), t.nbytes) for t in engine.optimizers[0].tensors(unit) if t.dim())
        gaps.append(spans[-1][0] + spans[-1][1] - spans[0][0] - sum(nbytes for _, nbytes in spans))
    return max(gaps)


def test_optimizer_state_is_packed_unless_the_switch_is_off(ranks):
    setup = {"ranks": 2, "optimizer": "adamw"}
    assert run(ranks, largest_gap_in_a_units_state, setup) == [0, 0]
    assert min(run(ranks, largest_gap_in_a_units_state, setup, memory={"memory_defragmentation": False})) > 0


def gives_back(job):
    model, optimizer = job.prepare(wide(1024, 4))
    step(model, optimizer)
    drop_old_models()
    before, pooled = resident(), zeroshard.stats(model).buffer_bytes
    freed = zeroshard.defragment(model)
    assert freed == pooled >= 4 * 1024 * 1025
    assert before - resident() >= 0.9 * freed
    assert zeroshard.stats(model).buffer_bytes == zeroshard.defragment(model) == 0


@pytest.mark.parametrize("transport", ["shared_memory", "network"])
def test_defragment_gives_the_idle_buffers_back_to_the_system(ranks, transport):
    run(ranks, gives_back, {"ranks": 2, "stage": 3, "transport": transport})


def defragments_at_any_time(job):
    model, optimizer = job.prepare(Net())

    def defragment():
        if job.sharded and job.rank == 1:
            zeroshard.defragment(model)

    for _ in range(3):
        loss = loss_of(model, job)
        defragment()
        with job.no_sync(model):
            job.backward(loss)
        defragment()
        job.backward(loss_of(model, job))
        defragment()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        model.zero_grad()
    return model


@pytest.mark.parametrize("transport", ["shared_memory", "network"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_rank_may_defragment_in_the_middle_of_a_step(ranks, stage, transport):
    compare(ranks, defragments_at_any_time, {"ranks": 2, "stage": stage, "transport": transport})

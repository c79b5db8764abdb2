"""The last units of a backward pass are summed in chunks, which saves memory and changes no bit."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.engine.test_vacancy import await_no_gradient_bytes
from tests.memory.measure import device_growth
from tests.memory.mixed import step, wide
from tests.reference import full, run
from zeroshard._engine.comm import chunk_columns
from zeroshard._plan import Entry, Kind
from zeroshard._plan.layout import cut_equally

WIDTH, DEPTH = 96, 6
MIXED = Kind(torch.bfloat16, torch.float32, torch.float32, trainable=True, scope="element")


def prepared(job, chunked):
    torch.manual_seed(job.rank)
    with mock.patch("zeroshard._engine.comm.chunks._LEAST_COLUMNS", 256 if chunked else 1 << 30):
        return job.prepare(wide(WIDTH, DEPTH), precision="bf16", units=[nn.Linear])


def gradients(job, chunked):
    """Of steps that are plain, accumulate, leave a layer out on one rank, reduce over the side path, and overflow."""
    (model, optimizer), seen = prepared(job, chunked), []
    for kind in ["plain"] * 3 + ["accumulating", "skipping", "aside", "assigning", "overflowing"]:
        for _ in range(1 + (kind == "accumulating")):
            x = job.data(3, WIDTH).bfloat16()
            for index, layer in enumerate(model):
                x = x if (kind, index, job.rank) == ("skipping", 1, 1) else layer(x)
            if seen and model[0].weight.grad is None and kind != "aside":
                await_no_gradient_bytes(model)
            if kind == "assigning" and job.rank:
                model[1].bias.grad = torch.full((WIDTH,), 1 / 3, device=job.device)
            with model.no_sync() if kind == "aside" else contextlib.nullcontext():
                if kind != "aside" or job.rank == 0:
                    (x.float().square().mean() * (math.inf if kind == "overflowing" else 1)).backward()
            dist.barrier()
        job.skip_backward(model)
        seen += [p.grad.clone().cpu() for p in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
    return seen


def both_ways(job):
    return gradients(job, False), gradients(job, True)


@pytest.mark.parametrize(("size", "stage"), [(2, 2), full(2, 3), full(3, 2), full(3, 3)])
def test_chunks_change_no_bit(ranks, size, stage):
    for whole, chunked in run(ranks, both_ways, {"ranks": size, "stage": stage, "device": "emu"}):
        torch.testing.assert_close(chunked, whole, rtol=0, atol=0, equal_nan=True)


def peak_of_backward(job, chunked):
    model, optimizer = prepared(job, chunked)
    for _ in range(2):
        step(model, optimizer)
    loss = model(job.data(1, WIDTH)).sum()
    await_no_gradient_bytes(model)
    with device_growth() as memory:
        loss.backward()
    return memory.peak


def test_chunks_save_most_of_a_unit_in_fp32(ranks):
    setup = {"ranks": 2, "stage": 3, "device": "emu", "overlap": {"max_pending_syncs": 1}}
    whole, chunked = (max(run(ranks, peak_of_backward, setup, chunked)) for chunked in (False, True))
    assert whole - chunked > 0.75 * 4 * WIDTH**2


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 1 << 28), min_size=1, max_size=12), st.integers(1, 16))
def test_chunks_are_few_and_large_and_only_within_a_host(sizes, ranks):
    layouts = [cut_equally("unit", MIXED, [Entry(("p",), (size,))], ranks) for size in sizes]
    for layout, columns in zip(layouts, chunk_columns(layouts), strict=True):
        assert not columns or (1 < ranks <= 8 and columns >= 1 << 19 and columns < layout.cuts[1] <= 12 * columns)

"""The backend gives NCCL's results, keeps its rules, and notices ranks that disagree."""

import contextlib
import functools
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests import devices, emulator

WATCHED = {"allreduce_", "broadcast_", "reduce_", "allgather_", "reduce_scatter_", "alltoall_base_", "send", "barrier"}


def tensor(*values):
    return torch.tensor(values, dtype=torch.float32, device="emu")


def meet():
    dist.barrier(devices.host_group())


def every_kind():
    rank = dist.get_rank()
    own = tensor(1, 2) + 10 * rank
    found = {name: own.clone() for name in ("sum", "average", "maximum", "broadcast", "reduce", "exchange", "swap")}
    found |= {"gather": tensor(0, 0, 0, 0), "scatter": tensor(0), "first": tensor(0, 0, 0, 0), "second": tensor(0, 0)}
    dist.all_reduce(found["sum"])
    dist.all_reduce(found["average"], dist.ReduceOp.AVG)
    dist.all_reduce(found["maximum"], dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(found["broadcast"], 1)
    dist.reduce(found["reduce"], 0)
    dist.all_gather(list(found["gather"].chunk(2)), own)
    dist.reduce_scatter(found["scatter"], list(own.chunk(2)))
    dist.all_to_all_single(found["exchange"], own)
    swap = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, found["swap"], 1 - rank)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    dist.group.WORLD.allgather_into_tensor_coalesced([found["first"], found["second"]], [own, own[:1]]).wait()
    dist.barrier()
    return {name: result.tolist() for name, result in found.items()}


def test_each_kind_of_collective_gives_its_result(pair):
    common = {"sum": [12, 14], "average": [6, 7], "maximum": [11, 12], "broadcast": [11, 12]}
    common |= {"gather": [1, 2, 11, 12], "first": [1, 2, 11, 12], "second": [1, 11]}
    assert pair(every_kind) == [
        common | {"reduce": [12, 14], "scatter": [12], "exchange": [1, 11], "swap": [11, 12]},
        common | {"reduce": [11, 12], "scatter": [14], "exchange": [2, 12], "swap": [1, 2]},
    ]


def in_place_with_parts_of(sizes):
    rank, compute, side = dist.get_rank(), torch.accelerator.current_stream(), torch.Stream("emu", priority=-1)
    gathered, reduced = (torch.arange(sum(sizes), device="emu") * (1.0 + rank) for _ in range(2))
    emulator.reset()
    side.wait_stream(compute)
    with side:
        dist.all_gather(list(gathered.split(sizes)), gathered.split(sizes)[rank])
        dist.reduce_scatter(reduced.split(sizes)[rank], list(reduced.split(sizes)))
    costs = emulator.counters()["collectives"], emulator.counters()["collective_bytes"], emulator.syncs()
    gathered.split(sizes)[rank].sum()  # no race, since the gather only reads it
    compute.wait_stream(side)
    return costs, gathered.tolist(), reduced.split(sizes)[rank].tolist()


@pytest.mark.parametrize("sizes", [[1, 3], [4, 0], [0, 4], [0, 0]], ids=str)
def test_unequal_parts_take_one_collective_that_lasts_as_long_as_the_largest(pair, sizes):
    first, second = range(sizes[0]), range(sizes[0], sum(sizes))
    costs, gathered = (2, 2 * 4 * max(sizes), []), [*first, *(2 * value for value in second)]
    expected = [(costs, gathered, [3 * value for value in part]) for part in (first, second)]
    assert pair(in_place_with_parts_of, sizes) == expected


def seconds_of_two_collectives(groups):
    groups = [dist.group.WORLD, dist.new_group() if groups == 2 else dist.group.WORLD]
    torch.accelerator.synchronize()
    start = emulator.clock()
    with emulator.set_rate("link_latency", 1):
        for group in groups:
            with torch.Stream("emu"):
                dist.all_reduce(torch.zeros(1, device="emu"), group=group)
    torch.accelerator.synchronize()
    return emulator.clock() - start


@pytest.mark.parametrize(("groups", "seconds"), [(1, 2), (2, 1)])
def test_collectives_on_two_streams_take_turns_only_on_one_communicator(pair, groups, seconds):
    assert pair(seconds_of_two_collectives, groups) == pytest.approx([seconds] * 2, rel=1e-3)


def watch_through_the_dispatcher():
    seen = set()

    def kernel(operator, keys, *args, **kwargs):
        seen.add(operator.__name__)
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in WATCHED:
            operator = getattr(torch.ops.c10d, name).default
            library.impl(name, functools.partial(kernel, operator), "BackendSelect", with_keyset=True)
        return every_kind(), {name.partition(".")[0] for name in seen}


def test_a_kernel_in_python_can_watch_collectives_and_pass_them_on(ranks, pair):
    ranks(2, "emu").close()  # an earlier test's `shard` has registered such kernels, which PyTorch 2.11 won't replace
    assert pair(watch_through_the_dispatcher) == [(results, WATCHED) for results in pair(every_kind)]


def launch_before_the_other_rank():
    x = tensor(1)
    if dist.get_rank() == 1:
        meet()
        return dist.all_reduce(x)
    work = dist.all_reduce(x, async_op=True)
    early = [work.is_completed() for _ in range(10)]
    meet()
    while not work.is_completed():
        time.sleep(0.001)
    return any(early), x.item()


def test_a_launch_does_not_block_and_completes_only_with_every_rank(pair):
    assert pair(launch_before_the_other_rank)[0] == (False, 2)


def other_size(first, second, rank):
    dist.all_reduce(torch.ones(1 + rank, device="emu"), group=first)


def other_dtype(first, second, rank):
    dist.all_reduce(torch.ones(2, device="emu", dtype=[torch.int32, torch.float32][rank]), group=first)


def other_kind(first, second, rank):
    dist.broadcast(tensor(1), 0, group=first) if rank else dist.all_reduce(tensor(1), group=first)


def other_order(first, second, rank):
    for group, x in [(first, tensor(1)), (second, tensor(1))][:: 1 if rank else -1]:
        dist.all_reduce(x, group=group)


def other_order_with_a_wait_between(first, second, rank):
    dist.all_reduce(tensor(1), group=first if rank else second)


def disagree(program):
    groups = dist.new_group(), dist.new_group()
    program(*groups, dist.get_rank())
    with pytest.raises(dist.DistBackendError, match="but rank"):
        torch.accelerator.synchronize()
    found = emulator.faults()
    assert set(found) <= set(emulator.races())
    meet()
    for group in groups:
        group.abort()
        dist.destroy_process_group(group)
    with contextlib.suppress(dist.DistBackendError):  # a second collective may have failed too
        torch.accelerator.synchronize()
    emulator.reset()
    return found[0]


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (other_size, "2 x Float"),
        (other_dtype, "2 x Int"),
        (other_kind, "broadcast from rank 0"),
        (other_order, "another communicator"),
        (other_order_with_a_wait_between, "another communicator"),
    ],
)
def test_ranks_that_launch_differently_get_an_error_and_a_fault(pair, program, words):
    for fault in pair(disagree, program):
        assert words in fault


def wait_alone_until_aborted():
    group = dist.new_group()
    if dist.get_rank() == 0:
        x = tensor(1)
        dist.all_reduce(x, group=group)
        threading.Timer(0.05, group.abort).start()
        assert x.isnan().item()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(x, group=group)
    meet()
    dist.destroy_process_group(group)


def test_an_abort_releases_a_waiting_rank(pair):
    pair(wait_alone_until_aborted)


def wait_alone_until_the_timeout():
    group = dist.new_group(timeout=timedelta(seconds=0.2))
    assert group._get_backend(torch.device("emu")).options._timeout == timedelta(seconds=0.2)
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="waited 200 ms for ranks 1"):
            dist.barrier(group)
    group.abort()
    meet()
    dist.destroy_process_group(group)


def test_a_groups_timeout_can_be_read_and_is_kept(pair):
    pair(wait_alone_until_the_timeout)


def backend_named(name):
    emulator.install(name)
    backend = dist.new_group()._get_backend(torch.device("emu"))
    emulator.install()
    return backend.name(), hasattr(backend, "_group_start")


@pytest.mark.parametrize("name", [None, "nccl2", "xccl"])
def test_the_backend_can_pose_as_another(rank, name):
    assert rank(backend_named, name) == (name or "nccl", name is None)

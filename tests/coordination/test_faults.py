"""Ranks that die, fail, sleep or leave. The default timeout is ten minutes, so a rank that exits here has noticed."""

import importlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests.coordination.crew import run_to_the_end
from tests.models import WIDTH, Net, loss_of, train
from tests.ranks import torchrun
from zeroshard import RankError
from zeroshard._coordination import Wire, arbiter, coordinator, service, tally
from zeroshard._engine import engine_of

TEXT = "the dataset is on fire"


def impatient():
    """Shorter than the real waits, to keep the tests quick."""
    arbiter._STUCK_SECS = coordinator._GRACE_SECS = 1.0
    service._EXIT_SECS = 2.0


def one_rank_fails(job, victim, how, where):
    model, optimizer = job.prepare(Net(3))
    train(job, model, optimizer, steps=1)
    impatient()

    def fail(*_):
        if job.rank == victim:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError(TEXT)

    def fail_in_backward(module, args, output):
        output.register_hook(fail)

    if where == "step":
        importlib.import_module("torch.optim.sgd").sgd = lambda *args, **kwargs: fail()
    elif where == "transfer":  # on the deputy
        for unit in engine_of(model).units if job.rank == victim else ():
            unit.gradient.receiver = lambda giving: fail()
    elif where == "collective":
        fail()
        dist.barrier()
    else:
        model.blocks[1].register_forward_hook(fail if where == "forward" else fail_in_backward)
    train(job, model, optimizer, steps=2)


@pytest.mark.parametrize(
    ("how", "where", "victim", "size", "stage", "transport"),
    [
        ("killed", "forward", 1, 3, 3, "network"),
        ("killed", "backward", 0, 3, 2, "shared_memory"),
        ("killed", "step", 2, 3, 1, "shared_memory"),
        ("killed", "step", 0, 2, 2, "network"),
        ("killed", "collective", 1, 3, 2, "network"),
        ("raises", "forward", 0, 3, 3, "shared_memory"),
        ("raises", "backward", 1, 2, 1, "network"),
        ("raises", "transfer", 1, 2, 2, "shared_memory"),
        ("raises", "transfer", 0, 2, 1, "network"),
        ("raises", "step", 1, 3, 3, "network"),
        ("raises", "step", 1, 2, 2, "network"),
        ("raises", "step", 0, 2, 2, "shared_memory"),
        ("raises", "collective", 1, 2, 3, "shared_memory"),
    ],
)
def test_when_a_rank_fails_the_others_name_it_and_exit(tmp_path, how, where, victim, size, stage, transport):
    endings = run_to_the_end(tmp_path, size, one_rank_fails, victim, how, where, stage=stage, transport=transport)
    assert endings.pop(victim).status != 0
    for ending in endings:
        assert ending.status == 1
        assert f"Rank {victim} {'died' if how == 'killed' else 'failed'}" in ending.output
        assert how == "killed" or f"ValueError: {TEXT}" in ending.output


def fails_between_launches(job, launches):
    """As on NCCL, where the others do not wait for the rank that has missed a launch."""
    engine, counts = engine_of(job.prepare(Net(3))[0]), {"0/nccl": 0}
    coordinator.collective_counts = tally.collective_counts = lambda: dict(counts)
    with pytest.raises((ValueError, RankError), match=TEXT), engine.meeting("a test"):
        with engine.coordinator.launching():
            counts["0/nccl"] += launches[job.rank]
        if job.rank == 1:
            raise ValueError(TEXT)
    with engine.meeting("the next call"):
        print("went on", flush=True)


@pytest.mark.parametrize("launches", [(1, 1), (2, 1)])
def test_ranks_go_on_after_a_failure_in_a_meeting_only_if_none_has_missed_a_launch(tmp_path, launches):
    for ending in run_to_the_end(tmp_path, 2, fails_between_launches, launches):
        assert ("went on" in ending.output) == (ending.status == 0) == (launches == (1, 1))
        assert ending.status == 0 or f"RankError: Rank 1 failed in a test with ValueError: {TEXT}" in ending.output


def slow_to_connect(job):
    def wire(*args):
        made = Wire(*args)
        time.sleep(0.5 * job.rank)
        return made

    coordinator.Wire = wire
    train(job, *job.prepare(Net(3)), steps=1)


def test_a_rank_that_is_probed_while_it_still_connects_goes_on(tmp_path):
    assert [ending.status for ending in run_to_the_end(tmp_path, 2, slow_to_connect)] == [0, 0]


def one_rank_sleeps(job, sleeper, frozen):
    train(job, *job.prepare(Net(3)), steps=1)  # a first step is slow, and must not run into the short timeout
    model, optimizer = job.prepare(Net(3), overlap={"sync_timeout_secs": 4})
    impatient()
    if job.rank == sleeper:
        os.kill(os.getpid(), signal.SIGSTOP) if frozen else time.sleep(600)
    train(job, model, optimizer, steps=1)


def test_a_sleeping_rank_is_named_in_a_warning_and_after_the_timeout_in_an_error(tmp_path):
    waiting, sleeping = run_to_the_end(tmp_path, 2, one_rank_sleeps, 1, False)
    warning, _, error = waiting.output.partition("Traceback")
    assert warning.count("in its own code") >= 2  # the warning, and the error as it is logged
    assert "rank 0: in backward, reducing the gradients of blocks.2." in warning
    assert f"rank 1: in its own code, at {__file__}" in warning
    assert "RankError: Waited" in error
    assert "sync_timeout_secs" in error
    assert (waiting.status, sleeping.status) == (1, 1)


def test_a_frozen_rank_0_is_named_though_it_keeps_the_time(tmp_path):
    _, waiting = run_to_the_end(tmp_path, 2, one_rank_sleeps, 0, True, ignore=[0])
    assert "Rank 0 has not answered" in waiting.output
    assert waiting.status == 1


def one_rank_leaves(job, leaver, then):
    model, optimizer = job.prepare(Net(3))
    impatient()
    train(job, model, optimizer, steps=1 if job.rank == leaver else 2)
    getattr(dist, then)()


@pytest.mark.parametrize(("leaver", "stage"), [(0, 3), (1, 1)])
def test_a_rank_that_ends_early_makes_the_others_say_which_call_each_was_in(tmp_path, leaver, stage):
    endings = run_to_the_end(tmp_path, 2, one_rank_leaves, leaver, "destroy_process_group", stage=stage)
    output = endings[1 - leaver].output
    assert f"rank {leaver}: at the end of its program" in output
    assert f"rank {1 - leaver}: " in output
    assert "lockstep" in output
    assert [ending.status for ending in endings] == [1, 1]


def test_a_rank_that_leaves_the_loop_for_a_barrier_is_a_deadlock_that_is_reported(tmp_path):
    for ending in run_to_the_end(tmp_path, 2, one_rank_leaves, 1, "barrier", stage=3):
        assert "Deadlock: rank 1" in ending.output
        assert "rank 0: at the end of a backward pass" in ending.output
        assert f"rank 1: in its own code, at {__file__}" in ending.output
        assert ending.status == 1


def last_rank_standing(job, last, path):
    model, optimizer = job.prepare(Net(3))
    train(job, model, optimizer, steps=1)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    dist.barrier()
    dist.destroy_process_group()
    if job.rank == last:
        time.sleep(0.5)
        x = job.data(2, WIDTH)
        torch.save([model.state_dict(), expected, x, model(x).detach()], path)


@pytest.mark.parametrize(("last", "transport"), [(0, "network"), (1, "network"), (0, "shared_memory")])
def test_a_rank_evaluates_and_saves_after_the_others_have_ended(tmp_path, last, transport):
    path = tmp_path / "model.pt"
    endings = run_to_the_end(tmp_path, 3, last_rank_standing, last, path, stage=3, transport=transport)
    assert [(ending.status, "Traceback" in ending.output) for ending in endings] == [(0, False)] * 3, endings
    saved, expected, x, output = torch.load(path)
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
    (plain := Net(3)).load_state_dict(saved)
    torch.testing.assert_close(plain(x), output)


def broken_promise(job, how):
    model, optimizer = job.prepare(Net(3), overlap={"detect_unused_parameters": False})
    train(job, model, optimizer, steps=1)
    impatient()
    if how == "skips":
        job.backward(model.blocks[job.rank](job.data(2, WIDTH)).sum())
    else:
        if job.rank == 0:
            loss_of(model, job)
        dist.barrier()


@pytest.mark.parametrize(
    ("how", "stage", "transport"),
    [
        ("skips", 1, "shared_memory"),
        ("skips", 2, "network"),
        ("skips", 3, "network"),
        ("skips", 3, "shared_memory"),
        ("alone", 3, "network"),
        ("alone", 3, "shared_memory"),
    ],
)
def test_a_broken_promise_of_no_unused_parameters_is_an_error_that_names_them(tmp_path, how, stage, transport):
    for ending in run_to_the_end(tmp_path, 2, broken_promise, how, stage=stage, transport=transport):
        assert "detect_unused_parameters=False" in ending.output
        assert ("blocks.1." if how == "skips" else "stem.weight") in ending.output
        assert ending.status == 1


SCRIPT = f"""
import os, torch, zeroshard

model = torch.nn.Linear(3, 3)
model, optimizer = zeroshard.shard(model, torch.optim.SGD(model.parameters()), stage=3)
if os.environ["RANK"] == "1":
    raise ValueError({TEXT!r})
model(torch.ones(3)).sum().backward()
"""


def test_under_torchrun_an_errors_text_reaches_the_other_rank_before_it_is_ended(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    job = torchrun(script, timeout=240)
    assert job.returncode != 0
    assert f"Rank 1 failed with ValueError: {TEXT} (at {script}:7)" in job.stdout

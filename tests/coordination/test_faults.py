"""What ranks say, and how they end, when one fails, sleeps or leaves. `tests/faults` has the signals and exits.

The default timeout is ten minutes, so a rank that exits here has noticed.
"""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zeroshard
from tests.coordination.crew import run_to_the_end
from tests.models import WIDTH, Net, loss_of, train
from tests.ranks import torchrun
from tests.reference import full, run
from zeroshard._engine import sharded_of

TEXT = "the dataset is on fire"


def one_rank_raises(job, victim, where):
    model, optimizer = job.prepare(Net(3))
    train(job, model, optimizer, steps=1)

    def fail(*_, **__):
        if job.rank == victim:
            raise ValueError(TEXT)

    def fail_in_backward(module, args, output):
        output.register_hook(fail)

    if where == "step":
        mock.patch("torch.optim.sgd.sgd", fail).start()
    elif where == "transfer" and job.rank == victim:  # on the thread that makes them
        sharded_of(model).engine.transports[0].exchange = fail
    elif where == "collective":
        fail()
        dist.barrier()
    elif where != "transfer":
        model.blocks[1].register_forward_hook(fail if where == "forward" else fail_in_backward)
    train(job, model, optimizer, steps=2)


@pytest.mark.parametrize(
    ("where", "victim", "size", "stage", "transport"),
    [
        full("forward", 0, 3, 3, "shared_memory"),
        full("backward", 1, 2, 1, "network"),
        ("transfer", 1, 2, 2, "shared_memory"),
        full("transfer", 0, 2, 1, "network"),
        full("step", 1, 3, 3, "network"),
        ("step", 1, 2, 2, "network"),
        full("step", 0, 2, 2, "shared_memory"),
        ("collective", 1, 2, 3, "shared_memory"),
    ],
)
def test_when_a_rank_raises_the_others_give_its_text_and_exit(tmp_path, where, victim, size, stage, transport):
    endings = run_to_the_end(tmp_path, size, one_rank_raises, victim, where, stage=stage, transport=transport)
    assert endings.pop(victim).status != 0
    for ending in endings:
        assert ending.status == 1
        assert f"Rank {victim} failed" in ending.output
        assert f"ValueError: {TEXT}" in ending.output


def fails_between_launches(job, launches):
    """As on NCCL, where the others do not wait for the rank that has missed a launch."""
    engine = sharded_of(job.prepare(Net(3))[0]).engine
    with pytest.raises((ValueError, zeroshard.RankError), match=TEXT), engine.meeting("a test"):
        engine.session.launches += launches[job.rank]
        if job.rank == 1:
            raise ValueError(TEXT)
    with engine.meeting("the next call"):
        print("went on", flush=True)


@pytest.mark.parametrize("launches", [(1, 1), (2, 1)])
def test_ranks_go_on_after_a_failure_in_a_meeting_only_if_none_has_missed_a_launch(tmp_path, launches):
    for ending in run_to_the_end(tmp_path, 2, fails_between_launches, launches):
        assert ("went on" in ending.output) == (ending.status == 0) == (launches == (1, 1))
        assert ending.status == 0 or f"RankError: Rank 1 failed in a test with ValueError: {TEXT}" in ending.output


def starts_afresh(job, folder):
    model, optimizer = job.prepare(Net(1))
    interrupt = mock.patch("torch.optim.sgd.sgd", side_effect=KeyboardInterrupt if job.rank else None)
    with pytest.raises((KeyboardInterrupt, zeroshard.RankError)), interrupt:
        train(job, model, optimizer, steps=1)
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/second", rank=job.rank, world_size=job.size)
    train(job, *job.prepare(Net(1)))


def test_after_a_failure_the_same_processes_can_train_in_a_new_group(tmp_path):
    for ending in run_to_the_end(tmp_path, 2, starts_afresh, tmp_path, stage=3, transport="network"):
        assert ending.status == 0, ending.output


def interrupted_alone(job, path):
    model, optimizer = job.prepare(Net(1))
    with pytest.raises(KeyboardInterrupt), mock.patch("torch.optim.sgd.sgd", side_effect=KeyboardInterrupt):
        train(job, model, optimizer, steps=1)
    with pytest.raises((zeroshard.UnsupportedError, zeroshard.CheckpointError), match="step"):
        zeroshard.save(path, model, optimizer)
    model.zero_grad()
    return train(job, model, optimizer) + train(job, *job.prepare(Net(1)))


def test_a_lone_rank_cannot_save_half_a_step_after_ctrl_c_but_can_go_on(ranks, tmp_path):
    (losses,) = run(ranks, interrupted_alone, {"ranks": 1, "stage": 3}, tmp_path / "saved")
    assert torch.stack(losses).isfinite().all()


def one_rank_sleeps(job, sleeper):
    train(job, *job.prepare(Net(3)), steps=1)  # a first step is slow, and must not run into the short timeout
    model, optimizer = job.prepare(Net(3), overlap={"sync_timeout_secs": 4})
    if job.rank == sleeper:
        time.sleep(600)
    train(job, model, optimizer, steps=1)


@pytest.mark.full
def test_a_sleeping_rank_is_named_in_a_warning_and_after_the_timeout_in_an_error(tmp_path):
    waiting, sleeping = run_to_the_end(tmp_path, 2, one_rank_sleeps, 1)
    warning, _, error = waiting.output.partition("Traceback")
    assert warning.count("in its own code") >= 2  # the warning, and the error as it is logged
    assert "rank 0: in backward, reducing the gradients of blocks.2." in warning
    assert f"rank 1: in its own code, at {__file__}" in warning
    assert "RankError: Waited" in error
    assert "sync_timeout_secs" in error
    assert (waiting.status, sleeping.status) == (1, 1)


def one_rank_leaves(job, leaver, then):
    model, optimizer = job.prepare(Net(3))
    train(job, model, optimizer, steps=1 if job.rank == leaver else 2)
    getattr(dist, then)()


@pytest.mark.parametrize(("leaver", "stage"), [(0, 3), full(1, 1)])
def test_a_rank_that_ends_early_makes_the_others_say_which_call_each_was_in(tmp_path, leaver, stage):
    endings = run_to_the_end(tmp_path, 2, one_rank_leaves, leaver, "destroy_process_group", stage=stage)
    output = endings[1 - leaver].output
    assert f"rank {leaver}: at the end of its program" in output
    assert f"rank {1 - leaver}: " in output
    assert "lockstep" in output
    assert (endings[leaver].status, endings[1 - leaver].status) == (0, 1)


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


@pytest.mark.parametrize(("last", "transport"), [full(0, "network"), (1, "network"), full(0, "shared_memory")])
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
    if how == "skips":
        job.backward(model.blocks[job.rank](job.data(2, WIDTH)).sum())
    else:
        if job.rank == 0:
            loss_of(model, job)
        dist.barrier()


@pytest.mark.parametrize(
    ("how", "stage", "transport"),
    [
        full("skips", 1, "shared_memory"),
        full("skips", 2, "network"),
        ("skips", 3, "network"),
        full("skips", 3, "shared_memory"),
        full("alone", 3, "network"),
        full("alone", 3, "shared_memory"),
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


@pytest.mark.full
def test_under_torchrun_an_errors_text_reaches_the_other_rank_before_it_is_ended(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    job = torchrun(script, timeout=240)
    assert job.returncode != 0
    assert f"Rank 1 failed with ValueError: {TEXT} (at {script}:7)" in job.stdout

"""Finding the job under each launcher, and saying when a host's accelerator is left idle."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tests.ranks  # noqa: F401 (it sets what the fork server preloads)
import zeroshard
from tests.logs import warnings_logged
from zeroshard._api import launch
from zeroshard._config.messages import log_once_per_job
from zeroshard._job import Job, current_job, rendezvous_variables


def srun(rank, size=8, **more):
    step = f"SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS={size} SLURM_STEP_NODELIST=localhost"
    return variables(f"{step} SLURM_PROCID={rank} SLURM_LOCALID={rank % 4}") | more


def open_mpi(rank, size=8):
    return variables(f"OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} OMPI_COMM_WORLD_LOCAL_RANK={rank % 4}")


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SBATCH = variables("SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0")


@pytest.mark.parametrize(
    ("environment", "job"),
    [
        ({}, Job(None, 0, 1, 0)),
        (SBATCH, Job(None, 0, 1, 0)),
        (srun(0), Job("srun", 0, 8, 0)),
        (srun(6), Job("srun", 6, 8, 2)),
        (srun(0, size=1), Job("srun", 0, 1, 0)),
        (srun(6, PMI_RANK="6", PMI_SIZE="8"), Job("mpirun", 6, 8, 2)),
        (srun(6, RANK="6", WORLD_SIZE="8"), Job("torchrun", 6, 8, 2)),
        (srun(1, size=2, RANK="7", WORLD_SIZE="8", LOCAL_RANK="3"), Job("torchrun", 7, 8, 3)),
        (srun(6, RANK="0", WORLD_SIZE="1"), Job("torchrun", 0, 1, 0)),
        (SBATCH | open_mpi(5), Job("mpirun", 5, 8, 1)),
        (srun(0, size=1) | open_mpi(5), Job("mpirun", 5, 8, 1)),
        (variables("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1"), Job("mpirun", 3, 4, 1)),
    ],
)
def test_the_innermost_launcher_says_which_rank_this_is(environment, job):
    with mock.patch.dict(os.environ, environment, clear=True):
        assert current_job() == job


def test_a_command_typed_into_the_shell_of_srun_runs_alone():
    with mock.patch.dict(os.environ, srun(0, SLURM_PTY_PORT="1"), clear=True):
        with mock.patch("os.isatty", return_value=True):
            assert current_job().size == 1
        with mock.patch("os.isatty", return_value=False):  # a task of an srun that was typed there
            assert current_job().size == 8


@pytest.mark.parametrize(
    ("hosts", "first"), [("a1", "a1"), ("gpu[07-09,12],cpu1", "gpu07"), ("b,a[1-2]", "b"), ("r[1-2]n[3,5]", "r1n3")]
)
def test_slurms_tasks_meet_on_the_first_host_and_each_step_on_its_own_port(hosts, first):
    def meeting_place(environment):
        with mock.patch.dict(os.environ, environment | {"SLURM_STEP_NODELIST": hosts}, clear=True):
            found = rendezvous_variables(current_job())
        return found["MASTER_ADDR"], found["MASTER_PORT"]

    assert meeting_place(srun(0)) == meeting_place(srun(5)) != meeting_place(srun(5, SLURM_STEP_ID="1"))
    assert meeting_place(srun(0))[0] == first
    assert meeting_place(srun(0, MASTER_ADDR="mine", MASTER_PORT="9")) == ("mine", "9")


def train(environment):
    """Rank r's gradient is r + 1."""
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    with zeroshard.lazy_init():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
    holds_values = not model.weight.isnan().any()
    with warnings_logged() as lines:
        log_once_per_job("once")
    model, optimizer = zeroshard.shard(model, torch.optim.SGD(model.parameters(), lr=1.0), stage=3, device="cpu")
    model(torch.tensor([dist.get_rank() + 1.0])).sum().backward()
    optimizer.step()
    weight = model.state_dict()["weight"].item()
    dist.barrier()
    return weight, holds_values, len(lines)


def start(*environments):
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(len(environments), context, max_tasks_per_child=1) as pool:
        return list(pool.map(train, environments))


@pytest.mark.parametrize("launcher", [srun, pytest.param(open_mpi, marks=pytest.mark.full)])
def test_the_processes_of_srun_and_mpirun_train_together(launcher):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_PORT": str(probe.getsockname()[1])}
    place |= {"MASTER_ADDR": "127.0.0.1"} if launcher is open_mpi else {}
    assert start(*(launcher(rank, size=2) | place for rank in range(2))) == [(-1.5, True, 1), (-1.5, False, 0)]


def test_plain_python_in_a_batch_script_trains_alone():
    assert start(SBATCH) == [(-1.0, True, 1)]


@pytest.mark.parametrize(
    ("environment", "remedy"),
    [
        (open_mpi(0), "rank 0 of 8.*MASTER_ADDR"),
        ({"WORLD_SIZE": "4"}, "RANK is not set"),
        ({"RANK": "3"}, "Set WORLD_SIZE"),
        ({"RANK": "$SLURM_PROCID"}, "RANK should be a whole number"),
    ],
)
def test_a_job_whose_ranks_cannot_meet_is_refused(environment, remedy):
    with pytest.raises(zeroshard.ConfigError, match=remedy):
        start(environment)


def device_under_srun():
    with mock.patch.dict(os.environ, srun(5), clear=True):
        return str(launch.choose_device(nn.Linear(1, 1), "emu", None, unplaced=False))


def test_a_task_takes_the_emulated_device_of_its_local_rank(ranks):
    pool = ranks(1, device="emu")
    assert pool.run(device_under_srun) == ["emu:1"]
    pool.close()


def warnings_on_the_cpu():
    launch._warn_of_idle.cache_clear()
    group, counts = dist.new_group(backend="gloo"), []
    with warnings_logged() as lines:
        for device in ("cpu", None, None):
            assert launch.choose_device(nn.Linear(1, 1), device, group, unplaced=False).type == "cpu"
            counts.append(len(lines))
    return counts, "".join(lines)


def test_the_cpu_of_an_emulated_accelerators_host_gets_one_warning_unless_it_was_asked_for(ranks):
    (counts, warning), other = ranks(2, device="emu").run(warnings_on_the_cpu)
    assert counts == [0, 1, 1] and 'device="emu"' in warning and other == ([0, 0, 0], "")

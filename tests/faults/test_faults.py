"""Ranks that are killed, stopped, interrupted or cut off. These jobs mostly wait, so several run at a time."""

import functools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch.distributed as dist

import zeroshard
from tests import devices
from tests.faults.faults import KINDS, Fault, generate, train_until_struck
from tests.faults.judging import NAMED_WITHIN_SECS, Striker, WrongEndingError, judge, require_named
from tests.faults.launcher import Launch, Launcher
from tests.faults.training import Training, steps_saved
from tests.faults.tripwire import Tripwire

full = functools.partial(pytest.param, marks=pytest.mark.full)
MID_UPDATE = "the second tensor's update"


@pytest.fixture(scope="module")
def launcher():
    with Launcher() as launcher:
        yield launcher


@pytest.fixture(scope="module", autouse=True)
def started(request, launcher, tmp_path_factory):
    """The jobs of all selected tests that have a parameter `job`, which is a `Fault` or a `Launch`."""
    striker, threads, runs = Striker(launcher), ThreadPoolExecutor(5), {}
    for item in request.session.items:
        job = getattr(item, "callspec", None) and item.path == request.path and item.callspec.params.get("job")
        if job:
            try:
                devices.require(job.device)
            except pytest.skip.Exception:
                continue
            folder, run = tmp_path_factory.mktemp("job"), striker.run if isinstance(job, Fault) else launcher.run
            runs[job] = threads.submit(run, job, folder), folder
    yield runs
    threads.shutdown(cancel_futures=True)


@pytest.fixture
def ended(started, job):
    """The ranks' endings, and their folder."""
    devices.require(job.device)
    run, folder = started[job]
    return run.result(), folder


def loses_the_link(hosts, how, diary):
    def cut(gradient):
        for host, other in zip(hosts, ("10.0.0.2", "10.0.0.1"), strict=True):
            # With a wrong hardware address for the other end, packets vanish and no error comes back.
            change = f"neigh replace {other} lladdr 02:00:00:00:00:01 dev wire" if how == "silently" else how
            subprocess.run(["ip", "-n", host.namespace, *change.split()], check=True)
        diary.note("fault")

    training = Training()
    training.shard(stage=3)
    for _ in range(3):
        training.step()
    if diary.rank == 1:
        training.model.blocks[1].up.weight.register_hook(cut)
    training.step()


@pytest.mark.full  # it takes 20 s, and a stopped rank among the generated faults is as silent
@pytest.mark.parametrize("how", ["silently", "link set wire down"])
def test_both_ends_report_a_link_that_is_cut_in_backward(launcher, hosts, tmp_path, how):
    endings = launcher.run(Launch(functools.partial(loses_the_link, hosts, how), 2, hosts=hosts), tmp_path)
    assert endings[1].noted("fault"), endings
    for rank in range(2):
        require_named(endings, rank, 1 - rank, endings[1].noted("fault")[0].time + 15)


def misleads_gloo(interfaces, diary):
    """The user's own group is up by now, so only connections that zeroshard makes can fail."""
    training = Training()
    dist.barrier(devices.host_group())
    if diary.rank in interfaces:
        os.environ["GLOO_SOCKET_IFNAME"] = interfaces[diary.rank]
    diary.note("fault")
    training.shard(stage=3, transport="network")
    training.step()


@pytest.mark.full
def test_hosts_whose_gloo_listens_on_loopback_train_or_say_so(launcher, hosts, tmp_path):
    launch = Launch(functools.partial(misleads_gloo, {0: "lo", 1: "lo"}), 2, hosts=hosts)
    endings = launcher.run(launch, tmp_path)
    for ending in endings if any(ending.status != 0 for ending in endings) else ():
        reports, limit = ending.noted("report"), ending.noted("fault")[0].time + NAMED_WITHIN_SECS
        if not (ending.status and reports and reports[0].time <= limit):
            raise WrongEndingError("no report in time", endings)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(Launch(functools.partial(misleads_gloo, {1: "absent"}), 3, "cpu"), id="cpu"),
        full(Launch(functools.partial(misleads_gloo, {1: "absent"}), 2, "emu"), id="emu"),
    ],
)
def test_a_rank_whose_gloo_cannot_start_inside_the_first_shard_is_named_or_does_without(job, ended):
    endings, _ = ended
    for rank in set(range(job.ranks)) - {1} if any(ending.status != 0 for ending in endings) else ():
        require_named(endings, rank, 1, endings[1].noted("fault")[0].time + NAMED_WITHIN_SECS)


def require_named_at_its_point(job, ended):
    endings, folder = ended
    assert judge(job, endings, folder) == "named"
    assert endings[job.victim].noted("fault")[0].text != "afterwards", f"The victim never came to {job.point}"


@pytest.mark.parametrize(
    "job",
    [
        Fault("SIGTERM, handler exits", "update", MID_UPDATE, victim=1, stage=2),
        full(Fault("SIGTERM, handler exits", "update", MID_UPDATE, victim=0, ranks=3, transport="shared_memory")),
        full(Fault("SIGTERM, handler exits", "update", MID_UPDATE, victim=1, device="emu")),
        full(Fault("sys.exit(0)", "update", MID_UPDATE, victim=1, stage=1)),
        full(Fault("SIGINT", "update", MID_UPDATE, victim=0, stage=2)),
    ],
    ids=str,
)
def test_a_rank_that_exits_inside_the_optimizers_step_is_named_and_keeps_its_status(job, ended):
    require_named_at_its_point(job, ended)


@pytest.mark.parametrize(
    "job",
    [
        Fault("SIGSTOP", "backward", "a transfer", victim=0, stage=2),
        Fault("SIGSTOP", "backward", "a transfer", victim=2, ranks=3),
        full(Fault("SIGSTOP", "forward", "a transfer", victim=0, ranks=3)),
        full(Fault("SIGSTOP", "update", "a transfer", victim=1, ranks=3, stage=1)),
        full(Fault("SIGSTOP", "forward", "a transfer", victim=0, device="emu")),
        full(Fault("SIGSTOP", "forward", "a transfer", victim=2, ranks=3, device="emu")),
        full(Fault("stall with Python's lock", "backward", "a transfer", victim=1, ranks=3)),
    ],
    ids=str,
)
def test_a_rank_that_is_stopped_during_a_transfer_is_the_one_that_is_named(job, ended):
    require_named_at_its_point(job, ended)


@pytest.mark.parametrize(
    "job",
    [
        Fault("exception", "forward", 0.0, victim=1, company="thread"),
        full(Fault("exception", "forward", 0.0, victim=0, company="pool")),
        full(Fault("exception", "shard", 0.0, victim=0, company="thread")),
        full(Fault("exception", "backward", 0.5, victim=0, ranks=3, stage=2, company="thread")),
        full(Fault("sys.exit(3)", "forward", 0.0, victim=1, stage=1, company="thread")),
        full(Fault("SIGINT", "forward", 0.0, victim=0, device="emu", company="thread")),
    ],
    ids=str,
)
def test_a_rank_that_fails_is_named_though_a_thread_of_the_users_keeps_it_alive(job, ended):
    require_named_at_its_point(job, ended)


@pytest.mark.parametrize(
    "job",
    [
        Fault("SIGKILL", "shard", "connecting", victim=1, company="worker"),
        Fault("SIGKILL", "shard", "listening", victim=0, ranks=3, company="worker"),
        full(Fault("os._exit", "shard", "connecting", victim=2, ranks=3, stage=2, company="worker")),
        full(Fault("SIGKILL", "shard", "connecting", victim=1, device="emu", company="worker")),
        full(Fault("SIGKILL", "backward", 0.5, victim=0, ranks=3, company="worker")),
    ],
    ids=str,
)
def test_a_rank_that_dies_is_named_though_its_worker_holds_its_sockets(job, ended):
    require_named_at_its_point(job, ended)


def keeps_the_store_and_dies(diary):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if diary.rank == 0 else None
    dist.broadcast_object_list(port := [store and store.port])
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store or dist.TCPStore("127.0.0.1", *port), rank=diary.rank, world_size=2)
    train_until_struck(Fault("SIGKILL", "shard", "listening", victim=0, company="worker"), None, diary)


@pytest.mark.parametrize("job", [Launch(keeps_the_store_and_dies, 2)], ids=["cpu"])
def test_a_rank_0_that_dies_is_named_though_its_worker_holds_the_sockets_of_the_store(job, ended):
    endings, _ = ended
    require_named(endings, 1, 0, endings[0].noted("fault")[0].time + NAMED_WITHIN_SECS)


@pytest.mark.parametrize(
    "job",
    [
        Fault("sys.exit(3)", "forward", 0.0, victim=1, stage=1, collective=True),
        full(Fault("SIGTERM, handler exits", "forward", 0.0, victim=0, stage=2, device="emu", collective=True)),
        full(Fault("sys.exit(3)", "forward", 0.0, victim=1, ranks=3, company="thread", collective=True)),
        full(Fault("SIGSTOP", "forward", 0.0, victim=2, ranks=3, stage=2, collective=True)),
    ],
    ids=str,
)
def test_a_rank_is_named_though_the_others_wait_in_a_collective_of_the_users(job, ended):
    require_named_at_its_point(job, ended)


def saves_when_interrupted(how, phase, point, settings, diary):
    training, tripwire = Training(), Tripwire()

    def save(*_):
        try:
            zeroshard.save(diary.folder / "saved", training.model, training.optimizer)
            diary.note("saved")
        except (zeroshard.UnsupportedError, zeroshard.CheckpointError) as error:
            diary.note("refused", str(error))
        sys.exit(1)

    def interrupt(where):
        diary.note("fault", where)
        os.kill(os.getpid(), signal.SIGTERM if how == "handler" else signal.SIGINT)

    signal.signal(signal.SIGTERM, save)
    training.shard(**settings)
    training.step()
    zeroshard.save(diary.folder / "saved", training.model, training.optimizer)
    training.step()
    try:
        for name in ("forward", "backward", "update"):
            with tripwire.set(point, interrupt) if name == phase else ExitStack():
                getattr(training, name)()
    except KeyboardInterrupt:
        save()


def interrupted(how, phase, point, stage, transport="network", device="cpu", marks=pytest.mark.full):
    program = functools.partial(saves_when_interrupted, how, phase, point, {"stage": stage, "transport": transport})
    name = f"{how} in {phase} at {point}, stage {stage}, {transport}, {device}"
    return pytest.param(Launch(program, 2, device), id=name, marks=marks)


@pytest.mark.parametrize(
    "job",
    [
        interrupted("handler", "update", MID_UPDATE, 2, marks=()),
        interrupted("Ctrl-C", "update", MID_UPDATE, 3, "shared_memory", marks=()),
        interrupted("handler", "forward", 100, 3),
        interrupted("handler", "backward", 100, 2, "shared_memory"),
        interrupted("handler", "update", MID_UPDATE, 3, device="emu"),
        interrupted("Ctrl-C", "backward", 100, 3),
        interrupted("Ctrl-C", "update", MID_UPDATE, 1),
        interrupted("Ctrl-C", "update", MID_UPDATE, 2, device="emu"),
    ],
)
def test_a_save_in_the_middle_of_a_step_holds_a_whole_step_or_is_refused(job, ended):
    endings, folder = ended
    saved = [bool(ending.noted("saved")) for ending in endings]
    if not all(ending.status == 1 and ending.noted("fault") for ending in endings):
        raise WrongEndingError("did not end as the program says", endings)
    if not (all(saved) or any(ending.noted("refused") for ending in endings)):
        raise WrongEndingError("neither saved nor refused", endings)
    if steps_saved(folder / "saved")[0] not in ((2, 3) if any(saved) else (1,)):
        raise WrongEndingError("checkpoint of no whole step", endings)


@pytest.mark.parametrize(
    "job", [generate(seed) if seed < len(KINDS) else full(generate(seed)) for seed in range(55)], ids=str
)
def test_after_a_generated_fault_all_live_ranks_name_the_victim_and_the_checkpoint_is_whole(job, ended):
    assert judge(job, *ended) in ("named", "survived")

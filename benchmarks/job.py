"""A set of rank processes that sleep until they are called, and are timed and measured from outside."""

import multiprocessing
import os
import socket
import subprocess
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from benchmarks.contenders import Contender
from benchmarks.link import Host, linked_hosts
from benchmarks.memory import Peak
from benchmarks.trainer import Trainer
from benchmarks.workloads import Workload

CALL_TIMEOUT_SECS = 300
TICK_ERROR_SECS = 0.02  # CPU time is counted in ticks of 10 ms, which would make short steps look disturbed.

# Ranks fork from a server that has imported PyTorch and run nothing, which saves seconds at each launch.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["benchmarks.job", "torch._dynamo"])


class JobError(Exception):
    """A job could not start, or one of its ranks failed, died or ran out of time."""


@dataclass(frozen=True)
class Call:
    values: list[Any]
    """What each rank returned."""
    seconds: float
    """From the first rank's start to the last rank's end."""
    peak: Peak
    other_load: float
    """How many cores other processes, or the hypervisor, kept busy meanwhile."""


def serve(pipe: Connection, rank: int, host: Host, port: int, workload: Workload, contender: Contender) -> None:
    """A rank's life: join the others, then run each function that arrives on its trainer."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Some peers print their whole configuration.
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed draws one at every collective.
    ranks_here = 1 if host.namespace or workload.device == "cuda" else workload.ranks
    torchrun = {"RANK": rank, "WORLD_SIZE": workload.ranks, "LOCAL_RANK": rank % ranks_here, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in torchrun.items()})
    try:
        host.enter()
        # On a CPU, one thread for each rank, as torchrun sets it. Beside a GPU, the cores step offloaded optimizers.
        torch.set_num_threads(1 if workload.device == "cpu" else max(1, len(os.sched_getaffinity(0)) // workload.ranks))
        dist.init_process_group(workload.backend)
        trainer = Trainer(workload, contender)
        while True:
            function, arguments = pipe.recv()
            start = time.monotonic()
            value = function(trainer, *arguments)
            pipe.send((value, start, time.monotonic()))
    except Exception:
        with suppress(BrokenPipeError):
            pipe.send(JobError(f"rank {rank} failed:\n{traceback.format_exc()}"))


def idle(trainer: Trainer) -> None:
    """A call that only takes a memory reading."""


def others_cpu_secs(pids: list[int]) -> float:
    """The machine's CPU time so far, less that of `pids`. Interrupts are left out: they carry the ranks' traffic."""
    user, nice, system, *_, steal = map(int, Path("/proc/stat").read_text().split()[1:9])
    own = sum(
        int(ticks) for pid in pids for ticks in Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    )
    return (user + nice + system + steal - own) / os.sysconf("SC_CLK_TCK")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Job:
    def __init__(self, workload: Workload, contender: Contender, sample_secs: float = 0.03) -> None:
        """At the default interval, sampling memory takes about 1% of a core. Shorten it only where nothing is timed."""
        self.sample_secs = sample_secs
        self.workload = workload
        self.contender = contender
        self.pipes: list[Connection] = []
        self.pids: list[int] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            mbit, port = self.workload.link_mbit, free_port()
            try:
                hosts = stack.enter_context(linked_hosts(mbit)) if mbit else [Host()] * self.workload.ranks
            except (OSError, subprocess.CalledProcessError) as error:
                raise JobError(f"a limited link needs root and iproute2: {error}") from error
            ranks = []
            stack.callback(self._kill, ranks)
            for rank, host in enumerate(hosts):
                pipe, far_end = PROCESSES.Pipe()
                process = PROCESSES.Process(
                    target=serve, args=(far_end, rank, host, port, self.workload, self.contender)
                )
                process.start()
                far_end.close()
                ranks.append(process)
                self.pipes.append(pipe)
                self.pids.append(process.pid)
            self.call(idle)
            self.close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _kill(ranks: list[multiprocessing.Process]) -> None:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Call:
        """Run `function(trainer, *arguments)` on every rank, and sample their memory meanwhile."""
        replies: dict[Connection, Any] = {}
        deadline = time.monotonic() + CALL_TIMEOUT_SECS
        try:
            peak, others = Peak(self.pids), others_cpu_secs(self.pids)
            for pipe in self.pipes:
                pipe.send((function, arguments))
            while len(replies) < len(self.pipes):
                for pipe in wait(self.pipes, self.sample_secs):
                    replies[pipe] = pipe.recv()
                    if isinstance(replies[pipe], JobError):
                        raise replies[pipe]
                if time.monotonic() > deadline:
                    raise JobError(f"{function.__name__} took over {CALL_TIMEOUT_SECS} s")
                peak.sample()
            others = others_cpu_secs(self.pids) - others - TICK_ERROR_SECS
            peak.finish()
        except (EOFError, OSError) as error:
            raise JobError(f"a rank died in {function.__name__}") from error
        values, starts, ends = zip(*(replies[pipe] for pipe in self.pipes), strict=True)
        seconds = max(ends) - min(starts)
        return Call(list(values), seconds, peak, max(0, others / seconds))

"""What the ranks' agreement costs a step, among processes that run the real protocol and move no tensor."""

import gc
import importlib
import multiprocessing
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch.distributed as dist

from benchmarks.job import CALL_TIMEOUT_SECS, PROCESSES, JobError
from benchmarks.results import Figure, Row, figure
from benchmarks.workloads import Options

SIZES = (8, 64, 512)
UNITS = 32
HOP_SECS = 1e-4  # Assumed for one message between two hosts.


class Share(NamedTuple):
    """One rank's, for a step."""

    seconds: float
    rounds: float
    own_cpu_seconds: float
    relay_cpu_seconds: float
    relays: list[int]


def step(session) -> None:
    """The requests of a forward pass, a backward pass, clipping and a step at stage 3."""
    from zeroshard._engine.schedule import GRACE_SECS, Ask, Request

    def transfer(ask, *key, patience=None):
        request = Request(ask, (0, *key), f"at unit {key[-1]}", patience=patience)
        if session.transfer(request, lambda response: response.side):
            raise RuntimeError("a transfer took the side path")

    session.begin_pass("train")
    for unit in range(UNITS):
        transfer(Ask.GATHER, "parameter", unit, patience=GRACE_SECS)
    session.end_pass()
    session.begin_pass("backward")
    for unit in reversed(range(UNITS)):
        transfer(Ask.GATHER, "parameter", unit)
        transfer(Ask.REDUCE, "reduce", unit)
    session.end_pass()
    usage = {str(unit): ["fff", 0] for unit in range(UNITS)}
    with session.meeting("the end of a backward pass", usage, CALL_TIMEOUT_SECS, brief=True):
        pass
    transfer(Ask.GATHER, "norms", ",".join(f"{unit}:fff" for unit in range(UNITS)), patience=GRACE_SECS)
    for call in ("clipping", "optimizer.step()"):  # Scaling gradients cannot fail, so the engine makes that brief.
        with session.meeting(call, "fff" * UNITS, CALL_TIMEOUT_SECS, brief=call == "clipping"):
            pass


def serve(pipe: Connection, rank: int, size: int, port: int, steps: int) -> None:
    from zeroshard._engine.schedule import Session, connect, introduce

    names = list(range(size))
    cards, trade = introduce(dist.TCPStore("127.0.0.1", port), rank, names, CALL_TIMEOUT_SECS, lambda: False)
    link = connect(cards, rank, names, trade, CALL_TIMEOUT_SECS)
    session = Session(rank, names, link, [])
    session.admit(0, object())  # Nobody departs from the record, so nobody is asked to serve.
    relays = [thread.ident for thread in threading.enumerate() if thread.name == "zeroshard-relay"]

    def clocks() -> list[float]:
        relay = sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in relays)
        return [time.monotonic(), session.line.rounds, time.process_time() - relay, relay]

    for _ in range(2):
        step(session)
    before = clocks()
    for _ in range(steps):
        step(session)
    pipe.send(Share(*((now - then) / steps for now, then in zip(clocks(), before, strict=True)), link.relays))
    pipe.recv()


def shares(size: int, steps: int) -> list[Share]:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with ProcessPoolExecutor(1, PROCESSES) as parent:
        return parent.submit(fork_ranks, size, store.port, steps).result()


def fork_ranks(size: int, port: int, steps: int) -> list[Share]:
    importlib.import_module("zeroshard")  # Once for all ranks, and only here, so that no peer's memory holds it.
    gc.freeze()
    pipes, ranks, forks = [], [], multiprocessing.get_context("fork")
    try:
        for rank in range(size):
            pipe, far_end = forks.Pipe()
            pipes.append(pipe)
            process = forks.Process(target=serve, args=(far_end, rank, size, port, steps))
            process.start()
            ranks.append(process)
            far_end.close()
        if not all(pipe.poll(CALL_TIMEOUT_SECS) for pipe in pipes):
            raise JobError(f"{size} ranks took over {CALL_TIMEOUT_SECS} s")
        return [pipe.recv() for pipe in pipes]
    except EOFError as error:
        raise JobError("a rank died") from error
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()


def longest_chain(ranks: list[Share]) -> float:
    """As if a rank, the relays between it and the coordinator, and the network never worked at the same time."""
    return max(
        rank.own_cpu_seconds
        + sum(ranks[relay].relay_cpu_seconds for relay in rank.relays)
        + 2 * rank.rounds * len(rank.relays) * HOP_SECS
        for rank in ranks
    )


def agreement(options: Options) -> Iterator[Row | Figure]:
    """The messages of a steady step at stage 3, with 32 units and clipping, among processes that move no tensor. They
    share this machine's cores, so the measured step grows with their number. The extrapolated step gives each a core:
    it is the longest chain of a rank's CPU time, that of each relay above it, and 0.1 ms for each hop of a message."""
    for size in SIZES:
        ranks = shares(size, options.steps)
        values = {
            "Measured step, ms": 1000 * max(rank.seconds for rank in ranks),
            "Extrapolated step, ms": 1000 * longest_chain(ranks),
            "CPU time of the busiest rank, ms": 1000 * max(r.own_cpu_seconds + r.relay_cpu_seconds for r in ranks),
            "Rounds": max(rank.rounds for rank in ranks),
        }
        yield Row(label=f"{size} ranks", values=values)
    yield figure(f"Extrapolated milliseconds a step at {size} ranks", values["Extrapolated step, ms"], "≤", 50)
    yield figure("Rounds in a step", values["Rounds"], "≤", 8)

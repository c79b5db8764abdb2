"""Point-to-point transfers of host memory, over a gloo group that the user's program cannot see or destroy."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zeroshard._engine.device import HOST
from zeroshard._errors import RankError
from zeroshard._torch_private import backend_of, gloo_group

# gloo closes a connection for good when a wait times out. So it is called on workers, whose users keep the time.
_NEVER = timedelta(days=30)
_UNUSED_TAG = (1 << 31) - 1


class Wire:
    def __init__(self) -> None:
        self._group: Any = None

    def connect(self, beside: dist.ProcessGroup, store: Any, address: str | None) -> None:
        """All ranks of `beside` call it, on a thread of ours. `address` is one by which other hosts know this one."""
        _stop_preempting()
        try:
            self._group = gloo_group(store, beside.rank(), beside.size(), _NEVER, _devices(beside, address))
        except RuntimeError as error:
            raise RankError(
                f"gloo cannot connect to the other ranks ({error}). "
                "Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts."
            ) from error

    def break_off(self) -> None:
        """After a failure: end the waits of other threads, which would abort the process if they woke as it exits."""
        if self._group is not None:
            _break_off(self._group)

    def move(
        self, tag: int, sends: Iterable[tuple[int, Tensor]] = (), receives: Iterable[tuple[int, Tensor]] = ()
    ) -> None:
        """Make the transfers, given as (peer, tensor), and wait for them. Empty tensors are skipped."""
        works = [self._group.recv([tensor], peer, tag) for peer, tensor in receives if tensor.numel()]
        works += [self._group.send([tensor], peer, tag) for peer, tensor in sends if tensor.numel()]
        for work in works:
            work.wait()


def _stop_preempting() -> None:
    """For this thread, and gloo's that it starts. Woken on the core of a sender, that spins for the sender's lock."""
    with suppress(AttributeError, OSError):  # only Linux has it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _devices(beside: dist.ProcessGroup, address: str | None) -> list[Any]:
    """Left alone, gloo goes by the host's name, which often stands for a loopback address."""
    gloo: Any = dist.ProcessGroupGloo
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return [gloo.create_device(interface=name) for name in names.split(",")]
    if isinstance(backend_of(beside, HOST), gloo):  # the user's group shows that the name works
        return [gloo.create_default_device()]
    if names := os.environ.get("NCCL_SOCKET_IFNAME"):
        for name in matching_interfaces(names, [name for _, name in socket.if_nameindex()]):
            try:
                return [gloo.create_device(interface=name)]
            except RuntimeError:
                continue  # it has no address
    return [gloo.create_device(hostname=address) if address else gloo.create_default_device()]


def matching_interfaces(pattern: str, names: list[str]) -> list[str]:
    """Those that NCCL_SOCKET_IFNAME selects: a list of prefixes, with `^` to exclude them and `=` for whole names."""
    excluded, exact = pattern.startswith("^"), pattern.removeprefix("^").startswith("=")
    listed = [item.partition(":")[0] for item in pattern.lstrip("^=").split(",") if item]
    found = [name for name in names if excluded != (name in listed if exact else name.startswith(tuple(listed)))]
    return sorted(found, key=lambda name: name == "lo")


@contextmanager
def gloo_probe(group: dist.ProcessGroup) -> Iterator[Callable[[], bool]]:
    """Tells whether a rank's connections have closed, where the group has any yet. All its ranks must enter it."""
    gloo: Any = dist.ProcessGroupGloo
    if group.size() == 1 or not isinstance(backend := backend_of(group, HOST), gloo):
        yield lambda: False
        return
    options = dist.AllreduceOptions()
    options.timeout = _NEVER
    arrival = backend.allreduce([torch.zeros(1, device=HOST)], options).get_future()

    def broken() -> bool:
        try:
            return arrival.done() and arrival.value() is None
        except RuntimeError:
            return True

    try:
        yield broken
    except BaseException:
        if not arrival.done():  # the process could not exit
            _break_off(backend)
        raise


def _break_off(backend: Any) -> None:
    """End all waits on a gloo group, by letting one time out."""
    with suppress(RuntimeError):
        peer = (backend.rank() + 1) % backend.size()
        backend.recv([torch.empty(1, device=HOST)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

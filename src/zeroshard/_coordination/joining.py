"""How the ranks of a process group find each other's hosts and the arbiter. All ranks must make each call."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zeroshard._coordination.hub import Hub, connect
from zeroshard._coordination.protocol import Channel
from zeroshard._errors import RankError


def introduce(group: dist.ProcessGroup) -> tuple[list[str], str]:
    """Each rank's host, and a token that only these ranks know."""
    introductions: list[Any] = [(_host_identity(), secrets.token_hex(16))] * group.size()
    if group.size() > 1:
        dist.all_gather_object(introductions, introductions[0], group)
    return [host for host, _ in introductions], introductions[0][1]


def join(group: dist.ProcessGroup, names: list[int], hosts: list[str], token: str) -> tuple[Channel, Channel]:
    """Start the arbiter on rank 0, and `connect` to it."""
    address: list[Any] = [None]
    if group.rank() == 0:
        hub = Hub(names, token, one_host=len(set(hosts)) == 1)
        address = [(hub.hosts, hub.port)]
    dist.broadcast_object_list(address, group=group, group_src=0)
    obstacles = [""] * group.size()
    try:
        channels = connect(*address[0], token, group.rank())  # type: ignore[call-arg]
    except RankError as error:  # the others must hear of it, or they would wait for this rank for ever
        obstacles[0] = f"Rank {names[group.rank()]}: {error}"
    dist.all_gather_object(obstacles, obstacles[0], group)
    if any(obstacles):
        raise RankError(next(filter(None, obstacles)))
    return channels


def _host_identity() -> str:
    """Equal for ranks that share a kernel and a network, and so can reach each other on the loopback address."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()

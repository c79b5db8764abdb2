"""Which transport a group of ranks gets."""

import logging
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from zeroshard._coordination import Coordinator
from zeroshard._errors import StorageError
from zeroshard._transport.base import Peers, Transport
from zeroshard._transport.collective import CollectiveTransport
from zeroshard._transport.direct import DirectTransport
from zeroshard._transport.lone import LoneTransport
from zeroshard._transport.segment import Neighbour, Segment
from zeroshard._transport.shared import SharedTransport

_log = logging.getLogger("zeroshard")


def open_transport(peers: Peers, device: torch.device, wanted: str, *, capacity: int, retain: bool) -> Transport:
    """A meeting of all the coordinator's ranks, in which each group picks for itself.

    `capacity` bounds the bytes that one rank will ever hold in the transport's memory.
    """
    if wanted != "network" and peers.size == 1:
        return LoneTransport(peers, device, retain=retain)
    if wanted != "network" and device.type == "cpu":
        transport, obstacle = _share_memory(peers, capacity, retain)
        if transport is not None:
            return transport
        if peers.rank == 0 and (peers.one_host or wanted == "shared_memory"):
            _log.warning("Shared memory cannot be had, so the ranks use the network: %s.", obstacle)
    return over_network(peers, device, retain=retain)


def over_network(peers: Peers, device: torch.device, *, retain: bool) -> Transport:
    if device.type == "cpu":
        return DirectTransport(peers, device, retain=retain)
    return CollectiveTransport(peers, process_group(peers.coordinator, peers.members), device, retain=retain)


@cache
def process_group(coordinator: Coordinator, members: tuple[int, ...]) -> dist.ProcessGroup:
    """The user's own group where it fits, as a second communicator costs device memory; else one for good."""
    if len(members) == coordinator.size:
        return coordinator.group
    ranks = [coordinator.names[member] for member in members]
    backend = dist.get_backend(coordinator.group)
    group: dist.ProcessGroup
    if coordinator.size < dist.get_world_size():
        # The other ranks will not call. This way hangs unless the members belong to equally many groups.
        # While the world is bound to a device, NCCL would split its communicator, which takes all its ranks.
        world: Any = dist.group.WORLD
        bound, world.bound_device_id = world.bound_device_id, None
        try:
            group = dist.new_group(ranks, backend=backend, use_local_synchronization=True)
        finally:
            world.bound_device_id = bound
    else:
        everyones = coordinator.meet("shard()", ranks, timeout=dist.default_pg_timeout.total_seconds())
        group, _ = dist.new_subgroups_by_enumeration(sorted({*map(tuple, everyones)}), backend=backend)
    return group


def _share_memory(peers: Peers, capacity: int, retain: bool) -> tuple[Transport | None, str]:
    """The transport if every member can map every other's memory, else the first obstacle."""
    segment, obstacle = None, "" if peers.one_host else "they are on different hosts"
    neighbours: list[Neighbour] = []
    try:
        segment = Segment(capacity) if peers.one_host else None
    except (OSError, AttributeError, StorageError) as error:  # only Linux has memfd_create
        obstacle = str(error)
    cards = peers.coordinator.meet("shard()", segment and segment.card, timeout=peers.timeout)
    if all(cards[member] for member in peers.members):
        try:
            neighbours = [Neighbour.open(cards[member]) for member in peers.members]
        except OSError as error:
            obstacle = str(error)
    obstacles = peers.coordinator.meet("shard()", obstacle, timeout=peers.timeout)
    obstacle = next((obstacles[member] for member in peers.members if obstacles[member]), "")
    if segment is None or obstacle:
        return None, obstacle
    return SharedTransport(peers, segment, neighbours, retain=retain), ""

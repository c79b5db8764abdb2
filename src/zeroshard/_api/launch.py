"""Finding this rank's device and process group."""

import multiprocessing.util
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from zeroshard._coordination import any_failure
from zeroshard._errors import ConfigError
from zeroshard._torch_private import serves_cpu


def choose_device(
    model: nn.Module, wanted: torch.device | str | int | None, group: dist.ProcessGroup | None, *, unplaced: bool
) -> torch.device:
    """Where the model computes: where it is, unless it is nowhere yet (`unplaced`) or the group has no CPU backend."""
    if wanted is None:
        found = {p.device: name for name, p in model.named_parameters() if p.device.type not in ("cpu", "meta")}
        if len(found) > 1:
            places = " and ".join(f"{name} on {device}" for device, name in list(found.items())[:2])
            raise ConfigError(f"The model has {places}. A rank computes on one device: pass device= to shard().")
        group = group or (dist.group.WORLD if dist.is_initialized() else None)
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        moves = unplaced or (group is not None and not serves_cpu(group))
        wanted = next(iter(found), accelerator if moves and accelerator else "cpu")
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"device={wanted!r} is not a device: {error}") from error
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise ConfigError(f"device={wanted!r} is not available on this machine.")
    if device.index is None:
        local = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
        device = torch.device(device.type, torch.accelerator.current_device_index() or local)
    torch.accelerator.set_device_index(device.index)
    return device


def join_group(group: dist.ProcessGroup | None, device: torch.device) -> dist.ProcessGroup:
    """`group`, or else the default one, which is started from torchrun's variables, or for one rank, if need be."""
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise ConfigError("process_group must be a process group that this rank is a member of.")
        return group
    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(device)
        if "RANK" in os.environ:
            # torchrun keeps its store, with the dead ranks' addresses, over a restart. Nodes count restarts apart.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") if os.environ.get("GROUP_WORLD_SIZE") == "1" else ""
            store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
            store = dist.PrefixStore(f"attempt-{attempt}", store)  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        else:
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        if device.type != "cpu":  # NCCL warns of a group that is left. It goes after the coordinator has ended.
            multiprocessing.util.Finalize(None, _leave_group, exitpriority=-1)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _leave_group() -> None:
    """Not after a failure, even a caught one: destroying a group waits for its collectives, which may never end."""
    if dist.is_initialized() and not (sys.exception() or getattr(sys, "last_value", None) or any_failure()):
        dist.destroy_process_group()

"""What `mesh=` stands for: a process group, a `shard_size` and a kind of device."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from zeroshard._config import Config
from zeroshard._errors import ConfigError
from zeroshard._torch_private import flattened_group

Device = torch.device | str | int | None


def apply_mesh(
    mesh: DeviceMesh | None, group: dist.ProcessGroup | None, config: Config, device: Device
) -> tuple[dist.ProcessGroup | None, Config, Device]:
    if isinstance(group, DeviceMesh):
        raise ConfigError("process_group= takes a process group. Pass a DeviceMesh as mesh=.")
    if mesh is None:
        return group, config, device
    if not isinstance(mesh, DeviceMesh):
        raise ConfigError(f"mesh= takes a DeviceMesh, not {type(mesh).__name__}.")
    if group is not None:
        raise ConfigError("Pass mesh= or process_group=, not both.")
    if mesh.get_coordinate() is None:
        raise ConfigError(f"Rank {dist.get_rank()} is no part of {mesh}.")
    device = mesh.device_type if device is None else device
    if mesh.ndim == 1:
        return mesh.get_group(), config, device
    if mesh.ndim > 2:
        raise ConfigError(
            f"{mesh} has {mesh.ndim} dimensions. Pass only the data-parallel ones: one to shard over, or two, to "
            "replicate and to shard."
        )
    if config.shard_size not in (None, size := mesh.size(1)):
        raise ConfigError(f"shard_size={config.shard_size} contradicts {mesh}, which shards over {size} ranks.")
    if (ranks := mesh.mesh.flatten().tolist()) != sorted(ranks):
        raise ConfigError(f"A mesh of two dimensions must have its ranks in rising order, and {mesh} has {ranks}.")
    return flattened_group(mesh), config.model_copy(update={"shard_size": size}), device

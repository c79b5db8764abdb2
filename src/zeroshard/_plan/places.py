"""DTensor parameters. Each is sharded as its local tensor, which is a box of the whole."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import dtensor_around, dtensor_spec, local_of


@dataclass(frozen=True, eq=False)
class Place:
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...]
    local_shape: tuple[int, ...]
    _specs: dict[torch.dtype, Any] = field(default_factory=dict, kw_only=True, repr=False)

    @property
    def splits(self) -> list[int]:
        """The mesh's dimensions along which the ranks have different boxes."""
        return [dim for dim, each in enumerate(self.placements) if each.is_shard() and self.mesh.size(dim) > 1]

    @property
    def mean_numel(self) -> int:
        """Of the boxes. Unlike their sizes, it is equal on all ranks."""
        return math.prod(self.shape) // math.prod(map(self.mesh.size, self.splits))

    def cut(self, tensor: Tensor) -> Tensor:
        """This rank's box of a DTensor or of a whole tensor. Any other tensor is left as it is."""
        if isinstance(tensor, DTensor):
            alike = tuple(tensor.placements) == self.placements
            return local_of(tensor if alike else tensor.redistribute(self.mesh, self.placements))
        if tensor.shape != self.shape or self.shape == self.local_shape:
            return tensor
        return tensor[tuple(slice(at, at + size) for at, size in zip(self.offsets, self.local_shape, strict=True))]

    def around(self, local: Tensor, cls: type[DTensor] = DTensor) -> DTensor:
        """A DTensor whose local tensor is this very object."""
        if (spec := self._specs.get(local.dtype)) is None:
            spec = self._specs[local.dtype] = dtensor_spec(self.mesh, self.placements, self.shape, local.dtype)
        return dtensor_around(cls, local, spec)


def place_of(name: str, tensor: Tensor) -> Place | None:
    if not isinstance(tensor, DTensor):
        return None
    mesh, offsets, sizes = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    if (coordinate := mesh.get_coordinate()) is None:
        raise UnsupportedError(f"{name} is a DTensor on {mesh}, which this rank is no part of.")
    for at, ranks, placement in zip(coordinate, mesh.shape, tensor.placements, strict=True):
        if type(placement) is Shard:  # as `torch.chunk` cuts
            step = -(-sizes[placement.dim] // ranks)
            start = min(at * step, sizes[placement.dim])
            offsets[placement.dim] += start
            sizes[placement.dim] = min(step, sizes[placement.dim] - start)
        elif type(placement) is not Replicate:
            raise UnsupportedError(f"{name} is a DTensor with {placement!r}. Only Shard and Replicate can be sharded.")
    if list(found := local_of(tensor).shape) != sizes:
        raise UnsupportedError(
            f"{name} is a DTensor of shape {list(tensor.shape)}, so this rank should hold {sizes} of it, and not "
            f"{list(found)}. Make it with distribute_tensor(), or give from_local() the shape."
        )
    return Place(mesh, tuple(tensor.placements), tuple(tensor.shape), tuple(offsets), tuple(sizes))

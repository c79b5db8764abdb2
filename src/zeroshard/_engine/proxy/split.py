"""The gradient of a DTensor parameter: a DTensor round a stand-in.

PyTorch refuses a call that has both plain tensors and DTensors, as clipping and loss scaling make. So those calls run
on the local stand-ins, and only their results are combined over the mesh. All else is left to DTensor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from zeroshard._engine.device import plain
from zeroshard._engine.proxy import standin, writes
from zeroshard._plan import Place
from zeroshard._torch_private import DispatchingDTensor, allow_foreach, arrived, local_of, tree_map_only


@dataclass(frozen=True, eq=False)
class Partners:
    """The ranks along one dimension of a DTensor's mesh."""

    group: dist.ProcessGroup
    meet: Callable[[str], object]  # waits until all have come to this call, or names those that do not

    def gather(self, values: Tensor, call: str) -> Tensor:
        """Each one's values, in rows."""
        self.meet(call)
        rows = values.new_empty(self.group.size(), *values.shape)
        dist.all_gather(list(rows), values.contiguous(), self.group)
        return rows


@dataclass(frozen=True, eq=False)
class Split(Place):
    """A place, and how its mesh lies to the data-parallel ranks."""

    partners: dict[int, Partners]  # by each of `splits`
    inside: frozenset[int]  # the mesh's dimensions that run over data-parallel ranks, as those of experts do

    @property
    def outside(self) -> list[Partners]:
        return [partners for dim, partners in self.partners.items() if dim not in self.inside]

    def whole(self, local: Tensor, what: str) -> Tensor:
        """The whole tensor, on the device of `local`. All partners must ask."""
        for partners in self.partners.values():
            partners.meet(f"a read of {what}, which its tensor-parallel or expert-parallel group must make together")
        with plain():
            return self.around(local.to(self.mesh.device_type)).full_tensor().contiguous().to(local.device)

    def share_of(self, gradient: Any, dtype: torch.dtype) -> Tensor:
        """What this rank adds to the mean over the ranks that have the same box."""
        found, experts = gradient.placements, 1
        wanted = [
            found[d] if d in self.inside and found[d].is_partial() else own for d, own in enumerate(self.placements)
        ]
        for dim in self.inside.intersection(self.partners):
            experts *= self.mesh.size(dim)
            wanted[dim] = self.placements[dim]
        if wanted != list(found):  # a norm's weight has seen only a part of the sequence
            gradient = gradient.to(dtype).redistribute(self.mesh, wanted)
        local = arrived(local_of(gradient))
        # An expert's gradient is already the sum over the ranks that send it tokens.
        return local if experts == 1 else local.to(dtype if experts.bit_count() > 1 else local.dtype) / experts


class SplitStandIn(DispatchingDTensor):
    _zeroshard_split: Split

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})

    @staticmethod
    def make(local: Tensor, split: Split) -> "SplitStandIn":
        stand_in: Any = split.around(local, SplitStandIn)
        stand_in._zeroshard_split = split
        return stand_in  # type: ignore[no-any-return]

    def is_same(self, other: object) -> bool:
        return isinstance(other, DTensor) and local_of(self).is_same(local_of(other))  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


allow_foreach(SplitStandIn)


def _dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if op in standin.ALIASES:
        return SplitStandIn.make(op(local_of(args[0])), args[0]._zeroshard_split)
    tensors: list[Any] = first if isinstance(first, list) else [first]
    splits = [getattr(tensor, "_zeroshard_split", None) for tensor in tensors]
    locals_ = [tensor if split is None else local_of(tensor) for tensor, split in zip(tensors, splits, strict=True)]
    outside = dict.fromkeys(partners for split in splits if split is not None for partners in split.outside)
    norms = standin.norms_of(locals_, *args[1:], **kwargs, of_experts=True) if op in standin.NORMS else None
    if norms is not None:
        for partners in outside:
            rows = [row for row, split in enumerate(splits) if split is not None and partners in split.outside]
            parts = partners.gather(torch.stack([norms[row] for row in rows]), "the norm of a DTensor's gradient")
            for row, norm in zip(rows, torch.linalg.vector_norm(parts, *args[1:2], dim=0).unbind(), strict=True):
                norms[row] = norm
        return norms if isinstance(first, list) else norms[0]
    if any(splits) and writes.is_uniform(op, args, kwargs):
        op(locals_ if isinstance(first, list) else locals_[0], *args[1:], **kwargs)
        for partners in outside if op is writes.UNSCALE else ():
            args[1].copy_(partners.gather(args[1], "the unscaling of a DTensor's gradient").amax(0))
        return None if isinstance(first, list) else first
    originals: dict[int, Tensor] = {}

    def ordinary(stand_in: SplitStandIn) -> Tensor:
        tensor = stand_in._zeroshard_split.around(local_of(stand_in))
        originals[id(tensor)] = stand_in
        return tensor

    args, kwargs = tree_map_only(SplitStandIn, ordinary, (args, kwargs))
    return tree_map_only(DTensor, lambda tensor: originals.get(id(tensor), tensor), op(*args, **kwargs))

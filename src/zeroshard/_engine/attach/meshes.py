"""How the meshes of a model's DTensors lie to its data-parallel ranks.

Each dimension of such a mesh runs either *outside* them, as tensor parallelism does, or *inside*, as experts do. Ranks
that have the same experts form a route, and shard those among themselves.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from zeroshard._engine.attach.buffers import overwrite, verbatim
from zeroshard._engine.attach.contexts import context_for
from zeroshard._engine.proxy import Partners, Split
from zeroshard._engine.schedule import Session
from zeroshard._errors import ConfigError
from zeroshard._plan import Ignored, Place, place_of


@dataclass
class Spread:
    routes: list[tuple[int, ...]]  # the ranks that this one shards with; first its whole shard group
    route_of: dict[int, int] = field(default_factory=dict)  # by the id of a parameter
    splits: dict[int, Split] = field(default_factory=dict)  # likewise
    outside: list[dist.ProcessGroup] = field(default_factory=list)  # along which plain tensors are replicas


def find_spread(
    model: nn.Module, ignored: Ignored, session: Session, ranks: int, given: object, timeout: float
) -> Spread:
    """A meeting. `ranks` is the size of a shard group, and `given` the mesh or process group that the user passed."""
    row = range(session.rank - session.rank % ranks, session.rank - session.rank % ranks + ranks)
    spread, places = Spread([tuple(row)]), dict[int, tuple[str, Place, frozenset[int]]]()
    note: dict[str, Any] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            if id(parameter) not in ignored.parameters and (place := place_of(name, parameter)) is not None:
                inside, fault = _inside(place, module, session.names, given)
                places[id(parameter)] = name, place, inside
                coordinates = [[dim in inside, place.mesh.get_local_rank(dim)] for dim in place.splits]
                note[name] = fault or coordinates
    notes = session.meet("shard()", note, timeout=timeout)
    if any(other.keys() != note.keys() for other in notes):
        raise ConfigError("All ranks must pass the same model to shard(), but theirs have different DTensors.")

    patterns: dict[tuple[Any, ...], int] = {((),) * ranks: 0}
    for key, (name, place, _) in places.items():
        everyone = [other[name] for other in notes]
        if fault := next((each for each in everyone if isinstance(each, str)), None) or _misfit(everyone, ranks):
            theirs = given if hasattr(given, "mesh") else "the data-parallel group"
            raise ConfigError(
                f"{name} is a DTensor on {place.mesh}, ranks {place.mesh.mesh.flatten().tolist()}. That does not fit "
                f"{theirs}, ranks {session.names}: {fault}."
            )
        experts = tuple(tuple(at for inside, at in each if inside) for each in everyone[:ranks])
        if experts not in patterns:
            patterns[experts] = len(spread.routes)
            spread.routes.append(tuple(rank for rank in row if experts[rank % ranks] == experts[session.rank % ranks]))
        spread.route_of[key] = patterns[experts]

    @functools.cache
    def partners(group: dist.ProcessGroup) -> Partners:
        return Partners(group, functools.partial(context_for(group, timeout).session.meet, timeout=timeout))

    for key, (_, place, inside) in places.items():
        along = {dim: partners(place.mesh.get_group(dim)) for dim in place.splits}
        spread.splits[key] = Split(**vars(place), partners=along, inside=inside)
        groups = [place.mesh.get_group(dim) for dim in range(place.mesh.ndim) if dim not in inside]
        spread.outside += [group for group in groups if group not in spread.outside]
    return spread


def equalize(tensors: list[Tensor], groups: list[dist.ProcessGroup], device: torch.device) -> None:
    """Beside DTensors a plain tensor stands for equal replicas. All get the values of each group's first rank."""
    for tensor in tensors if groups else ():
        if not (isinstance(tensor, DTensor) or tensor.is_meta) and tensor.layout == torch.strided:
            values = verbatim(tensor).detach().to(device, memory_format=torch.contiguous_format, copy=True)
            for group in groups:
                dist.broadcast(values.view(-1).view(torch.uint8), group=group, group_src=0)
            overwrite(verbatim(tensor), values)


def _inside(place: Place, module: nn.Module, names: list[int], given: object) -> tuple[frozenset[int], str]:
    """The dimensions that run inside the data-parallel ranks, or why this rank finds that the meshes do not fit."""
    inside = set()
    for dim, placement in enumerate(place.placements):
        members = dist.get_process_group_ranks(place.mesh.get_group(dim))
        if (shared := len(set(members).intersection(names))) == len(members):
            inside.add(dim)
        elif shared > 1:
            return frozenset(), f"its ranks {members} lie partly among those, and partly outside"
        # PyTorch's own layers compute with whole DTensors, so all ranks of the mesh work on one batch.
        parallel = isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm | nn.RMSNorm)
        if shared > 1 and (parallel or given is None or placement not in (Shard(0), Replicate())):
            return frozenset(), (
                f"ranks {members} would be both tensor-parallel and data-parallel. Pass mesh= the data-parallel "
                'dimensions alone, as mesh["dp"]. Only experts, split with Shard(0), may lie over those'
            )
    return frozenset(inside), ""


def _misfit(coordinates: list[list[Any]], ranks: int) -> str:
    """Given each rank's place along each split, and whether that runs inside."""
    if len({tuple(at for inside, at in each if not inside) for each in coordinates}) > 1:
        return "those ranks hold different slices of it"
    row = [tuple(map(tuple, each)) for each in coordinates[:ranks]]
    if coordinates != coordinates[:ranks] * (len(coordinates) // ranks) or len(set(map(row.count, row))) > 1:
        return f"each shard group of {ranks} ranks must hold all the experts, equally often and in one order"
    return ""

"""The frozen base of a fine-tuned model, which a checkpoint may leave out and know by its checksums."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from zeroshard._checkpoint.division import Division
from zeroshard._checkpoint.holdings import Held, Holdings
from zeroshard._checkpoint.reader import Reader, some
from zeroshard._checkpoint.team import Team
from zeroshard._checkpoint.tensors import DTYPES, name_of
from zeroshard._errors import CheckpointError


def record_base(
    holdings: Holdings, team: Team, division: Division, also: Collection[Tensor]
) -> dict[Held, dict[str, Any]]:
    """The frozen parameters, less `also` and those that were trained before, each with what stands in for it."""
    kept = {id(parameter) for parameter in also}
    frozen = [held for held in division.kept if held.kind == "frozen" and id(held.tensor) not in kept]
    names = team.each(lambda: [h.name for h in frozen if any(each.state_of(h) for each in holdings.optimizers)])
    needed = set(division.unshared).union(*names)
    base = [held for held in frozen if held.name not in needed]
    sums = division.checksums({held: _roundings(held.stored_as) for held in base})
    return {
        held: {"names": held.names, "shape": [*held.shape], "dtype": name_of(held.dtype), "checksums": sums[held]}
        for held in base
    }


def require_same_base(reader: Reader, base: list[Held], holdings: Holdings, team: Team) -> None:
    """Where one side holds a weight in fewer bits than the other, the rounded values are compared."""
    saved = {held: reader.by_name[held.name].checksums for held in base}
    dtypes = {
        held: own if (own := name_of(held.stored_as)) in saved[held] else next(iter(saved[held])) for held in base
    }
    sums = Division(holdings, team).checksums({held: [DTYPES[dtype]] for held, dtype in dtypes.items()})
    found = team.each_leader(lambda: [h.name for h, dtype in dtypes.items() if sums[h][dtype] != saved[h][dtype]])
    if differing := [name for names in found.values() for name in names]:
        raise CheckpointError(
            f"{reader.folder} was trained on another base model, which it does not hold: the values of "
            f"{some(differing)} differ. Load the same pretrained weights as then, in the same dtype."
        )


def _roundings(dtype: torch.dtype) -> list[torch.dtype]:
    """Its own dtype, and those to which a later run's `precision` may round it."""
    wide = dtype.is_floating_point and dtype.itemsize > 2
    return [dtype, torch.bfloat16, torch.float16] if wide else [dtype]

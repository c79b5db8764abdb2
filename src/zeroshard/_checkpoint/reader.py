"""What `load`, `describe` and `export` ask of a checkpoint, whichever program wrote it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from zeroshard._checkpoint.files import Advance, OpenFiles
from zeroshard._checkpoint.holdings import Held, HeldOptimizer
from zeroshard._checkpoint.manifest import Role
from zeroshard._checkpoint.optimizers import State
from zeroshard._checkpoint.quantised import FORMAT_SUFFIX, Packing
from zeroshard._checkpoint.regions import Region, rearranged
from zeroshard._checkpoint.tensors import Unread
from zeroshard._errors import CheckpointError

Kind = Literal["trainable", "frozen", "buffer", "omitted", "unknown"]


@dataclass(frozen=True, eq=False)
class Entry:
    """A parameter or buffer of a checkpoint."""

    names: list[str]  # more than one if it is tied
    shape: list[int]
    dtype: str
    kind: Kind
    checksums: dict[str, int] = field(default_factory=dict)  # of an omitted one, by the dtype it was rounded to

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Check:
    """Compares so many bytes with their checksum."""

    size: int
    run: Callable[[Advance], None]


@dataclass(frozen=True)
class Seat:
    """Which of the loading ranks this is."""

    rank: int = 0
    ranks: int = 1
    leader: int = 0  # the first rank of its stage
    stepped: frozenset[str] | None = None  # with several stage modules: the names in the optimizers of them all


class Reader(ABC):
    """Its methods open the files that their answers need, so reading an `Unread` later cannot find a file gone."""

    format: str
    version: int | None = None  # of our own format
    identity: str  # differs between two saves
    saved_at_ns: int
    ranks: int
    steps: int
    optimizers: list[str]  # their classes
    may_lack_frozen = False  # whether all frozen parameters may have been left out, without a trace

    def __init__(self, files: OpenFiles) -> None:
        self.files = files
        self.folder: Path = files.folder
        self.seat = Seat()

    @cached_property
    def entries(self) -> list[Entry]:
        return self._list_entries()

    @cached_property
    def by_name(self) -> dict[str, Entry]:
        return {name: entry for entry in self.entries for name in entry.names}

    @abstractmethod
    def _list_entries(self) -> list[Entry]: ...

    @abstractmethod
    def checks(self, roles: Collection[Role], rank: int = 0, ranks: int = 1) -> list[Check]:
        """One rank's share of verifying these parts of the checkpoint. Missing and short files are noticed at once."""

    @abstractmethod
    def values(self, entry: Entry, start: int, stop: int) -> Unread:
        """A range of the flattened weight."""

    def part(self, entry: Entry, region: Region) -> Unread:
        """What a rank that loads needs of the weight, flat."""
        whole = Region.whole(entry.shape)
        needed = whole.needed_for(region) or whole._replace(stop=0)
        return rearranged([(needed, self.values(entry, needed.start, needed.stop))], region)

    @abstractmethod
    def others(self) -> dict[str, Any]:
        """The entries of the model's state dict that are neither parameters nor buffers."""

    def packing(self) -> Packing:
        if quantised := next((name for name in self.others() if name.endswith(FORMAT_SUFFIX)), None):
            raise CheckpointError(
                f"{quantised.removesuffix(FORMAT_SUFFIX)} is quantised in {self.folder}. Load that into the model, and "
                "export the model."
            )
        return Packing()

    @abstractmethod
    def extra(self) -> Any: ...

    def random_state(self) -> dict[str, Any] | None:
        return None

    @abstractmethod
    def match(self, optimizers: list[HeldOptimizer]) -> list[tuple[dict[str, Any], dict[Held, State]]]:
        """For each optimizer, the arguments of its `put`. Refuses optimizers other than those that were saved."""


def require_same(saved: Collection[str], given: Collection[str], prefix: str, holder: str, hint: str = "") -> None:
    lacking, surplus = sorted({*given} - {*saved}), sorted({*saved} - {*given})
    faults = [f"the checkpoint lacks {some(lacking)}"] * bool(lacking)
    faults += [f"{holder} lacks {some(surplus)}"] * bool(surplus)
    if faults:
        raise CheckpointError(f"{prefix} {', and '.join(faults)}.{hint * (not lacking)}")


def some(names: list[str]) -> str:
    shown = (name if name.isprintable() else repr(name) for name in names[:5])
    return ", ".join(shown) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

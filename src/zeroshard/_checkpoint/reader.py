"""A checkpoint on disk: checking its files, and finding any range of a weight or of its optimizer state in them."""

import stat
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zeroshard._checkpoint.manifest import DATA_FILE, Role, Weight, data_name, read_manifest
from zeroshard._checkpoint.tensor_file import DTYPES, Advance, Stored, TensorFile, checksum_of, ignore, naming
from zeroshard._checkpoint.trees import unpack
from zeroshard._errors import CheckpointError
from zeroshard._plan import shape_of_piece

Progress = Callable[[int, int], None]  # told the bytes done so far, and in all


def counting(progress: Progress | None, total: int) -> Advance:
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(done, total)

    return advance


@dataclass(frozen=True)
class Run:
    """A range of a flattened tensor, as parts of the pieces that ranks saved. Not yet read."""

    parts: list[tuple[Stored, int, int]]  # each with its start and stop inside the piece

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0][0].dtype

    def read_into(self, out: Tensor) -> None:
        targets = out.view(-1).split([stop - start for _, start, stop in self.parts])
        for (stored, start, _), target in zip(self.parts, targets, strict=True):
            stored.read_into(target, start)

    def read(self, shape: Collection[int]) -> Tensor:
        values = torch.empty(tuple(shape), dtype=self.dtype, device="cpu")
        self.read_into(values)
        return values


class Reader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.weights = {name: weight for weight in self.manifest.weights for name in weight.names}
        self._files: dict[tuple[Role, int], TensorFile] = {}
        self._states: dict[int, list[dict[str, Any]]] = {}

    def names(self, *roles: Role) -> list[str]:
        """The files of these roles, role by role, so that dealing them out in turn spreads the bytes evenly."""
        matches = sorted(filter(None, map(DATA_FILE.fullmatch, self.manifest.files)), key=lambda match: match[0])
        return [match[0] for match in matches if match["role"] in roles]

    def check_sizes(self, names: list[str]) -> None:
        for name in names:
            path, size = self.folder / name, self.manifest.files[name].size
            with naming(path, "read"):
                status = path.stat()
            if not stat.S_ISREG(status.st_mode) or status.st_size != size:
                raise CheckpointError(
                    f"{path} has {status.st_size} bytes, but was saved with {size}. Copy it again, or use another "
                    "checkpoint."
                )

    def verify(self, names: list[str], advance: Advance = ignore) -> None:
        self.check_sizes(names)
        for name in names:
            if checksum_of(self.folder / name, advance) != self.manifest.files[name].xxh3_128:
                raise CheckpointError(
                    f"{self.folder / name} has changed since it was saved: its checksum does not match. Copy it "
                    "again, or use another checkpoint."
                )

    def file(self, role: Role, rank: int) -> TensorFile:
        if (role, rank) not in self._files:
            self._files[role, rank] = TensorFile(self.folder / data_name(self.manifest.token, role, rank))
        return self._files[role, rank]

    def values(self, weight: Weight, start: int, stop: int) -> Run:
        dtype = DTYPES[weight.stored_as]
        return Run(
            [
                (self.file("model", rank).find(weight.name, dtype, [size]), first, last)
                for rank, size, first, last in _overlaps(weight, start, stop)
            ]
        )

    def state(self, optimizer: int, weight: Weight, start: int, stop: int) -> dict[str, Any]:
        """The state of a range. A tensor with its piece's shape was cut like the weight, and is given as a `Run`."""
        overlaps = _overlaps(weight, start, stop)
        states = [self._states_of(rank)[optimizer].get(weight.name, {}) for rank, *_ in overlaps]
        piece_shape = shape_of_piece(weight.shape, overlaps[0][1])

        def join(values: list[Any]) -> Any:
            first = values[0]
            if isinstance(first, dict):
                return {key: join([value[key] for value in values]) for key in first}
            if isinstance(first, list | tuple):
                return type(first)(join(list(column)) for column in zip(*values, strict=True))
            if not isinstance(first, Stored):
                return first
            if first.shape and first.shape == piece_shape:
                if any(value.numel != size for value, (_, size, _, _) in zip(values, overlaps, strict=True)):
                    raise CheckpointError(f"The optimizer state of {weight.name} in {self.folder} has the wrong size.")
                return Run([(value, first, last) for value, (_, _, first, last) in zip(values, overlaps, strict=True)])
            return first

        return join(states)  # type: ignore[no-any-return]

    def _states_of(self, rank: int) -> list[dict[str, Any]]:
        if rank not in self._states:
            self._states[rank] = unpack(self.file("optimizer", rank), "state", lambda stored: stored)
        return self._states[rank]


def _overlaps(weight: Weight, start: int, stop: int) -> list[tuple[int, int, int, int]]:
    """For each piece that the range touches: its rank, its size, and the range's start and stop inside it."""
    return [
        (rank, last - first, max(start, first) - first, min(stop, last) - first)
        for rank, first, last in weight.pieces
        if max(start, first) < min(stop, last) or not weight.numel
    ]

"""What `weights=` takes, as a source: a safetensors file, a folder of them, or a mapping."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from zeroshard._config.messages import plain, show
from zeroshard._errors import CheckpointError, ConfigError


class LazyTensor(Protocol):
    """It also has `.shape`, or `.get_shape()` as safetensors' slices do."""

    def __getitem__(self, index: Any, /) -> Tensor: ...


Weights = str | os.PathLike[str] | Mapping[str, LazyTensor]


def open_weights(weights: Weights) -> Mapping[str, LazyTensor]:
    """Only headers are read."""
    if isinstance(weights, Mapping):
        return weights
    if not isinstance(weights, str | os.PathLike):
        raise ConfigError(f"weights: should be a safetensors file, a folder or a dict of tensors; got {show(weights)}.")
    source: dict[str, _Stored] = {}
    for path in _files(Path(weights).expanduser()):
        try:
            with safe_open(path, "pt") as file:
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read {plain(path)} as a safetensors file: {plain(error)}") from error
        for name, shape in shapes.items():
            if name in source:
                both = plain(f"{source[name].path} and {path} both hold {name}")
                raise CheckpointError(f"{both}. Pass one of them as weights=, or move the other away.")
            source[name] = _Stored(path, name, shape)
    return source


def shape_of(lazy: Any) -> tuple[int, ...] | None:
    """None if it is not a lazy tensor."""
    if hasattr(lazy, "get_shape"):
        return tuple(lazy.get_shape())
    return tuple(lazy.shape) if hasattr(lazy, "shape") else None


def read_range(lazy: LazyTensor, shape: tuple[int, ...], start: int, stop: int) -> Tensor:
    """A range of the flattened tensor, which must not be empty. Only the rows that it touches are read."""
    if not shape:
        return lazy[...].reshape(1)
    row = math.prod(shape[1:])
    first, last = start // row, -(-stop // row)
    return lazy[first:last].reshape(-1)[start - first * row : stop - first * row]


@dataclass(frozen=True)
class Boxed:
    """The box of a lazy tensor that a DTensor has on this rank. It is read by rows."""

    whole: LazyTensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> Tensor:
        values = self.whole[self.offsets[0] + rows.start : self.offsets[0] + rows.stop]
        for dim in range(1, len(self.shape)):
            values = values.narrow(dim, self.offsets[dim], self.shape[dim])
        return values


@dataclass(frozen=True)
class _Stored:
    path: Path
    name: str
    shape: tuple[int, ...]

    def __getitem__(self, index: Any) -> Tensor:
        # The file is opened for each read, since all that has been read from an open one stays resident.
        with safe_open(self.path, "pt") as file:
            values: Tensor = file.get_slice(self.name)[index] if self.shape else file.get_tensor(self.name)
            return values


def _files(path: Path) -> list[Path]:
    """Of a folder: those of its index, else its `model.safetensors`, else all."""
    if not path.is_dir():
        return [path]
    index, single = path / "model.safetensors.index.json", path / "model.safetensors"
    if index.exists():
        try:
            return sorted({path / Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{plain(index)} is not a safetensors index: {show(error)}") from error
    files = [single] if single.exists() else sorted(path.glob("[!.]*.safetensors"))
    if not files:
        raise CheckpointError(
            f"{plain(path)} holds no .safetensors file. For a checkpoint of save(), use load() or export() it first."
        )
    return files

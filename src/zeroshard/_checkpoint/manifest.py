"""The manifest: which files make a checkpoint, and which rank's file holds which range of each weight."""

import json
import math
import re
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from zeroshard._checkpoint.boxes import Box, cover_once
from zeroshard._checkpoint.files import MOST_JSON_VALUES, count_json_values, naming, parse_json
from zeroshard._checkpoint.regions import Region
from zeroshard._checkpoint.tensors import DTYPES
from zeroshard._errors import CheckpointError

MANIFEST = "zeroshard-manifest.json"
FORMAT = "zeroshard-checkpoint"
VERSION = 2  # the newest. A checkpoint that uses nothing of it is written as version 1
LARGEST_MANIFEST = 1 << 25
_MOST_FILES = 1 << 18
_MOST_FIELDS = 100

Role = Literal["model", "optimizer", "rank"]

# Each save draws a token for its files' names, so it never writes over those of the checkpoint that it replaces.
DATA_FILE = re.compile(r"zeroshard-(?P<token>[0-9a-f]{16})-(?P<role>model|optimizer|rank)-[0-9]{5,9}\.safetensors")
DRAFT_FILE = re.compile(r"zeroshard-(?P<token>[0-9a-f]{16})\.draft")


def data_name(token: str, role: Role, rank: int) -> str:
    return f"zeroshard-{token}-{role}-{rank:05}.safetensors"


def draft_name(token: str) -> str:
    return f"zeroshard-{token}.draft"


def _known_dtype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"{name[:40]!r} is not a dtype")
    return name


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError(f"{name[:80]!r} is not a name")
    return name


_Count = Annotated[int, Field(ge=0, lt=1 << 63, strict=True)]
_Dtype = Annotated[str, AfterValidator(_known_dtype)]
_Name = Annotated[str, AfterValidator(_printable)]
_Shape = Annotated[list[_Count], Field(max_length=64, fail_fast=True)]
_Ranks = Annotated[list[_Count], Field(fail_fast=True)]
Piece = tuple[_Count, _Count, _Count]  # a rank, and the start and stop of its range of a flattened tensor or box


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _has_known_fields(cls, given: Any) -> Any:
        """Stops at the first unknown one. Left alone, pydantic builds an error for each."""
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"{key[:40]!r} is not one of its {len(cls.model_fields)} fields")
        return given


class File(_Record):
    size: _Count
    xxh3_128: str


class Tile(_Record):
    """The box that one rank of a DTensor's mesh holds."""

    offsets: _Shape
    sizes: _Shape
    pieces: Annotated[list[Piece], Field(min_length=1, fail_fast=True)]

    @property
    def box(self) -> Box:
        return Box(tuple(self.offsets), tuple(self.sizes))


class Weight(_Record):
    """A parameter or a buffer."""

    names: Annotated[list[_Name], Field(min_length=1, fail_fast=True)]  # more than one if it is tied
    shape: _Shape
    dtype: _Dtype  # as `state_dict()` gives it
    stored_as: _Dtype  # narrower for a frozen parameter under `precision`
    kind: Literal["trainable", "frozen", "buffer"]
    pieces: Annotated[list[Piece], Field(fail_fast=True)]  # in order; none if it has boxes
    boxes: Annotated[list[Tile], Field(fail_fast=True)] = []
    copies: _Ranks = []  # if it differs by rank: each of these has written all of its own

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def regions(self) -> list[tuple[int, Region]]:
        """Each piece's rank and region."""
        tiles = [(tile.box, tile.pieces) for tile in self.boxes] or [(Box.whole(self.shape), self.pieces)]
        return [(rank, Region(box, start, stop)) for box, pieces in tiles for rank, start, stop in pieces]

    @model_validator(mode="after")
    def _pieces_tile(self) -> Self:
        if self.boxes:
            fit = all(len(tile.offsets) == len(tile.sizes) == len(self.shape) for tile in self.boxes)
            fit = fit and all(_make_up(tile.pieces, tile.box.numel) for tile in self.boxes)
            fit = fit and not (self.pieces or self.copies) and cover_once((t.box for t in self.boxes), self.shape)
        else:
            fit = _make_up(self.pieces, self.numel)
        if not fit:
            raise ValueError(f"the pieces of {self.name} do not make up its shape")
        return self


def _make_up(pieces: list[Piece], numel: int) -> bool:
    starts, stops = [start for _, start, _ in pieces], [stop for _, _, stop in pieces]
    return bool(pieces) and [*starts, numel] == [0, *stops] and starts == sorted(starts) and starts[-1] <= stops[-1]


class Manifest(_Record):
    token: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    saved_at_ns: _Count
    ranks: Annotated[_Count, Field(ge=1)]
    steps: _Count
    optimizers: Annotated[list[_Name], Field(fail_fast=True)]  # their classes
    files: dict[str, File]
    weights: Annotated[list[Weight], Field(fail_fast=True)]
    stages: Annotated[_Ranks, Field(min_length=1)] = [0]  # the first rank of each stage of a pipeline

    @property
    def version(self) -> int:
        return 2 if self.stages != [0] or any(weight.boxes or weight.copies for weight in self.weights) else 1

    @field_validator("files", mode="before")
    @classmethod
    def _files_are_records(cls, given: Any) -> Any:
        """One at a time, so that the first bad one ends it."""
        return {name: File.model_validate(file) for name, file in given.items()} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _files_fit(self) -> Self:
        for name in self.files:
            if not DATA_FILE.fullmatch(name):
                raise ValueError(f"{name[:200]!r} is not a checkpoint's file inside its folder")
        owners = {*self.stages, *(rank for weight in self.weights for rank, _ in weight.regions())}
        owners.update(*(weight.copies for weight in self.weights))
        roles: list[Role] = ["model", "optimizer"] if self.optimizers else ["model"]
        needed = [data_name(self.token, "rank", rank) for rank in range(min(self.ranks, len(self.files) + 1))]
        for name in chain(needed, (data_name(self.token, role, rank) for role in roles for rank in owners)):
            if name not in self.files:
                raise ValueError(f"it does not list {name}")
        names = [name for weight in self.weights for name in weight.names]
        if len(names) != len(set(names)):
            raise ValueError("it lists a weight twice")
        return self

    def encode(self) -> bytes:
        body = {"format": FORMAT, "version": self.version, **self.model_dump(mode="json", exclude_defaults=True)}
        text = json.dumps({**body, "xxh3_128": _checksum(body)}, separators=(",", ":")).encode()
        if len(text) > LARGEST_MANIFEST or count_json_values(text) > MOST_JSON_VALUES:
            raise CheckpointError(
                f"The model has too many tensors: a manifest may have {LARGEST_MANIFEST} bytes and {MOST_JSON_VALUES} "
                "values."
            )
        return text


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with naming(path, "read"):
        if not path.is_file():
            raise CheckpointError(
                f"There is no checkpoint at {folder}: {MANIFEST} is missing, and so are the .metadata of "
                "torch.distributed.checkpoint and DeepSpeed's *_states.pt. Pass the path that was given to save(); "
                "latest() finds the newest checkpoint in a folder of them."
            )
        with path.open("rb") as file:
            text = file.read(min(path.stat().st_size + (1 << 20), LARGEST_MANIFEST) + 1)
    try:
        return _parse(text, path)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = f" at {'.'.join(map(str, first['loc']))[:200]!r}" if first["loc"] else ""
        reason = first["msg"].removeprefix("Value error, ")[:400] + place
    except (ValueError, RecursionError) as error:
        reason = str(error)[:400]
    raise CheckpointError(f"{path} is damaged: {reason}. Use another checkpoint.")


def _parse(text: bytes, path: Path) -> Manifest:
    if len(text) > LARGEST_MANIFEST:
        raise ValueError(f"it is larger than a manifest may be, {LARGEST_MANIFEST} bytes")
    body = parse_json(text)
    if not isinstance(body, dict) or body.get("format") != FORMAT or type(body.get("version")) is not int:
        raise ValueError("it is not a zeroshard manifest")
    if body["version"] > VERSION:
        raise CheckpointError(
            f"{path} has format version {body['version']}, newer than this zeroshard's {VERSION}. Upgrade zeroshard."
        )
    checksum = body.pop("xxh3_128", None)
    if len(body) > _MOST_FIELDS:
        raise ValueError(f"it has more than {_MOST_FIELDS} fields, which is the limit")
    if isinstance(body.get("files"), dict) and len(body["files"]) > _MOST_FILES:
        raise ValueError(f"it lists more than {_MOST_FILES} files, which is the limit")
    manifest = Manifest.model_validate({key: body[key] for key in body if key not in ("format", "version")})
    if checksum != _checksum(body):
        raise ValueError("its checksum does not match its contents")
    return manifest


def _checksum(body: dict[str, Any]) -> str:
    """Of the contents and not the bytes, so that line ends and indentation do not count."""
    return xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())

"""`export`: ordinary safetensors weights, named and indexed as Hugging Face's libraries expect."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from zeroshard._checkpoint import background
from zeroshard._checkpoint.division import Division, warn_of_copies
from zeroshard._checkpoint.files import Advance, OpenFile, Progress, counting, naming, parse_json
from zeroshard._checkpoint.folders import StrPath, as_folder, rehearse, sync
from zeroshard._checkpoint.formats import open_checkpoint
from zeroshard._checkpoint.holdings import Holdings, Models
from zeroshard._checkpoint.quantised import Packing
from zeroshard._checkpoint.reader import Entry, Reader
from zeroshard._checkpoint.team import Team
from zeroshard._checkpoint.tensor_file import CODES, LARGEST_HEADER, Outgoing, TensorFile, in_file_order, write_file
from zeroshard._checkpoint.tensors import DTYPES, name_of
from zeroshard._errors import CheckpointError, ConfigError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EXPORTED = re.compile(r"model(-[0-9]{5,}-of-[0-9]{5,})?\.safetensors|model\.safetensors\.index\.json")
_PARTIAL = re.compile(r"zeroshard-export-.+\.partial")
_MARK = {"writer": "zeroshard"}  # tells an earlier export's files from other people's
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def export(
    source: Models | StrPath,
    directory: StrPath,
    *,
    dtype: torch.dtype | str | None = None,
    trainable_only: bool = False,
    max_file_size: int = 5_000_000_000,
    progress: Progress | None = None,
) -> list[Path]:
    """Write a model's weights as ordinary safetensors, and return the files' paths.

    Args:
        source: A sharded model, for which all ranks must call and rank 0 writes; or a checkpoint's path, for which
            one process does. In a pipeline, this rank's stage module or a list of them; each stage writes its files.
        directory: Gets `model.safetensors`, or numbered files and their index. An earlier export there is replaced.
        dtype: Cast floating-point tensors to this, such as `torch.bfloat16` or "bf16".
        trainable_only: Leave out frozen parameters, which are then neither gathered nor read, and buffers.
        max_file_size: The most bytes of tensors in one file. A larger tensor gets a file of its own.
        progress: Called with the bytes done so far and in all, in the process that writes.
    """
    if type(max_file_size) is not int or max_file_size < 1:
        raise ConfigError(f"max_file_size must be a number of bytes, at least 1, not {max_file_size!r}.")
    job = _Job(as_folder(directory, "directory"), _floating(dtype), trainable_only, max_file_size)
    if isinstance(source, nn.Module | list | tuple):
        return _export_model(job, Holdings(source), progress)
    background.wait()
    with open_checkpoint(as_folder(source, "source")) as reader:  # type: ignore[arg-type]
        checks = reader.checks(["model"])
        if not trainable_only and any(entry.kind == "omitted" for entry in reader.entries):
            raise CheckpointError(
                f"{reader.folder} does not hold its frozen base model. Export what was trained with "
                "trainable_only=True (--trainable-only), or load it into the model and export that."
            )
        weights = {entry: partial(_read, reader, entry) for entry in reader.entries}
        files = job.divide(weights, reader.others(), Packing() if trainable_only else reader.packing())
        advance = counting(progress, _size(files) + sum(check.size for check in checks))
        for check in checks:
            check.run(advance)
        return job.write(files, Team([], "export()"), advance, approve=reader.files.require_unchanged)


def _export_model(job: "_Job", holdings: Holdings, progress: Progress | None) -> list[Path]:
    holdings.require_values()
    changed = [name for name, parameter in holdings.unlisted.items() if parameter.requires_grad]
    if job.trainable_only and changed and any(isinstance(value, Tensor) for value in holdings.others.values()):
        raise CheckpointError(
            f"A hook or an override of state_dict() changes {changed[0]}, so it is unknown which entries are "
            "trainable. Leave out trainable_only."
        )
    with holdings.meeting("export()"):
        team = Team(holdings.sharded, "export()").widen(holdings.meshes, job.directory)
        team.each(holdings.absorb)
        division = Division(holdings, team).settle()
        if division.unshared and team.rank == 0:
            warn_of_copies([*division.unshared])
        kept = division.kept
        weights = {Entry(held.names, [*held.shape], name_of(held.dtype), held.kind): held.whole for held in kept}
        named = team.each_leader(lambda: [*holdings.others])
        earlier = {name for leader, names in named.items() if leader < team.leader for name in names}
        others = {name: value for name, value in holdings.others.items() if name not in earlier}
        files: list[list[Outgoing]] = []
        team.each(lambda: files.extend(job.divide(weights, others, holdings.packing)))
        return job.write(files, team, counting(progress, _size(files)), all_read=holdings.reads_together)


@dataclass(frozen=True)
class _Job:
    directory: Path
    dtype: torch.dtype | None
    trainable_only: bool
    max_file_size: int

    def divide(
        self, weights: Mapping[Entry, Callable[[], Tensor]], others: dict[str, object], packing: Packing
    ) -> list[list[Outgoing]]:
        """The tensors of each file. A tied weight goes in once, under its first name."""
        uncast, hidden = {*packing.uncast, *packing.derived}, {*packing.hidden}
        tensors = [
            self._outgoing(weight.name, DTYPES[weight.dtype], tuple(weight.shape), fetch, uncast)
            for weight, fetch in weights.items()
            if (weight.kind == "trainable" or not self.trainable_only) and weight.name not in hidden
        ]
        for name, value in (others | packing.derived).items():
            if isinstance(value, Tensor) and not self.trainable_only:
                tensors.append(self._outgoing(name, value.dtype, tuple(value.shape), value.detach, uncast))
        files: list[list[Outgoing]] = []
        size = 0
        for tensor in tensors:
            if not files or size + tensor.nbytes > self.max_file_size:
                files.append([])
                size = 0
            files[-1].append(tensor)
            size += tensor.nbytes
        return files

    def write(
        self,
        files: list[list[Outgoing]],
        team: Team,
        advance: Advance,
        *,
        all_read: bool = False,
        approve: Callable[[], None] = lambda: None,
    ) -> list[Path]:
        """The first rank of each stage reads a tensor at a time, while the others serve it, or read along."""
        listed = team.each_leader(lambda: [{tensor.key: tensor.nbytes for tensor in own} for own in files])
        if not (count := sum(map(len, listed.values()))):
            raise CheckpointError(f"There are no {'trainable ' * self.trainable_only}weights to export.")
        numbered = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
        names = [*numbered, _INDEX] if count > 1 else [_SINGLE]
        contents = dict(zip(names, (sizes for own in listed.values() for sizes in own), strict=False))
        before = sum(len(own) for leader, own in listed.items() if leader < team.leader)

        def write_one(number: int) -> None:
            tensors = in_file_order(files[number]) if number < len(files) else []
            unread = deque(tensors if all_read else ())
            try:
                if team.leads and tensors:
                    noted = [replace(tensor, lend=partial(_lend, tensor, unread)) for tensor in tensors]
                    write_file(self._partial(names[before + number]), noted, {"format": "pt", **_MARK}, advance)
            finally:
                while unread:  # after a full disk too, since the other ranks are in these gathers
                    with unread.popleft().lend():
                        pass

        team.first(lambda: self._begin(names))
        try:
            for number in range(max(map(len, listed.values()))):
                team.each(partial(write_one, number))
            approve()
            team.first(lambda: self._publish(contents, names))
        finally:
            if team.rank == 0:
                self._drop_partials()
        return [self.directory / name for name in names]

    def _outgoing(
        self, name: str, dtype: torch.dtype, shape: tuple[int, ...], fetch: Callable[[], Tensor], uncast: set[str]
    ) -> Outgoing:
        if dtype not in CODES:
            raise CheckpointError(f"{name} is {dtype}, which safetensors cannot hold.")
        cast = self.dtype if self.dtype is not None and dtype.is_floating_point and name not in uncast else dtype
        return Outgoing(name, cast, shape, lambda: nullcontext(fetch()))

    def _partial(self, name: str) -> Path:
        return self.directory / f"zeroshard-export-{name}.partial"

    def _begin(self, names: list[str]) -> None:
        with naming(self.directory, "write to"):
            self.directory.mkdir(parents=True, exist_ok=True)
            for path in self._earlier():
                if not _is_ours(path) and (path.name in names or path.name in (_SINGLE, _INDEX)):
                    raise CheckpointError(f"{path} was not written by export(). Move it, or export to another folder.")
            self._drop_partials()
            replaces = (self.directory / _SINGLE).exists()
            rehearse(self._partial("trial"), self._partial("renamed"), reopens=False, replaces=replaces)

    def _publish(self, contents: dict[str, dict[str, int]], names: list[str]) -> None:
        """The old index goes first and the new one comes last, so a reader never finds a mix of two exports."""
        with naming(self.directory, "write to"):
            if unseen := [name for name in contents if not self._partial(name).exists()]:
                raise CheckpointError(
                    f"Rank 0 cannot see {unseen[0]}, which another stage has written to {self.directory}. Export to a "
                    "folder that all hosts have mounted."
                )
            if _INDEX in names:
                places = {key: name for name, sizes in contents.items() for key in sizes}
                total = sum(size for sizes in contents.values() for size in sizes.values())
                with self._partial(_INDEX).open("x") as file:
                    json.dump({"metadata": {"total_size": total, **_MARK}, "weight_map": places}, file, indent=2)
                    file.flush()
                    os.fsync(file.fileno())
            for path in sorted(filter(_is_ours, self._earlier()), key=lambda path: path.name != _INDEX):
                if not (path.name == _SINGLE and _SINGLE in names):
                    path.unlink()
            for name in names:
                os.replace(self._partial(name), self.directory / name)
            sync(self.directory)

    def _earlier(self) -> list[Path]:
        return [path for path in self.directory.iterdir() if _EXPORTED.fullmatch(path.name)]

    def _drop_partials(self) -> None:
        with suppress(OSError):
            for name in filter(_PARTIAL.fullmatch, os.listdir(self.directory)):
                os.unlink(self.directory / name)


def _floating(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = DTYPES.get(_SHORT_NAMES.get(dtype, dtype)) if isinstance(dtype, str) else dtype
    if dtype is not None and not (isinstance(found, torch.dtype) and found.is_floating_point and found in CODES):
        raise ConfigError(f'dtype must be a floating-point dtype, such as torch.bfloat16 or "bf16", not {dtype!r}.')
    return found


def _read(reader: Reader, entry: Entry) -> Tensor:
    return reader.values(entry, 0, entry.numel).read().view(entry.shape)


def _lend(tensor: Outgoing, unread: deque[Outgoing]) -> AbstractContextManager[Tensor]:
    if unread:
        unread.popleft()
    return tensor.lend()


def _size(files: list[list[Outgoing]]) -> int:
    return sum(tensor.nbytes for tensors in files for tensor in tensors)


def _is_ours(path: Path) -> bool:
    unreadable = (CheckpointError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
    with suppress(*unreadable), closing(OpenFile(path)) as file:
        if path.name == _INDEX:
            return bool(_MARK.items() <= parse_json(file.read_all(LARGEST_HEADER))["metadata"].items())
        return _MARK.items() <= TensorFile(file).metadata.items()
    return False

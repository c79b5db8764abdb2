"""What a checkpoint holds, for the command line."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from zeroshard._checkpoint import background
from zeroshard._checkpoint.folders import StrPath, as_folder
from zeroshard._checkpoint.manifest import VERSION, Weight
from zeroshard._checkpoint.reader import Progress, Reader, counting


@dataclass(frozen=True)
class Description:
    path: Path
    version: int
    saved_at: datetime
    ranks: int
    steps: int  # optimizer steps
    optimizers: list[str]  # their classes
    weights: list[Weight]  # each with name, names, shape, numel, dtype and kind
    files: dict[str, int]  # bytes by name
    verified: bool

    @property
    def parameters(self) -> int:
        return sum(weight.numel for weight in self.weights if weight.kind != "buffer")

    @property
    def trainable_parameters(self) -> int:
        return sum(weight.numel for weight in self.weights if weight.kind == "trainable")

    @property
    def size(self) -> int:
        return sum(self.files.values())


def describe(path: StrPath, verify: bool = True, progress: Progress | None = None) -> Description:
    """Check that the checkpoint's files are there with the right sizes, and with `verify` their checksums too."""
    background.wait()
    reader = Reader(as_folder(path, "path"))
    manifest = reader.manifest
    files = {name: file.size for name, file in manifest.files.items()}
    reader.check_sizes([*files])
    if verify:
        reader.verify([*files], counting(progress, sum(files.values())))
    saved_at = datetime.fromtimestamp(manifest.saved_at_ns / 1e9, UTC)
    return Description(
        reader.folder,
        VERSION,
        saved_at,
        manifest.ranks,
        manifest.steps,
        manifest.optimizers,
        manifest.weights,
        files,
        verify,
    )

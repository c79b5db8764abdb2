"""A folder that both the stock Accelerator and ours have saved to. Neither writes over the other's weights."""

from pathlib import Path

import torch
from accelerate.utils import MODEL_NAME, OPTIMIZER_NAME, RNG_STATE_NAME, SAFE_MODEL_NAME, load

from zeroshard import CheckpointError

_RANDOM = f"{RNG_STATE_NAME}_0.pkl"  # which each `save_state` writes anew, after the weights
_MARK = "zeroshard"


def mark_as_ours(folder: str) -> None:
    torch.save({**load(path := Path(folder, _RANDOM)), _MARK: True}, path)


def require_ours_is_newer(folder: str, models: int, optimizers: int) -> None:
    """`optimizers` counts all that are prepared, if any is sharded. Ours then writes no file with the last number."""
    find, count = (_optimizer_files, optimizers) if optimizers else (_model_files, models)
    files = find(folder, max(count - 1, 0), count)
    if files and not _is_marked(folder):
        raise CheckpointError(
            f"{folder} holds a sharded state, and also the stock Accelerator's {files[0].name}, which may be newer. "
            "Remove the older: the folders whose names start with zeroshard, or the stock model and optimizer files."
        )


class EarlierFiles:
    """The stock files that are there before a save. A stock Accelerator would take them for a part of it."""

    def __init__(self, folder: str, models: int, optimizers: int) -> None:
        self._folder, self._counts = folder, (models, optimizers)
        files, weights = _optimizer_files(folder, 0, optimizers), _model_files(folder, 0, models)
        if weights and (last := Path(folder, _RANDOM)).exists() and not _is_marked(folder):
            files += [path for path in weights if _time(path) <= _time(last)]  # a later one is `save_model`'s
        self._times = {path: _time(path) for path in files}

    def remove(self, models: int, optimizers: int) -> None:
        """The numbers count those that the save has written as stock files. What a hook has written stays too."""
        weights = _model_files(self._folder, models, self._counts[0])
        for path in (*weights, *_optimizer_files(self._folder, optimizers, self._counts[1])):
            if self._times.get(path) == _time(path):
                path.unlink()


def _is_marked(folder: str) -> bool:
    return (path := Path(folder, _RANDOM)).exists() and _MARK in load(path)


def _time(path: Path) -> int:
    return path.stat().st_mtime_ns


def _model_files(folder: str, start: int, stop: int) -> list[Path]:
    return _files(folder, SAFE_MODEL_NAME, "safetensors", start, stop) + _files(folder, MODEL_NAME, "bin", start, stop)


def _optimizer_files(folder: str, start: int, stop: int) -> list[Path]:
    return _files(folder, OPTIMIZER_NAME, "bin", start, stop)


def _files(folder: str, stem: str, suffix: str, start: int, stop: int) -> list[Path]:
    names = (f"{stem}_{number}.{suffix}" if number else f"{stem}.{suffix}" for number in range(start, stop))
    return [path for name in names if (path := Path(folder, name)).exists()]
